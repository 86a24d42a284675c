"""Choosing a kernel, and saying why.

An operation lists its kernels, best first, and each kernel declares its reasons to refuse a call.
The first with no reasons runs. `explain`, `use` and `fewbits info` read the same declarations.

Arrays on a GPU that no GPU kernel accepts are copied to the host, for a CPU kernel to work on.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from fewbits.arrays import transfers
from fewbits.arrays.buffers import Spec
from fewbits.arrays.devices import Device, Gpu
from fewbits.errors import NoKernelError, PerformanceWarning, warn
from fewbits.formats.float_mode import keeping_subnormals
from fewbits.plan.threads import thread_count

REFERENCE, GPU = "reference", "gpu"
_LARGE = 1 << 20


class Described(Protocol):
    @property
    def home(self) -> Spec: ...

    @property
    def writes(self) -> tuple[int, ...]: ...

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
    is_foreign: Callable[[Device], bool] = lambda _: False  # and so not worth a mention

    @property
    def on_gpu(self) -> bool:
        return selects(GPU, self.name)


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


class _Request(NamedTuple):
    forced: str | None = None
    asking: bool = False
    about: Device | Gpu | None = None  # rather than where the arrays are

    def device_for(self, home: Spec, host: Callable[[], Device]) -> Device:
        where = self.about or (home.site.gpu if home.on_gpu else host())
        return host().with_gpu(where) if isinstance(where, Gpu) else where


class _Answer(BaseException):
    """Carries an explanation out of an operation, before it allocates or writes anything."""


_mode = ContextVar("fewbits dispatch", default=_Request())  # noqa: B039  (it is immutable)


def selects(forced: str, kernel: str) -> bool:
    return forced in (kernel, kernel.partition(".")[0])


@cache
def _warn_of_no_jit(reason: str) -> None:
    warn(f"fewbits: {reason}, so every call gets the slow reference kernel.", PerformanceWarning)


class Operation(Generic[Call]):
    """`describe(name, *signature)` validates a call and describes it; the kernels do the rest.

    Where several public functions share an operation, each call has its own `name`.
    """

    def __init__(
        self,
        name: str,
        describe: Callable[..., Call],
        kernels: Sequence[Kernel[Call]],
        host: Callable[[], Device],
        remembers: int = 4096,
    ) -> None:
        self.name, self.describe, self.kernels, self.host = name, describe, kernels, host
        self._new_cache = partial(lru_cache(maxsize=remembers), self._plan)
        self._planned = self._new_cache()
        self._owned = weakref.WeakKeyDictionary[object, Callable[..., tuple[Call, Runner]]]()
        self._warned: set[str] = set()

    def plan(self, *signature: object) -> tuple[Call, Runner]:
        """The call's description and the function that runs it, cached by signature."""
        return self._planned(_mode.get(), thread_count(), *signature)

    def plan_for(self, owner: object, *signature: object) -> tuple[Call, Runner]:
        """`plan`, cached only while `owner` lives. The signature must not keep it alive."""
        planned = self._owned.get(owner) or self._owned.setdefault(owner, self._new_cache())
        return planned(_mode.get(), thread_count(), *signature)

    def forget_plans(self) -> None:
        self._owned.clear()
        self._planned.cache_clear()

    def _plan(self, mode: _Request, _threads: int, *signature: object) -> tuple[Call, Runner]:
        """A plan divides its work among the threads, so their count is part of its key."""
        with keeping_subnormals():
            return self._planned_afresh(mode, *signature)

    def _planned_afresh(self, mode: _Request, *signature: object) -> tuple[Call, Runner]:
        call = self.describe(self.name, *signature)
        device = mode.device_for(call.home, self.host)
        moved = transfers.as_if_on_cpu(call) if device.gpu or mode.about else call
        kernel, refused = self._choose(moved, device, mode.forced)
        name, detail = (kernel.name, kernel.summarize(moved, device)) if kernel else (None, "")
        staged = bool(kernel and device.gpu and not kernel.on_gpu)
        detail += ", on copies in host memory" * staged
        explanation = Explanation(
            getattr(call, "name", self.name), device.name, name, refused, detail
        )
        if mode.asking:
            raise _Answer(explanation)
        if kernel is None:
            advice = f"\nLeave out use({mode.forced!r}) to get the best kernel that does."
            raise NoKernelError(
                f"{explanation.operation}: no kernel accepts this call.\n{explanation}"
                + advice * bool(mode.forced)
            )
        if not mode.forced and name == REFERENCE and device.cannot_jit:
            _warn_of_no_jit(device.cannot_jit)
        elif not mode.forced and (staged or (name == REFERENCE and call.work >= _LARGE)):
            self._warn_once(explanation)
        if staged:
            run = transfers.through_host(kernel.prepare(moved, device), call.writes, call.home)
            return call, run
        return call, kernel.prepare(call, device)

    def _warn_once(self, explanation: Explanation) -> None:
        if (occasion := f"{explanation.operation} on {explanation.device}") not in self._warned:
            self._warned.add(occasion)
            message = f"{explanation.operation}: falling back to a slow kernel.\n{explanation}"
            warn(message, PerformanceWarning)

    def _choose(
        self, call: Call, device: Device, forced: str | None
    ) -> tuple[Kernel[Call] | None, dict[str, list[str]]]:
        refused: dict[str, list[str]] = {}
        for kernel in self.kernels:
            is_asked = forced == kernel.name or (kernel.on_gpu and forced == GPU)
            if not is_asked and (not device.gpu if kernel.on_gpu else kernel.is_foreign(device)):
                continue
            reasons = kernel.refuses(call, device)
            if forced and not selects(forced, kernel.name):
                reasons = [*reasons, f"use({forced!r}) rules it out"]
            if not reasons:
                return kernel, refused
            refused[kernel.name] = reasons
        return None, refused


@contextmanager
def _switched(mode: _Request) -> Iterator[None]:
    token = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(token)


def forcing(name: str) -> AbstractContextManager[None]:
    return _switched(_Request(forced=name))


def same_back_end() -> AbstractContextManager[None]:
    """For another operation within one: of a forced kernel, only the back end applies."""
    forced = _mode.get().forced
    return _switched(_Request(forced=forced and forced.partition(".")[0]))


def is_asking() -> bool:
    return _mode.get().asking


def dry_run(call: Callable[[], object], device: Device | Gpu | None) -> Explanation | None:
    """Run `call` up to the first operation that it dispatches, and explain that one."""
    try:
        with _switched(_mode.get()._replace(asking=True, about=device)):
            call()
    except _Answer as answer:
        explanation: Explanation = answer.args[0]
        return explanation
    return None
