"""How many threads this process should use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

MAX_THREADS = 1024

_chosen: int | None = None


def thread_count() -> int:
    return _chosen or _default()


def set_thread_count(count: int) -> None:
    global _chosen
    _chosen = count


@cache
def _default() -> int:
    text = os.environ.get("FEWBITS_NUM_THREADS")
    if not text:
        return min(available(), MAX_THREADS)
    if not text.strip().isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise ValueError(
            f"FEWBITS_NUM_THREADS is {text!r}, but must be an integer from 1 to {MAX_THREADS}."
        )
    return int(text)


def available(root: Path = Path("/")) -> int:
    """The cores in the affinity mask, or fewer if a container's quota pays for fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *(math.ceil(quota) for quota in _quotas(root))])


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
