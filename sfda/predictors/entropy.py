"""Rejection by the entropy of the classifier."""

from sfda._utils.errors import check_range
from sfda.predictors.base import Predictor, decide
from sfda.types import Outputs, Prediction


class EntropyPredictor(Predictor):
    """Say unknown where the normalised entropy is high.

    The unknown score is H(p) / log K.

    Paper: [COMET](https://arxiv.org/abs/2401.17728).

    Args:
        threshold: The highest entropy that still gets a class; 1 never rejects.

    Example:
        >>> import torch
        >>> EntropyPredictor()(Outputs.of(torch.tensor([[0.0, 5.0], [0.2, 0.0]]))).labels.tolist()
        [1, 2]
    """

    threshold: float

    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__()
        self.threshold = check_range("threshold", threshold, 0, 1)

    def forward(self, outputs: Outputs) -> Prediction:
        entropy = outputs.entropy
        return decide(outputs.probs, entropy, entropy > self.threshold)
