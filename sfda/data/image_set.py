"""A list of images, each with the name of its class or with none."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sfda._utils.errors import InputError, abbreviate
from sfda.data.decoding import decode, probe
from sfda.data.fingerprints import content_digest
from sfda.data.names import is_placeholder, match_classes
from sfda.data.pixels import PixelFormat
from sfda.types import NO_LABEL

log = logging.getLogger(__name__)


class Mismatches(NamedTuple):
    """The data's classes that are not simply one of the model's."""

    unknown_classes: list[str]
    no_label_classes: list[str]  # Such as "unlabeled" and "N/A".
    merged_classes: list[list[str]]  # Spellings of one class.

    def sentences(self) -> list[str]:
        merged = [" = ".join(group) for group in self.merged_classes]
        lists = {
            "The model lacks these classes, so they count as unknown": self.unknown_classes,
            "These count as no label": self.no_label_classes,
            "These count as one class": merged,
        }
        return [f"{text}: {abbreviate(names, 20)}." for text, names in lists.items() if names]


@dataclass(frozen=True)
class ImageSet:
    """Where the images are and what they show. Nothing is decoded until it is read."""

    paths: Sequence[str]
    classes: Sequence[str | None]
    numbered: bool = False  # The classes are a list's bare numbers, which may be indices.
    _: KW_ONLY
    pixel_format: PixelFormat = field(default_factory=PixelFormat)
    given: Mapping[str, str] = field(default_factory=dict)  # By path: labels that a method learns.
    all_given: Sequence[str] = ()  # Those labels, with any of images outside this set.

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, index: int, side: int = 0) -> Tensor:
        """One image, (3, H, W) in uint8. Told the ``side`` that is needed, it may come smaller."""
        return decode(self.paths[index], side, self.pixel_format)

    def settled(self, pixel_format: PixelFormat | None = None) -> Self:
        """Look at some of the images, and fix one way to read the pixels of all."""
        found = (pixel_format or self.pixel_format).settle(probe(self.paths))
        return replace(self, pixel_format=found)

    @property
    def class_names(self) -> list[str]:
        return sorted(name for name in set(self.classes) if name is not None)

    @property
    def n_given(self) -> int:
        return len(self.all_given)

    def for_classes(self, source_classes: Sequence[str]) -> Self:
        """Drop the given labels that say "no label". Only the model tells whether "none" does."""
        names = sorted(set(self.all_given))
        blank = set(filter(is_placeholder, names)) - set(match_classes(names, source_classes))
        given = {path: name for path, name in self.given.items() if name not in blank}
        return replace(self, given=given, all_given=[n for n in self.all_given if n not in blank])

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
        """Each image's index in ``source_classes``, matched by name; K where there is none.

        An image whose label was given to the method gets ``NO_LABEL``, so that no score counts it.
        """
        if not (names := self.class_names):
            return None
        if self.numbered:
            _check_numbers_are_names(source_classes)
        index: dict[str | None, int] = {None: NO_LABEL}
        index.update((n, NO_LABEL if is_placeholder(n) else len(source_classes)) for n in names)
        index.update(match_classes(names, source_classes).items())
        pairs = zip(self.paths, self.classes, strict=True)
        return torch.tensor([index[None if path in self.given else name] for path, name in pairs])

    def mismatches(self, source_classes: Sequence[str]) -> Mismatches:
        names, spellings = self.class_names, defaultdict(list)
        matches = match_classes(names, source_classes)
        for name, index in sorted(matches.items()):
            spellings[index].append(name)
        others = [name for name in names if name not in matches]
        return Mismatches(
            [name for name in others if not is_placeholder(name)],
            [name for name in others if is_placeholder(name)],
            [group for group in spellings.values() if len(group) > 1],
        )

    def warn_of_mismatches(self, source_classes: Sequence[str]) -> None:
        for sentence in self.mismatches(source_classes).sentences():
            log.warning("%s", sentence)

    def fingerprint(self) -> str:
        """``LISTING.CONTENT``: changes with the paths, the classes and any byte of the files.

        ``LISTING`` alone is what an inputs.json of format 1 holds.
        """
        sample = self.paths[:: len(self) // 2000 + 1]
        sizes = [os.path.getsize(path) for path in sample if os.path.isfile(path)]
        listing = (self.paths, self.classes, sizes)
        content = (content_digest(self.paths), self.pixel_format)
        return ".".join(hashlib.sha256(ascii(p).encode()).hexdigest() for p in (listing, content))


def _check_numbers_are_names(source_classes: Sequence[str]) -> None:
    fix = "name their classes with --data.class_order (the model's folder gives its own order)"
    if not all(name.isdigit() for name in source_classes):
        raise InputError(f"The list's labels are numbers, and its folders are no classes: {fix}.")
    if any(name != str(index) for index, name in enumerate(source_classes)):
        log.warning("The list's numbers are read as class names. If they are indices, %s.", fix)
