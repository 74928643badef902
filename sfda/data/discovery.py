"""Finding the images that a path stands for."""

import os
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from sfda._utils.errors import InputError, abbreviate
from sfda.data.arrays import LABELS, SEVERITIES, read_corruption
from sfda.data.benchmarks import BENCHMARKS, is_visda_test, where_to_get
from sfda.data.decoding import SUFFIXES
from sfda.data.image_set import ImageSet, match_classes
from sfda.data.lists import read_list
from sfda.models.class_orders import ClassOrder

ARCHIVES = (".zip", ".tar", ".gz", ".tgz")
LEFT_BY_SYSTEMS = (".", "__MACOSX", "@eaDir")


def find_images(
    path: str | PathLike[str],
    root: str | None = None,
    class_order: ClassOrder | None = None,
    severity: int = SEVERITIES,
) -> ImageSet:
    """List a folder in sorted order, or a list file or CSV file in its own.

    In a folder, an image's class is the top folder that it lies in; one in none has no label.

    Args:
        path: A folder, a list file, a CSV file, one image, or a corruption of CIFAR-10-C or -100-C.
        root: Where a list's images are, if not beside it.
        class_order: What a list's numbers stand for, if its folders do not say.
        severity: Of a CIFAR corruption, from 1 to 5.
    """
    path = os.fspath(path)
    if os.path.isdir(path):
        return _read_folder(path)
    if not os.path.exists(path):
        raise InputError(f"The data path {path} does not exist.{where_to_get(path)}")
    if path.lower().endswith(ARCHIVES):
        raise InputError(f"{path} is an archive. Unpack it, and name the folder.")
    if path.lower().endswith(SUFFIXES):
        return ImageSet([path], [None])
    if path.endswith(".npy"):
        return read_corruption(Path(path), severity, class_order)
    return read_list(Path(path), root, class_order)


def _read_folder(folder: str) -> ImageSet:
    found = list(_walk(folder, None, (os.path.realpath(folder),)))
    images = ImageSet([file for file, _ in found], [name for _, name in found])
    names = set(images.classes)
    if not found and Path(folder, LABELS).exists():
        files = sorted(file.name for file in Path(folder).glob("*.npy") if file.name != LABELS)
        raise InputError(f"Name one corruption in {folder}: {abbreviate(files)}.")
    if not found:
        looked_for = " ".join(SUFFIXES)
        raise InputError(f"There are no images in {folder} ({looked_for}).{where_to_get(folder)}")
    if names == {"images"}:  # Office-31 has this level.
        return _read_folder(os.path.join(folder, "images"))
    if is_visda_test(names):
        labels = Path(folder, "image_list.txt")
        return read_list(labels) if labels.exists() else images.without_labels()
    if _holds_domains(folder, images):
        domains = abbreviate(images.class_names)
        raise InputError(f"{folder} holds domains, not classes. Name one of them: {domains}.")
    return images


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


def _holds_domains(folder: str, images: ImageSet) -> bool:
    """Whether the top folders are named like a benchmark's domains, with more folders inside."""
    names = images.class_names
    matches = (match_classes(names, known.domains) for known in BENCHMARKS)
    is_nested = len(Path(images.paths[-1]).relative_to(folder).parts) > 2
    return is_nested and any(len(found) == len(names) > 1 for found in matches)
