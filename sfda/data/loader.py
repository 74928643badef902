"""Streaming images in an order that depends on the seed alone."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from sfda._utils.errors import InputError, check_range
from sfda._utils.ranks import Ranks
from sfda.data.cache import ImageCache, Pixels
from sfda.data.image_set import ImageSet
from sfda.models import Preprocessing, SourceModel
from sfda.types import NO_LABEL, Batch

log = logging.getLogger(__name__)


class ImageLoader:
    """Gives every image once per epoch, the last short batch included.

    Unlike a DataLoader, it knows each sample's id, shares batches among ranks, can be read again
    for a frozen pass, and resumes in mid-epoch.

    Args:
        images: What to stream.
        batch_size: The batch over all ranks together.
        shuffle: Stream in a seeded order, new in each epoch, instead of the set's own.
        seed: Decides that order. By default, the seed given to Lightning's ``seed_everything``.
        num_workers: Decoding processes per rank. By default, as many as suit the machine.
        cache: Where to keep resized images.
    """

    def __init__(
        self,
        images: ImageSet,
        batch_size: int = 64,
        shuffle: bool = True,
        seed: int | None = None,
        num_workers: int | None = None,
        cache: ImageCache | None = None,
    ) -> None:
        self.batch_size = int(check_range("batch_size", batch_size, 1))
        self.shuffle, self.seed = shuffle, global_seed() if seed is None else seed
        self.num_workers = (
            None if num_workers is None else int(check_range("num_workers", num_workers))
        )
        self.cache = cache or ImageCache(0)
        # A sample's id is its place in the first epoch, as it would be in a live stream.
        self.images = images.settled().subset(self._permutation(len(images), 0).tolist())
        self.epoch = self.position = self._resume_at = 0
        self.unreadable: set[int] = set()  # The ids found so far, on any rank.
        self.warns = True  # Off for a loader over images that another one reports.
        self._named_for: list[str] | None = None  # The classes whose mismatches were logged.

    def bind(self, model: SourceModel, ranks: Ranks, device: torch.device) -> Self:
        """Learn whom the batches are for. The LightningModule calls this."""
        self.preprocessing, self.ranks, self.device = model.preprocessing, ranks, device
        self.images = self.images.for_classes(model.class_names)
        self.labels = self.images.labels(model.class_names)
        if self.warns and not ranks.rank and self._named_for != list(model.class_names):
            self._named_for = list(model.class_names)
            self.images.warn_of_mismatches(model.class_names)
        return self

    def __len__(self) -> int:
        return -(-len(self.images) // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        size = len(self.images)
        order = self._permutation(size, self.epoch) if self.epoch else torch.arange(size)
        self.position, self._resume_at = self._resume_at, 0
        for batch in self._read(self._batches(order)[self.position :]):
            self.position += 1
            yield batch

    def in_order(self) -> Iterator[Batch]:
        """One whole pass in the order of the ids, which leaves the stream's position alone."""
        return self._read(self._batches(torch.arange(len(self.images))))

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for ``set_epoch``."""
        return self

    batch_sampler = None  # It looks here too.

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self._resume_at = epoch, 0

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "position": self.position, "unreadable": list(self.unreadable)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._resume_at = state["epoch"], state["position"]
        self.unreadable = set(state["unreadable"])

    def _batches(self, order: Tensor) -> tuple[Tensor, ...]:
        return order.split(self.batch_size)

    def _permutation(self, size: int, epoch: int) -> Tensor:
        if not self.shuffle:
            return torch.arange(size)
        return torch.from_numpy(np.random.default_rng([self.seed, epoch]).permutation(size))

    def _read(self, batches: tuple[Tensor, ...]) -> Iterator[Batch]:
        shares = [ids[self.ranks.share(len(ids))].numpy() for ids in batches]
        recipe, paths = (self.preprocessing, self.images.pixel_format), self.images.paths
        cached, pinned = self.cache.of(recipe), self.device.type == "cuda"
        # The cache stays in this process: a spawned worker would get a copy of all of it.
        absent = np.array([path not in cached for path in paths])
        to_decode = [share[absent[share]] for share in shares]
        workers = self._workers(int(absent.sum()) // self.batch_size)
        reader = DataLoader(
            _Reader(self.images, to_decode, self.preprocessing),
            batch_size=None,
            num_workers=workers,
            multiprocessing_context="fork" if workers and _forks() else None,
            pin_memory=pinned,
            worker_init_fn=_outlive_signals,
            generator=torch.Generator(),  # Or it would draw from the caller's.
        )
        for ids, share, decoded, read in zip(batches, shares, to_decode, reader, strict=True):
            if isinstance(read, str):
                raise InputError(read)
            images, failures = read
            if len(decoded) and self.cache.free:
                self.cache.add(
                    recipe, [None if i in failures else paths[i] for i in decoded], images
                )
            if len(decoded) < len(share):
                fresh = iter(images.permute(0, 2, 3, 1).numpy())
                rows = [next(fresh) if absent[i] else cached[paths[i]] for i in share]
                images = torch.from_numpy(np.stack(rows)).permute(0, 3, 1, 2)
                images = images.pin_memory() if pinned else images
            labels = None if self.labels is None else self.labels[ids]
            if failures or self.ranks.size > 1:
                failed = self._note(ids, failures)
                labels = None if labels is None else labels.masked_fill(failed, NO_LABEL)
            yield Batch(images, ids, labels)

    def _note(self, ids: Tensor, failures: dict[int, str]) -> Tensor:
        """Report this rank's unreadable images, and mask those of all ranks."""
        for sample in sorted(failures.keys() - self.unreadable) if self.warns else ():
            log.warning("%s. It gets no prediction.", failures[sample].rstrip("."))
        own = torch.tensor([sample in failures for sample in ids.tolist()], dtype=torch.float)
        failed = self.ranks.sum(own.to(self.device)).cpu() > 0
        self.unreadable.update(ids[failed].tolist())
        return failed

    def _workers(self, batches_to_decode: int) -> int:
        if self.num_workers is not None:
            return min(self.num_workers, batches_to_decode)
        cores = _cores_per_rank(self.ranks.size)
        spare = cores // 4 if self.device.type == "cpu" else cores - 1
        return max(0, min(spare, 8, batches_to_decode // (4 if _forks() else 32)))


class _Reader(Dataset[tuple[Tensor, dict[int, str]] | str]):
    """Item i is the images of ``shares[i]`` with the failures by id, or why there is none.

    A readable image stands in for each unreadable one, so that every batch keeps its size and ids.
    """

    def __init__(self, images: ImageSet, shares: list[Any], preprocessing: Preprocessing) -> None:
        self.images, self.shares, self.preprocessing = images, shares, preprocessing

    def __len__(self) -> int:
        return len(self.shares)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[int, str]] | str:
        try:
            return self._share(self.shares[index].tolist())
        except InputError as error:
            return str(error)  # Raised in a worker, it would arrive inside a traceback.

    def _share(self, samples: list[int]) -> tuple[Tensor, dict[int, str]]:
        shape, failures = self._first.shape[:2], {}
        batch = np.empty((len(samples), *shape, 3), np.uint8)
        for row, sample in enumerate(samples):
            try:
                image = self._image(sample)
            except InputError as error:
                failures[sample] = str(error)
                # An earlier one: an online method must not see an image before it answers for it.
                earlier = self._readable(range(sample)[:-9:-1])
                image = self._first if earlier is None else earlier
            if image.shape[:2] != shape:
                raise InputError(
                    f"{self.images.paths[sample]} differs in size from other images, and the "
                    "model states no size to resize to. Give --model.image_size."
                )
            batch[row] = image
        # Still channels last in memory, as networks like them.
        return torch.from_numpy(batch).permute(0, 3, 1, 2), failures

    def _image(self, sample: int) -> Pixels:
        pixels = self.images.read(sample, self.preprocessing.side)
        return self.preprocessing.resize(pixels.unsqueeze(0)).numpy()[0].transpose(1, 2, 0)

    def _readable(self, samples: range) -> Pixels | None:
        for sample in samples:
            with suppress(InputError):
                return self._image(sample)
        return None

    @cached_property
    def _first(self) -> Pixels:
        if (image := self._readable(range(len(self.images)))) is None:
            raise InputError(f"No image can be read. Try `sfda inspect` on {self.images.paths[0]}.")
        return image


def global_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def _forks() -> bool:
    """A worker that is not forked runs the user's script and its imports again, in every epoch."""
    return sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"


def _cores_per_rank(ranks: int) -> int:
    """A rank's part of the cores that the process's affinity and its container allow."""
    from joblib import cpu_count

    if os.environ.get("SLURM_NTASKS") == str(ranks) and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(cpu_count(), int(os.environ["SLURM_CPUS_PER_TASK"]))
    return cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", ranks))


def _outlive_signals(worker: int) -> None:
    """A scheduler signals workers too, and the main process needs them until it has saved."""
    if hasattr(signal, "SIGUSR1"):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(60))
