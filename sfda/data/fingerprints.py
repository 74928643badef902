"""Telling whether image files are the same, by their bytes."""

import hashlib
import os
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from sfda.data.decoding import file_of

_CHUNK = 512
_SETTLED_NS = 2 * 10**9  # A file's times may miss a second edit within one tick of their clock.
_digests: dict[str, str] = {}  # By the files' sizes and times, so that a sweep reads them once.


def content_digest(paths: Iterable[str]) -> str:
    """Changes with any byte of any file, and not when the files are copied or touched."""
    files, now = sorted(set(map(file_of, paths))), time.time_ns()
    newest = [0]

    def status(file: str) -> bytes:
        found = os.stat(file)
        newest[0] = max(newest[0], found.st_ctime_ns, found.st_mtime_ns)
        return ascii(
            (file, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        ).encode()

    key = _digest(files, status)
    digest = _digests.get(key) or _digest(files, _checksum)
    if now - newest[0] > _SETTLED_NS:
        _digests[key] = digest
    return digest


def find_copies(originals: Sequence[str], paths: Iterable[str]) -> dict[str, str]:
    """For each of ``paths`` that is one of the ``originals``, or a copy of one, say which."""
    rows = {os.path.realpath(path): path for path in originals if file_of(path) != path}
    files = {_identity(path): path for path in originals if os.path.isfile(path)}
    sizes = {os.path.getsize(path) for path in files.values()}
    found = {}
    for path in paths:
        if file_of(path) != path:
            original = rows.get(os.path.realpath(path))
        elif os.path.isfile(path) and os.path.getsize(path) in sizes:
            original = files.get(_identity(path))
        else:
            continue
        if original is not None:
            found[path] = original
    return found


def _identity(file: str) -> bytes:
    with open(file, "rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


def _checksum(file: str) -> bytes:
    checksum = 0
    with open(file, "rb", buffering=0) as content:
        while block := content.read(2**17):
            checksum = zlib.crc32(block, checksum)
    return checksum.to_bytes(4)


def _digest(files: list[str], describe: Callable[[str], bytes]) -> str:
    def describe_chunk(start: int) -> bytes:
        digest = hashlib.sha256()
        for file in files[start : start + _CHUNK]:
            try:
                digest.update(describe(file))
            except OSError:
                digest.update(b"unreadable")
        return digest.digest()

    with ThreadPoolExecutor(8) as pool:  # On a network drive, the time goes in waiting.
        chunks = pool.map(describe_chunk, range(0, len(files), _CHUNK))
        return hashlib.sha256(b"".join(chunks)).hexdigest()
