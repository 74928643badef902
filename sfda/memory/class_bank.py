"""A feature bank that keeps its class counts and prototypes up to date."""

import torch
from torch import Tensor

from sfda._utils.errors import check_range
from sfda.component import Task
from sfda.memory.bank import FeatureBank, Written

# Sums are kept in fixed point: integers cancel exactly and add in any order, so they neither drift
# nor differ between ranks. These bounds let 2^23 rows add up within 64 bits.
UNIT, LARGEST = 2.0**24, 2.0**15


class ClassBank(FeatureBank):
    """Groups the bank's rows by their likeliest class, at a cost that only the batch decides.

    A row that is overwritten leaves its old class's totals and enters its new class's.

    Paper: [Tang et al., 2023](https://arxiv.org/abs/2308.01587).

    Args:
        min_confidence: τ. ``confident`` counts the rows whose probability is above it.
        unit_features: Scale each feature to unit length before it is averaged.

    Example:
        >>> from sfda.testing import prepared
        >>> from sfda import Outputs
        >>> bank = prepared(ClassBank())
        >>> bank.observe(Outputs.of(torch.tensor([[1.0, 0.0], [5.0, 0.0]])))
        >>> bank.confident.tolist(), bank.prototypes[0].tolist()
        ([1, 0], [3.0, 0.0])
    """

    members: Tensor  # (K,)
    confident: Tensor  # (K,): α in equation 5 of Tang et al. (2023)
    sums: Tensor  # (K, feature_dim), in fixed point

    def __init__(
        self,
        min_confidence: float = 0.8,
        capacity: int = 4096,
        written: Written = "before",
        refill: bool = False,
        unit_features: bool = False,
    ) -> None:
        super().__init__(capacity, written, refill, unit_features)
        self.min_confidence = check_range("min_confidence", min_confidence, 0, 1)

    def setup(self, task: Task) -> None:
        super().setup(task)
        for name, shape in {"members": (), "confident": (), "sums": (task.feature_dim,)}.items():
            self.register_buffer(name, torch.zeros(task.num_classes, *shape, dtype=torch.long))

    @property
    def prototypes(self) -> Tensor:
        """η in equation 7, shape (K, feature_dim): each class's mean; zeros if it has no member."""
        return self.sums / (UNIT * self.members.clamp(min=1)[:, None])

    def write(self, rows: Tensor, features: Tensor, probs: Tensor) -> None:
        self._count(rows, -1)
        super().write(rows, features, probs)
        self._count(rows, 1)

    def _count(self, rows: Tensor, sign: int) -> None:
        confidence, classes = self.probs[rows].max(dim=1)
        change = sign * self.filled[rows]
        fixed = (self.features[rows].clamp(-LARGEST, LARGEST) * UNIT).round().long()
        self.members.index_add_(0, classes, change)
        self.confident.index_add_(0, classes, change * (confidence > self.min_confidence))
        self.sums.index_add_(0, classes, change[:, None] * fixed)
