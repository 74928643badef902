"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from sfda._utils.errors import InputError


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of ``path`` once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save buries the operating system's error under one of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, f"Could not write {path}: {cause.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path, newest_format: int | None) -> dict[str, Any]:
    """Read one of our JSON files, each of which states its ``format``."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    check_format(content, path, newest_format)
    return content


def check_format(content: Any, path: Path, newest: int | None) -> None:
    """Refuse a file that is not ours, or that a later version wrote."""
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, int):
        raise InputError(f"{path} was not written by sfda: it states no format.")
    if newest is not None and found > newest:
        raise InputError(f"{path} has format {found}; this sfda reads up to {newest}. Upgrade it.")


def check_archive(path: Path, remedy: str = "") -> None:
    """Verify the checksums in a file of ``torch.save``, which ``torch.load`` ignores."""
    with path.open("rb") as file:
        try:
            is_whole = zipfile.ZipFile(file).testzip() is None
        except Exception:  # A damaged directory raises errors of many kinds.
            is_whole = False
    if not is_whole:
        raise InputError(f"{path} is damaged. {remedy}".strip())


def as_cell(text: str, guard: str = "'") -> str:
    """Keep a spreadsheet from running a user's text as a formula.

    >>> as_cell("=1+1"), as_cell("-5"), as_cell("@home/a.jpg", guard="./")
    ("'=1+1", '-5', './@home/a.jpg')
    """
    return guard + text if re.match(r"(?![+-]\d*\.?\d*$)[=+\-@\t\r]", text) else text
