"""Finding, on this machine, the images that a list from another one names."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path

from sfda._utils.errors import InputError
from sfda.data.benchmarks import where_to_get
from sfda.data.image_set import match_classes

log = logging.getLogger(__name__)

PROBES = 32


def locate(paths: list[str], file: Path, root: str | None) -> list[str]:
    """Replace the folder that all ``paths`` start with by the one that holds them here."""
    folders = {path[: path.rfind("/") + 1] for path in paths}
    start = "".join(f"{part}/" for part in common_start(f.split("/")[:-1] for f in folders))
    probes = [path[len(start) :] for path in paths[:: len(paths) // PROBES + 1]]
    for folder, is_moved in _candidates(start, file, root):
        if 2 * sum(os.path.isfile(_join(folder, rest)) for rest in probes) >= len(probes):
            if is_moved:
                log.warning("Reading the folder %s of %s from %s.", start, file.name, folder or ".")
            return [_join(folder, path[len(start) :]) for path in paths]
    raise InputError(
        f"Most images that {file} names, such as {paths[0]}, are not under {root or file.parent}. "
        f"Give the folder that holds them as --data.root.{where_to_get(f'{file} {paths[0]}')}"
    )


def common_start(folders: Iterable[list[str]]) -> list[str]:
    """The leading parts in which all of ``folders`` agree."""
    levels = map(set, zip(*folders, strict=False))
    return [name for (name,) in takewhile(lambda names: len(names) == 1, levels)]


def _join(folder: str, rest: str) -> str:
    """A list from macOS spells accents apart, and one for it together."""
    if rest.isascii():
        return os.path.join(folder, rest)
    spellings = (rest, unicodedata.normalize("NFC", rest), unicodedata.normalize("NFD", rest))
    paths = [os.path.join(folder, spelling) for spelling in spellings]
    return next(filter(os.path.exists, paths), paths[0])


def _candidates(start: str, file: Path, root: str | None) -> Iterator[tuple[str, bool]]:
    """Folders to try, from the whole of ``start`` to none of it, and whether some is left out."""
    beside = os.path.dirname(file)
    above = os.path.normpath(os.path.join(beside, os.pardir))
    bases = [root] if root else [beside, above]
    if not root:
        yield os.path.join(beside, start), False
        yield start, False
    parts = [part for part in start.split("/") if part not in ("", ".")]
    for dropped in range(len(parts) + 1):
        for base in bases:
            folder = _descend(base, parts[dropped:])
            yield folder, dropped > 0
            yield os.path.join(folder, "images"), dropped > 0  # Office-31 has this level.
    if root and os.path.isabs(start):
        yield start, False


def _descend(folder: str, parts: list[str]) -> str:
    """Follow ``parts`` as people spell them: Office-Home's "Real World" is RealWorld in lists."""
    for part in parts:
        if not os.path.isdir(os.path.join(folder, part)) and os.path.isdir(folder or "."):
            names = [entry.name for entry in os.scandir(folder or ".") if entry.is_dir()]
            if (index := match_classes([part], names).get(part)) is not None:
                part = names[index]
            elif part == "images":
                continue
        folder = os.path.join(folder, part)
    return folder
