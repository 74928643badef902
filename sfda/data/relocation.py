"""Finding, on this machine, the images that a list from another one names."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path

from sfda._utils.errors import InputError, abbreviate
from sfda.data.benchmarks import where_to_get
from sfda.data.decoding import SUFFIXES, file_of
from sfda.data.names import match_classes

log = logging.getLogger(__name__)

PROBES = 32
SEARCH_DEPTH = 3
LEFT_BY_SYSTEMS = (".", "__MACOSX", "@eaDir")


def locate(paths: list[str], file: Path, root: str | None) -> list[str]:
    """Replace the folder that all ``paths`` start with by the one that holds them here."""
    folders = {path[: path.rfind("/") + 1] for path in paths}
    start = "".join(f"{part}/" for part in common_start(f.split("/")[:-1] for f in folders))
    probes = [path[len(start) :] for path in paths[:: len(paths) // PROBES + 1]]
    for folder, is_moved in _candidates(start, file, root):
        if 2 * sum(os.path.isfile(file_of(_join(folder, rest))) for rest in probes) >= len(probes):
            if is_moved:
                log.warning("Reading the folder %s of %s from %s.", start, file.name, folder or ".")
            return [_join(folder, path[len(start) :]) for path in paths]
    if found := _search(paths, file, root or os.path.dirname(file)):
        return found
    raise InputError(
        f"Most images that {file} names, such as {paths[0]}, are not under {root or file.parent}. "
        f"Give the folder that holds them as --data.root.{where_to_get(f'{file} {paths[0]}')}"
    )


def common_start(folders: Iterable[list[str]]) -> list[str]:
    """The leading parts in which all of ``folders`` agree."""
    levels = map(set, zip(*folders, strict=False))
    return [name for (name,) in takewhile(lambda names: len(names) == 1, levels)]


def _search(paths: list[str], file: Path, base: str) -> list[str] | None:
    """Find names that lack their extension or their folder, in the folders under ``base``."""
    depths = {path.strip("/").count("/") + 1 for path in paths}
    wanted = {_key(path) for path in paths}
    found: dict[str, dict[str, list[str]]] = defaultdict(dict)  # By key, then by starting folder.
    for folder, parts, name in _files_under(base, SEARCH_DEPTH + max(depths) - 1):
        for depth in (depth for depth in depths if depth <= len(parts) + 1):
            cut = len(parts) + 1 - depth
            if (key := _key("/".join([*parts[cut:], name]))) in wanted:
                start = os.path.join(base, *parts[:cut])
                found[key].setdefault(start, []).append(os.path.join(folder, name))
    if 2 * len(found) < len(wanted):
        return None
    # train/ and test/ may both hold a 1.jpg. The list is of the folder that is named like it.
    starts = {start for places in found.values() for start in places}
    alike = {s for s in starts if file.stem[:4].lower() in os.path.relpath(s, base or ".").lower()}
    located = []
    for path in paths:
        places = found.get(_key(path), {})
        files = [f for start in (alike & places.keys()) or places for f in places[start]]
        if len(files) > 1:
            raise InputError(
                f"{path} in {file} could be {abbreviate(sorted(files), 3)}. Give the folder that "
                "holds the images as --data.root, or the files' whole names."
            )
        located.append(files[0] if files else os.path.join(base, path))
    used = sorted({os.path.dirname(path) or "." for path in located if os.path.isfile(path)})
    log.warning("Reading the images of %s from %s.", file.name, abbreviate(used, 3))
    return located


def _files_under(
    folder: str, depth: int, parts: tuple[str, ...] = ()
) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """Each image's folder, the folders that lead to it, and its name."""
    for _, folders, names in islice(os.walk(folder or "."), 1):
        yield from ((folder, parts, name) for name in names if name.lower().endswith(SUFFIXES))
        for name in folders if depth else ():
            if not name.startswith(LEFT_BY_SYSTEMS):
                yield from _files_under(os.path.join(folder, name), depth - 1, (*parts, name))


def _key(path: str) -> str:
    """A path without its extension and letter case, and without the zeros that Excel drops."""
    path = unicodedata.normalize("NFC", path).casefold().strip("/")
    stem = path.rpartition(".")[0] if path.endswith(SUFFIXES) else path
    return stem.lstrip("0") if stem.isdecimal() else stem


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
