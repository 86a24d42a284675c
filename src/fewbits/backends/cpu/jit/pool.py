"""The Python half of the thread pool: workers, scratch memory and jobs."""

from __future__ import annotations

import _thread
import ctypes
import mmap
import os
import sys
import threading
import time
from functools import cache

from fewbits.backends.cpu.jit import openmp, scheduler
from fewbits.backends.cpu.jit.compiler import Target, host
from fewbits.backends.cpu.jit.contention import Backoff
from fewbits.backends.cpu.jit.interrupt import interruptibly
from fewbits.plan.threads import MAX_THREADS, thread_count

_WORTH_A_THREAD, _WORTH_A_CLAIM = 6000, 3000  # nanoseconds
_SHORT_LAUNCH = 10e6  # nanoseconds for each thread, beyond which a lost time slice hardly matters
_LONG_TASK = 100e6  # nanoseconds, beyond which Ctrl-C should not wait for its end

_P, _I = ctypes.c_void_p, ctypes.c_int64
_Launch = ctypes.CFUNCTYPE(_I, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p, _P, _I, _P, _I)
_Serve = ctypes.CFUNCTYPE(_I, ctypes.c_char_p, _P)
_new_lock = ctypes.PYFUNCTYPE(_P)(("PyThread_allocate_lock", ctypes.pythonapi))
_Acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _P, ctypes.c_int)
_acquire = _Acquire(("PyThread_acquire_lock", ctypes.pythonapi))


def _symbol(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name, 0), _P).value or 0


