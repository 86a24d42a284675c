"""Backing off to fewer threads while other processes keep ours off their cores.

A launch ends when its last helper does. If the system has preempted that one, the caller waits
for a whole time slice, which is milliseconds, for work that takes microseconds. No portable call
says whether a thread is running, so each launch measures its wait, and reports a long one here.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from fewbits.plan.threads import MAX_THREADS, thread_count

# Stalls may take this share of the time, and this many seconds more in a burst. One stall counts
# for less than a burst, since even a quiet virtual machine is sometimes paused.
_TOLERATED_SHARE, _TOLERATED_BURST, _LONGEST_STALL = 0.1, 0.02, 0.008
_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.5, 4.0  # seconds before all helpers are tried again


class Backoff:
    """The thread limit for short launches, which drops a step whenever stalls add up.

    The first step leaves torch's team, whose barriers wait even for a thread that has no task.
    Each later one halves our own workers. All is restored after a period, which doubles for as
    long as the stalls keep coming back.
    """

    def __init__(self, on_start: Callable[[float], None]) -> None:
        """`on_start` is given the length of each period as it begins."""
        self._on_start = on_start
        self.is_active, self._limit = False, MAX_THREADS
        self._lost, self._last_stall = 0.0, 0.0
        self._period, self._until = _SHORTEST_PERIOD, float("-inf")

    def limit(self) -> int | None:
        """The most threads for a short launch, all of them our own, or None for no limit."""
        if self.is_active and monotonic() >= self._until:
            self.is_active, self._limit = False, MAX_THREADS
        return self._limit if self.is_active else None

    def note_stall(self, seconds: float, on_team: bool) -> None:
        now = monotonic()
        forgiven = _TOLERATED_SHARE * (now - self._last_stall)
        self._lost = max(self._lost - forgiven, 0.0) + min(seconds, _LONGEST_STALL)
        self._last_stall = now
        if self._lost <= _TOLERATED_BURST:
            return
        self._lost = 0.0
        if not on_team:
            self._limit = max(min(self._limit, thread_count()) // 2, 1)
        if not self.is_active:
            if now < self._until + _LONGEST_PERIOD:  # the stalls came back soon
                self._period = min(2 * self._period, _LONGEST_PERIOD)
            else:
                self._period = _SHORTEST_PERIOD
            self.is_active, self._until = True, now + self._period
            self._on_start(self._period)
