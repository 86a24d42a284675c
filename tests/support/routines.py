"""Finding the routines that some work would run."""

import pytest
from conftest import pretending

from fewbits.backends.cpu.jit import pool
from fewbits.backends.cpu.jit.compiler import Code, Routine


def routines_of(device, work):
    """The routines that `work` would run on `device`. Nothing is compiled or run."""
    found = {}
    with pretending(device), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Routine, "code", property(lambda routine: found.setdefault(routine, Code(1))))
        patch.setattr(pool.Job, "run", lambda *_: 0)
        work()
    return list(found)
