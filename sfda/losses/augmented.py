"""Any loss, on an augmented view."""

from dataclasses import replace

from torch import Tensor

from sfda._utils.errors import InputError
from sfda.data import Augmentation, RandAugment
from sfda.losses.base import Loss
from sfda.losses.cross_entropy import CrossEntropyLoss
from sfda.types import Outputs, PseudoLabels


class AugmentedLoss(Loss):
    """Give another loss the student's outputs for an augmented view, in place of the clean one's.

    L = loss(student(view(x)), pseudo-labels). Terms with equal views share one pass.

    Paper: [AdaContrast](https://arxiv.org/abs/2204.10377).

    Args:
        loss: A term without a view of its own; by default the cross-entropy.
        view: The augmentation; by default RandAugment.

    Example:
        >>> import torch
        >>> clean, strong = Outputs.of(torch.tensor([[9.0, 0.0]])), Outputs.of(torch.zeros(1, 2))
        >>> pseudo = PseudoLabels(torch.tensor([0]), torch.ones(1))
        >>> AugmentedLoss()(clean.with_views(augmented=strong), pseudo)
        tensor(0.6931)
    """

    trains_plain_view = False

    def __init__(
        self, weight: float = 1.0, loss: Loss | None = None, view: Augmentation | None = None
    ) -> None:
        super().__init__(weight)
        self.loss, self.view = loss or CrossEntropyLoss(), view or RandAugment()
        if self.loss.view is not None:
            raise InputError(f"{type(loss).__name__} has a view of its own: use it unwrapped.")
        self.rows, self.needs_known = self.loss.rows, self.loss.needs_known

    def is_due(self) -> bool:
        return self.loss.is_due()

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        augmented = replace(outputs.views["augmented"], views=outputs.views, images=outputs.images)
        return self.loss.weight * self.loss(augmented, pseudo)
