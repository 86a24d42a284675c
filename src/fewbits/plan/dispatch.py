"""Choosing a kernel, and saying why.

An operation lists its kernels, best first, and each kernel declares its reasons to refuse a call.
The first with no reasons makes the call's plan. `explain`, `use` and `fewbits info` read the same
declarations.

Arrays on a GPU that no GPU kernel accepts are copied to the host, for a CPU kernel to work on.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

from fewbits.arrays.buffers import Spec
from fewbits.arrays.devices import Device, Gpu
from fewbits.caching import cached_property
from fewbits.errors import NoKernelError, PerformanceWarning, warn
from fewbits.formats.float_mode import keeping_subnormals
from fewbits.plan.launches import Commands, Plan
from fewbits.plan.staging import through_host
from fewbits.plan.threads import thread_count

REFERENCE, GPU = "reference", "gpu"
_LARGE = 1 << 20  # work from which the reference is slow enough for a warning
_MOST_SHOWN = 12  # commands in an explanation's table


class Described(Protocol):
    """What dispatch needs to know of a call. The classes are in `calls`."""

    @property
    def home(self) -> Spec: ...

    @property
    def writes(self) -> Sequence[str]: ...

    @property
    def work(self) -> int:
        """Elements converted, or products summed."""


Call = TypeVar("Call", bound=Described)


@dataclass(frozen=True)
class Kernel(Generic[Call]):
    name: str  # "back end" or "back end.variant"
    refuses: Callable[[Call, Device], list[str]]
    prepare: Callable[[Call, Device], Commands]
    summarize: Callable[[Call, Device], str]
    # One that is for another architecture, or for another kind of call, is not worth listing.
    is_foreign: Callable[[Call, Device], bool] = lambda *_: False
    # Why its trial on the call's GPU failed, or None if it has had none. The flag lets one run now.
    trial: Callable[[Call, bool], list[str] | None] = lambda *_: []

    @cached_property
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
        launches: the steps that it would take, in order, in words that may change.
    """

    operation: str
    device: str
    kernel: str | None
    refused: dict[str, list[str]]
    detail: str
    launches: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = [(name, "refused", "; ".join(why)) for name, why in self.refused.items()]
        if self.kernel:
            rows.append((self.kernel, "chosen", self.detail))
        width = max(len(name) for name, _, _ in rows)
        lines = (f"  {name:{width}}  {verdict:7}  {why}" for name, verdict, why in rows)
        steps = [f"    {step}" for step in self.launches[:_MOST_SHOWN]]
        if len(self.launches) > _MOST_SHOWN:
            steps.append(f"    and {len(self.launches) - _MOST_SHOWN} more")
        return "\n".join([f"{self.operation} on {self.device}", *lines, *steps])


class _Request(NamedTuple):
    """What `use` and `explain` have set, in this thread or task."""

    forced: str | None = None
    asking: Literal["kernel", "plan"] | None = None
    about: Device | Gpu | None = None  # a device to explain for, in place of the arrays' own
    rehearses: bool = False  # whether plans are empty, so that results have only their shapes

    def device_for(self, home: Spec, host: Callable[[], Device]) -> Device:
        where = self.about or (home.site.gpu if home.on_gpu else host())
        return host().with_gpu(where) if isinstance(where, Gpu) else where


class _Answer(BaseException):
    """Carries an explanation out of an operation, before it allocates or writes anything."""


