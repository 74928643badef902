"""A list of images, each with the name of its class or with none."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sfda.data.decoding import decode
from sfda.errors import InputError, some
from sfda.types import NO_LABEL


@dataclass(frozen=True)
class ImageSet:
    """Where the images are and what they show. Nothing is decoded until it is read."""

    paths: Sequence[str]
    classes: Sequence[str | None]

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, index: int) -> Tensor:
        """One image, (3, H, W) in uint8."""
        return decode(self.paths[index])

    @property
    def class_names(self) -> list[str]:
        return sorted(name for name in set(self.classes) if name is not None)

    def subset(self, indices: Iterable[int]) -> Self:
        indices = list(indices)
        paths, classes = [self.paths[i] for i in indices], [self.classes[i] for i in indices]
        return replace(self, paths=paths, classes=classes)

    def only(self, names: Sequence[str]) -> Self:
        """Keep the images of these classes."""
        matches = match_classes(self.class_names, names)
        return self.subset(i for i, name in enumerate(self.classes) if name in matches)

    def without_labels(self) -> Self:
        return replace(self, classes=[None] * len(self))

    def labels(self, source_classes: Sequence[str]) -> Tensor | None:
        """Each image's index in ``source_classes``, matched by name; K where there is none."""
        if not (names := self.class_names):
            return None
        index: dict[str | None, int] = {None: NO_LABEL, **dict.fromkeys(names, len(source_classes))}
        index.update(match_classes(names, source_classes).items())
        return torch.tensor([index[name] for name in self.classes])

    def fingerprint(self) -> str:
        """Changes with the paths, the classes, and the sizes of up to 2,000 of the files."""
        sample = self.paths[:: len(self) // 2000 + 1]
        sizes = [os.path.getsize(path) for path in sample if os.path.isfile(path)]
        return hashlib.sha256(ascii((self.paths, self.classes, sizes)).encode()).hexdigest()


def match_classes(names: Sequence[str], known: Sequence[str]) -> dict[str, int]:
    """Find each name's index in ``known``, overlooking letter case, spaces, "_" and "-".

    >>> match_classes(["Alarm Clock", "cow", "dog"], ["dog", "alarm_clock"])
    {'Alarm Clock': 1, 'dog': 0}
    """
    exact = {name: index for index, name in enumerate(known)}
    plain = {_plain(name): index for index, name in enumerate(known)}
    spellings = Counter(map(_plain, known))
    # Where "a" stands beside "A" in the data, they are two classes, and only one of them matches.
    taken = {_plain(name) for name in names if name in exact}
    loose = [name for name in names if _plain(name) in plain and _plain(name) not in taken]
    if unclear := [name for name in loose if spellings[_plain(name)] > 1]:
        raise InputError(f"These classes each resemble several others: {some(unclear)}.")
    matches = {name: plain[_plain(name)] for name in loose}
    return matches | {name: exact[name] for name in names if name in exact}


def _plain(name: str) -> str:
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", name.strip().casefold())
