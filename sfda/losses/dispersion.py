"""AaD's dispersing term."""

from torch import Tensor

from sfda._utils.errors import check_range
from sfda.losses.base import Loss
from sfda.types import Outputs, PseudoLabels


class DispersionLoss(Loss):
    """Make the samples of a batch disagree: (1 + 10·progress)^−β · mean_i Σ_{m≠i} p_i·p_m.

    The inner sum is no mean, so the term grows with the batch size.

    Paper: [AaD](https://arxiv.org/abs/2205.04183).

    Args:
        decay: β.

    Example:
        >>> import torch
        >>> pseudo = PseudoLabels(torch.zeros(3), torch.ones(3))
        >>> DispersionLoss()(Outputs.of(torch.zeros(3, 2)), pseudo)
        tensor(1.)
    """

    def __init__(self, weight: float = 1.0, decay: float = 5.0) -> None:
        super().__init__(weight)
        self.decay = check_range("decay", decay)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        probs = outputs.probs
        agreement = (probs * (probs.sum(dim=0) - probs)).sum(dim=1).mean()
        return (1 + 10 * outputs.progress) ** -self.decay * agreement
