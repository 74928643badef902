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

    Args:
        network: The mean teacher, or the frozen source model.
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
