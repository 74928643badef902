"""A list of images, each with the name of its class or with none."""

import hashlib
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sfda._utils.errors import InputError, abbreviate
from sfda.data.decoding import decode
from sfda.types import NO_LABEL

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageSet:
    """Where the images are and what they show. Nothing is decoded until it is read."""

    paths: Sequence[str]
    classes: Sequence[str | None]
    numbered: bool = False  # The classes are a list's bare numbers, which may be indices.

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, index: int, side: int = 0) -> Tensor:
        """One image, (3, H, W) in uint8. Told the ``side`` that is needed, it may come smaller."""
        return decode(self.paths[index], side)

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
        if self.numbered:
            _check_numbers_are_names(source_classes)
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
    plain = {plain_name(name): index for index, name in enumerate(known)}
    spellings = Counter(map(plain_name, known))
    # Where "a" stands beside "A" in the data, they are two classes, and only one of them matches.
    taken = {plain_name(name) for name in names if name in exact}
    loose = [name for name in names if plain_name(name) in plain and plain_name(name) not in taken]
    if unclear := [name for name in loose if spellings[plain_name(name)] > 1]:
        raise InputError(f"These classes each resemble several others: {abbreviate(unclear)}.")
    matches = {name: plain[plain_name(name)] for name in loose}
    return matches | {name: exact[name] for name in names if name in exact}


def plain_name(name: str) -> str:
    """What is left of a name without its spelling. Between digits, a gap is part of the name.

    >>> plain_name("Back_Pack"), plain_name("1_1"), plain_name("-1")
    ('backpack', '1 1', '-1')
    """
    name = unicodedata.normalize("NFC", name).strip().casefold()  # macOS stores accents apart.
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", name))


def _check_numbers_are_names(source_classes: Sequence[str]) -> None:
    fix = "name their classes with --data.class_order (the model's folder gives its own order)"
    if not all(name.isdigit() for name in source_classes):
        raise InputError(f"The list's labels are numbers, and its folders are no classes: {fix}.")
    if any(name != str(index) for index, name in enumerate(source_classes)):
        log.warning("The list's numbers are read as class names. If they are indices, %s.", fix)
