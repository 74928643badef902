"""What a list or table says: where its images are, and of which classes."""

import logging
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from sfda._utils.errors import InputError, abbreviate
from sfda._utils.tables import whole_number
from sfda.data.benchmarks import is_visda_test
from sfda.data.image_set import ImageSet
from sfda.data.label_files import conflicts, read_rows
from sfda.data.names import is_placeholder, match_classes
from sfda.data.relocation import common_start, locate
from sfda.models.class_orders import ClassOrder, class_order

log = logging.getLogger(__name__)

_NO_LABEL = ("", "-1", "-1.0")


def read_list(
    file: Path,
    root: str | None = None,
    order: ClassOrder | None = None,
    label_column: str | None = None,
) -> ImageSet:
    """Read lines of ``PATH [LABEL]``, or a table with a path column, in the file's order.

    A label in words is the class's name. A number is an index into someone's class order, so the
    name comes from ``order``, or else from the folder that the image lies in.
    """
    rows = read_rows(file, label_column)
    paths = [path for path, _ in rows]
    labels = [None if label in _NO_LABEL else label for _, label in rows]
    found = locate(paths, file, root)
    if clashes := conflicts(found, labels):
        twice = "%s gives these images different labels, so no score counts them: %s."
        log.warning(twice, file, abbreviate(clashes.values()))
        labels = [None if p in clashes else label for p, label in zip(found, labels, strict=True)]
    distinct = {label for label in labels if label is not None}
    numbers = {
        label: label if label.isdecimal() else str(number)
        for label in distinct
        if (number := whole_number(label)) is not None
    }
    words = sorted(word for word in distinct - set(numbers) if not is_placeholder(word))
    if words or not numbers:
        if numbers:
            mixed = "%s has numbers and words (%s) as labels. All are read as class names."
            log.warning(mixed, file, abbreviate(words, 3))
        return ImageSet(found, labels)
    indices = [numbers.get(label or "") for label in labels]
    names = _names_of_indices(file, paths, indices, order)
    return ImageSet(found, names or indices, numbered=names is None)


def name_numbers(numbers: Collection[str], order: ClassOrder, origin: object) -> dict[str, str]:
    """Name each index. They count from 0, unless they are exactly 1 to the number of classes."""
    names, values = class_order(order), {int(number) for number in numbers}
    first = int(values == set(range(1, len(names) + 1)))
    if max(values) - first >= len(names):
        raise InputError(
            f"{origin} has the label {max(values)}; the class order ends at {len(names) - 1}."
        )
    if first:
        log.warning("The labels of %s are read as counting from 1: 1 is %s.", origin, names[0])
    return {number: names[int(number) - first] for number in numbers}


def _names_of_indices(
    file: Path, paths: list[str], indices: list[str | None], order: ClassOrder | None
) -> list[str | None] | None:
    """Each image's class, or None if nothing says what the indices stand for."""
    folders = [path.rpartition("/")[0] for path in paths]
    pairs = {(folder, index) for folder, index in zip(folders, indices, strict=True) if index}
    if order is None and is_visda_test({folder.rpartition("/")[2] for folder, _ in pairs}):
        order = "visda"
    by_folder = _class_folders(pairs)
    if order is None:
        if by_folder is None:
            return None
        return [index and by_folder[f] for f, index in zip(folders, indices, strict=True)]
    names = class_order(order)
    named = name_numbers({index for _, index in pairs}, names, file)
    if by_folder:
        places = match_classes(sorted(set(by_folder.values())), names)
        for folder, index in sorted(pairs):
            if (name := by_folder[folder]) in places and names[places[name]] != named[index]:
                raise InputError(
                    f"{file} gives {name} the label {index}, but the class order gives it "
                    f"{places[name]}. Leave out the order to go by the folders."
                )
    return [index and named[index] for index in indices]


def _class_folders(pairs: set[tuple[str, str]]) -> dict[str, str] | None:
    """Name each folder's class after the outermost level of the paths that decides the index."""
    parts = {folder: folder.split("/") for folder, _ in pairs}
    shared = len(common_start(parts.values()))
    for level in (*range(shared, min(map(len, parts.values()))), -1):
        named = {(parts[folder][level], index) for folder, index in pairs}
        names, uses = {name for name, _ in named}, Counter(index for _, index in named)
        # Open-set lists give all their unknown classes one index, so one may have many names.
        if len(names) == len(named) and sum(n > 1 for n in uses.values()) <= 1 and all(names):
            return {folder: parts[folder][level] for folder in parts}
    return None
