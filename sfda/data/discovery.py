"""Finding the images under a path."""

import os
from collections.abc import Iterator
from os import PathLike

from sfda.data.decoding import SUFFIXES
from sfda.data.image_set import ImageSet
from sfda.errors import InputError


def find_images(path: str | PathLike[str]) -> ImageSet:
    """List a folder of class folders, or a flat folder, in sorted order.

    An image's class is the top folder that it lies in; one that lies in none has no label.
    """
    path = os.fspath(path)
    if not os.path.isdir(path):
        reason = "is not a folder" if os.path.exists(path) else "does not exist"
        raise InputError(f"The data path {path} {reason}.")
    found = list(_walk(path, None))
    if not found:
        raise InputError(f"There are no images in {path} (looked for {' '.join(SUFFIXES)}).")
    if all(name == "images" for _, name in found):  # Office-31 has this level.
        return find_images(os.path.join(path, "images"))
    return ImageSet([file for file, _ in found], [name for _, name in found])


def _walk(folder: str, class_name: str | None) -> Iterator[tuple[str, str | None]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, class_name or entry.name)
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path, class_name
