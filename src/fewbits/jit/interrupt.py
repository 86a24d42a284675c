"""Letting Ctrl-C end native work that does not return to Python by itself.

Python runs a signal's handler only in the main thread, and only between bytecodes. So the work
goes to another thread, while the main one waits for it in Python.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

_Result = TypeVar("_Result")

_POLL = 0.1  # seconds: a wait misses a signal that went to another thread, and on Windows all


def interruptibly(work: Callable[[], _Result], cancel: Callable[[], None]) -> _Result:
    """`work()`. If a signal's handler raises meanwhile, `cancel()` must make it return soon.

    The exception is passed on only when the work has stopped, since it writes to the caller's
    arrays until then.
    """
    future: Future[_Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    try:
        has_started = _start(run)
        while has_started and not future.done():
            wait([future], _POLL)
    except BaseException:
        while True:
            try:
                cancel()
                if not future.cancel():
                    wait([future])
                break
            except BaseException:  # Ctrl-C again
                continue
        raise
    return future.result() if has_started else work()


def _start(run: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=run, name="fewbits", daemon=True).start()
    except RuntimeError:  # the system allows no more threads
        return False
    return True
