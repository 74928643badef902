"""A fair sample of the stream, in bounded memory."""

import torch
from torch import Tensor

from sfda._utils.counting import Counting
from sfda._utils.errors import check_range
from sfda.component import Memory, Task
from sfda.types import Outputs

# Unless it is given, the capacity is this many rows per class, within these bounds.
ROWS_PER_CLASS, FEWEST_ROWS, MOST_ROWS = 8, 2048, 4096


class Reservoir(Memory, Counting):
    """The embeddings and logits of a uniform sample of the stream (Vitter's algorithm R).

    A ring of the latest samples would forget every class but the last of a sorted stream.

    Args:
        capacity: The rows that it holds. By default 8 per class, and from 2048 to 4096.
        horizon: In capacities, the stream's length beyond which old rows fade instead of keeping
            their fair share.
    """

    counters = ("seen", "written")

    embeddings: Tensor  # (rows, embedding_dim), of which the first `size` are in use
    logits: Tensor  # (rows, K)
    stamps: Tensor  # (rows,): the count of `written` with which each was filled

    def __init__(self, capacity: int | None = None, horizon: float = 8.0) -> None:
        super().__init__()
        self.capacity = (
            None if capacity is None else int(check_range("capacity", capacity, 1, 2**14))
        )
        self.horizon = check_range("horizon", horizon, 1)
        self.seen = self.written = 0

    def setup(self, task: Task) -> None:
        rows = self.capacity or min(max(ROWS_PER_CLASS * task.num_classes, FEWEST_ROWS), MOST_ROWS)
        self.register_buffer("embeddings", torch.zeros(rows, task.model.embedding_dim))
        self.register_buffer("logits", torch.zeros(rows, task.num_classes))
        self.register_buffer("stamps", torch.zeros(rows, dtype=torch.long))

    @property
    def size(self) -> int:
        return min(self.seen, len(self.logits))

    def observe(self, outputs: Outputs) -> None:
        rows, takers = len(self.logits), {}
        for sample, draw in enumerate(outputs.rng.uniform("reservoir")[:, 0].tolist()):
            self.seen += 1
            candidates = min(self.seen, self.horizon * rows)
            row = self.seen - 1 if self.seen <= rows else int(draw * candidates)
            if row < rows:
                takers[row] = sample
        self.written += len(takers)
        places = torch.tensor([list(takers), list(takers.values())], dtype=torch.long)
        taken, samples = places.to(self.logits.device, non_blocking=True)
        self.embeddings[taken] = outputs.embeddings[samples]
        self.logits[taken] = outputs.logits[samples]
        self.stamps.index_fill_(0, taken, self.written)

    def latest(self, count: int) -> Tensor:
        """Index the ``count`` newest rows. They cover the latest ``count`` writes."""
        return self.stamps.argsort(descending=True, stable=True)[: min(count, self.size)]
