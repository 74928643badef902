"""Agreeing with the nearest neighbours in the feature bank (AaD, NRC, GLC, LEAD)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import InputError, check_range
from sfda.component import Task
from sfda.losses.base import Loss
from sfda.memory import FeatureBank
from sfda.memory.neighbours import nearest_others
from sfda.types import Outputs, PseudoLabels


class NeighbourLoss(Loss):
    """A term over 𝒩(i): the rows of the "bank" memory of ranks 2 to K + 1 by cosine with sample i.

    S_j is the bank's prediction for row j. Pseudo-labels and their weights are not read.

    Args:
        neighbours: K.
        late_neighbours: K in the second half of the run, if it differs.
    """

    def __init__(
        self, weight: float = 1.0, neighbours: int = 5, late_neighbours: int | None = None
    ) -> None:
        super().__init__(weight)
        self.neighbours, self.late_neighbours = _counts("neighbours", neighbours, late_neighbours)

    def setup(self, task: Task) -> None:
        self.bank = task.memory("bank", FeatureBank)
        if not self.bank.unit_features:
            raise InputError(f"{type(self).__name__} needs a bank with unit_features.")

    def nearest(self, outputs: Outputs) -> Tensor:
        """𝒩(i) as rows of the bank, shape (batch, K)."""
        return self.search(outputs.features, _now(outputs, self.neighbours, self.late_neighbours))

    def search(self, features: Tensor, count: int) -> Tensor:
        return nearest_others(features, self.bank.features, count, self.bank.filled)


class NeighbourAttractionLoss(NeighbourLoss):
    """AaD's attracting term: −mean_i Σ_{j∈𝒩(i)} S_j·p_i.

    Paper: [AaD](https://arxiv.org/abs/2205.04183).

    Example:
        >>> from sfda.testing import prepared
        >>> loss = prepared(NeighbourAttractionLoss(neighbours=1))
        >>> outputs = Outputs.of(torch.tensor([[50.0, 0.0], [50.0, 1.0], [0.0, 50.0]]))
        >>> loss.bank.observe(outputs)
        >>> loss(outputs, PseudoLabels(torch.zeros(3), torch.ones(3)))
        tensor(-0.6667)
    """

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        votes = self.bank.probs[self.nearest(outputs)].sum(dim=1)
        return -(votes * outputs.probs).sum(dim=1).mean()


class NeighbourCrossEntropyLoss(NeighbourLoss):
    """GLC's local consensus: the mean cross-entropy against the neighbours' mean S_j.

    L = mean_i H(mean_{j∈𝒩(i)} S_j, p_i).

    Paper: [GLC](https://arxiv.org/abs/2303.07110).

    Example:
        >>> from sfda.testing import prepared
        >>> loss = prepared(NeighbourCrossEntropyLoss(neighbours=1))
        >>> outputs = Outputs.of(torch.tensor([[50.0, 0.0], [50.0, 1.0], [0.0, 50.0]]))
        >>> loss.bank.observe(outputs)
        >>> loss(outputs, PseudoLabels(torch.zeros(3), torch.ones(3)))
        tensor(16.6667)
    """

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        votes = self.bank.probs[self.nearest(outputs)].sum(dim=1)
        return F.cross_entropy(outputs.logits, F.normalize(votes, p=1, dim=1))


class ReciprocalNeighbourLoss(NeighbourLoss):
    """NRC: agree with the neighbours, most with mutual ones, and with their neighbours ℳ(j).

    With A_ij = ``mutual_affinity`` if i ∈ ℳ(j), and a = ``affinity`` otherwise::

        −mean_i [ Σ_{j∈𝒩(i)} A_ij S_j·p_i + a Σ_{j∈𝒩(i)} Σ_{m∈ℳ(j)} S_m·p_i ]

    As in the authors' code, m = i is kept, and stands in for the paper's self-regularisation.

    Paper: [NRC](https://arxiv.org/abs/2110.04202).

    Args:
        second_neighbours: The size of ℳ(j).
        late_second_neighbours: That size in the second half of the run, if it differs.
        mutual_affinity: 1 is the paper's; the released VisDA script in effect uses 0.1.
        affinity: a.

    Example:
        >>> from sfda.testing import prepared
        >>> loss = prepared(ReciprocalNeighbourLoss(neighbours=1, second_neighbours=1))
        >>> outputs = Outputs.of(torch.tensor([[50.0, 0.0], [50.0, 1.0], [0.0, 50.0]]))
        >>> loss.bank.observe(outputs)
        >>> loss(outputs, PseudoLabels(torch.zeros(3), torch.ones(3)))
        tensor(-0.7333)
    """

    def __init__(
        self,
        weight: float = 1.0,
        neighbours: int = 5,
        late_neighbours: int | None = None,
        second_neighbours: int = 5,
        late_second_neighbours: int | None = None,
        mutual_affinity: float = 1.0,
        affinity: float = 0.1,
    ) -> None:
        super().__init__(weight, neighbours, late_neighbours)
        self.second_neighbours, self.late_second_neighbours = _counts(
            "second_neighbours", second_neighbours, late_second_neighbours
        )
        self.mutual_affinity = check_range("mutual_affinity", mutual_affinity)
        self.affinity = check_range("affinity", affinity)

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> Tensor:
        bank, first = self.bank, self.nearest(outputs)
        count = _now(outputs, self.second_neighbours, self.late_second_neighbours)
        second = self.search(bank.features[first], count)
        mutual = (second == bank.rows_of(outputs.ids)[:, None, None]).any(dim=2, keepdim=True)
        votes = torch.where(mutual, self.mutual_affinity, self.affinity) * bank.probs[first]
        votes += self.affinity * bank.probs[second].sum(dim=2) * bank.filled[first, None]
        return -(votes.sum(dim=1) * outputs.probs).sum(dim=1).mean()


def _counts(name: str, early: int, late: int | None) -> tuple[int, int | None]:
    if late is not None:
        check_range(f"late_{name}", late, 1, 1000)
    return int(check_range(name, early, 1, 1000)), late


def _now(outputs: Outputs, early: int, late: int | None) -> int:
    return late if late and outputs.progress > 0.5 else early
