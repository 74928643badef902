"""GMM-COMET's consistency terms."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import InputError
from sfda.component import Memory, Task
from sfda.losses.base import Loss
from sfda.memory import FrozenSource, MeanTeacher
from sfda.types import Outputs, PseudoLabels

NETWORKS: dict[str, type[Memory]] = {"teacher": MeanTeacher, "source": FrozenSource}


class FeatureMatchingLoss(Loss):
    """The mean squared difference between the student's features and another network's.

    L = mean_i ‖f_i − f′_i‖² / feature_dim.

    Paper: [GMM-COMET](https://arxiv.org/abs/2601.11161).

    Args:
        network: The mean teacher, or the frozen source model.

    Example:
        >>> import torch
        >>> student, teacher = Outputs.of(torch.zeros(1, 2)), Outputs.of(torch.full((1, 2), 3.0))
        >>> pseudo = PseudoLabels(torch.tensor([0]), torch.ones(1))
        >>> FeatureMatchingLoss()(student.with_views(teacher=teacher), pseudo)
        tensor(9.)
    """

    def __init__(
        self, weight: float = 1.0, network: Literal["teacher", "source"] = "teacher"
    ) -> None:
        super().__init__(weight)
        if network not in NETWORKS:
            raise InputError(f"network must be teacher or source, got {network!r}.")
        self.network = network

    def setup(self, task: Task) -> None:
        self.copy = task.memory(self.network, NETWORKS[self.network])

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        return F.mse_loss(outputs.features, getattr(outputs, self.network).features)