class _Untried(Exception):
    """Carries a plan past the cache, so that its kernel's trial is only put off."""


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
        self._owned = weakref.WeakKeyDictionary[object, Callable[..., tuple[Call, Plan]]]()
        self._outlined = lru_cache(maxsize=remembers)(lambda *_: list[tuple[Call, Plan]]())
        self._warned: set[str] = set()

    def plan(self, *signature: object) -> tuple[Call, Plan]:
        """The call's description and its plan, cached by signature."""
        try:
            return self._planned(_mode.get(), thread_count(), *signature)
        except _Untried as untried:
            return untried.args[0], untried.args[1]

    def plan_for(self, owner: object, *signature: object) -> tuple[Call, Plan]:
        """`plan`, cached only while `owner` lives. The signature must not keep it alive."""
        planned = self._owned.get(owner) or self._owned.setdefault(owner, self._new_cache())
        try:
            return planned(_mode.get(), thread_count(), *signature)
        except _Untried as untried:
            return untried.args[0], untried.args[1]

    def plan_like(self, outline: Hashable, length: str, *signature: object) -> tuple[Call, Plan]:
        """`plan`, for calls that differ only in a length, and so have the same `outline`.

        If the first one's plan reads that length from a slot, the others get its call and plan.
        """
        shared = self._outlined(_mode.get(), thread_count(), outline)
        if shared:
            return shared[0]
        call, plan = self.plan(*signature)
        if length in plan.slots:
            shared.append((call, plan))
        return call, plan

    def forget_plans(self) -> None:
        self._owned.clear()
        self._planned.cache_clear()
        self._outlined.cache_clear()

    def _plan(self, mode: _Request, _threads: int, *signature: object) -> tuple[Call, Plan]:
        """A plan divides its work among the threads, so their count is part of its key."""
        with keeping_subnormals():
            return self._dispatch(mode, *signature)

    def _dispatch(self, mode: _Request, *signature: object) -> tuple[Call, Plan]:
        call = self.describe(self.name, *signature)
        if mode.rehearses:
            return call, Plan([])
        device = mode.device_for(call.home, self.host)
        kernel, refused = self._choose(call, device, mode)
        is_staged = bool(kernel and device.gpu and not kernel.on_gpu)

        def commands() -> Commands:
            own = kernel.prepare(call, device) if kernel else []
            return through_host(own, call.writes) if is_staged else own

        def explanation(listed: Commands) -> Explanation:
            name, detail = (kernel.name, kernel.summarize(call, device)) if kernel else (None, "")
            if is_staged:
                detail += ", on copies in host memory"
            operation, launches = getattr(call, "name", self.name), tuple(map(str, listed))
            return Explanation(operation, device.name, name, refused, detail, launches)

        if mode.asking:
            raise _Answer(explanation(commands() if mode.asking == "plan" else []))
        if kernel is None:
            table = explanation([])
            message = f"{table.operation}: no kernel accepts this call.\n{table}"
            if mode.forced:
                message += f"\nLeave out use({mode.forced!r}) to get the best kernel that does."
            raise NoKernelError(message)
        is_reference = kernel.name == REFERENCE
        if not mode.forced and is_reference and device.cannot_jit:
            _warn_of_no_jit(device.cannot_jit)
        elif not mode.forced and (is_staged or (is_reference and call.work >= _LARGE)):
            self._warn_once(explanation([]))
        if mode.forced != kernel.name and kernel.trial(call, False) is None:
            raise _Untried(call, Plan(commands()))
        return call, Plan(commands())

    def _warn_once(self, explanation: Explanation) -> None:
        if (occasion := f"{explanation.operation} on {explanation.device}") not in self._warned:
            self._warned.add(occasion)
            message = f"{explanation.operation}: falling back to a slow kernel.\n{explanation}"
            warn(message, PerformanceWarning)

    def _choose(
        self, call: Call, device: Device, mode: _Request
    ) -> tuple[Kernel[Call] | None, dict[str, list[str]]]:
        """The first kernel that accepts the call, and the reasons of those before it."""
        forced, where = mode.forced, call.home.device
        is_out_of_reach = where != "cpu" and not (device.gpu or mode.about)
        refused: dict[str, list[str]] = {}
        for kernel in self.kernels:
            is_asked = forced == kernel.name or (kernel.on_gpu and forced == GPU)
            is_foreign = not device.gpu if kernel.on_gpu else kernel.is_foreign(call, device)
            if is_foreign and not is_asked:
                continue
            reasons = kernel.refuses(call, device)
            if is_out_of_reach and not kernel.on_gpu:
                reasons = [f"the arrays are on {where}, not the CPU", *reasons]
            if forced and not selects(forced, kernel.name):
                reasons = [*reasons, f"use({forced!r}) rules it out"]
            if not (reasons or mode.about or forced == kernel.name):
                reasons = kernel.trial(call, not mode.asking) or []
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
    forced, rehearses = _mode.get().forced, is_rehearsing()
    return _switched(_Request(forced=forced and forced.partition(".")[0], rehearses=rehearses))


def rehearsing() -> AbstractContextManager[None]:
    """Within the block, calls check their arguments and allocate their results, but run nothing."""
    return _switched(_Request(rehearses=True))


def is_rehearsing() -> bool:
    return _mode.get().rehearses


def is_steered() -> bool:
    """Whether `use` or `explain` is in force."""
    return _mode.get() != _Request()


def is_asking() -> bool:
    return _mode.get().asking is not None or is_rehearsing()


def dry_run(
    call: Callable[[], object],
    device: Device | Gpu | None,
    depth: Literal["kernel", "plan"] = "kernel",
) -> Explanation | None:
    """Run `call` up to the first operation that it dispatches, and explain that one.

    `call` is anybody's code, which would go on to use the result. An exception ends it there.
    """
    try:
        with _switched(_mode.get()._replace(asking=depth, about=device)):
            call()
    except _Answer as answer:
        explanation: Explanation = answer.args[0]
        return explanation
    return None
