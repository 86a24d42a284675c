"""This machine, in words."""

from __future__ import annotations

import platform
from pathlib import Path
from typing import get_args

from fewbits.gpu_libraries import GpuLibrary, Site, present, site
from fewbits.jit.compiler import host
from fewbits.jit.cores import thread_count


def processor_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, None) or platform.processor() or platform.machine()} ({host().cpu})"


def gpu_sites() -> list[Site]:
    """Each GPU, once for each library that sees it."""
    return [site(library, name) for library in get_args(GpuLibrary) for name in present(library)]


def describe_machine() -> str:
    threads, cap = thread_count(), host().cap
    text = f"{processor_name()}, {threads} thread{'s' * (threads != 1)}"
    return f"{text}, capped at {cap}" if cap else text
