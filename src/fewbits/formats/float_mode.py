"""Keeping subnormals in Python's and NumPy's arithmetic, in a thread set to flush them to zero."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_DEFAULT = ctypes.c_void_p(-1)  # FE_DFL_ENV, in glibc and musl
_FLUSHING = 0x03000000  # _MCW_DN, the bits of Windows' control word that flush subnormals


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    """Run the block in a mode that keeps subnormals, and then restore the thread's own."""
    if sys.float_info.min / 2 > 0 or sys.platform not in ("linux", "darwin", "win32"):
        yield
        return
    restore = _stop_flushing()
    try:
        yield
    finally:
        restore()


def _stop_flushing() -> Callable[[], object]:
    """Change this thread's mode, and return the function that changes it back."""
    if sys.platform == "win32":
        control = ctypes.CDLL("ucrtbase")._controlfp
        word = control(0, 0)
        control(0, _FLUSHING)
        return lambda: control(word, _FLUSHING)
    libm, saved = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    libm.fegetenv(saved)
    libm.fesetenv(libm["_FE_DFL_ENV"] if sys.platform == "darwin" else _DEFAULT)
    return lambda: libm.fesetenv(saved)


def as_double(x: Any) -> float:
    """A number, or a NumPy array of one element, as a Python float. Subnormals are kept."""
    if type(x) in (int, float):
        return float(x)
    with keeping_subnormals():
        return float(x.item() if hasattr(x, "item") else x)
