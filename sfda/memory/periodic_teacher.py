"""RoTTA's teacher."""

import torch

from sfda._utils.errors import check_range
from sfda.memory.networks import NetworkCopy
from sfda.models import SourceModel
from sfda.types import Outputs


class PeriodicTeacher(NetworkCopy):
    """A mean teacher that moves once in so many images, and keeps norm statistics of its own.

    θ′ ← momentum·θ′ + (1 − momentum)·θ, after each batch that holds a ``period``-th image.

    Paper: [RoTTA](https://arxiv.org/abs/2303.13899).

    Args:
        momentum: The share of its own weights that the teacher keeps per update.
        period: The number of images between updates; 1 updates after every batch.

    Example:
        >>> teacher = PeriodicTeacher(period=4)
        >>> teacher.observe(Outputs.of(torch.zeros(3, 2)))
        >>> teacher.due
        False
    """

    def __init__(self, momentum: float = 0.999, period: int = 1) -> None:
        super().__init__()
        self.momentum = check_range("momentum", momentum, 0, 1)
        self.period = int(check_range("period", period, 1))
        self.due = False  # Whether the current batch ends a period.

    def observe(self, outputs: Outputs) -> None:
        self.due = bool(((outputs.rng.ids + 1) % self.period == 0).any())

    def after_step(self, student: SourceModel) -> None:
        if self.due:
            own, followed = list(self.network.parameters()), list(student.parameters())
            torch._foreach_lerp_(own, followed, 1 - self.momentum)  # type: ignore[arg-type]
