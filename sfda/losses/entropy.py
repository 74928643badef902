"""Entropy minimisation."""

import math

from torch import Tensor

from sfda.losses.base import Loss, selected_mean
from sfda.types import Outputs, PseudoLabels


class EntropyLoss(Loss):
    """The mean of −Σ_c p_c·log p_c over the samples labelled known (Tent, SHOT).

    Without a labeler, that is every sample.

    Paper: [Tent](https://arxiv.org/abs/2006.10726).

    Example:
        >>> import torch
        >>> pseudo = PseudoLabels(torch.tensor([0, 1]), torch.ones(2))
        >>> EntropyLoss()(Outputs.of(torch.zeros(2, 2)), pseudo)
        tensor(0.6931)
    """

    rows = "selected"
    needs_known = True

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        weights = pseudo.weights * pseudo.known(outputs.num_classes)
        return selected_mean(outputs.entropy, weights) * math.log(outputs.num_classes)
