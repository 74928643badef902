"""A feature bank that the teacher fills."""

from sfda.component import Task
from sfda.memory.bank import FeatureBank, Written
from sfda.memory.networks import MeanTeacher
from sfda.types import Outputs


class TeacherBank(FeatureBank):
    """The mean teacher's features f′ and probabilities p′, which drift less than the student's.

    Paper: [AdaContrast](https://arxiv.org/abs/2204.10377).

    Example:
        >>> import torch
        >>> from sfda.testing import prepared
        >>> student, teacher = (Outputs.of(row[None]) for row in torch.eye(2))
        >>> bank = prepared(TeacherBank(capacity=1, written="before"))
        >>> bank.observe(student.with_views(teacher=teacher))
        >>> bank.features.tolist()
        [[0.0, 1.0]]
    """

    def __init__(self, capacity: int = 16384, written: Written = "after") -> None:
        super().__init__(capacity, written)

    def setup(self, task: Task) -> None:
        super().setup(task)
        self.teacher = task.memory("teacher", MeanTeacher)

    def observe(self, outputs: Outputs) -> None:
        super().observe(outputs.views["teacher"])
