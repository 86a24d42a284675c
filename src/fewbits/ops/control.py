"""Asking which kernel runs, choosing one, and setting the number of threads."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from fewbits.arrays.devices import resolve_device
from fewbits.formats.dtypes import is_integer
from fewbits.ops.attention import ATTENTION
from fewbits.ops.chains.attention import CHAINED_ATTENTION
from fewbits.ops.chains.fusion import FUSED
from fewbits.ops.chains.products import CHAINED_LINEAR, ROUTED
from fewbits.ops.chains.rows import TAKE, TAKE_COLUMNS
from fewbits.ops.convert.cast import CAST, ROUND_TO
from fewbits.ops.convert.quantize import DEQUANTIZE, FIT, QUANTIZE, REFINE
from fewbits.ops.convert.relayout import RELAYOUT
from fewbits.ops.convert.shuffle import SHUFFLE
from fewbits.ops.functions.fill import FULL
from fewbits.ops.matmul.pack import PACK
from fewbits.ops.matmul.products import LINEAR, MATMUL
from fewbits.ops.optimizers.batches import STEP
from fewbits.ops.tracing.evaluate import EVALUATE
from fewbits.plan import dispatch
from fewbits.plan import threads as cores
from fewbits.plan.dispatch import Explanation, Operation

OPERATIONS: list[Operation[Any]] = [
    MATMUL,
    LINEAR,
    PACK,
    CAST,
    ROUND_TO,
    FULL,
    QUANTIZE,
    FIT,
    REFINE,
    DEQUANTIZE,
    EVALUATE,
    ATTENTION,
    STEP,
    RELAYOUT,
    FUSED,
    CHAINED_ATTENTION,
    CHAINED_LINEAR,
    ROUTED,
    TAKE,
    TAKE_COLUMNS,
    SHUFFLE,
]
KERNEL_NAMES = list(dict.fromkeys(kernel.name for op in OPERATIONS for kernel in op.kernels))


def explain(
    function: Callable[..., object], /, *args: object, device: str | None = None, **kwargs: object
) -> Explanation:
    """Which kernel `function(*args, **kwargs)` would run, and why no better one.

    It lists the kernel's launches too. Nothing is compiled, and nothing runs.

    Args:
        device: a machine that need not be present: "zen4", "zen3", "sapphirerapids", "avx512",
            "alderlake", "avx2", "generic", "neon", "graviton3", or a GPU such as "sm_75" or
            "gfx942". By default, where the arrays are.

    >>> x = fb.ones((4, 4), "bf16")
    >>> e = explain(fb.linear, x, x, device="avx2")
    >>> e.kernel, e.refused["cpu.avx512"]
    ('cpu.avx2', ['the CPU lacks avx512bw, avx512dq, avx512f, avx512vl'])
    """
    if not callable(function):
        raise TypeError(f"explain: got {function!r}, but needs a function such as fb.matmul.")
    machine = None if device is None else resolve_device("explain", device)
    explanation = dispatch.dry_run(lambda: function(*args, **kwargs), machine, "plan")
    if explanation is None:
        name = getattr(function, "__name__", function)
        raise ValueError(
            f"explain: this call of {name} runs no kernel. Pass one such as fb.matmul."
        )
    return explanation


def use(name: str) -> AbstractContextManager[None]:
    """Within the block, run only one back end ("cpu", "gpu", "reference") or kernel ("cpu.avx2").

    A call that it refuses raises `NoKernelError`, with the reasons. The setting belongs to the
    current thread or task.

    >>> with use("reference"):
    ...     fb.explain(fb.cast, np.ones(2), "bf16").kernel
    'reference'
    """
    if not any(dispatch.selects(name, kernel) for kernel in KERNEL_NAMES):
        raise ValueError(
            f"use: unknown kernel {name!r}. Use cpu, gpu, or one of {', '.join(KERNEL_NAMES)}."
        )
    return dispatch.forcing(name)


def set_num_threads(n: int) -> None:
    """Use up to `n` threads in every later call. Results do not depend on it.

    The default is the first of these that is set: `FEWBITS_NUM_THREADS`; `torch.get_num_threads()`,
    if torch is loaded; `OMP_NUM_THREADS`; the count of physical performance cores that the process
    may use.

    >>> set_num_threads(2)
    >>> fb.get_num_threads()
    2
    """
    if not is_integer(n):
        raise TypeError(f"set_num_threads: n is {n!r}, but must be an integer.")
    if not 1 <= n <= cores.MAX_THREADS:
        raise ValueError(f"set_num_threads: n is {n}, but must be from 1 to {cores.MAX_THREADS}.")
    cores.set_thread_count(operator.index(n))


def get_num_threads() -> int:
    """The most threads that a call will use. `set_num_threads` says where the default comes from.

    >>> get_num_threads() >= 1
    True
    """
    return cores.thread_count()
