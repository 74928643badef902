"""AdaContrast's pseudo-labels."""

import torch

from sfda._utils.errors import check_range
from sfda.component import Task
from sfda.memory.bank import FeatureBank
from sfda.memory.teacher_bank import TeacherBank
from sfda.pseudo_labelers.base import PseudoLabeler
from sfda.types import Outputs, PseudoLabels


class NeighbourLabeler(PseudoLabeler):
    """Label by a soft vote of the nearest rows in the teacher's bank. It selects every sample.

    label = argmax Σ_j p′_j, over the k rows j with the largest cos(f, f′_j).

    Paper: [AdaContrast](https://arxiv.org/abs/2204.10377).

    Args:
        neighbours: k.
        warm_up: Until the bank holds this many rows, or is full, the label is the student's class.

    Example:
        >>> from sfda.testing import prepared
        >>> labeler = prepared(NeighbourLabeler(neighbours=1, warm_up=1))
        >>> labeler.bank.write(torch.tensor([0]), torch.eye(2)[:1], torch.tensor([[0.1, 0.9]]))
        >>> labeler(Outputs.of(torch.tensor([[2.0, 0.0]]))).labels.tolist()
        [1]
    """

    def __init__(self, neighbours: int = 10, warm_up: int = 1024) -> None:
        super().__init__()
        self.neighbours = int(check_range("neighbours", neighbours, 1))
        self.warm_up = int(check_range("warm_up", warm_up, neighbours))

    def setup(self, task: Task) -> None:
        self.bank = task.memory("teacher_bank", FeatureBank, TeacherBank)

    def forward(self, outputs: Outputs) -> PseudoLabels:
        bank, probs = self.bank, outputs.probs
        if bank.filled.sum() >= min(self.warm_up, len(bank.filled)):
            similarities = (outputs.features @ bank.features.T).where(bank.filled, -torch.inf)
            nearest = similarities.topk(min(self.neighbours, len(bank.filled))).indices
            probs = bank.probs[nearest].mean(dim=1)
        return PseudoLabels(probs.argmax(dim=1), torch.ones_like(outputs.ids))
