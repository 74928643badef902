"""Settings of the whole process, which are the command's to make and never an import's."""

import ctypes
import gc
import logging
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

IN_GLIBC = platform.libc_ver()[0] == "glibc"


def set_up_process() -> None:
    sys.path.append(os.getcwd())  # For components in the user's own files.
    logging.disable(logging.INFO)
    warnings.filterwarnings(
        "ignore", module="jsonargparse|lightning.pytorch.(cli|utilities._pytree)"
    )
    if IN_GLIBC:
        # Keep freed memory: by default each large tensor is mapped anew, a page fault at a time.
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the collector from walking through what is imported here: now, later and at exit."""
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()
