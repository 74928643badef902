"""ROID's consistency between two views."""

from torch import Tensor

from sfda.data.augmentation import Augmentation, JitterAndWarp
from sfda.losses.base import Loss
from sfda.types import Outputs, PseudoLabels


class SymmetricConsistencyLoss(Loss):
    """The symmetric cross-entropy between the plain view's p and the augmented view's p′.

    Neither side is detached. With the pseudo-labels' weights w, the mean over the whole batch of::

        −w · ½ Σ_c (p_c · log p′_c + p′_c · log p_c)

    Paper: [ROID](https://arxiv.org/abs/2306.00650).

    Args:
        view: The augmentation; by default ROID's, drawn for each image instead of each batch.

    Example:
        >>> import torch
        >>> outputs = Outputs.of(torch.zeros(1, 2))
        >>> pseudo = PseudoLabels(torch.tensor([0]), torch.ones(1))
        >>> SymmetricConsistencyLoss()(outputs.with_views(augmented=outputs), pseudo)
        tensor(0.6931)
    """

    rows = "selected"
    views_selected_alone = True

    def __init__(self, weight: float = 1.0, view: Augmentation | None = None) -> None:
        super().__init__(weight)
        self.view = view or JitterAndWarp(shift=1 / 16, blur=0, noise=0, padding="reflection")

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        assert outputs.augmented is not None
        plain, augmented = (view.logits.log_softmax(dim=1) for view in (outputs, outputs.augmented))
        losses = -(plain.exp() * augmented + augmented.exp() * plain).sum(dim=1) / 2
        return (pseudo.weights * losses).mean()
