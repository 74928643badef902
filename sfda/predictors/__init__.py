"""From a batch's outputs to a class, or unknown."""

from sfda.predictors.base import Predictor
from sfda.predictors.entropy import EntropyPredictor
from sfda.predictors.entropy_split import EntropySplitPredictor
from sfda.predictors.evidence import EvidencePredictor
from sfda.predictors.gmm import GMMPredictor
from sfda.predictors.prior_correction import PriorCorrectedPredictor

__all__ = [
    "EntropyPredictor",
    "EntropySplitPredictor",
    "EvidencePredictor",
    "GMMPredictor",
    "Predictor",
    "PriorCorrectedPredictor",
]
