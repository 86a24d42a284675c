"""Letting Ctrl-C end native work that does not return to Python by itself.

Python runs a signal's handler only in the main thread, and only between bytecodes. So the work
goes to another thread, while the main one waits for it in Python.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")

# Seconds. A wait misses signals that go to another thread, and on Windows it misses all of them.
_POLL = 0.1


def interruptibly(work: Callable[[], _Result], cancel: Callable[[], None]) -> _Result:
    """Return `work()`. If a signal handler raises meanwhile, `cancel()` must end it soon.

    The exception is passed on only when the work has stopped, since it writes to the caller's
    arrays until then.
    """
    # The waits use plain locks, which an exception cannot leave held as it can a Future's.
    outcome: Future[_Result] = Future()
    running, finished = threading.Lock(), threading.Lock()
    is_wanted = True
    finished.acquire()

    def run() -> None:
        with running:
            try:
                if is_wanted:
                    outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
        finished.release()

    try:
        has_started = _start(run)
        while has_started and not finished.acquire(timeout=_POLL):
            pass
    except BaseException:
        while True:
            try:
                is_wanted = False
                cancel()
                with running:
                    break
            except BaseException:  # Ctrl-C again
                continue
        raise
    return outcome.result() if has_started else work()


def _start(run: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=run, name="fewbits", daemon=True).start()
    except RuntimeError:  # the system allows no more threads
        return False
    return True
