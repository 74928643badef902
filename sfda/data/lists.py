"""Reading list files and CSV files: which images they name, and of which classes."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from sfda._utils.errors import InputError, abbreviate
from sfda._utils.files import read_lines
from sfda.data.benchmarks import is_visda_test
from sfda.data.decoding import SUFFIXES
from sfda.data.image_set import ImageSet, match_classes, plain_name
from sfda.data.relocation import common_start, locate
from sfda.models.class_orders import ClassOrder, class_order

log = logging.getLogger(__name__)

# Of several such columns, the first that is listed here counts.
PATH_COLUMNS = ("path", "image_path", "file_path", "img_path", "file_name", "file", "image")
LABEL_COLUMNS = ("class_name", "label_name", "label", "labels", "class", "category", "target")

_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_LINE = re.compile(rf'"?(.+(?:{_SUFFIX}))"?(?:[\s,;]+"?([^",;\t]*)"?)?[\s,;]*', re.IGNORECASE)
_INDEX = re.compile(r"([0-9]+)(?:\.0+)?")  # A table with gaps turns 3 into 3.0.
_NO_LABEL = ("", "-1", "-1.0")
_NO_NUMBER = ("nan", "na", "n/a", "#n/a", "null", "none")  # Among words, these may be classes.

Row = tuple[str, str]


def read_list(file: Path, root: str | None = None, order: ClassOrder | None = None) -> ImageSet:
    """Read lines of ``PATH [LABEL]``, or a table with a path column, in the file's order.

    A label in words is the class's name. A number is an index into someone's class order, so the
    name comes from ``order``, or else from the folder that the image lies in.
    """
    rows = list(_rows(file))
    if not rows:
        raise InputError(f"{file} names no images.")
    paths = [path.replace("\\", "/") for path, _ in rows]
    labels = [None if label in _NO_LABEL else label for _, label in rows]
    distinct = {label for label in labels if label is not None}
    numbers = {label: match[1] for label in distinct if (match := _INDEX.fullmatch(label))}
    words = sorted(word for word in distinct - set(numbers) if word.casefold() not in _NO_NUMBER)
    if words or not numbers:
        if numbers:
            mixed = "%s has numbers and words (%s) as labels. All are read as class names."
            log.warning(mixed, file, abbreviate(words, 3))
        return ImageSet(locate(paths, file, root), labels)
    indices = [numbers.get(label or "") for label in labels]
    names = _names_of_indices(file, paths, indices, order)
    return ImageSet(locate(paths, file, root), names or indices, numbered=names is None)


def _rows(file: Path) -> Iterator[Row]:
    lines = read_lines(file)
    # A header may stand under a title, but never under an image.
    for number, line in enumerate(lines[:20]):
        for delimiter in ",;\t":
            header = [plain_name(cell.strip('" ')) for cell in line.split(delimiter)]
            if _column(header, PATH_COLUMNS) is not None:
                return _table_rows(file, lines, number, delimiter)
        if _LINE.fullmatch(line.strip()):
            break
    return _plain_rows(file, lines)


def _plain_rows(file: Path, lines: list[str]) -> Iterator[Row]:
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line.strip(",; \t") or line.startswith("# "):
            continue
        match = _LINE.fullmatch(line)
        if not match or re.fullmatch(r"[\d.]+(\s+[\d.]+)+", match[2] or ""):
            raise InputError(
                f"Line {number} of {file} is not an image's path with at most one label: "
                f"{line[:80]!r}. A table needs a header with the columns path and label."
            )
        yield match[1], (match[2] or "").strip()


def _table_rows(file: Path, lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    ended = (f"{line}\n" for line in lines[start:])
    table = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        titles = next(table)
        header = [plain_name(title) for title in titles]
        path, label = _column(header, PATH_COLUMNS) or 0, _column(header, LABEL_COLUMNS)
        if label is None and sum(map(bool, header)) > 1:
            log.warning(
                "%s has no label column (only %s), so nothing is scored.", file, abbreviate(titles)
            )
        for row in table:
            cells = [cell.strip() for cell in row] + [""] * len(header)
            if not any(cells) or row == titles:
                continue
            if any(cells[len(header) :]):
                raise csv.Error(f"it has more cells than the header; quote any {delimiter!r}")
            if not cells[path]:
                raise csv.Error("it has no path")
            yield cells[path], "" if label is None else cells[label]
    except csv.Error as error:
        raise InputError(f"Line {start + table.line_num} of {file}: {error}.") from error


def _column(header: list[str], titles: Sequence[str]) -> int | None:
    return next((header.index(title) for title in map(plain_name, titles) if title in header), None)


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
    if (highest := max(int(index) for _, index in pairs)) >= len(names):
        raise InputError(
            f"{file} has the label {highest}; the class order ends at {len(names) - 1}."
        )
    if by_folder:
        places = match_classes(sorted(set(by_folder.values())), names)
        for folder, index in sorted(pairs):
            if places.get(name := by_folder[folder], int(index)) != int(index):
                raise InputError(
                    f"{file} gives {name} the label {index}, but the class order gives it "
                    f"{places[name]}. Leave out the order to go by the folders."
                )
    return [index and names[int(index)] for index in indices]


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
