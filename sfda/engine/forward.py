"""A network's forward pass over one batch: over the ranks, in chunks or as a CUDA graph."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from functools import partial

import torch
from torch import Tensor, nn

from sfda._utils.randomness import SampleRng
from sfda._utils.ranks import Ranks
from sfda.data.augmentation import Augmentation
from sfda.engine.folding import folded
from sfda.engine.graphs import Graphs
from sfda.models import SourceModel
from sfda.models.norm import Measured, Normalization, needs_batch
from sfda.models.preprocessing import to_unit_range
from sfda.types import Activations, Batch, Outputs

# On a CPU, this many pixels at a time keep a network's activations in the cache.
CHUNK_PIXELS = 8 * 224 * 224


class BatchForward:
    """Runs a network on this rank's share of a batch, and gives the whole batch's outputs."""

    def __init__(
        self,
        images: Tensor,
        rng: SampleRng,
        ranks: Ranks,
        flips: bool,
        progress: float,
        graphs: Graphs | None = None,
    ) -> None:
        self._graphs, self._turns = graphs if images.is_cuda else None, itertools.count(1)
        self.images, self.rng, self.ranks = images, rng, ranks
        self.flips, self.progress, self.device = flips, progress, images.device
        self.ids = rng.ids.to(self.device, non_blocking=True)
        self.measured: Measured = {}  # By the latest pass.
        # The caller's mixed precision, kept for the networks while components run without it.
        # Its cache of cast weights would hand a gradient-free copy to a pass that needs gradient.
        kind = self.device.type
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._precision = partial(torch.autocast, kind, dtype, enabled, cache_enabled=False)

    def run(
        self,
        network: nn.Module,
        normalization: Normalization | None = None,
        rows: Tensor | None = None,
        transform: Augmentation | None = None,
        draw: int = 0,
    ) -> Outputs:
        """Run the rows in the host mask ``rows``, or all. Other rows' outputs are zeros."""
        images, places = self._pick(rows)
        if transform is not None and len(images):
            rng = self.rng[places].fork(draw)
            chunks = [(to_unit_range(images[part]), rng[part]) for part in self._chunks(images)]
            images = _join([transform(*chunk, self.flips) for chunk in chunks])
        total = len(self.ids) if rows is None else max(1, int(rows.sum()))
        activations = self._forward(network, normalization, images, total)
        return Outputs(*self._gather(activations, places), self.ids, self.rng, self.progress)

    def over(self, stored: Batch) -> BatchForward:
        """The same for images that every rank holds whole. Each batch augments them anew."""
        other, ids = copy(self), stored.ids.cpu()
        other.images = stored.images[self.ranks.share(len(ids))]
        other.rng = SampleRng(self.rng.seed, self.rng.epoch, ids).fork(1 + int(self.rng.ids[0]))
        other.ids = ids.to(self.device, copy=True)
        return other

    def in_float32(self) -> BatchForward:
        other = copy(self)
        other._graphs = None
        other._precision = partial(torch.autocast, self.device.type, enabled=False)
        return other

    def whole_images(self) -> Tensor:
        """All ranks' images, in [0, 1]."""
        whole = torch.zeros(len(self.ids), *self.images.shape[1:], device=self.device)
        whole[self.ranks.share(len(whole))] = to_unit_range(self.images)
        return self.ranks.sum(whole)

    def _pick(self, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """This rank's images among ``rows``, and their places in the whole batch."""
        share = self.ranks.share(len(self.ids))
        places = torch.arange(len(self.ids))[share]
        if rows is None or rows.all():
            return self.images, places
        own = rows[share].nonzero()[:, 0]
        return self.images.index_select(0, own.to(self.device, non_blocking=True)), places[own]

    def _forward(
        self, network: nn.Module, normalization: Normalization | None, images: Tensor, total: int
    ) -> Activations:
        count, self.measured = len(images), {}
        if not count:
            # A rank without rows runs a blank one, to join every collective that the others make.
            images = images.new_zeros(1, *images.shape[1:])
        if network.training:
            network.eval()
        run: Callable[[Tensor], Activations] = network
        if normalization is not None and normalization.mode != "frozen":
            chunks = [slice(None)]
            mode = normalization.applied(network, count, total, self.ranks)
        else:  # Samples are independent.
            chunks = self._chunks(images)
            chunks = [slice(None)] if len(chunks) > 1 and needs_batch(network) else chunks
            folds = len(chunks) > 1 and torch.is_grad_enabled() and isinstance(network, SourceModel)
            mode = folded(network, images[:1]) if folds else nullcontext()  # type: ignore
            if self._graphs:
                turn = next(self._turns) if torch.is_grad_enabled() else 0
                run = partial(self._graphs.run, network, turn=turn)
        with mode as measured, self._precision():
            results = [run(images[rows]) for rows in chunks]
        self.measured = measured or {}
        parts = zip(*results, strict=True)
        return Activations(*(_join(list(part))[:count].float() for part in parts))

    def _gather(self, parts: Activations, places: Tensor) -> Activations:
        if len(places) == len(self.ids) and self.ranks.size == 1:
            return parts
        joined = torch.cat(list(parts), dim=1)
        whole = joined.new_zeros(len(self.ids), joined.shape[1])
        whole = whole.index_copy(0, places.to(self.device, non_blocking=True), joined)
        widths = [part.shape[1] for part in parts]
        return Activations(*self.ranks.gather(whole).split(widths, dim=1))

    def _chunks(self, images: Tensor) -> list[slice]:
        if self.device.type != "cpu":
            return [slice(None)]
        length = max(1, CHUNK_PIXELS // (images.shape[2] * images.shape[3]))
        return [slice(start, start + length) for start in range(0, len(images), length)]


def _join(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)