class _Pages:
    """Zeroed, page-aligned memory, private to the process and committed when touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._map = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))


class _Pool:
    def __init__(self) -> None:
        target = Target(host().triple)
        # The pool keeps its routines loaded.
        self._drain, self._launch = scheduler.drain(target), scheduler.launch(target)
        self._serve = scheduler.serve(target)
        self._mailboxes = _Pages(scheduler.LINE * MAX_THREADS)
        self._growing = threading.Lock()
        self.threads = 1
        self.stall = _I.from_address(self._mailboxes.address + scheduler.STALL)
        self.backoff = Backoff(on_start=openmp.stop_spinning)
        windows = sys.platform == "win32"
        libc = ctypes.CDLL("kernel32" if windows else None)
        self.system = scheduler.System.pack(
            drain=self._drain.address,
            mailboxes=self._mailboxes.address,
            # CPython's own locks are portable, and need no GIL.
            acquire_lock=_symbol(ctypes.pythonapi, "PyThread_acquire_lock"),
            release_lock=_symbol(ctypes.pythonapi, "PyThread_release_lock"),
            thread_id=_symbol(libc, "GetCurrentThreadId" if windows else "pthread_self"),
            sched_yield=_symbol(libc, "SwitchToThread" if windows else "sched_yield"),
            sched_getcpu=_symbol(libc, "sched_getcpu") if sys.platform == "linux" else 0,
            sched_getaffinity=_symbol(libc, "sched_getaffinity"),
            sched_setaffinity=_symbol(libc, "sched_setaffinity"),
            clock_gettime=_symbol(libc, "clock_gettime"),
            monotonic_clock=getattr(time, "CLOCK_MONOTONIC", 0),
            time=_symbol(ctypes.CDLL("ucrtbase"), "_time64") if windows else _symbol(libc, "time"),
        )
        self.system_address = ctypes.cast(ctypes.c_char_p(self.system), _P).value or 0
        self.launch = _Launch(self._launch.address)

    def grow(self, threads: int) -> None:
        """Start workers until `threads` can work, or the system allows no more."""
        serve = _Serve(self._serve.address)
        with self._growing:
            while self.threads < threads:
                mailbox = self._mailboxes.address + self.threads * scheduler.LINE
                lock = _P.from_address(mailbox + scheduler.LOCK).value = _new_lock()
                _acquire(lock, 1)
                try:
                    _thread.start_new_thread(serve, (self.system, mailbox))
                except RuntimeError:
                    return
                self.threads += 1


@cache
def _pool() -> _Pool:
    pool = _Pool()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))  # workers poll it during shutdown
    return pool


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


class _Scratch(threading.local):
    """Each calling thread keeps the largest scratch it has needed, a few tiles per worker."""

    pages = _Pages(mmap.PAGESIZE)
    size = 0


_scratch = _Scratch()


class Job:
    """Tasks for the pool, each a call of the code at `address`, which the caller keeps loaded.

    `nanoseconds` is a rough cost of all the tasks on one core. The GIL is released while they run.
    The result is the OR of theirs, which are 0 or 1. A job that is a whole chain of launches says
    how many `stages` it has, since its threads wait for each other after each.
    """

    def __init__(
        self,
        address: int,
        parameters: bytes,
        tasks: int,
        nanoseconds: float,
        scratch_size: int = 0,
        may_pause: bool = True,
        stages: int = 1,
    ) -> None:
        scratch_size += -scratch_size % mmap.PAGESIZE
        self._threads = max(1, min(threads_for(nanoseconds), tasks))
        # Threads claim tasks in bundles: a claim moves a cache line between cores, which takes
        # as long as a small task.
        bundle = min(tasks * _WORTH_A_CLAIM / (nanoseconds + 1), tasks / (8 * self._threads), 256)
        header = scheduler.JobHeader.pack(
            task=address,
            tasks=tasks,
            bundle=max(1, int(bundle)),
            scratch_size=scratch_size,
            may_pause=may_pause,
            cancelled=0,
        )
        self._job = header + parameters
        self._scratch_size = scratch_size * self._threads
        self._is_short = nanoseconds < _SHORT_LAUNCH * self._threads * stages
        # The estimate may be far too low, so a long job counts as if it had few tasks.
        per_task = nanoseconds / max(min(tasks, 4 * self._threads), 1)
        self._has_long_tasks = may_pause and per_task > _LONG_TASK

    def run(
        self, arguments: bytes, cancellable_job: ctypes.Array[ctypes.c_char] | None = None
    ) -> int:
        if self._has_long_tasks and cancellable_job is None and _in_main_thread():
            return self._run_cancellably(arguments)
        pool, threads, team = _pool(), self._threads, 0
        if threads > 1:
            if pool.backoff.is_active and self._is_short and (limit := pool.backoff.limit()):
                threads = min(threads, limit)
            elif cancellable_job is None:  # from its thread, OpenMP would start a second team
                team = openmp.fork_team(threads)
            if not team and pool.threads < threads:
                pool.grow(threads)
                threads = min(threads, pool.threads)
        if _scratch.size < self._scratch_size:
            _scratch.pages = _Pages(self._scratch_size)
            _scratch.size = self._scratch_size
        job, pages, flags, start = cancellable_job or self._job, _scratch.pages, 0, 0
        while True:  # between turns, Python raises any KeyboardInterrupt
            result: int = pool.launch(
                pool.system, job, arguments, pages.address, threads, team, start
            )
            flags, start = flags | result & 1, result >> 1
            if not start:
                break
        if threads > 1 and (stall := pool.stall.value):
            pool.stall.value = 0
            if self._is_short:
                pool.backoff.note_stall(stall / 1e9, on_team=bool(team))
        return flags

    def _run_cancellably(self, arguments: bytes) -> int:
        """Run in another thread, so that Ctrl-C can set the flag in this call's copy of the job."""
        job = ctypes.create_string_buffer(self._job)
        cancelled = _I.from_buffer(job, scheduler.JobHeader.offset_of("cancelled"))
        return interruptibly(
            lambda: self.run(arguments, job), cancel=lambda: setattr(cancelled, "value", 1)
        )


def system_address() -> int:
    """The address of this process's `scheduler.System`."""
    return _pool().system_address


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def threads_for(nanoseconds: float) -> int:
    """How many threads are worth waking for this much work."""
    return max(1, min(thread_count(), int(nanoseconds / _WORTH_A_THREAD)))
