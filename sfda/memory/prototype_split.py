"""OWTTT's boundary between known and unknown images, and its prototypes of unknown ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import check_range
from sfda.component import Memory, Task
from sfda.models import SourceModel
from sfda.types import Outputs

GRID = 100


class PrototypeSplit(Memory):
    """Splits images by their distance to the source prototypes. This uses source information.

    An image's score is 1 − max_c cos(f, μ_c), at most 1. The boundary is Otsu's threshold over the
    latest scores, the current batch's included. A score above it is rejected.

    Paper: [OWTTT](https://arxiv.org/abs/2308.09942).

    Args:
        window: How many scores are kept.

    Example:
        >>> from sfda.testing import prepared
        >>> split, features = prepared(PrototypeSplit()), torch.tensor([[9.0, 1.0], [1.0, 1.0]])
        >>> split.observe(Outputs.of(features))
        >>> split.rejects(features).tolist()
        [False, True]
    """

    uses_source = True

    prototypes: Tensor  # (K, feature_dim), of unit length
    recent: Tensor  # (window,): the latest scores, after a -1 for each that is still missing
    boundary: Tensor

    def __init__(self, window: int = 512) -> None:
        super().__init__()
        self.window = int(check_range("window", window, 2, 2**16))

    def setup(self, task: Task) -> None:
        assert task.source_prototypes is not None
        self.register_buffer("prototypes", F.normalize(task.source_prototypes, dim=1))
        self.register_buffer("recent", -torch.ones(self.window))
        self.register_buffer("boundary", torch.ones(()))

    def observe(self, outputs: Outputs) -> None:
        self.recent.copy_(torch.cat([self.recent, self.scores(outputs.features)])[-self.window :])
        self.boundary.copy_(otsu_threshold(self.recent[self.recent >= 0], otherwise=1))

    def cosines(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=1) @ self.prototypes.T

    def scores(self, features: Tensor) -> Tensor:
        return (1 - self.cosines(features).amax(dim=1)).clamp(0, 1)

    def rejects(self, features: Tensor) -> Tensor:
        return self.scores(features) > self.boundary

    def forget_images(self) -> str | None:
        self.recent.fill_(-1)
        return None  # Frozen predictions read the boundary alone, so nothing is lost.


class UnknownPrototypes(Memory):
    """A queue of the unit features of rejected images that are unlike every prototype so far.

    After a batch's update, its rejected images are taken from the highest score down. One enters if
    d = 1 − its largest cosine to any prototype, known or queued, is above Otsu's threshold over the
    d that those images had before the batch.

    Paper: [OWTTT](https://arxiv.org/abs/2308.09942).

    Args:
        capacity: The length of the queue. The oldest prototype leaves first.

    Example:
        >>> from sfda.testing import prepared
        >>> memory = prepared(UnknownPrototypes())
        >>> outputs = Outputs.of(torch.tensor([[1.0, 0.0], [-1.0, 0.0], [-2.0, 0.0]]))
        >>> memory.split.observe(outputs), memory.observe(outputs), memory.after_step(None)
        (None, None, None)
        >>> memory.queued.tolist()
        [[-1.0, 0.0]]
    """

    queue: Tensor  # (capacity, feature_dim): the newest last, after rows of zeros

    def __init__(self, capacity: int = 100) -> None:
        super().__init__()
        self.capacity = int(check_range("capacity", capacity, 1, 2**16))
        self._waiting = torch.empty(0)  # Never outlives a step.

    def setup(self, task: Task) -> None:
        self.split = task.memory("prototype_split", PrototypeSplit)
        self.register_buffer("queue", torch.zeros(self.capacity, task.feature_dim))

    @property
    def queued(self) -> Tensor:
        return self.queue[self.queue.any(dim=1)]

    def observe(self, outputs: Outputs) -> None:
        rejected = F.normalize(outputs.features[self.split.rejects(outputs.features)], dim=1)
        self._waiting = rejected[self.split.cosines(rejected).amax(dim=1).argsort(stable=True)]

    def after_step(self, student: SourceModel) -> None:
        rejected, self._waiting = self._waiting, torch.empty(0)
        least = otsu_threshold(self._distances(rejected), otherwise=1 / GRID)
        for feature in rejected.unsqueeze(1):
            if self._distances(feature) > least:
                self.queue.copy_(torch.cat([self.queue[1:], feature]))

    def forget_images(self) -> str | None:
        self.queue.zero_()
        return "the prototypes of unknown images"

    def _distances(self, unit: Tensor) -> Tensor:
        return 1 - (unit @ torch.cat([self.split.prototypes, self.queued]).T).amax(dim=1)


def otsu_threshold(values: Tensor, otherwise: float) -> Tensor:
    """The lowest of 0, 0.01, ..., 0.99 that leaves the least variance within its two sides.

    It is ``otherwise`` if none of them has values on both sides.

    >>> otsu_threshold(torch.tensor([0.105, 0.205, 0.8]), otherwise=1)
    tensor(0.2100)
    """
    cuts = torch.arange(GRID, device=values.device) / GRID
    above = (values > cuts[:, None]).double()
    counts, centred = above.sum(dim=1), values.double() - values.double().mean()
    pairs = counts * (len(values) - counts)
    between = (above * centred).sum(dim=1) ** 2 / pairs  # The variance between the two sides.
    return cuts[between.where(pairs > 0, -1).argmax()].where(pairs.any(), otherwise)
