"""Which label a sample gets, and how far to trust it."""

from sfda.pseudo_labelers.base import PseudoLabeler
from sfda.pseudo_labelers.centroid import CentroidLabeler
from sfda.pseudo_labelers.co_learn import CoLearnLabeler
from sfda.pseudo_labelers.decomposition import DecompositionLabeler
from sfda.pseudo_labelers.gmm import GMMLabeler
from sfda.pseudo_labelers.mean_teacher import MeanTeacherLabeler
from sfda.pseudo_labelers.neighbours import NeighbourLabeler
from sfda.pseudo_labelers.one_vs_all import OneVsAllLabeler
from sfda.pseudo_labelers.propagated import PropagatedLabeler
from sfda.pseudo_labelers.prototype_split import PrototypeSplitLabeler
from sfda.pseudo_labelers.sampling import SamplingLabeler
from sfda.pseudo_labelers.simulated import SimulatedLabeler
from sfda.pseudo_labelers.threshold import ThresholdLabeler
from sfda.pseudo_labelers.true import TrueLabeler
from sfda.pseudo_labelers.whole_set import WholeSetLabeler

__all__ = [
    "CentroidLabeler",
    "CoLearnLabeler",
    "DecompositionLabeler",
    "GMMLabeler",
    "MeanTeacherLabeler",
    "NeighbourLabeler",
    "OneVsAllLabeler",
    "PropagatedLabeler",
    "PrototypeSplitLabeler",
    "PseudoLabeler",
    "SamplingLabeler",
    "SimulatedLabeler",
    "ThresholdLabeler",
    "TrueLabeler",
    "WholeSetLabeler",
]
