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

    L = mean_i w_i · H(unknown_i, softmax(‖z_i^known‖, ‖z_i^unknown‖)).

    Paper: [LEAD](https://arxiv.org/abs/2403.03421).

    Example:
        >>> import torch
        >>> from sfda.testing import prepared
        >>> outputs = Outputs.of(torch.zeros(1, 2), torch.tensor([[1.0, 0.0, 0.0]]))
        >>> pseudo = PseudoLabels(torch.tensor([0]), torch.ones(1))
        >>> prepared(SubspaceLoss(), feature_dim=3)(outputs, pseudo)  # log(1 + 1/e)
        tensor(0.3133)
    """

    rows = "selected"

    def setup(self, task: Task) -> None:
        self.subspaces = task.memory("subspaces", Subspaces)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        lengths = self.subspaces.lengths(outputs.features)
        unknown = pseudo.unknown(outputs.num_classes).long()
        return selected_mean(F.cross_entropy(lengths, unknown, reduction="none"), pseudo.weights)
