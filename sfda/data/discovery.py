"""Finding the images that a path stands for."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path

from sfda._utils.errors import InputError, abbreviate
from sfda.data.arrays import LABELS, SEVERITIES, read_corruption
from sfda.data.benchmarks import BENCHMARKS, is_visda_test, where_to_get
from sfda.data.decoding import SUFFIXES
from sfda.data.image_set import ImageSet
from sfda.data.lists import name_numbers, read_list
from sfda.data.names import is_placeholder, match_classes
from sfda.data.relocation import LEFT_BY_SYSTEMS
from sfda.models.class_orders import ClassOrder

log = logging.getLogger(__name__)

ARCHIVES = (".zip", ".tar", ".gz", ".tgz")
# Where Hugging Face, Tiny ImageNet and Roboflow keep the labels of a folder.
LABEL_FILES = ("metadata.jsonl", "metadata.csv", "val_annotations.txt", "_classes.csv")
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|eval|dev|holdout)")


def find_images(
    path: str | PathLike[str],
    root: str | None = None,
    class_order: ClassOrder | None = None,
    severity: int = SEVERITIES,
    label_column: str | None = None,
    labelled: bool = True,
) -> ImageSet:
    """List a folder in sorted order, or a list or table in its own.

    In a folder, an image's class is the top folder that it lies in; one in none has no label.

    Args:
        path: A folder, a list, a table, one image, or a corruption of CIFAR-10-C or -100-C.
        root: Where a list's images are, if not beside it.
        class_order: What numbered labels or folders stand for.
        severity: Of a CIFAR corruption, from 1 to 5.
        label_column: The title of a table's labels, if it is not a usual one.
        labelled: Without it, no image has a label, and the folders may be anything.
    """
    path = os.fspath(path)
    if os.path.isdir(path):
        images = list_folder(path)
        images = _name_classes(path, images, class_order, label_column) if labelled else images
    elif not os.path.exists(path):
        raise InputError(f"The data path {path} does not exist.{where_to_get(path)}")
    elif path.lower().endswith(ARCHIVES):
        raise InputError(f"{path} is an archive. Unpack it, and name the folder.")
    elif path.lower().endswith(SUFFIXES):
        images = ImageSet([path], [None])
    elif path.endswith(".npy"):
        images = read_corruption(Path(path), severity, class_order)
    else:
        images = read_list(Path(path), root, class_order, label_column)
    return images if labelled else images.without_labels()


def list_folder(folder: str) -> ImageSet:
    """Every image under a folder, with the name of the top folder that it lies in."""
    found = list(_walk(folder, None, (os.path.realpath(folder),)))
    if not found and Path(folder, LABELS).exists():
        files = sorted(file.name for file in Path(folder).glob("*.npy") if file.name != LABELS)
        raise InputError(f"Name one corruption in {folder}: {abbreviate(files)}.")
    if not found:
        looked_for = " ".join(SUFFIXES)
        raise InputError(f"There are no images in {folder} ({looked_for}).{where_to_get(folder)}")
    return ImageSet([file for file, _ in found], [name for _, name in found])


def _name_classes(
    folder: str, images: ImageSet, order: ClassOrder | None, label_column: str | None
) -> ImageSet:
    """Decide what a folder's top folders are: classes, indices, or neither."""
    names = set(images.classes)
    if described := _with_label_file(folder, images, order, label_column):
        return described
    if names == {"images"}:  # Office-31 has this level.
        return find_images(os.path.join(folder, "images"), None, order, label_column=label_column)
    if is_visda_test(names):
        labels = Path(folder, "image_list.txt")
        return read_list(labels) if labels.exists() else images.without_labels()
    if kind := _what_else(folder, images):
        raise InputError(
            f"{folder} holds {kind}, not classes. Name one of them: "
            f"{abbreviate(images.class_names)}. Or read all with --data.labelled false."
        )
    numbers = [name for name in images.class_names if not is_placeholder(name)]
    if order is not None and numbers and all(name.isdecimal() for name in numbers):
        named = name_numbers(numbers, order, folder)
        return replace(images, classes=[name and named.get(name, name) for name in images.classes])
    return images


def _with_label_file(
    folder: str, images: ImageSet, order: ClassOrder | None, label_column: str | None
) -> ImageSet | None:
    """A folder's images with the labels of a standard file in it, if that has any."""
    for file in (Path(folder, name) for name in LABEL_FILES):
        if not file.is_file():
            continue
        try:
            listed = read_list(file, folder, order, label_column)
        except InputError as error:
            if label_column or order:
                raise
            log.warning("%s No labels are read from it.", error)
            continue
        # Class folders say more than bare numbers do.
        if listed.class_names and not (listed.numbered and len(images.class_names) > 1):
            log.warning("Reading the labels of %s from its %s.", folder, file.name)
            labels = dict(zip(map(os.path.normpath, listed.paths), listed.classes, strict=True))
            classes = [labels.get(os.path.normpath(path)) for path in images.paths]
            return ImageSet(images.paths, classes, listed.numbered)
    return None


def _walk(
    folder: str, class_name: str | None, entered: tuple[str, ...]
) -> Iterator[tuple[str, str | None]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(LEFT_BY_SYSTEMS):
            continue
        if entry.is_dir():
            if (real := os.path.realpath(entry)) not in entered:  # A link may lead in a circle.
                yield from _walk(entry.path, class_name or entry.name, (*entered, real))
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path, class_name


def _what_else(folder: str, images: ImageSet) -> str | None:
    """Say "splits" or "domains" if the top folders are named like those."""
    names = images.class_names
    is_nested = len(Path(images.paths[-1]).relative_to(folder).parts) > 2
    # seg_train and seg_test are splits, but freight_train and test_tube are classes.
    rests = Counter(_SPLIT.sub("", name.lower()) for name in names if _SPLIT.search(name.lower()))
    splits = max(rests.values(), default=0)
    if (splits > 1 and 2 * splits >= len(names)) or (is_nested and rests[""] == len(names) == 1):
        return "splits"
    matches = (match_classes(names, known.domains) for known in BENCHMARKS)
    if is_nested and any(len(found) == len(names) > 1 for found in matches):
        return "domains"
    return None
