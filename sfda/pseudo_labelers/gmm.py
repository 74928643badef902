"""Pseudo-labels from a Gaussian mixture over the target's features."""

from sfda.component import Task
from sfda.memory import GaussianMixture
from sfda.pseudo_labelers.base import PseudoLabeler, label_by_score
from sfda.types import Outputs, PseudoLabels


class GMMLabeler(PseudoLabeler):
    """GMM's labeler: the mixture's class where its entropy is low, and unknown where it is high.

    The bounds, and the rest of the settings, are those of the "mixture" memory.

    label = argmax_c p(c | r) if Ĥ(p(· | r)) < low, and unknown if it is above high.

    Paper: [GMM](https://arxiv.org/abs/2407.14208).

    Example:
        >>> import torch
        >>> from sfda.testing import prepared
        >>> outputs = Outputs.of(torch.tensor([[0.0, 9.0], [0.1, 0.0]]))
        >>> prepared(GMMLabeler())(outputs).labels.tolist()  # The classifier stands in at first.
        [1, 2]
    """

    def setup(self, task: Task) -> None:
        self.mixture = task.memory("mixture", GaussianMixture)

    def forward(self, outputs: Outputs) -> PseudoLabels:
        classes, score = self.mixture.posterior(outputs)
        # A small batch can put `low` above `high`; a score between them is then no evidence.
        low, high = self.mixture.low, self.mixture.high
        known, unknown = score < low.minimum(high), score > high.maximum(low)
        return label_by_score(classes, known, unknown, outputs.num_classes)
