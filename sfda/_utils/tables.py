"""A user's list or table as lines of text, whatever program saved it."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from sfda._utils.errors import InputError

log = logging.getLogger(__name__)

DELIMITERS = "\t,;|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: Path) -> str:
    """Read text as editors and Excel save it: in UTF-8, UTF-16 or cp1252."""
    found = from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, threshold=100)
    if not found:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or cp1252. Save it as CSV UTF-8.")
    return str(min(found, key=lambda match: ENCODINGS.index(match.encoding)))


def read_lines(path: Path) -> list[str]:
    """The lines of a text file. A workbook's rows and JSON records become tab-separated lines."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers", ".parquet"):
        raise InputError(f"Cannot read a {suffix} file. Save {path} as .csv or .xlsx.")
    if suffix in (".xlsx", ".xlsm"):
        text = _as_text(_workbook_rows(path))
    elif suffix in (".json", ".jsonl", ".ndjson"):
        text = _as_text(_json_rows(path))
    else:
        text = read_text(path)
    # A table that was copied from Markdown comes with its fences.
    return ["" if line.startswith("```") else line for line in re.split(r"\r\n?|\n", text)]


def whole_number(cell: str) -> int | None:
    """An index as tables spell it; None for anything else.

    >>> [whole_number(cell) for cell in ("03", "3.0", "3,00", "1.1e+01", "3.5", "-1", "1,000")]
    [3, 3, 3, 11, None, None, None]
    """
    if not re.fullmatch(r"\d{1,15}(\.0+|,00?|(\.\d+)?[eE]\+\d\d)?", cell):
        return None
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() else None


def split_cells(line: str, delimiter: str) -> list[str]:
    """One line's cells, without quotes and surrounding spaces.

    >>> split_cells('a; "b;c" ;', ";")
    ['a', 'b;c', '']
    """
    cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _as_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(rows)
    return text.getvalue()


def _workbook_rows(path: Path) -> list[tuple[Any, ...]]:
    from openpyxl import load_workbook

    try:
        book = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs state them wrongly, which would drop rows.
            rows = list(sheet.values)
            if sheet.sheet_state == "visible" and any(c is not None for row in rows for c in row):
                sheets[sheet.title] = rows
    except Exception as error:  # A damaged workbook raises errors of every kind.
        raise InputError(f"Cannot read the workbook {path}: {error}.") from error
    if len(sheets) > 1:
        log.warning("%s has several sheets. Reading the first, %s.", path, next(iter(sheets)))
    return next(iter(sheets.values()), [])


def _json_rows(path: Path) -> list[Iterable[Any]]:
    """The rows of a list of records, of one record a line, of a list, or of a mapping."""
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            content = json.loads(text)
        else:
            content = [json.loads(line) for line in text.split("\n") if line.strip()]
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}, in {error.doc[:60]!r}.") from error
    if isinstance(content, list) and all(isinstance(item, dict) for item in content):
        titles = list(dict.fromkeys(key for item in content for key in item))
        return [titles, *([item.get(key) for key in titles] for item in content)]
    if isinstance(content, dict):
        content = content.get("id2label", content)
        return [[key, *_as_row(value)] for key, value in content.items()]
    return [_as_row(item) for item in _as_row(content)]


def _as_row(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
