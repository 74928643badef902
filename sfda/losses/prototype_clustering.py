"""OWTTT's self-training term."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import positive
from sfda.component import Task
from sfda.losses.base import Loss, selected_mean
from sfda.memory.prototype_split import UnknownPrototypes
from sfda.types import Outputs, PseudoLabels


class PrototypeClusteringLoss(Loss):
    """Pull the surer half of each side of OWTTT's split towards its nearest prototype.

    It reads the split, and no pseudo-label. With z_c = cos(f, μ_c) / τ for the source prototypes,
    and u the same for the nearest unknown prototype::

        L = ½ mean_accepted −log softmax(z)_argmax + ½ mean_rejected −log softmax(z, u)_u

    Of each side, only the half furthest from the boundary counts. The second term is 0 while there
    is no unknown prototype.

    Paper: [OWTTT](https://arxiv.org/abs/2308.09942).

    Args:
        temperature: τ.

    Example:
        >>> from sfda.testing import prepared
        >>> pseudo = PseudoLabels(torch.zeros(1), torch.zeros(1))
        >>> prepared(PrototypeClusteringLoss())(Outputs.of(torch.ones(1, 2)), pseudo)
        tensor(0.3466)
    """

    def __init__(self, weight: float = 1.0, temperature: float = 0.1) -> None:
        super().__init__(weight)
        self.temperature = positive("temperature", temperature)

    def setup(self, task: Task) -> None:
        self.unknown = task.memory("unknown_prototypes", UnknownPrototypes)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        split, features = self.unknown.split, outputs.features
        scores, rejected = split.scores(features.detach()), split.rejects(features.detach())
        logits = split.cosines(features) / self.temperature
        losses = -logits.log_softmax(dim=1).amax(dim=1)
        total = selected_mean(losses, _lower_half(scores, ~rejected))
        if len(queued := self.unknown.queued):
            nearest = (F.normalize(features, dim=1) @ queued.T).amax(dim=1, keepdim=True)
            logits = torch.cat([logits, nearest / self.temperature], dim=1)
            losses = -logits.log_softmax(dim=1)[:, -1]
            total = total + selected_mean(losses, _lower_half(-scores, rejected))
        return total / 2


def _lower_half(values: Tensor, among: Tensor) -> Tensor:
    return among & (values <= values.where(among, torch.nan).nanmedian())
