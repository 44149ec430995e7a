"""Shares one OpenMP runtime with the frameworks, and keeps it safe across ``fork``."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys

from nanguard.base.errors import BackendError

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/<pid>/stat.


@functools.cache
def prepare() -> None:
    """Loads the compiled module. It is not imported earlier, so that a framework's runtime wins."""
    if sys.platform == "linux":
        # A wheel's private copy of libgomp would start a second pool beside torch's, and each
        # would spin on the other's cores. Global symbols take precedence over the private ones.
        with contextlib.suppress(OSError):
            ctypes.CDLL("libgomp.so.1", mode=os.RTLD_GLOBAL)
    from . import _native

    if sys.platform == "linux":
        # Where the system has no libgomp, the private copy becomes the one that torch will find.
        ctypes.CDLL(_native.__file__, mode=os.RTLD_GLOBAL | os.RTLD_NOLOAD)
    if _is_forked_child():
        _native.stay_serial()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_native.release_threads, after_in_child=_native.stay_serial)


def _is_forked_child() -> bool:
    """The parent may have used OpenMP before the fork, and then any region here would hang."""
    try:
        with open("/proc/self/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        if int(fields[6]) & _FORKED_WITHOUT_EXEC:
            return True
    except (OSError, IndexError, ValueError):
        pass
    multiprocessing = sys.modules.get("multiprocessing")
    return (
        multiprocessing is not None
        and multiprocessing.parent_process() is not None
        and multiprocessing.get_start_method(allow_none=True) != "spawn"
    )


def requested_threads() -> int:
    """The user's thread count, or 0 to follow OpenMP's."""
    text = os.environ.get("NANGUARD_THREADS", "").strip()
    if text and not (text.isdecimal() and 1 <= int(text) <= 1024):
        raise BackendError(f"NANGUARD_THREADS={text!r} is not a whole number from 1 to 1024")
    return int(text or 0)
