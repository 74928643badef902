"""What runs in one process need not work out twice about the same images."""

from collections.abc import Callable, Hashable, Iterable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sfda._utils.errors import check_range

Pixels = NDArray[np.uint8]
"""(H, W, 3). For one small image, NumPy is several times as quick as torch."""


class ImageCache:
    """Resized images until ``megabytes`` are full, and a quarter as much again of frozen passes."""

    def __init__(self, megabytes: int) -> None:
        self.size = self.free = check_range("The cache's size", megabytes) * 2**20
        self._images: dict[Hashable, dict[str, Pixels]] = {}
        self._passes: dict[Hashable, list[Tensor]] = {}  # The most recently used comes last.

    def of(self, recipe: Hashable) -> dict[str, Pixels]:
        """The images, by path, that were decoded and resized in one way."""
        return self._images.setdefault(recipe, {})

    def add(self, recipe: Hashable, paths: list[str | None], images: Tensor) -> None:
        """Keep each row that has a path."""
        kept = self.of(recipe)
        for path, pixels in zip(paths, images.permute(0, 2, 3, 1).numpy(), strict=True):
            if path and path not in kept and self.free >= pixels.nbytes:
                kept[path] = pixels.copy()
                self.free -= pixels.nbytes

    def recall(self, key: Hashable, run: Callable[[], Iterable[Tensor]]) -> list[Tensor]:
        """Give, on the host, the outputs of the pass that ``key`` names; ``run`` makes them."""
        found = self._passes.pop(key, None) or [part.cpu() for part in run()]
        self._passes[key] = found
        while sum(part.nbytes for kept in self._passes.values() for part in kept) > self.size / 4:
            del self._passes[next(iter(self._passes))]
        return found
