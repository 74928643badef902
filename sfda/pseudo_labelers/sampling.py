"""Soft labels that are selected with a probability, instead of by a threshold."""

from collections.abc import Callable

from torch import Tensor

from sfda._utils.errors import check_range
from sfda.pseudo_labelers.base import PseudoLabeler, sharpen
from sfda.types import Outputs, PseudoLabels


def identity(confidence: Tensor) -> Tensor:
    """The paper's mapping: M(x) = x."""
    return confidence


class SamplingLabeler(PseudoLabeler):
    """Label with the student's sharpened probabilities, and trust them as far as it is confident.

    Equations 1, 3 and 4 of Tang et al. (2023). It never says unknown::

        target = softmax(logits / T)        ξ = M(max softmax(logits))

    Paper: [Tang et al., 2023](https://arxiv.org/abs/2308.01587).

    Args:
        temperature: T; 0 gives hard labels.
        mapping: M, from confidences (batch,) to probabilities. It should not decrease.
        draw: Select each sample with probability ξ, instead of weighting it by that expectation.

    Example:
        >>> import torch
        >>> pseudo = SamplingLabeler(0.5)(Outputs.of(torch.tensor([[0.25, 0.75]]).log()))
        >>> pseudo.targets, pseudo.weights
        (tensor([[0.1000, 0.9000]]), tensor([0.7500]))
    """

    def __init__(
        self,
        temperature: float = 0.1,
        mapping: Callable = identity,
        draw: bool = False,
    ) -> None:
        super().__init__()
        self.temperature = check_range("temperature", temperature)
        self.mapping, self.draw = mapping, draw

    def forward(self, outputs: Outputs) -> PseudoLabels:
        confidence, classes = outputs.probs.max(dim=1)
        weights = self.mapping(confidence)
        if self.draw:
            draws = outputs.rng.uniform("selection")[:, 0].to(weights.device, non_blocking=True)
            weights = (draws < weights).float()
        return PseudoLabels(classes, weights, sharpen(outputs.logits, self.temperature))
