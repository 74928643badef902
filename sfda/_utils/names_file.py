"""Reading a file of class names."""

import logging
import re
from pathlib import Path

from sfda._utils.errors import InputError
from sfda._utils.tables import DELIMITERS, read_lines, split_cells, whole_number

log = logging.getLogger(__name__)

_TITLE = re.compile(
    r"((class|label|category|display)[\s_-]?)?names?|class(es)?|labels?|categor(y|ies)|species",
    re.IGNORECASE,
)
_PADDING = f"{DELIMITERS} \xa0"


def read_names_file(path: Path) -> list[str]:
    """Read a name on each line, or names beside their indices, with or without a header."""
    lines = [line.rstrip(_PADDING) for line in read_lines(path)]
    has_title = [bool(line) for line in lines[:3]] == [True, False, True]
    lines = [line for line in lines if line.strip(f'{_PADDING}"') and not line.startswith("# ")]
    if not lines:
        raise InputError(f"{path} holds no class names.")
    if len(lines) == 1:  # A model has two classes or more, so they share the line.
        return max((split_cells(lines[0], delimiter) for delimiter in DELIMITERS), key=len)
    for delimiter in (*DELIMITERS, ":", " "):
        if names := _indexed_names(path, lines, delimiter):
            return names
    names = [split_cells(line.strip(_PADDING), "\0")[0] for line in lines]
    # A header stands on the first line, or under a title and an empty line.
    top = 1 if has_title and _TITLE.fullmatch(names[1].rstrip(":")) else 0
    if _TITLE.fullmatch(names[top].rstrip(":")):
        log.warning("The line %r of %s is read as a header, not as a class.", names[top], path)
        return names[top + 1 :]
    return names


def _indexed_names(path: Path, lines: list[str], delimiter: str) -> list[str] | None:
    """The names in the order of a column of numbers, if the lines have one at either end."""
    rows = [split_cells(line.strip(), delimiter) for line in lines]
    for side in (0, -1):
        numbered = [len(row) > 1 and whole_number(row[side]) is not None for row in rows]
        start = numbered.index(True) if any(numbered) else len(rows)
        if start > 3 or sum(numbered) < max(2, 0.6 * (len(rows) - start)):
            continue
        if not all(numbered[start:]):
            if delimiter in ": ":
                continue
            odd = lines[numbered.index(False, start)]
            raise InputError(f"{path} numbers its classes, but not in the line {odd[:80]!r}.")
        indices = [whole_number(row[side]) or 0 for row in rows[start:]]
        counts_up = sorted(indices) == list(range(min(indices), min(indices) + len(indices)))
        others = [row[1:] if side == 0 else row[:-1] for row in rows[start:]]
        if delimiter in ": ":
            # "stage 1", "2 stars" and "0 - zero" are names. What stands beside an index is a word,
            # and hardly ever repeats.
            names = [delimiter.join(cells) for cells in others]
            are_words = len({name for name in names if name[:1].isalnum()}) > 0.9 * len(names)
            has_header = not start or any(map(_TITLE.fullmatch, rows[start - 1]))
            if not (counts_up and are_words and has_header and min(indices) <= 1 + side):
                continue
        else:
            names = _name_column(rows[start - 1] if start else [], rows[start:], others)
        if len(set(names)) < 2:
            continue
        if not counts_up or min(indices) > 1:
            raise InputError(f"The numbers in {path} must count its classes up from 0 or from 1.")
        return [name for _, name in sorted(zip(indices, names, strict=True))]
    return None


def _name_column(header: list[str], rows: list[list[str]], others: list[list[str]]) -> list[str]:
    """The column that the header calls the names; otherwise the first beside the numbers."""
    for column, title in reversed(list(enumerate(header))):
        cells = [row[column] for row in rows if column < len(row)]
        if _TITLE.fullmatch(title) and len(cells) == len(rows) and whole_number(cells[0]) is None:
            return cells
    return [cells[0] for cells in others]
