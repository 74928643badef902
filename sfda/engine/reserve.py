"""Keeping a step's memory for the next, with no change to the settings of the host program.

glibc hands large blocks back to the system as soon as they are freed. The page faults that fetch
them again cost a CPU up to two fifths of a step. But glibc first looks among the free blocks inside
its heap, so it is enough to leave a large one there.
"""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from sfda._utils.process import IN_GLIBC

if IN_GLIBC:
    import resource

F = TypeVar("F", bound=Callable[..., Any])

BLOCK = 16 * 2**20
ROOM = 2  # Blocks in a heap do not fit together as pages do. What stays unused costs no memory.

_RESERVED: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def keeps_memory(step: F) -> F:
    """After a method has fetched and returned much memory, reserve it while its object lives."""

    @wraps(step)
    def keeping(owner: Any, *args: Any, **kwargs: Any) -> Any:
        # Other threads have heaps of 64 MB at most.
        on_main = threading.current_thread() is threading.main_thread()
        if not (IN_GLIBC and on_main and owner.model.device.type == "cpu"):
            return step(owner, *args, **kwargs)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        result = step(owner, *args, **kwargs)
        usage = resource.getrusage(resource.RUSAGE_SELF)
        if (fetched := (usage.ru_minflt - faults) * mmap.PAGESIZE) >= BLOCK:
            _reserve(owner, fetched, peak=usage.ru_maxrss * 1024)
        return result

    return cast(F, keeping)


def _reserve(owner: object, fetched: int, peak: int) -> None:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    reserved = _RESERVED.get(owner, 0)
    # Never more than the process has once held, so the machine is known to have that much.
    more = min(ROOM * fetched, ROOM * (peak - resident), peak - reserved)
    if more >= BLOCK:
        _RESERVED[owner] = reserved + int(more)
        _leave_free(owner, _RESERVED[owner])


def _leave_free(owner: object, size: int) -> None:
    """Grow the heap, and free all but its last block, which keeps it from shrinking."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    libc.free(libc.malloc(BLOCK))  # Once glibc has seen this size freed, it comes from the heap.
    *blocks, last = sorted(libc.malloc(BLOCK) or 0 for _ in range(size // BLOCK + 1))
    for block in blocks:
        libc.free(block)
    weakref.finalize(owner, lambda: (libc.free(last), libc.malloc_trim(0)))
