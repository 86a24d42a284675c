"""Keeping subnormals in Python's and NumPy's arithmetic, in a thread set to flush them to zero."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_DEFAULT = ctypes.c_void_p(-1)  # FE_DFL_ENV, in glibc and musl


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    """Run the block in the default floating-point mode. Outside Linux this does nothing."""
    if sys.platform != "linux" or sys.float_info.min / 2 > 0:
        yield
        return
    libm, saved = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    libm.fegetenv(saved)
    libm.fesetenv(_DEFAULT)
    try:
        yield
    finally:
        libm.fesetenv(saved)


def as_double(x: Any) -> float:
    """A number, or a NumPy array of one element, as a Python float. Subnormals are kept."""
    if type(x) in (int, float):
        return float(x)
    with keeping_subnormals():
        return float(x.item() if hasattr(x, "item") else x)
