"""ROID's soft likelihood ratio."""

from torch import Tensor

from sfda._utils.errors import check_range
from sfda.losses.base import Loss
from sfda.types import Outputs, PseudoLabels


class SoftLikelihoodRatioLoss(Loss):
    """Like entropy, but with a gradient that does not fade for confident samples.

    With p̃ = min(p, clip) and the pseudo-labels' weights w, the mean over the whole batch of::

        −w · Σ_c p̃_c · log(p̃_c / (1 − p̃_c) + 1e-5)

    Paper: [ROID](https://arxiv.org/abs/2306.00650).

    Args:
        clip: The probability above which a class gives no gradient.

    Example:
        >>> import torch
        >>> pseudo = PseudoLabels(torch.tensor([0]), torch.ones(1))
        >>> SoftLikelihoodRatioLoss()(Outputs.of(torch.tensor([[0.75, 0.25]]).log()), pseudo)
        tensor(-0.5493)
    """

    rows = "selected"

    def __init__(self, weight: float = 1.0, clip: float = 0.99) -> None:
        super().__init__(weight)
        self.clip = check_range("clip", clip, 0, 0.9999)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        probs = outputs.probs.clamp(max=self.clip)
        losses = -(probs * (probs / (1 - probs) + 1e-5).log()).sum(dim=1)
        return (pseudo.weights * losses).mean()
