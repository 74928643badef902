"""How many samples a labeler selects, and how often it is right."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from sfda.types import NO_LABEL, PseudoLabels


class PseudoLabelScores(Metric):
    """Quantity, quality, and the share of errors on known samples that say unknown.

    Example:
        >>> pseudo = PseudoLabels(torch.tensor([0, 2, 1, 1]), torch.tensor([1, 1, 0, 0]))
        >>> scores = PseudoLabelScores(2)(pseudo, torch.tensor([0, 1, 1, 1]))
        >>> {name: score.item() for name, score in scores.items()}
        {'quantity': 0.5, 'quality': 0.5, 'errors_to_unknown': 1.0}
    """

    is_differentiable = False
    full_state_update = False

    hits: Tensor  # The numerator of each score,
    tries: Tensor  # and its denominator.

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        for name in ("hits", "tries"):
            self.add_state(name, torch.zeros(3, dtype=torch.long), "sum", persistent=True)

    def update(self, pseudo: PseudoLabels, target: Tensor | None = None) -> None:
        unknown, selected = self.num_classes, pseudo.selected
        target = torch.full_like(pseudo.labels, NO_LABEL) if target is None else target
        judged = selected & (target > NO_LABEL)
        right = judged & (pseudo.labels == target.clamp(max=unknown))
        missed = judged & ~right & (target < unknown)
        self.hits += torch.stack([selected, right, missed & (pseudo.labels == unknown)]).sum(dim=1)
        self.tries += torch.stack([torch.ones_like(selected), judged, missed]).sum(dim=1)

    def compute(self) -> Any:
        names = ("quantity", "quality", "errors_to_unknown")
        return dict(zip(names, self.hits / self.tries, strict=True))


class PseudoLabelQuantity(PseudoLabelScores):
    """The share of samples that are selected."""

    def compute(self) -> Tensor:
        return super().compute()["quantity"]


class PseudoLabelQuality(PseudoLabelScores):
    """The share of selected samples whose label is right."""

    def compute(self) -> Tensor:
        return super().compute()["quality"]
