"""Asking Linux for AMX. Until a process has asked, the first use of a tile register kills it."""

from __future__ import annotations

import ctypes
import sys

from fewbits.arrays.devices import AMX

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def _is_granted() -> bool:
    words = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*words) == 0)


def permitted(features: frozenset[str], is_wanted: bool) -> frozenset[str]:
    """The features that this process may use. It asks for AMX only if that `is_wanted`.

    The permission covers every thread, and a forked child. It cannot be given back, and from then
    on `sigaltstack` refuses a stack with no room for the tiles' 8 KB. Linux denies it if a thread
    has such a stack already, and so does a kernel or a sandbox that predates AMX.
    """
    is_usable = is_wanted and features >= AMX and (sys.platform != "linux" or _is_granted())
    return features if is_usable else features - AMX
