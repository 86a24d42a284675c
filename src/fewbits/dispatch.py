"""Choosing a kernel, and saying why.

An operation lists its kernels, best first, and each kernel declares its reasons to refuse a call.
The first with no reasons runs. `explain`, `use` and `fewbits info` read the same declarations.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from fewbits.devices import Device
from fewbits.errors import NoKernelError, PerformanceWarning, warn
from fewbits.jit.compiler import host

REFERENCE = "reference"
_LARGE = 1 << 20


class Described(Protocol):
    @property
    def device(self) -> str:
        """Where the arrays are."""

    @property
    def work(self) -> int:
        """Elements converted, or products summed."""


Call = TypeVar("Call", bound=Described)
Runner = Callable[..., Any]


@dataclass(frozen=True)
class Kernel(Generic[Call]):
    name: str  # "back end" or "back end.variant"
    refuses: Callable[[Call, Device], list[str]]
    prepare: Callable[[Call, Device], Runner]
    summarize: Callable[[Call, Device], str]


@dataclass(frozen=True)
class Explanation:
    """The kernel that a call would run. `str()` gives a table.

    Attributes:
        operation: the operation's name.
        device: the name of the device that was asked about.
        kernel: the chosen kernel's name, or None if all refuse.
        refused: each better kernel's name, with its reasons.
        detail: how the chosen kernel would go about it, in words that may change.
    """

    operation: str
    device: str
    kernel: str | None
    refused: dict[str, list[str]]
    detail: str

    def __str__(self) -> str:
        rows = [(name, "refused", "; ".join(why)) for name, why in self.refused.items()]
        if self.kernel:
            rows.append((self.kernel, "chosen", self.detail))
        width = max(len(name) for name, _, _ in rows)
        lines = (f"  {name:{width}}  {verdict:7}  {why}" for name, verdict, why in rows)
        return "\n".join([f"{self.operation} on {self.device}", *lines])


class _Mode(NamedTuple):
    forced: str | None = None
    asking_about: Device | None = None


class _Answer(BaseException):
    """Carries an explanation out of an operation, before it allocates or writes anything."""


_mode = ContextVar("fewbits dispatch", default=_Mode())  # noqa: B039  (it is immutable)


def selects(forced: str, kernel: str) -> bool:
    return forced in (kernel, kernel.partition(".")[0])


class Operation(Generic[Call]):
    """`describe(name, *signature)` validates a call and describes it; the kernels do the rest."""

    def __init__(
        self, name: str, describe: Callable[..., Call], kernels: Sequence[Kernel[Call]]
    ) -> None:
        self.name, self.describe, self.kernels = name, describe, kernels
        self._planned = lru_cache(maxsize=1024)(self._plan)
        self._warned = False

    def plan(self, *signature: object) -> tuple[Call, Runner]:
        """The call's description and the function that runs it, cached by signature."""
        return self._planned(_mode.get(), *signature)

    def forget_plans(self) -> None:
        self._planned.cache_clear()

    def _plan(self, mode: _Mode, *signature: object) -> tuple[Call, Runner]:
        call = self.describe(self.name, *signature)
        device = mode.asking_about or host()
        kernel, refused = self._choose(call, device, mode.forced)
        name, detail = (kernel.name, kernel.summarize(call, device)) if kernel else (None, "")
        explanation = Explanation(self.name, device.name, name, refused, detail)
        if mode.asking_about:
            raise _Answer(explanation)
        if kernel is None:
            raise NoKernelError(f"{self.name}: no kernel accepts this call.\n{explanation}")
        if name == REFERENCE and not mode.forced and call.work >= _LARGE and not self._warned:
            self._warned = True
            message = f"{self.name}: falling back to the slow reference kernel.\n{explanation}"
            warn(message, PerformanceWarning)
        return call, kernel.prepare(call, device)

    def _choose(
        self, call: Call, device: Device, forced: str | None
    ) -> tuple[Kernel[Call] | None, dict[str, list[str]]]:
        refused: dict[str, list[str]] = {}
        for kernel in self.kernels:
            reasons = kernel.refuses(call, device)
            if forced and not selects(forced, kernel.name):
                reasons = [*reasons, f"use({forced!r}) rules it out"]
            if not reasons:
                return kernel, refused
            refused[kernel.name] = reasons
        return None, refused


@contextmanager
def _switched(mode: _Mode) -> Iterator[None]:
    token = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(token)


def forcing(name: str) -> AbstractContextManager[None]:
    return _switched(_Mode(forced=name))


def dry_run(call: Callable[[], object], device: Device | None) -> Explanation | None:
    """Run `call` up to the first operation that it dispatches, and explain that one."""
    try:
        with _switched(_mode.get()._replace(asking_about=device or host())):
            call()
    except _Answer as answer:
        explanation: Explanation = answer.args[0]
        return explanation
    return None
