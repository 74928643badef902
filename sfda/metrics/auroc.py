"""How well the unknown score ranks, whatever the threshold."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_auroc
from torchmetrics.utilities import dim_zero_cat

from sfda.types import NO_LABEL


class UnknownAUROC(Metric):
    """The chance that an unknown sample scores above a known one; NaN without both kinds.

    It is exact, so it keeps one score per sample.

    Example:
        >>> UnknownAUROC(2)(torch.tensor([0.1, 0.6, 0.5, 0.9]), torch.tensor([0, 1, 2, 2]))
        tensor(0.7500)
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    scores: list[Tensor]
    targets: list[Tensor]

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self.add_state("scores", [], dist_reduce_fx="cat")
        self.add_state("targets", [], dist_reduce_fx="cat")

    def update(self, unknown_score: Tensor, target: Tensor) -> None:
        self.scores.append(unknown_score)
        self.targets.append(target)

    def compute(self) -> Tensor:
        scores, targets = dim_zero_cat(self.scores), dim_zero_cat(self.targets)
        labelled = targets > NO_LABEL
        unknown = targets[labelled] >= self.num_classes
        if unknown.all() or not unknown.any():
            return scores.new_tensor(torch.nan)
        return binary_auroc(scores[labelled].nan_to_num(1), unknown.long())
