"""From a batch's outputs to a class, or unknown."""

from sfda.predictors.base import Predictor
from sfda.predictors.entropy import EntropyPredictor

__all__ = [
    "EntropyPredictor",
    "Predictor",
]
