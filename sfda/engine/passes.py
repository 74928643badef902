"""Running networks over one batch."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sfda._utils.randomness import SampleRng
from sfda._utils.ranks import Ranks
from sfda.data.augmentation import Augmentation
from sfda.engine.folding import folded
from sfda.models import Preprocessing, SourceModel
from sfda.models.norm import BatchNorm, Moments, Normalization
from sfda.models.preprocessing import to_unit_range
from sfda.types import Activations, Batch, Outputs

# On a CPU, this many pixels at a time keep a network's activations in the cache.
CHUNK_PIXELS = 8 * 224 * 224
# And this many make a part of a batch, where parts can be differentiated one after another.
PART_PIXELS = 3 * CHUNK_PIXELS


class Passes:
    """Takes this rank's share of a batch through a network, and gives the whole batch's outputs."""

    def __init__(
        self,
        batch: Batch,
        rng: SampleRng,
        ranks: Ranks,
        preprocessing: Preprocessing,
        random_crop: bool = False,
        progress: float = 0.0,
    ) -> None:
        self.rng, self.ranks, self.progress = rng, ranks, progress
        self.flips = preprocessing.flips
        self.share = ranks.share(len(batch.ids))
        self.images = preprocessing.crop(batch.images, rng[self.share] if random_crop else None)
        self.device = self.images.device
        self.ids = batch.ids.to(self.device, non_blocking=True)
        self.measured: dict[BatchNorm, Moments] = {}  # By the latest pass.
        # The caller's mixed precision, kept for the networks while components run without it.
        # Its cache of cast weights would hand a gradient-free copy to a pass that needs gradient.
        kind = self.device.type
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._precision = partial(torch.autocast, kind, dtype, enabled, cache_enabled=False)
        self._mixed = enabled

    def __call__(
        self,
        network: SourceModel,
        normalization: Normalization | None = None,
        rows: Tensor | None = None,
        view: Augmentation | None = None,
    ) -> Outputs:
        """Run the rows in the host mask ``rows``, or all. Other rows' outputs are zeros."""
        images, places = self._pick(rows)
        if view is not None:
            images = self._augment(view, images, places)
        total = len(self.ids) if rows is None else int(rows.sum())
        return self._spread(self._run(network, normalization, images, total), places)

    def with_view(self, network: SourceModel, rows: Tensor, view: Augmentation) -> Outputs:
        """Run the rows and their view on stored statistics, in one pass instead of two."""
        images, places = self._pick(rows)
        both = torch.cat([to_unit_range(images), self._augment(view, images, places)])
        halves = (part.tensor_split(2) for part in self._run(network, None, both, len(both)))
        plain, augmented = (self._spread(half, places) for half in zip(*halves, strict=True))
        return replace(plain, augmented=augmented)

    def parts(self, rows: Tensor) -> list[Tensor]:
        """Deal the rows of a host mask into masks, each of which gives every rank its share."""
        pixels = int(rows.sum()) * self.images.shape[2] * self.images.shape[3]
        count = min(math.ceil(pixels / PART_PIXELS / self.ranks.size), int(rows.sum()))
        # A GPU is faster on the whole, and a loss scaler must see every backward pass.
        if count < 2 or self.device.type != "cpu" or self._mixed:
            return [rows]
        return [rows & (rows.cumsum(dim=0) % count == part) for part in range(count)]

    def _pick(self, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """This rank's images among ``rows``, and their places in the whole batch."""
        places = torch.arange(len(self.ids))[self.share]
        if rows is None or rows.all():
            return self.images, places
        own = rows[self.share].nonzero()[:, 0]
        return self.images.index_select(0, own.to(self.device, non_blocking=True)), places[own]

    def _spread(self, parts: Sequence[Tensor], places: Tensor) -> Outputs:
        if len(places) < len(self.ids) or self.ranks.size > 1:
            joined = torch.cat(list(parts), dim=1)
            whole = joined.new_zeros(len(self.ids), joined.shape[1])
            whole = whole.index_copy(0, places.to(self.device, non_blocking=True), joined)
            parts = self.ranks.gather(whole).split([part.shape[1] for part in parts], dim=1)
        return Outputs(*Activations(*parts), self.ids, self.rng, self.progress)

    def _augment(self, view: Augmentation, images: Tensor, places: Tensor) -> Tensor:
        if not len(images):
            return to_unit_range(images)
        rng, chunks = self.rng[places], self._chunks(images)
        return _join([view(to_unit_range(images[rows]), rng[rows], self.flips) for rows in chunks])

    def _run(
        self, network: SourceModel, normalization: Normalization | None, images: Tensor, total: int
    ) -> Activations:
        count = len(images)
        if not count:
            # A rank without rows runs a blank one, to join every collective that the others make.
            images = images.new_zeros(1, *images.shape[1:])
        self.measured = {}
        if normalization is not None and normalization.mode != "frozen":
            statistics = normalization.applied(network, count, total, self.ranks)
            with self._precision(), statistics as self.measured:
                results = [network(images)]
        else:  # Samples are independent.
            chunks = self._chunks(images)
            large_graph = len(chunks) > 1 and torch.is_grad_enabled()
            with folded(network, images[:1]) if large_graph else nullcontext(), self._precision():
                results = [network(images[rows]) for rows in chunks]
        return Activations(*(_join(list(part))[:count] for part in zip(*results, strict=True)))

    def _chunks(self, images: Tensor) -> list[slice]:
        if self.device.type != "cpu":
            return [slice(None)]
        length = max(1, CHUNK_PIXELS // (images.shape[2] * images.shape[3]))
        return [slice(start, start + length) for start in range(0, len(images), length)]


def _join(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


def united(outputs: Outputs, other: Outputs) -> Outputs:
    """The outputs of two passes over different rows, as one."""
    sums = {name: getattr(outputs, name) + getattr(other, name) for name in Activations._fields}
    return replace(outputs, **sums)
