"""Which label a sample gets, and how far to trust it."""

from sfda.pseudo_labelers.base import PseudoLabeler
from sfda.pseudo_labelers.mean_teacher import MeanTeacherLabeler
from sfda.pseudo_labelers.threshold import ThresholdLabeler
from sfda.pseudo_labelers.true import TrueLabeler

__all__ = [
    "MeanTeacherLabeler",
    "PseudoLabeler",
    "ThresholdLabeler",
    "TrueLabeler",
]
