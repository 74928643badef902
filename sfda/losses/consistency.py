"""The weak view's labels as targets for a strong view."""

from functools import cached_property

import torch.nn.functional as F
from torch import Tensor

from sfda.data import Augmentation, RandAugment
from sfda.losses.base import Loss
from sfda.types import Outputs, PseudoLabels


class ConsistencyLoss(Loss):
    """Cross-entropy between the pseudo-labels and the predictions for an augmented view.

    Equations 2 and 4 of Tang et al. (2023). The mean is over the whole batch, so a batch with
    little weight makes a small step::

        L = mean_i weight_i · H(target_i, softmax(view's logits_i))

    Paper: [Tang et al., 2023](https://arxiv.org/abs/2308.01587).

    Args:
        view: The augmentation; by default RandAugment.
        strong: Set it to false for plain self-training, on the view that gave the labels.

    Example:
        >>> import torch
        >>> pseudo = PseudoLabels(torch.tensor([0, 1]), torch.tensor([1.0, 0.0]))
        >>> ConsistencyLoss(strong=False)(Outputs.of(torch.zeros(2, 2)), pseudo)
        tensor(0.3466)
    """

    rows = "selected"

    def __init__(
        self, weight: float = 1.0, view: Augmentation | None = None, strong: bool = True
    ) -> None:
        super().__init__(weight)
        self.view = (view or RandAugment()) if strong else None
        self.strong = strong

    @cached_property
    def trains_plain_view(self) -> bool:  # type: ignore[override]
        return not self.strong

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        trained = outputs.augmented if self.strong else outputs
        assert trained is not None
        targets = pseudo.distribution(outputs.num_classes).to(trained.logits)
        return (pseudo.weights * F.cross_entropy(trained.logits, targets, reduction="none")).mean()
