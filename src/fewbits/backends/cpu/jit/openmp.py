"""Borrowing torch's OpenMP team, whose idle threads would otherwise spin on our cores."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from contextlib import suppress
from functools import cache

from fewbits.arrays.libraries import imported

_PAUSE_SOFT = 1
_MOST_SLEEPERS = 64
_borrowed = False
_forked = False


@cache
def _runtime() -> ctypes.PyDLL | None:
    """torch's extension module, through which the symbols of its own OpenMP runtime resolve."""
    try:
        library = ctypes.PyDLL(imported("torch._C").__file__, mode=os.RTLD_NOLOAD)
    except (OSError, AttributeError):
        return None
    return library if hasattr(library, "GOMP_parallel") else None


@cache
def _gomp_parallel() -> int:
    runtime = _runtime()
    return 0 if runtime is None else ctypes.cast(runtime.GOMP_parallel, ctypes.c_void_p).value or 0


def fork_team(threads: int) -> int:
    """The address of GOMP_parallel if torch has a team of at least `threads`, else 0.

    The whole team always runs, because libgomp rebuilds it whenever its size changes.
    """
    global _borrowed
    team_size = getattr(imported("torch"), "get_num_threads", None)
    if _forked or team_size is None or team_size() < threads:
        return 0
    _borrowed = True
    return _gomp_parallel()


def stop_spinning(seconds: float) -> None:
    """Make torch's idle threads sleep rather than spin, for this many seconds.

    On a busy machine a spinning thread uses up its turn, and is then preempted when torch needs
    it, whereas one that wakes from sleep runs at once. libgomp reads its wait policy only when it
    is loaded, but it all but stops spinning while it has more threads than there are CPUs (see
    GOMP_SPINCOUNT in its manual). So a thread of ours forms a second team, and sleeps with it.
    """
    if not fork_team(2) or (runtime := _runtime()) is None:
        return
    team = runtime.omp_get_max_threads()
    # libgomp counts only one of the two leaders.
    size = (os.cpu_count() or 1) - team + 2
    if not 1 < size <= _MOST_SLEEPERS:  # a smaller team would have no effect
        return
    parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_uint] * 2)

    def hold_a_team() -> None:
        parallel(_gomp_parallel())(runtime.omp_get_thread_num, None, size, 0)  # does nothing
        time.sleep(seconds)  # and the team ends with this thread

    with suppress(RuntimeError):  # the system allows no more threads
        threading.Thread(target=hold_a_team, name="fewbits", daemon=True).start()


def _before_fork() -> None:
    """A team does not survive a fork. Disband one that we woke, lest torch hang in the child."""
    runtime = _runtime() if _borrowed and not _forked else None
    if runtime is not None and hasattr(runtime, "omp_pause_resource_all"):
        runtime.omp_pause_resource_all(_PAUSE_SOFT)


def _in_child() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
