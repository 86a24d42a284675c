"""Asking Linux for AMX. Until a process has asked, the first use of a tile register kills it."""

from __future__ import annotations

import ctypes
import sys

from fewbits.arrays.devices import AMX

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def _is_granted() -> bool:
    words = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*words) == 0)


def permitted(features: frozenset[str]) -> frozenset[str]:
    """Those that this process may use. The permission covers every thread, and a forked child."""
    is_usable = features >= AMX and (sys.platform != "linux" or _is_granted())
    return features if is_usable else features - AMX
