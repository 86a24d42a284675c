"""How many threads this process should use."""

from __future__ import annotations

import ctypes
import math
import os
import re
import struct
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fewbits.arrays.libraries import imported

MAX_THREADS = 1024

_ROOT = Path("/")
# Linux rates Arm's little cores at about half of the fastest or less, and its middle ones higher.
_PERFORMANCE_CAPACITY = 2 / 3

_chosen: int | None = None


class _Defaults(NamedTuple):
    own: int | None  # FEWBITS_NUM_THREADS
    quota: int
    without_torch: int


def thread_count() -> int:
    """Our own setting, or else torch's, OMP_NUM_THREADS, or the count of performance cores.

    torch may be loaded or changed at any time, so it is asked on every call.
    """
    if _chosen:
        return _chosen
    own, quota, without_torch = _defaults()
    if own:
        return own
    ask_torch = getattr(imported("torch"), "get_num_threads", None)
    if ask_torch is None:
        return without_torch
    count: int = ask_torch()
    return count if count < quota else quota  # torch's default takes no account of a quota


def set_thread_count(count: int) -> None:
    global _chosen
    _chosen = count


@cache
def _defaults() -> _Defaults:
    return _Defaults(_own_variable(), _quota(_ROOT), _openmp_variable() or available())


if hasattr(os, "register_at_fork"):  # a worker process often sets its own affinity or variables
    os.register_at_fork(after_in_child=_defaults.cache_clear)


def _own_variable() -> int | None:
    text = os.environ.get("FEWBITS_NUM_THREADS")
    if not text:
        return None
    if not text.strip().isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise ValueError(
            f"FEWBITS_NUM_THREADS is {text!r}, but must be an integer from 1 to {MAX_THREADS}."
        )
    return int(text)


def _openmp_variable() -> int | None:
    """The first count in OMP_NUM_THREADS. As OpenMP does, this ignores a value that is invalid."""
    found = re.fullmatch(r"\s*\+?([0-9]+)\s*(,.*)?", os.environ.get("OMP_NUM_THREADS", ""))
    return min(int(found[1]), MAX_THREADS) if found else None


def available(root: Path = _ROOT) -> int:
    """The physical performance cores that this process may run on, and that its quota pays for."""
    if hasattr(os, "sched_getaffinity"):
        cores = _linux_cores(root / "sys/devices", set(os.sched_getaffinity(0)))
    elif sys.platform == "darwin":
        cores = _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
    elif sys.platform == "win32":
        cores = _windows_cores()
    else:
        cores = 0
    return min(cores or os.cpu_count() or 1, _quota(root))


def _linux_cores(devices: Path, allowed: set[int]) -> int:
    """Count the cores of the fastest kind among these CPUs, and each core's hyperthreads once."""

    def fact(cpu: int, name: str) -> str:
        return _read(devices / f"system/cpu/cpu{cpu}" / name).strip()

    cpus = allowed & _cpu_list(_read(devices / "cpu_core/cpus")) or allowed  # Intel's P-cores
    capacities = {cpu: int(fact(cpu, "cpu_capacity") or 0) for cpu in cpus}
    least = _PERFORMANCE_CAPACITY * max(capacities.values())
    fast = (cpu for cpu in cpus if capacities[cpu] >= least)
    return len({fact(cpu, "topology/thread_siblings_list") or cpu for cpu in fast})


def _cpu_list(text: str) -> set[int]:
    """The CPUs in a list such as "0-3,8"."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _sysctl(name: str) -> int:
    """One of macOS's integer settings, or 0 if it has none by that name."""
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    pointers = ctypes.pointer(value), ctypes.pointer(size)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), *pointers, None, ctypes.c_size_t(0))
    return 0 if failed else value.value


def _windows_cores() -> int:
    """Count the cores of the fastest kind. Windows gives a record for each, with its class."""
    records, size = ctypes.create_string_buffer(1 << 18), ctypes.c_uint32(1 << 18)
    ask = ctypes.CDLL("kernel32").GetLogicalProcessorInformationEx
    if not ask(0, records, ctypes.pointer(size)):  # 0 is RelationProcessorCore
        return 0
    classes, start = [], 0
    while start < size.value:
        length, efficiency_class = struct.unpack_from("<4xIxB", records, start)
        classes.append(efficiency_class)
        start += length
    return classes.count(max(classes))


def _quota(root: Path) -> int:
    """The most threads that a container's CPU quota pays for."""
    return min([MAX_THREADS, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limit of this process's control group and of each of its ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controller, and keeps quota and period in one file.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            words = " ".join(_read(mount / folder / name) for name in files).split()
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
