"""From outputs and pseudo-labels to a scalar, and the weightings that any loss can use."""

from sfda.losses.augmented import AugmentedLoss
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
from sfda.losses.gaussian_alignment import GaussianAlignmentLoss
from sfda.losses.gmm import GMMContrastiveLoss, GMMSeparationLoss
from sfda.losses.likelihood_ratio import SoftLikelihoodRatioLoss
from sfda.losses.momentum_contrast import MomentumContrastLoss
from sfda.losses.neighbours import (
    NeighbourAttractionLoss,
    NeighbourCrossEntropyLoss,
    ReciprocalNeighbourLoss,
)
from sfda.losses.prototype_agreement import PrototypeWeighting
from sfda.losses.prototype_clustering import PrototypeClusteringLoss
from sfda.losses.replay import ReplayLoss
from sfda.losses.shape_reliance import ShapeRelianceWeighting
from sfda.losses.step_decay import StepDecayWeighting
from sfda.losses.subspace import SubspaceLoss
from sfda.losses.symmetric_consistency import SymmetricConsistencyLoss

__all__ = [
    "AugmentedLoss",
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
    "GaussianAlignmentLoss",
    "Loss",
    "MomentumContrastLoss",
    "NeighbourAttractionLoss",
    "NeighbourCrossEntropyLoss",
    "PrototypeClusteringLoss",
    "PrototypeWeighting",
    "ReciprocalNeighbourLoss",
    "ReplayLoss",
    "ShapeRelianceWeighting",
    "SoftLikelihoodRatioLoss",
    "StepDecayWeighting",
    "SubspaceLoss",
    "SymmetricConsistencyLoss",
    "Weighting",
]
