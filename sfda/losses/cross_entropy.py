"""Cross-entropy against the pseudo-labels."""

import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import check_range
from sfda.losses.base import Loss, selected_mean
from sfda.types import Outputs, PseudoLabels


class CrossEntropyLoss(Loss):
    """The mean over the selected samples. The target of an unknown one is uniform.

    L = mean_i w_i · H(target_i, p_i), over the samples with a weight w_i above 0.

    Paper: [the pseudo-labeling study](https://arxiv.org/abs/2504.11992).

    Args:
        label_smoothing: The share of each target that is spread over all classes.

    Example:
        >>> import torch
        >>> pseudo = PseudoLabels(torch.tensor([0, 1]), torch.tensor([1.0, 0.0]))
        >>> CrossEntropyLoss()(Outputs.of(torch.zeros(2, 2)), pseudo)
        tensor(0.6931)
    """

    rows = "selected"

    def __init__(self, weight: float = 1.0, label_smoothing: float = 0.0) -> None:
        super().__init__(weight)
        self.label_smoothing = check_range("label_smoothing", label_smoothing, 0, 1)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        targets = pseudo.distribution(outputs.num_classes).to(outputs.logits)
        losses = F.cross_entropy(
            outputs.logits, targets, reduction="none", label_smoothing=self.label_smoothing
        )
        return selected_mean(losses, pseudo.weights)
