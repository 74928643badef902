"""The predictions of label propagation, as labels to train on."""

import torch
from torch import Tensor

from sfda._utils.errors import check_range
from sfda._utils.randomness import SampleRng
from sfda.component import Task
from sfda.predictors import PropagationPredictor
from sfda.pseudo_labelers.base import PseudoLabeler
from sfda.types import NO_LABEL, Outputs, PseudoLabels


class PropagatedLabeler(PseudoLabeler):
    """Label as ``auto`` predicts, unknown included, and abstain just above its threshold.

    In an offline method the labels come from the frozen source model, so training cannot confirm
    its own errors. The graph is complete after the first epoch, so an image keeps the label that it
    gets next.

    Ancestor: [Iscen et al., 2019](https://arxiv.org/abs/1904.04717).

    Args:
        margin: Abstain where the unknown score is above the threshold by less than this.

    Example:
        >>> import torch
        >>> from sfda.testing import prepared
        >>> prepared(PropagatedLabeler())(Outputs.of(torch.tensor([[0.0, 5.0]]))).labels.tolist()
        [1]
    """

    learns_from_labels = True

    labels: Tensor  # (num_samples,), NO_LABEL until an image's is final
    weights: Tensor

    def __init__(self, margin: float = 0.03) -> None:
        super().__init__()
        self.margin, self.teacher = check_range("margin", margin, 0, 1), PropagationPredictor()

    def setup(self, task: Task) -> None:
        count = (task.num_samples or 0) if task.offline else 0
        self.register_buffer("labels", torch.full((count,), NO_LABEL))
        self.register_buffer("weights", torch.zeros(count))

    def learn(self, outputs: Outputs, labels: Tensor) -> None:
        self.labels.fill_(NO_LABEL)  # The graph changes.

    def remembers(self, rng: SampleRng) -> bool:
        return self._is_final(rng) and bool((self.labels[rng.ids] != NO_LABEL).all())

    def forward(self, outputs: Outputs) -> PseudoLabels:
        if self.remembers(outputs.rng):
            return PseudoLabels(self.labels[outputs.ids], self.weights[outputs.ids])
        labels, _, score = self.teacher(outputs)
        is_close = (labels == outputs.num_classes) & (score < self.teacher.threshold + self.margin)
        weights = (~is_close | bool(self.teacher.unknown_share)).float()
        if self._is_final(outputs.rng):
            self.labels[outputs.ids], self.weights[outputs.ids] = labels, weights
        return PseudoLabels(labels, weights)

    def _is_final(self, rng: SampleRng) -> bool:
        return bool(rng.epoch and len(self.labels))
