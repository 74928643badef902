"""The model's own answers, where it is confident."""

from sfda._utils.errors import check_range
from sfda.pseudo_labelers.base import PseudoLabeler, sharpen
from sfda.types import Outputs, PseudoLabels


class ThresholdLabeler(PseudoLabeler):
    """Label with the student's class. It never says unknown.

    label = argmax p, and weight = [max p ≥ min_confidence].

    Args:
        min_confidence: The least probability that is selected; 0 selects every sample.
        temperature: Above 0, give the soft labels softmax(logits / temperature).

    Example:
        >>> import torch
        >>> outputs = Outputs.of(torch.tensor([[0.0, 4.0], [0.1, 0.0]]))
        >>> ThresholdLabeler(0.9)(outputs).weights.tolist()
        [1.0, 0.0]
    """

    def __init__(self, min_confidence: float = 0.0, temperature: float = 0.0) -> None:
        super().__init__()
        self.min_confidence = check_range("min_confidence", min_confidence, 0, 1)
        self.temperature = check_range("temperature", temperature)

    def forward(self, outputs: Outputs) -> PseudoLabels:
        confidence, classes = outputs.probs.max(dim=1)
        weights = (confidence >= self.min_confidence).float()
        return PseudoLabels(classes, weights, sharpen(outputs.logits, self.temperature))
