"""The features of the same few images, before and after adaptation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda.data import ImageLoader
from sfda.reporting.watched import WatchedModule
from sfda.types import Outputs

SAMPLE_SIZE = 500


class FeatureSample:
    """Keeps the features of up to 500 evenly spaced images of a run that is about to start.

    Args:
        module: The run's module.
        loader: Its images.
        online: Whether the run adapts as it predicts. The sample then favours its later half.
    """

    def __init__(self, module: WatchedModule, loader: ImageLoader, online: bool) -> None:
        size, device = len(loader.images), module.device
        end = int(min(size, module.total_batches * loader.batch_size)) if online else size
        count = min(end, SAMPLE_SIZE)
        start = min(end // 2, end - count) if online else 0
        self.ids = start + torch.arange(count) * (end - start) // count
        # All other images go to one spare row, so nothing has to wait for a mask.
        rows = torch.full((size,), count).index_copy(0, self.ids, torch.arange(count))
        self._rows = rows.to(device)
        self.tables: dict[str, Tensor] = {}  # "before" and "after"; NaN where none has arrived.

    def add(self, outputs: Outputs) -> None:
        """Keep the student's features and, if the step ran the source model anyway, its own."""
        rows = self._rows[outputs.ids]
        self._put("after", rows, outputs.features)
        if outputs.source is not None:
            self._put("before", rows, outputs.source.features)

    def add_unadapted(self, module: WatchedModule, loader: ImageLoader) -> None:
        """Make a frozen pass over the sample, ahead of the first update."""
        images = loader.images.subset(self.ids.tolist())
        sample = ImageLoader(images, loader.batch_size, shuffle=False, cache=loader.cache)
        sample.warns = False
        for step in module.frozen_pass(sample):
            self._put("before", step.outputs.ids, step.outputs.features)

    def maps(self, predicted: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The ids in the mask ``predicted`` with finite features, and their places in each map."""
        tables = {name: self.tables[name][:-1].cpu() for name in sorted(self.tables, reverse=True)}
        finite = {name: table.isfinite().all(dim=1) for name, table in tables.items()}
        usable = [name for name in tables if finite[name].any()]
        rows = torch.stack([predicted[self.ids], *(finite[name] for name in usable)]).all(dim=0)
        if rows.sum() < 3:
            return self.ids[:0], {}
        maps = {name: principal_plane(tables[name][rows]) for name in usable}
        if len(maps) == 2:
            maps["after"] = turned_towards(maps["after"], maps["before"])
        return self.ids[rows], maps

    def _put(self, name: str, rows: Tensor, features: Tensor) -> None:
        if name not in self.tables:
            self.tables[name] = features.new_full((len(self.ids) + 1, features.shape[1]), torch.nan)
        self.tables[name].index_copy_(0, rows, features)


def principal_plane(features: Tensor) -> Tensor:
    """Scale (n, width) features to unit length, and take their first two principal components."""
    directions = F.normalize(features.double())
    centred = directions - directions.mean(dim=0)
    variances, axes = torch.linalg.eigh(centred @ centred.T)  # Its cost is bounded by n alone.
    return (axes[:, -2:] * variances[-2:].clamp(min=0).sqrt()).flip(1)


def turned_towards(points: Tensor, target: Tensor) -> Tensor:
    """Rotate or mirror (n, 2) points to lie closest to ``target``: a PCA's signs are arbitrary."""
    left, _, right = torch.linalg.svd(points.T @ target)
    return points @ left @ right
