"""Guard pages, fresh interpreters and snapshots."""

import ctypes
import gc
import mmap
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import forkserver
import numpy as np

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def guarded(x, at_end=True):
    """A contiguous copy of `x` that touches an inaccessible page on one side."""
    page = mmap.PAGESIZE
    room = -(-x.nbytes // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (base, base + page + room):
        _forbid(ctypes.c_void_p(guard), ctypes.c_size_t(page))
    start = page + (room - x.nbytes if at_end else 0)
    copy = np.frombuffer(memory, np.uint8, x.nbytes, start).view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def unlock_files():
    """Windows locks a mapped file, and a caught exception keeps its maps until it is collected."""
    if sys.platform == "win32":
        gc.collect()


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def peak_memory():
    """In bytes. On Linux, getrusage would count the parent's peak as well."""
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose second word is the peak
        this_process, size = ctypes.c_void_p(-1), ctypes.sizeof(counters)
        assert ctypes.windll.psapi.GetProcessMemoryInfo(this_process, counters, size)
        return counters[1]
    if sys.platform != "linux":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run_python(code, env=None, timeout=240, fork=sys.platform == "linux"):
    """The output of a script, which must succeed, in a process that has yet to import fewbits.

    With `fork`, NumPy and ml_dtypes are imported already, and scripts run one at a time.
    """
    code, env = textwrap.dedent(code), {**os.environ, **(env or {})}
    if fork:
        done = forkserver.run(code, env, timeout)
    else:
        done = subprocess.run(
            [sys.executable, "-c", code],
            env=env,
            cwd=Path(__file__).parent,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
