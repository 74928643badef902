"""Parsing lists and tables into rows of an image's path and its label, both as written."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sfda._utils.errors import InputError, abbreviate
from sfda._utils.tables import DELIMITERS, read_lines, split_cells
from sfda.data.decoding import SUFFIXES
from sfda.data.names import plain_name

log = logging.getLogger(__name__)

# Patterns for titles as plain_name spells them. Of several columns, the earliest pattern's counts.
PATH_TITLES = ("path", "imagepath", "filepath", "imgpath", "filename", "file", "image",
               "(image|img|file|photo|pic|picture)s?(id|name|filename|file)?", "id|idcode|name",
               "(?!class|label|categor|target).*(path|id)")  # fmt: skip
LABEL_TITLES = ("classname", "labelname", "label", "labels", "class", "category", "target",
                "(true|gt|groundtruth)?(class|label|category)(es|s|name|id|idx|index)?",
                "groundtruth|truth|gt|diagnosis|dx|breed|species")  # fmt: skip
_NO_LABEL_TITLE = re.compile(r"|index|unnamed.*|split|(sub)?set|fold|caption|text|notes?|pred.*")

_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_LABEL = r'(?:[\s,;|]+(?:"((?:[^"]|"")*)"|([^",;|\t]*)))?'
_BOX = r"(?:(?<=\D\d{8})(?:\t\d+){4})?"  # Tiny ImageNet has one after each WordNet id.
_LINE = re.compile(rf'"?(.+(?:{_SUFFIX}))"?{_LABEL}{_BOX}[\s,;|]*', re.IGNORECASE)
_ID_LINE = re.compile(rf'"?([^\s",;|]+)"?{_LABEL}[\s,;|]*')
_YES, _NO = {"1", "1.0", "true", "x"}, {"0", "0.0", "false", ""}
_TITLE_LINES = 30

Row = tuple[str, str]
Column = tuple[str, Sequence[str]]  # Its title and its cells.


def read_rows(file: Path, label_column: str | None = None) -> list[Row]:
    """Read lines of ``PATH [LABEL]``, or a table with a header. A missing label is empty."""
    lines = read_lines(file)
    if header := _find_header(lines):
        rows = _table_rows(file, lines, *header, label_column)
    else:
        rows = list(_plain_rows(file, lines))
    if rows and plain_name(rows[-1][0]).rstrip(":") in ("total", "grandtotal", "sum"):
        rows.pop()
    if not rows:
        raise InputError(f"{file} names no images.")
    return [(path.replace("\\", "/"), label) for path, label in rows]


def conflicts(paths: Sequence[str], labels: Sequence[str | None]) -> dict[str, str]:
    """Describe each path that stands in several rows with different labels."""
    first: dict[str, str] = {}
    found = {}
    for path, label in zip(paths, labels, strict=True):
        earlier = first.setdefault(path, label) if label else None
        if label and earlier and earlier != label and plain_name(earlier) != plain_name(label):
            found[path] = f"{path} ({earlier}, {label})"
    return found


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """The header's line and delimiter. It may stand under a title, but never under an image."""
    candidates: list[tuple[tuple[int, ...], int, str]] = []
    above = None
    for number, line in enumerate(lines[:_TITLE_LINES]):
        splits = {delimiter: split_cells(line, delimiter) for delimiter in DELIMITERS}
        with_image = [d for d, cells in splits.items() if any(map(_is_image, cells))]
        if with_image or _LINE.fullmatch(line.strip()):
            if above is None or candidates:
                break
            for delimiter in with_image:  # No title is a usual one, but the line above fits.
                titles = split_cells(lines[above], delimiter)
                if len(titles) == len(splits[delimiter]) > 1 and all(titles[1:]):
                    return above, delimiter
            break
        for delimiter, cells in splits.items():
            titles = [plain_name(cell.lstrip("# ")) for cell in cells]
            has_label = _column(titles, LABEL_TITLES) is not None
            # A lone title must be a sure one: "Study ID" may head the page, not a column.
            sure = PATH_TITLES if sum(map(bool, titles)) > 1 else PATH_TITLES[:-1]
            if _column(titles, sure) is not None:
                candidates.append(
                    ((has_label, sum(map(bool, titles)), len(titles)), number, delimiter)
                )
        if line.strip(f'{DELIMITERS} "') and not line.startswith("# "):
            above = number
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else None


