"""From outputs and pseudo-labels to a scalar, and the weightings that any loss can use."""

from sfda.losses.base import Loss, Weighting
from sfda.losses.certainty_and_diversity import CertaintyDiversityWeighting
from sfda.losses.class_wise import ClassWiseWeighting
from sfda.losses.consistency import ConsistencyLoss
from sfda.losses.contrastive import ContrastiveLoss
from sfda.losses.cross_entropy import CrossEntropyLoss
from sfda.losses.dispersion import DispersionLoss
from sfda.losses.diversity import DiversityLoss
from sfda.losses.entropy import EntropyLoss
from sfda.losses.entropy_separation import EntropySeparationLoss
from sfda.losses.feature_matching import FeatureMatchingLoss
from sfda.losses.gmm import GMMContrastiveLoss, GMMSeparationLoss
from sfda.losses.likelihood_ratio import SoftLikelihoodRatioLoss
from sfda.losses.neighbours import (
    NeighbourAttractionLoss,
    NeighbourCrossEntropyLoss,
    ReciprocalNeighbourLoss,
)
from sfda.losses.prototype_agreement import PrototypeWeighting
from sfda.losses.subspace import SubspaceLoss
from sfda.losses.symmetric_consistency import SymmetricConsistencyLoss

__all__ = [
    "CertaintyDiversityWeighting",
    "ClassWiseWeighting",
    "ConsistencyLoss",
    "ContrastiveLoss",
    "CrossEntropyLoss",
    "DispersionLoss",
    "DiversityLoss",
    "EntropyLoss",
    "EntropySeparationLoss",
    "FeatureMatchingLoss",
    "GMMContrastiveLoss",
    "GMMSeparationLoss",
    "Loss",
    "NeighbourAttractionLoss",
    "NeighbourCrossEntropyLoss",
    "PrototypeWeighting",
    "ReciprocalNeighbourLoss",
    "SoftLikelihoodRatioLoss",
    "SubspaceLoss",
    "SymmetricConsistencyLoss",
    "Weighting",
]
