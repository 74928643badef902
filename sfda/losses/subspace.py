"""LEAD's pressure on the feature space."""

import torch.nn.functional as F
from torch import Tensor

from sfda.component import Task
from sfda.losses.base import Loss, selected_mean
from sfda.memory import Subspaces
from sfda.types import Outputs, PseudoLabels


class SubspaceLoss(Loss):
    """Move known samples into the span of the classifier's weights, and unknown ones out of it.

    The lengths of a unit feature's two parts are the logits of a cross-entropy, whose target is
    whether the pseudo-label is unknown.
    """

    rows = "selected"

    def setup(self, task: Task) -> None:
        self.subspaces = task.memory("subspaces", Subspaces)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        lengths = self.subspaces.lengths(outputs.features)
        unknown = pseudo.unknown(outputs.num_classes).long()
        return selected_mean(F.cross_entropy(lengths, unknown, reduction="none"), pseudo.weights)
