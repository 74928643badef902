"""The images of a run, as ``--data`` describes them."""

import logging
import os
from functools import cached_property

import numpy as np
from lightning import LightningDataModule

from sfda._utils.errors import InputError, abbreviate, check_range
from sfda.data import ClassSplit, ImageCache, ImageLoader, ImageSet, find_images
from sfda.data.benchmarks import where_to_get
from sfda.data.domains import DomainImages, StreamLoader
from sfda.data.image_set import match_classes
from sfda.data.loader import global_seed
from sfda.data.splits import Domain

log = logging.getLogger(__name__)


class ImageDataModule(LightningDataModule):
    """Streams the images under a path. ``test`` and ``predict`` read them in the files' order.

    Args:
        path: A folder of class folders, a flat folder without labels, a list file, a CSV file,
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
        class_order: What a list's numbers stand for, if its folders do not say: class names, a
            standard order such as visda, a text file of names, or a model folder.
        severity: Of a CIFAR corruption, from 1 to 5.
        labelled: Set it to false where the folders under ``path`` are no classes.
        domains: Folders or files under ``path`` to stream in turn, each with scores of its own.
        mix_domains: Shuffle those together instead.
        sort_by_class: Within a domain, finish one class before the next. This reads the labels.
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
        images = images if self.labelled else images.without_labels()
        names = self._chosen_classes(images)
        images = images if names is None else images.only(names)
        if not len(images):
            raise InputError(f"No image in {self.path} is of the chosen classes.")
        if self.holdout_fraction:
            order = np.random.default_rng(self.seed).permutation(len(images))
            held, kept = np.split(order, [round(self.holdout_fraction * len(images))])
            images, holdout = images.subset(np.sort(kept)), images.subset(np.sort(held))
        elif self.holdout_path:
            holdout = self._find(self.holdout_path)
            holdout = holdout if names is None else holdout.only(names)
        else:
            return images, None
        if not holdout.class_names or not len(images):
            raise InputError("Held-out images need labels, and must leave some to adapt on.")
        return images, holdout

    def train_dataloader(self) -> ImageLoader:
        return self._loader(self.image_sets[0], self.shuffle, self.sort_by_class)

    def test_dataloader(self) -> ImageLoader:
        return self._loader(self.image_sets[0], shuffle=False)

    def predict_dataloader(self) -> ImageLoader:
        return self._loader(self.image_sets[0].without_labels(), shuffle=False)

    def holdout_dataloader(self) -> ImageLoader | None:
        holdout = self.image_sets[1]
        return None if holdout is None else self._loader(holdout, shuffle=False)

    def _find(self, path: str) -> ImageSet:
        if (
            self.split
            and not os.path.exists(path)
            and (hint := where_to_get(f"{self.split.order}"))
        ):
            raise InputError(f"The data path {path} does not exist.{hint}")
        return find_images(path, self.root, self.class_order, self.severity)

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
