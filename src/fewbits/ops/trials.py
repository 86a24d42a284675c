"""A GPU kernel's first use on a device is preceded by a trial, against the reference.

The kernels are compiled on the user's machine, by whatever Triton and driver it has. One that
fails there is refused from then on, so the call goes to the next. The calls are in `probes`.
"""

from __future__ import annotations

import contextvars
import re
import threading
from dataclasses import replace
from functools import partial

from fewbits.arrays.buffers import Spec
from fewbits.errors import PerformanceWarning, warn
from fewbits.plan.calls import Attention
from fewbits.plan.dispatch import Call, Described, Kernel
from fewbits.plan.fitting import Fitting

# What was wrong, if anything, by kind of kernel, library and device. It lasts for the process.
VERDICTS: dict[tuple[str, str, str], list[str]] = {}
_lock = threading.RLock()  # one trial may need another: attention's gradients use `gpu.evaluate`
_LACK_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED", re.IGNORECASE)  # the latter is cuBLAS's


def kind_of(kernel: str, call: Described) -> str:
    """Two kernels have a second set of programs, which gets a trial of its own."""
    if isinstance(call, Attention) and call.gradients:
        return f"{kernel}, for gradients"
    return f"{kernel}, fitting" if isinstance(call, Fitting) else kernel


def _problem(kind: str, home: Spec) -> str | None:
    from fewbits.ops import probes  # which calls the operations that import this module

    try:
        # An empty context keeps the caller's `use` out of the trial.
        return contextvars.Context().run(probes.mismatch, kind, home.library, home.device)
    except Exception as error:  # a compiler's or a driver's
        # These two say nothing about the kernel, so it is tried again on the next call.
        if isinstance(error, ImportError | MemoryError) or _LACK_OF_MEMORY.search(str(error)):
            raise
        return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def verdict(kernel: str, call: Described, may_run: bool) -> list[str] | None:
    """The reason to refuse a kernel that has failed its trial, or None if it is yet to have one."""
    home, kind = call.home, kind_of(kernel, call)
    key = kind, home.library, home.device
    # A trial waits for the GPU, which would end a capture with an error.
    if key in VERDICTS or not may_run or home.site.is_capturing():
        return VERDICTS.get(key)
    with _lock:
        if key not in VERDICTS:
            problem = _problem(kind, home)
            VERDICTS[key] = [f"it failed its trial on {home.device}: {problem}"] if problem else []
            if problem:
                warn(
                    f"fewbits: {kind} failed its trial against the reference on {home.device} "
                    f"({home.site.gpu.name}), so the next kernel takes its place. {problem}\n"
                    "Please report this, with the output of `fewbits check --json`.",
                    PerformanceWarning,
                )
        return VERDICTS[key]


def tried(*kernels: Kernel[Call]) -> list[Kernel[Call]]:
    """The same GPU kernels, each of which must pass a trial before dispatch chooses it."""
    return [replace(kernel, trial=partial(verdict, kernel.name)) for kernel in kernels]
