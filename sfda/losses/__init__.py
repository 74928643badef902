"""From outputs and pseudo-labels to a scalar, and the weightings that any loss can use."""

from sfda.losses.base import Loss, Weighting
from sfda.losses.contrastive import ContrastiveLoss
from sfda.losses.cross_entropy import CrossEntropyLoss
from sfda.losses.entropy_separation import EntropySeparationLoss

__all__ = [
    "ContrastiveLoss",
    "CrossEntropyLoss",
    "EntropySeparationLoss",
    "Loss",
    "Weighting",
]
