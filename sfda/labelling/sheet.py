"""A sheet of labels: a table with the columns path and label, or images in class folders."""

import csv
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path

from sfda._utils.errors import InputError, abbreviate
from sfda._utils.files import as_cell
from sfda.data.decoding import file_of
from sfda.data.discovery import list_folder
from sfda.data.image_set import ImageSet
from sfda.data.label_files import Row, conflicts, read_rows
from sfda.data.names import is_placeholder, is_typo_of, match_classes, plain_name
from sfda.data.relocation import locate
from sfda.types import UNKNOWN

NEW = "(new)"
"""After a name, it confirms that the name is no typo."""


def empty_sheet(paths: Sequence[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([("path", "label"), *((as_cell(p, "./"), "") for p in paths)])
    # Without the byte order mark, Excel reads UTF-8 as cp1252.
    encoding = "utf-8" if text.getvalue().isascii() else "utf-8-sig"
    return text.getvalue().encode(encoding, "surrogateescape")


def read_sheet(sheet: str | Path) -> list[Row]:
    """Each row's path and label as they are written. In a folder, a loose image's is empty."""
    if os.path.isdir(sheet):
        images = list_folder(os.fspath(sheet))
        return [(p, name or "") for p, name in zip(images.paths, images.classes, strict=True)]
    if not os.path.exists(sheet):
        raise InputError(f"The labels {sheet} do not exist.")
    return [(path, unguard(label)) for path, label in read_rows(Path(sheet))]


def unguard(cell: str) -> str:
    """Undo ``as_cell``."""
    return cell[1:] if cell.startswith("'") and as_cell(cell[1:]) == cell else cell


def read_labels(sheets: Sequence[str], root: str | None = None) -> ImageSet:
    """The images that the sheets label, each once, with their labels as they are written."""
    rows: list[Row] = []
    for sheet in sheets:
        own = read_sheet(sheet)
        paths = [path for path, _ in own]
        paths = paths if os.path.isdir(sheet) else _locate(paths, Path(sheet), root)
        filled = [(path, label) for path, (_, label) in zip(paths, own, strict=True) if label]
        if not filled:
            raise InputError(
                f"{sheet} holds no labels. Fill it in, or name the copy that you saved."
            )
        if missing := [path for path, _ in filled if not os.path.isfile(file_of(path))]:
            raise InputError(f"{sheet} labels images that do not exist: {abbreviate(missing)}.")
        rows += filled
    check_consistent([(os.path.realpath(path), label) for path, label in rows])
    distinct = {os.path.realpath(path): (path, label) for path, label in rows}.values()
    return ImageSet([path for path, _ in distinct], [label for _, label in distinct])


def check_consistent(rows: Sequence[Row]) -> None:
    labels = [None if is_placeholder(label) else _unmarked(label) for _, label in rows]
    if clashes := conflicts([path for path, _ in rows], labels):
        raise InputError(f"These images have different labels: {abbreviate(clashes.values())}.")


def clean_labels(labels: Sequence[str], class_names: Sequence[str]) -> list[str | None]:
    """Give each label as a known class, ``unknown``, a new class's name, or None for no label.

    >>> clean_labels(["Dog", "?", "UNKNOWN", "Fox", "fox", "bat (new)"], ["cat", "dog"])
    ['dog', None, 'unknown', 'Fox', 'Fox', 'bat']
    """
    known = [*class_names] + [UNKNOWN] * (not match_classes([UNKNOWN], class_names))
    written = list(dict.fromkeys(map(_unmarked, labels)))
    matches = match_classes(written, known)
    confirmed = {plain_name(_unmarked(label)) for label in labels if _unmarked(label) != label}
    cleaned: dict[str, str | None] = {name: known[index] for name, index in matches.items()}
    new: dict[str, str] = {}  # The first spelling of each new class.
    for name in (name for name in written if name not in matches):
        is_none = not name or (is_placeholder(name) and plain_name(name) not in confirmed)
        cleaned[name] = None if is_none else new.setdefault(plain_name(name), name)
    doubts = [
        doubt
        for plain, name in new.items()
        if plain not in confirmed and (doubt := _doubt(name, class_names, [*known, *new.values()]))
    ]
    if doubts:
        raise InputError(
            f"Check these labels: {abbreviate(doubts, 10)}. Correct them or, for a class that is "
            f"really new, write {NEW} after its name."
        )
    return [cleaned[_unmarked(label)] for label in labels]


def _unmarked(label: str) -> str:
    return re.sub(rf"\s*{re.escape(NEW)}$", "", label, flags=re.IGNORECASE)


def _doubt(name: str, class_names: Sequence[str], others: Sequence[str]) -> str | None:
    """Why a name may not be meant as a new class."""
    if meant := [other for other in others if is_typo_of(name, other)]:
        return f"{name!r} (did you mean {meant[0]!r}?)"
    if re.fullmatch(r"[\d.,]+", name) and not any(map(str.isdecimal, class_names)):
        return f"{name!r} (a number, where the classes have names)"
    if re.fullmatch(r"#[A-Z/0]+[!?]|.+\?", name):
        return f"{name!r} (not a name)"
    return None


def _locate(paths: list[str], sheet: Path, root: str | None) -> list[str]:
    """A sheet from ``sfda review`` has the run's own paths, wherever the browser saved it."""
    if all(os.path.isfile(file_of(path)) for path in paths) and not any(
        os.path.isfile(sheet.parent / path) for path in paths if not os.path.isabs(path)
    ):
        return paths
    return locate(paths, sheet, root)
