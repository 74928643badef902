"""COMET's entropy term."""

from torch import Tensor

from sfda.losses.base import Loss, selected_mean
from sfda.types import Outputs, PseudoLabels


class EntropySeparationLoss(Loss):
    """Mean normalised entropy of the known samples, minus that of the unknown ones.

    L = mean_known w_i·Ĥ_i − mean_unknown w_i·Ĥ_i, with Ĥ = H(p) / log K.

    Paper: [COMET](https://arxiv.org/abs/2401.17728).

    Example:
        >>> import torch
        >>> outputs = Outputs.of(torch.tensor([[50.0, 0.0], [0.0, 0.0]]))
        >>> EntropySeparationLoss()(outputs, PseudoLabels(torch.tensor([0, 2]), torch.ones(2)))
        tensor(-1.)
    """

    rows = "selected"

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        entropy, num_classes = outputs.entropy, outputs.num_classes
        known = selected_mean(entropy, pseudo.weights * pseudo.known(num_classes))
        return known - selected_mean(entropy, pseudo.weights * pseudo.unknown(num_classes))
