"""Settings of the whole process. A command or an explicit call makes them, never an import."""

import atexit
import ctypes
import gc
import io
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


def set_up_process() -> None:
    sys.path.append(os.getcwd())  # For components in the user's own files.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # A console's encoding may lack a character.
    warnings.filterwarnings(
        "ignore", module="jsonargparse|lightning.pytorch.(cli|utilities._pytree)"
    )
    keep_freed_memory()


def keep_freed_memory() -> bool:
    """Make glibc keep freed memory for reuse, for the rest of the process, as the CLI does.

    By default it maps each large tensor anew, a page fault at a time, which can take two fifths of
    a step on a CPU. After this call the process stays at its peak size.

    Returns:
        Whether the setting was made. Without glibc, the call does nothing.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
    return bool(mallopt(trim_threshold, 2**31 - 1) and mallopt(mmap_max, 0))


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the collector from walking through what is imported here, until the exit."""
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Or Triton would end the output with a list of leaks.
        gc.enable()
