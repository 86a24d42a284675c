"""Python's and NumPy's own arithmetic, in a thread whose owner flushes subnormals to zero."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_DEFAULT = ctypes.c_void_p(-1)  # FE_DFL_ENV, in glibc and musl


@contextmanager
def keeping_subnormals() -> Iterator[None]:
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
    """A Python or NumPy number, or a NumPy array of one."""
    if type(x) in (int, float):
        return float(x)
    with keeping_subnormals():
        return float(x.item() if hasattr(x, "item") else x)
