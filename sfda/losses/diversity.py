"""A pull towards predicting every class equally often."""

import math

from torch import Tensor

from sfda.losses.base import Loss
from sfda.types import Outputs, PseudoLabels


class DiversityLoss(Loss):
    """KL(p̄ ‖ uniform) = Σ_k p̄_k·log p̄_k + log K, where p̄ is the batch's mean probability.

    It reads every sample and no label. It assumes that the classes are about equally frequent.

    Paper: [SHOT](https://arxiv.org/abs/2002.08546).

    Example:
        >>> import torch
        >>> collapsed = Outputs.of(torch.tensor([[50.0, 0.0], [50.0, 0.0]]))
        >>> DiversityLoss()(collapsed, PseudoLabels(torch.zeros(2), torch.zeros(2)))
        tensor(0.6931)
    """

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        log_mean = outputs.logits.log_softmax(dim=1).logsumexp(dim=0) - math.log(len(outputs.ids))
        return (log_mean.exp() * log_mean).sum() + math.log(outputs.num_classes)