def _plain_rows(file: Path, lines: list[str]) -> Iterator[Row]:
    has_suffixes = any(re.search(_SUFFIX, line, re.IGNORECASE) for line in lines[:_TITLE_LINES])
    pattern, started = _LINE if has_suffixes else _ID_LINE, False
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line.strip(f'{DELIMITERS} "') or line.startswith("# "):
            continue
        match = pattern.fullmatch(line.lstrip(DELIMITERS))
        if not (match or started or re.search(_SUFFIX, line, re.IGNORECASE)) and has_suffixes:
            continue  # A title.
        label = match and ((match[2] or "").replace('""', '"') or match[3] or "").strip()
        if not match or re.fullmatch(r"[\d.]+(\s+[\d.]+)+", label or ""):
            raise InputError(
                f"Line {number} of {file} is not an image's path with at most one label: "
                f"{line[:80]!r}. A table needs a header with the columns path and label."
            )
        started = True
        yield match[1], label or ""


def _table_rows(
    file: Path, lines: list[str], start: int, delimiter: str, label_column: str | None
) -> list[Row]:
    ended = (f"{line}\n" for line in lines[start:])
    table = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, numbers = [], []
    try:
        titles = [title.strip().lstrip("# ") for title in next(table)]
        for row in table:
            cells = [cell.strip() for cell in row] + [""] * (len(titles) - len(row))
            if not any(cells) or cells == titles or (cells[0][:2] == "# " and not any(cells[1:])):
                continue
            if any(cells[len(titles) :]):
                raise csv.Error(f"it has more cells than the header; quote any {delimiter!r}")
            rows.append(cells)
            numbers.append(start + table.line_num)
    except csv.Error as error:
        raise InputError(f"Line {start + table.line_num} of {file}: {error}.") from error
    if not rows:
        return []
    columns = list(zip(titles, zip(*rows, strict=False), strict=False))
    _, paths = columns.pop(_path_column(titles, rows[0]))
    if "" in paths:
        raise InputError(f"Line {numbers[paths.index('')]} of {file}: it has no path.")
    return list(zip(paths, _labels(file, columns, label_column) or [""] * len(paths), strict=True))


def _path_column(titles: list[str], first_row: list[str]) -> int:
    """The best title's, among the columns that hold file names if any does."""
    places = [i for i, cell in enumerate(first_row) if _is_image(cell)] or range(len(titles))
    return places[_column([plain_name(titles[i]) for i in places], PATH_TITLES) or 0]


def _labels(
    file: Path, columns: Sequence[Column], label_column: str | None
) -> Sequence[str] | None:
    titles = [title for title, _ in columns]
    wanted = [re.escape(plain_name(label_column))] if label_column else LABEL_TITLES
    named = _column([plain_name(title) for title in titles], wanted)
    if label_column and named is None:
        raise InputError(f"{file} has no column {label_column}, only {abbreviate(titles, 10)}.")
    if named is not None:
        return columns[named][1]
    if one_hot := _one_hot(file, columns):
        return one_hot
    others = [
        (title, cells)
        for title, cells in columns
        if not _NO_LABEL_TITLE.fullmatch(plain := plain_name(title))
        and _column([plain], PATH_TITLES[:-1]) is None
    ]
    if len(others) == 1 and _looks_like_classes(others[0][1]):
        log.warning("Reading the column %s of %s as the labels.", others[0][0], file)
        return others[0][1]
    if any(titles):
        log.warning(
            "%s has no label column (only %s), so nothing is scored. Give --data.label_column.",
            file,
            abbreviate(filter(None, titles)),
        )
    return None


def _one_hot(file: Path, columns: Sequence[Column]) -> list[str] | None:
    """The titles of the marked columns, if most rows mark exactly one."""
    marks = {
        title: [cell.lower() in _YES for cell in cells]
        for title, cells in columns
        if title and any(cells) and {cell.lower() for cell in cells} <= _YES | _NO
    }
    rows = zip(*marks.values(), strict=True)
    marked = [[title for title, mark in zip(marks, row, strict=True) if mark] for row in rows]
    if len(marks) < 2 or 2 * sum(len(titles) == 1 for titles in marked) < len(marked):
        return None
    if several := next((titles for titles in marked if len(titles) > 1), None):
        raise InputError(
            f"A row of {file} marks several classes ({abbreviate(several)}), but an image has one. "
            "Mend it, or name one column with --data.label_column."
        )
    return ["".join(titles) for titles in marked]


def _looks_like_classes(cells: Sequence[str]) -> bool:
    """Whether a column's values repeat, and are no measurements."""
    values = set(cells)
    has_fractions = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", value) for value in values)
    return len(values) <= max(20, len(cells) // 2) and not has_fractions


def _column(titles: list[str], patterns: Sequence[str]) -> int | None:
    matches = (i for p in patterns for i, title in enumerate(titles) if re.fullmatch(p, title))
    return next(matches, None)
