"""Predictions by the teacher."""

from sfda.component import Task
from sfda.memory import MeanTeacher, NetworkCopy
from sfda.predictors.entropy import EntropyPredictor
from sfda.types import Outputs, Prediction


class TeacherPredictor(EntropyPredictor):
    """Answer with the teacher's probabilities p′. The model folder then holds the teacher too.

    label = argmax p′, and the unknown score is H(p′) / log K.

    Paper: [RoTTA](https://arxiv.org/abs/2303.13899).

    Example:
        >>> import torch
        >>> student, teacher = (Outputs.of(row[None]) for row in 9 * torch.eye(2))
        >>> TeacherPredictor()(student.with_views(teacher=teacher)).labels.tolist()
        [1]
    """

    def setup(self, task: Task) -> None:
        self.teacher = task.memory("teacher", NetworkCopy, MeanTeacher)

    def forward(self, outputs: Outputs) -> Prediction:
        return super().forward(outputs.views["teacher"])
