"""The images of a run, as ``--data`` describes them."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from lightning import LightningDataModule

from sfda._utils.errors import InputError, abbreviate, check_range
from sfda.data import ClassSplit, ImageCache, ImageLoader, ImageSet, find_images
from sfda.data.benchmarks import where_to_get
from sfda.data.domains import DomainImages, StreamLoader
from sfda.data.fingerprints import find_copies
from sfda.data.loader import global_seed
from sfda.data.names import is_placeholder, match_classes, plain_name, spelt_alike
from sfda.data.pixels import Alpha, PixelFormat
from sfda.data.splits import Domain
from sfda.labelling.sheet import clean_labels, read_labels

log = logging.getLogger(__name__)


class ImageDataModule(LightningDataModule):
    """Streams the images under a path. ``test`` and ``predict`` read them in the files' order.

    Args:
        path: A folder of class folders, a flat folder without labels, a list, a table,
            or a corruption's file of CIFAR-10-C or CIFAR-100-C.
        classes: Keep only these classes.
        split: Keep the classes that this category shift gives to ``domain``.
        domain: The side of the split that the images are.
        holdout_path: Labelled images that are scored but never adapted on.
        holdout_fraction: Hold out this seeded share of ``path`` instead.
        batch_size: The batch over all ranks together.
        shuffle: Fit in a seeded order. Without it, the files' order is kept.
        num_workers: Decoding processes per rank. By default, as many as suit the machine.
        cache_mb: Memory per rank for resized images, used if there are several epochs.
        root: Where a list's images are, if not beside it.
        class_order: What numbered labels or folders stand for: class names, a standard order such
            as visda, a file of names, or a model folder.
        severity: Of a CIFAR corruption, from 1 to 5.
        labelled: Set it to false where the folders under ``path`` are no classes.
        domains: Folders or files under ``path`` to stream in turn, each with scores of its own.
        mix_domains: Shuffle those together instead.
        sort_by_class: Within a domain, finish one class before the next. This reads the labels.
        labels: Labels for the method to learn from: a sheet from sfda review, a folder of class
            folders, or a list of those. No score counts these images.
        label_column: The title of a table's labels, if it is not a usual one.
        pixel_range: The values for black and white in images of more than 8 bits, such as [0,4095].
        alpha: Lay transparent pixels on white, or ignore a fourth band that is tagged as alpha.
    """

    def __init__(
        self,
        path: str,
        classes: list[str] | None = None,
        split: ClassSplit | None = None,
        domain: Domain = "target",
        holdout_path: str | None = None,
        holdout_fraction: float = 0.0,
        batch_size: int = 64,
        shuffle: bool = True,
        num_workers: int | None = None,
        cache_mb: int = 2048,
        root: str | None = None,
        class_order: list[str] | str | None = None,
        severity: int = 5,
        labelled: bool = True,
        domains: list[str] | None = None,
        mix_domains: bool = False,
        sort_by_class: bool = False,
        labels: list[str] | str | None = None,
        label_column: str | None = None,
        pixel_range: tuple[float, float] | None = None,
        alpha: Alpha | None = None,
    ) -> None:
        super().__init__()
        if holdout_path and holdout_fraction:
            raise InputError("Give holdout_path or holdout_fraction, not both.")
        if mix_domains and not (domains and shuffle):
            raise InputError("mix_domains needs domains, and shuffle left on.")
        if holdout_fraction and len(set(domains or ())) < len(domains or ()):
            raise InputError(
                "A domain that returns would show its held-out images: use holdout_path."
            )
        self.domains, self.mix_domains, self.sort_by_class = domains, mix_domains, sort_by_class
        self.path, self.classes, self.split, self.domain = path, classes, split, domain
        self.root, self.class_order, self.severity = root, class_order, severity
        self.holdout_path, self.labelled = holdout_path, labelled
        self.sheets = [labels] if isinstance(labels, str) else labels or []
        self.label_column, self.pixel_format = label_column, PixelFormat(pixel_range, alpha)
        self.holdout_fraction = check_range("holdout_fraction", holdout_fraction, 0, 0.9)
        self.batch_size, self.shuffle, self.num_workers = batch_size, shuffle, num_workers
        self.seed = global_seed()
        self.cache: ImageCache | None = None  # Runs in one process may be given one to share.
        self._own_cache = ImageCache(cache_mb)

    @cached_property
    def image_sets(self) -> tuple[ImageSet, ImageSet | None]:
        """The images to stream, and those that are held out."""
        parts = [(name, self._find(os.path.join(self.path, name))) for name in self.domains or ()]
        images = DomainImages.join(parts) if parts else self._find(self.path)
        if self.domain == "source" and self.classes is None:
            images = _without_false_classes(images)
        names = self._chosen_classes(images)
        images = images if names is None else images.only(names)
        if not len(images):
            raise InputError(f"No image in {self.path} is of the chosen classes.")
        images = self._with_given(images.settled(self.pixel_format))
        if self.holdout_fraction:
            order = np.random.default_rng(self.seed).permutation(len(images))
            held, kept = np.split(order, [round(self.holdout_fraction * len(images))])
            images, holdout = images.subset(np.sort(kept)), images.subset(np.sort(held))
        elif self.holdout_path:
            holdout = self._find(self.holdout_path, is_holdout=True)
            holdout = holdout if names is None else holdout.only(names)
            holdout = self._with_given(holdout.settled(images.pixel_format))
        else:
            return images, None
        if not holdout.class_names or not len(images):
            raise InputError("Held-out images need labels, and must leave some to adapt on.")
        return images, holdout

    def labelled_images(self, class_names: Sequence[str]) -> tuple[ImageSet, list[str]] | None:
        """The images of ``labels``, each with one of ``class_names``, unknown, or a new name."""
        if self._given is None:
            return None
        cleaned = clean_labels([str(label) for label in self._given.classes], class_names)
        images = replace(self._given, classes=cleaned).settled(self.image_sets[0].pixel_format)
        if not images.class_names:
            raise InputError(f"There are no labels in {abbreviate(self.sheets)}.")
        images = images.subset(i for i, name in enumerate(cleaned) if name is not None)
        return images, [name for name in cleaned if name is not None]

    def fingerprint(self) -> str:
        """Changes with anything that is read: the stream, the held-out images and ``labels``."""
        return " ".join(
            images.fingerprint() for images in (*self.image_sets, self._given) if images
        )

    def train_dataloader(self) -> ImageLoader:
        return self._loader(self.image_sets[0], self.shuffle, self.sort_by_class)

    def test_dataloader(self) -> ImageLoader:
        return self._loader(self.image_sets[0], shuffle=False)

    def predict_dataloader(self) -> ImageLoader:
        return self._loader(self.image_sets[0].without_labels(), shuffle=False)

    def holdout_dataloader(self) -> ImageLoader | None:
        holdout = self.image_sets[1]
        return None if holdout is None else self._loader(holdout, shuffle=False)

    @cached_property
    def _given(self) -> ImageSet | None:
        return read_labels(self.sheets, self.root) if self.sheets else None

    def _with_given(self, images: ImageSet) -> ImageSet:
        """Mark the images whose labels the method gets, and any copies of them."""
        if self._given is None:
            return images
        labels = dict(zip(self._given.paths, map(str, self._given.classes), strict=True))
        copies = find_copies(list(labels), images.paths)
        given = {path: labels[original] for path, original in copies.items()}
        return replace(images, given=given, all_given=list(labels.values()))

    def _find(self, path: str, is_holdout: bool = False) -> ImageSet:
        if (
            self.split
            and not os.path.exists(path)
            and (hint := where_to_get(f"{self.split.order}"))
        ):
            raise InputError(f"The data path {path} does not exist.{hint}")
        options = self.root, self.class_order, self.severity, self.label_column
        return find_images(path, *options, labelled=is_holdout or self.labelled)

    def _loader(self, images: ImageSet, shuffle: bool, sort_by_class: bool = False) -> ImageLoader:
        read_again = self.trainer is not None and self.trainer.max_epochs != 1
        cache = self.cache or (self._own_cache if read_again else None)
        options = self.batch_size, shuffle, self.seed, self.num_workers, cache
        if self.domains or sort_by_class:
            order = {"mix_domains": self.mix_domains, "sort_by_class": sort_by_class}
            return StreamLoader(images, *options, **order)
        return ImageLoader(images, *options)

    def _chosen_classes(self, images: ImageSet) -> list[str] | None:
        names, found = self.classes, images.class_names
        if self.split is not None:
            if names is not None:
                raise InputError("Give the data's classes or its split, not both.")
            names = self.split.classes(self.domain, found)
        if names is not None:
            matched = match_classes(names, found)
            if missing := [name for name in names if name not in matched]:
                has = abbreviate(found) or "no class folders"
                lack = f"{self.path} has no class {abbreviate(missing)}."
                # Official lists have gaps: DomainNet's paintings for training show no t-shirt.
                if self.split is None or len(missing) > len(names) // 20:
                    raise InputError(f"{lack} It has {has}.")
                log.warning(lack)
        return names


def _without_false_classes(images: ImageSet) -> ImageSet:
    """Keep a missing label, or a second spelling, from becoming a class of a source model."""
    names = images.class_names
    keep = "To keep them as classes, list all classes in --data.classes."
    if groups := spelt_alike(names):
        alike = abbreviate(" and ".join(group) for group in groups)
        raise InputError(f"These classes differ only in spelling: {alike}. Merge them. {keep}")
    # An empty cell may be saved as "None", but a folder is called so on purpose.
    folders = {os.path.basename(folder) for folder in set(map(os.path.dirname, images.paths))}
    on_purpose = {name for name in folders if plain_name(name) in ("none", "null", "nan", "na")}
    if missing := {name for name in names if is_placeholder(name)} - on_purpose:
        log.warning("Leaving out the images labelled %s. %s", abbreviate(sorted(missing)), keep)
        return images.subset(i for i, name in enumerate(images.classes) if name not in missing)
    return images
