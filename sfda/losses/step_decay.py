"""A drop in every sample's weight, late in a run."""

import torch
from torch import Tensor

from sfda._utils.errors import check_range
from sfda.losses.base import Weighting
from sfda.types import Outputs, PseudoLabels


class StepDecayWeighting(Weighting):
    """Scale all weights down for the last part of a run, whatever its length.

    The factor is 1 while progress ≤ after. Under SGD without momentum or weight decay, and with
    losses that read the weights, this equals a step in the learning rate.

    Paper: [Co-learn](https://arxiv.org/abs/2212.07585).

    Args:
        after: The share of the run that keeps its weights.
        factor: The factor from then on.

    Example:
        >>> from dataclasses import replace
        >>> outputs = replace(Outputs.of(torch.zeros(1, 2)), progress=0.9)
        >>> StepDecayWeighting()(outputs, PseudoLabels(torch.zeros(1), torch.ones(1)))
        tensor([0.1000])
    """

    def __init__(self, after: float = 2 / 3, factor: float = 0.1) -> None:
        super().__init__()
        self.after = check_range("after", after, 0, 1)
        self.factor = check_range("factor", factor, 0, 1)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        return torch.full_like(pseudo.weights, self.factor if outputs.progress > self.after else 1)
