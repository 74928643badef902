"""Copies of the network that the step runs beside the student."""

from copy import deepcopy

import torch

from sfda.component import Memory, Task
from sfda.errors import within
from sfda.models import SourceModel


class NetworkCopy(Memory):
    """A copy of the source model that gets no gradient."""

    network: SourceModel

    def setup(self, task: Task) -> None:
        self.network = deepcopy(task.model).requires_grad_(False)


class FrozenSource(NetworkCopy):
    """The source model, statistics included. Asked for as "source", it fills ``outputs.source``."""


class MeanTeacher(NetworkCopy):
    """A moving average of the student. Asked for as "teacher", it fills ``outputs.teacher``.

    Parameters are averaged after every batch. Norm statistics are the student's, since they are
    an average already, and the teacher runs in the student's norm mode.

    Args:
        momentum: The share of its own weights that the teacher keeps per batch.
    """

    def __init__(self, momentum: float = 0.999) -> None:
        super().__init__()
        self.momentum = within("momentum", momentum, 0, 1)

    def after_step(self, student: SourceModel) -> None:
        own, followed = list(self.network.parameters()), list(student.parameters())
        torch._foreach_lerp_(own, followed, 1 - self.momentum)  # type: ignore[arg-type]
        torch._foreach_copy_(_statistics(self.network), _statistics(student))


def _statistics(model: SourceModel) -> list[torch.Tensor]:
    return [buffer for buffer in model.buffers() if buffer.is_floating_point()]
