"""The latest feature and prediction of each sample."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import check_choice, check_range
from sfda.component import Memory, Task
from sfda.models import SourceModel
from sfda.types import Outputs

Written = Literal["before", "after"]


class FeatureBank(Memory):
    """The student's features and probabilities, overwritten batch by batch, without gradient.

    Offline there is one row per sample id, and a frozen pass fills them all before the first
    epoch. Otherwise the rows are a ring of the latest samples, and ``filled`` masks those in use.

    Paper: [NRC](https://arxiv.org/abs/2110.04202).

    Args:
        capacity: The rows of the ring. An offline bank holds every sample.
        written: Whether a batch enters before or after the weightings and losses read the bank.
        refill: Offline, repeat the frozen pass ahead of every epoch.
        unit_features: Scale each feature to unit length.

    Example:
        >>> from sfda.testing import prepared
        >>> bank = prepared(FeatureBank(capacity=2))
        >>> bank.observe(Outputs.of(torch.tensor([[0.0, 4.0]])))
        >>> bank.features.tolist(), bank.filled.tolist()
        ([[0.0, 1.0], [0.0, 0.0]], [True, False])
    """

    features: Tensor  # (rows, feature_dim)
    probs: Tensor  # (rows, K)
    filled: Tensor  # (rows,)

    def __init__(
        self,
        capacity: int = 4096,
        written: Written = "before",
        refill: bool = False,
        unit_features: bool = True,
    ) -> None:
        super().__init__()
        check_choice("written", written, Written)
        self.capacity = int(check_range("capacity", capacity, 1, 2**24))
        self.written, self.refill, self.unit_features = written, refill, unit_features
        self._waiting: Outputs | None = None  # Never outlives a step.

    def setup(self, task: Task) -> None:
        rows = self.capacity
        if task.offline and task.num_samples:
            rows, self.surveys = task.num_samples, "every_epoch" if self.refill else "once"
        self.register_buffer("features", torch.zeros(rows, task.feature_dim))
        self.register_buffer("probs", torch.zeros(rows, task.num_classes))
        self.register_buffer("filled", torch.zeros(rows, dtype=torch.bool))

    def survey(self, outputs: Outputs) -> None:
        self._enter(outputs)

    def observe(self, outputs: Outputs) -> None:
        if self.written == "before":
            self._enter(outputs)
        else:
            self._waiting = outputs

    def after_step(self, student: SourceModel) -> None:
        if self._waiting is not None:
            self._enter(self._waiting)
            self._waiting = None

    def forget_images(self) -> str | None:
        for buffer in self.buffers():
            buffer.zero_()
        return "the feature bank"

    def rows_of(self, ids: Tensor) -> Tensor:
        """Where these samples are, or will be, stored."""
        return ids % len(self.filled)

    def as_stored(self, features: Tensor) -> Tensor:
        """Scale features as the bank's own are."""
        return F.normalize(features, dim=1) if self.unit_features else features

    def write(self, rows: Tensor, features: Tensor, probs: Tensor) -> None:
        """Overwrite distinct ``rows``. Every change passes through here."""
        self.features.index_copy_(0, rows, features)
        self.probs.index_copy_(0, rows, probs)
        self.filled.index_fill_(0, rows, True)

    def _enter(self, outputs: Outputs) -> None:
        features = self.as_stored(outputs.features)
        latest = slice(-len(self.filled), None)  # A batch may be longer than the ring.
        self.write(self.rows_of(outputs.ids[latest]), features[latest], outputs.probs[latest])
