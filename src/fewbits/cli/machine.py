"""This machine, in words."""

from __future__ import annotations

import platform
import re
from pathlib import Path
from typing import get_args

from fewbits.arrays.gpu_libraries import GpuLibrary, Site, present, site
from fewbits.backends.cpu.jit.compiler import host
from fewbits.plan.threads import thread_count


def processor_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, None) or platform.processor() or platform.machine()} ({host().cpu})"


def memory(key: str) -> int | None:
    """This process's memory in bytes, on Linux: "VmRSS" now, or "VmHWM" at its highest."""
    status = Path("/proc/self/status")
    found = re.search(rf"{key}:\s*(\d+)", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else None


def gpu_sites() -> list[Site]:
    """Each GPU, once for each library that sees it."""
    return [site(library, name) for library in get_args(GpuLibrary) for name in present(library)]


def describe_machine() -> str:
    threads, cap = thread_count(), host().cap
    text = f"{processor_name()}, {threads} {'thread' if threads == 1 else 'threads'}"
    return f"{text}, capped at {cap}" if cap else text
