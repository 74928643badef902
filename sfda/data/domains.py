"""Streams of several domains, and streams sorted by class."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from sfda._utils.errors import InputError
from sfda.data.image_set import ImageSet
from sfda.data.loader import ImageLoader
from sfda.data.names import match_classes


@dataclass(frozen=True)
class DomainImages(ImageSet):
    """The images of several domains, each with the index of its own in ``domain_names``."""

    domains: Sequence[int] = ()
    domain_names: Sequence[str] = ()

    @classmethod
    def join(cls, parts: Sequence[tuple[str, ImageSet]]) -> Self:
        """Put named sets in a row. A name that returns is a domain of its own, "NAME (2)"."""
        paths: list[str] = []
        classes: list[str | None] = []
        domains, names, visits = [], [], Counter[str]()
        for index, (name, images) in enumerate(parts):
            visits[name] += 1
            names.append(name if visits[name] == 1 else f"{name} ({visits[name]})")
            # Domains may spell a class differently, and it must stay one class.
            earlier = ImageSet(paths, classes).class_names
            matches = match_classes(images.class_names, earlier)
            spelling: dict[Any, str] = {own: earlier[place] for own, place in matches.items()}
            paths += images.paths
            classes += [spelling.get(own, own) for own in images.classes]
            domains += [index] * len(images)
        return cls(paths, classes, any(images.numbered for _, images in parts), domains, names)

    def subset(self, indices: Iterable[int]) -> Self:
        indices = list(indices)
        return replace(super().subset(indices), domains=[self.domains[i] for i in indices])


class StreamLoader(ImageLoader):
    """An ImageLoader that streams domains in turn. No batch holds images of two of them.

    Args:
        images: What to stream; a plain ImageSet is one domain.
        mix_domains: Shuffle the domains together instead.
        sort_by_class: Within a domain, finish one class before the next begins. The order then
            depends on the true labels.

    The other arguments are ImageLoader's. ``shuffle`` orders the classes, and the images in each.
    """

    def __init__(
        self,
        images: ImageSet,
        *args: Any,
        mix_domains: bool = False,
        sort_by_class: bool = False,
        **options: Any,
    ) -> None:
        if sort_by_class and None in images.classes:
            raise InputError("sort_by_class needs a label for every image.")
        self.images, self.mix_domains, self.sort_by_class = images, mix_domains, sort_by_class
        super().__init__(images, *args, **options)
        self._lengths = self._domains().unique(return_counts=True)[1].tolist()
        self._ends = np.cumsum([-(-length // self.batch_size) for length in self._lengths])

    def __len__(self) -> int:
        return int(self._ends[-1])

    @property
    def takes_turns(self) -> bool:
        return isinstance(self.images, DomainImages) and not self.mix_domains

    def domain_batches(self, batch: int) -> range:
        """The indices of all batches of the domain that this batch is of."""
        turn = self._ends.searchsorted(batch, side="right")
        return range(self._ends[turn - 1] if turn else 0, self._ends[turn])

    def _batches(self, order: Tensor) -> tuple[Tensor, ...]:
        return sum(map(super()._batches, order.split(self._lengths)), start=())

    def _permutation(self, size: int, epoch: int) -> Tensor:
        order = super()._permutation(size, epoch)
        if self.sort_by_class:
            names = self.images.class_names
            places = dict(zip(names, super()._permutation(len(names), epoch).tolist(), strict=True))
            classes = torch.tensor([places[str(name)] for name in self.images.classes])
            order = order[classes[order].argsort(stable=True)]
        return order[self._domains()[order].argsort(stable=True)]

    def _domains(self) -> Tensor:
        if self.takes_turns:
            return torch.tensor(cast(DomainImages, self.images).domains)
        return torch.zeros(len(self.images), dtype=torch.long)
