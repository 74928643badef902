"""Pseudo-labels from the entropy of a moving-average teacher."""

from torch import Tensor

from sfda._utils.errors import check_range
from sfda.component import Task
from sfda.memory import MeanTeacher
from sfda.pseudo_labelers.base import PseudoLabeler, label_by_score
from sfda.types import Outputs, PseudoLabels


class MeanTeacherLabeler(PseudoLabeler):
    """COMET's labeler: trust the teacher where it is sure or lost, and abstain in between.

    label = argmax p′ if Ĥ(p′) ≤ known_below, and unknown if Ĥ(p′) ≥ unknown_above.

    Paper: [COMET](https://arxiv.org/abs/2401.17728).

    Args:
        known_below: Up to this normalised entropy, the teacher's class is the label.
        unknown_above: From this entropy on, the label is unknown.

    Example:
        >>> import torch
        >>> teacher = Outputs.of(torch.tensor([[0.0, 9.0], [2.0, 0.0], [0.1, 0.0]]))
        >>> pseudo = MeanTeacherLabeler()(teacher.with_views(teacher=teacher))
        >>> pseudo.labels.tolist(), pseudo.weights.tolist()
        ([1, 0, 2], [1.0, 0.0, 1.0])
    """

    def __init__(self, known_below: float = 0.25, unknown_above: float = 0.75) -> None:
        super().__init__()
        self.known_below = check_range("known_below", known_below, 0, 1)
        self.unknown_above = check_range("unknown_above", unknown_above, known_below)

    def setup(self, task: Task) -> None:
        self.teacher = task.memory("teacher", MeanTeacher)

    def forward(self, outputs: Outputs) -> PseudoLabels:
        return self._label(outputs.teacher)

    def preselect(self, ids: Tensor, teacher: Outputs | None) -> Tensor:
        return self._label(teacher).selected

    def _label(self, teacher: Outputs | None) -> PseudoLabels:
        assert teacher is not None
        entropy = teacher.entropy
        known, unknown = entropy <= self.known_below, entropy >= self.unknown_above
        return label_by_score(teacher.logits.argmax(dim=1), known, unknown, teacher.num_classes)
