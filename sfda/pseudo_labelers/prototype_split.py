"""OWTTT's pseudo-labels."""

from sfda.component import Task
from sfda.memory.prototype_split import PrototypeSplit
from sfda.pseudo_labelers.base import PseudoLabeler
from sfda.types import Outputs, PseudoLabels


class PrototypeSplitLabeler(PseudoLabeler):
    """Label with the nearest source prototype, and abstain on the images that are rejected.

    label = argmax_c cos(f, μ_c), and weight = [1 − max_c cos(f, μ_c) ≤ the memory's boundary].

    Paper: [OWTTT](https://arxiv.org/abs/2308.09942).

    Example:
        >>> import torch
        >>> from sfda.testing import prepared
        >>> labeler = prepared(PrototypeSplitLabeler())
        >>> outputs = Outputs.of(torch.tensor([[1.0, 9.0], [1.0, 1.0]]))
        >>> labeler.split.observe(outputs)
        >>> labeler(outputs).weights.tolist()
        [1.0, 0.0]
    """

    def setup(self, task: Task) -> None:
        self.split = task.memory("prototype_split", PrototypeSplit)

    def forward(self, outputs: Outputs) -> PseudoLabels:
        classes = self.split.cosines(outputs.features).argmax(dim=1)
        return PseudoLabels(classes, (~self.split.rejects(outputs.features)).float())
