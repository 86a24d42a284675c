"""Borrowing torch's OpenMP team, whose idle threads would otherwise spin on our cores."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache

_PAUSE_SOFT = 1
_borrowed = False
_forked = False


@cache
def _runtime() -> ctypes.PyDLL | None:
    """torch's extension module, through which its own copy of the runtime resolves."""
    try:
        library = ctypes.PyDLL(sys.modules["torch._C"].__file__, mode=os.RTLD_NOLOAD)
    except (OSError, AttributeError):
        return None
    return library if hasattr(library, "GOMP_parallel") else None


@cache
def _fork_team(runtime: ctypes.PyDLL) -> int:
    return ctypes.cast(runtime.GOMP_parallel, ctypes.c_void_p).value or 0


def fork_team(threads: int) -> int:
    """The address of GOMP_parallel if torch has a team of at least `threads`, else 0.

    The whole team always runs, because libgomp rebuilds it whenever its size changes.
    """
    global _borrowed
    if _forked or "torch._C" not in sys.modules:
        return 0
    runtime = _runtime()
    if runtime is None or runtime.omp_get_max_threads() < threads:
        return 0
    _borrowed = True
    return _fork_team(runtime)


def _before_fork() -> None:
    """A team does not survive a fork. Disband one that we woke, lest torch hang in the child."""
    if _borrowed and not _forked and hasattr(runtime := _runtime(), "omp_pause_resource_all"):
        assert runtime is not None
        runtime.omp_pause_resource_all(_PAUSE_SOFT)


def _in_child() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
