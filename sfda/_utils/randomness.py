"""Random numbers that depend on (seed, epoch, sample id) and on nothing else."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class SampleRng:
    """One stream of numbers per sample, whatever its batch, worker, rank or device.

    Example:
        >>> both = SampleRng(0, 0, torch.tensor([7, 8])).uniform("crop", 3)
        >>> alone = SampleRng(0, 0, torch.tensor([8])).uniform("crop", 3)
        >>> torch.equal(both[1:], alone)
        True
    """

    seed: int
    epoch: int
    ids: Tensor  # (batch,), on the host

    def uniform(self, purpose: str, count: int = 1) -> Tensor:
        """Draw (batch, count) numbers in [0, 1) on the host; purposes are independent."""
        state = np.zeros((1, 1), dtype=np.uint64)
        parts = self.seed, self.epoch, zlib.crc32(purpose.encode())
        for part in (*parts, self.ids.numpy()[:, None], np.arange(count)):
            state = _splitmix(state + np.asarray(part, dtype=np.uint64))
        return torch.from_numpy((state >> np.uint64(40)).astype(np.float32) / 2**24)

    def fork(self, index: int) -> SampleRng:
        """Independent numbers for the same samples; index 0 gives these."""
        seed = (self.seed + index * 0xD1342543DE82EF95) % 2**64 if index else self.seed
        return SampleRng(seed, self.epoch, self.ids)

    def __getitem__(self, rows: Tensor | slice) -> SampleRng:
        return SampleRng(self.seed, self.epoch, self.ids[rows])


def _splitmix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 hash (Steele, Lea and Flood, 2014)."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Initialise layers from ``seed`` and leave the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
