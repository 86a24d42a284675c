"""Running optimizer steps. Every array of every update is checked before the first one changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays.buffers import Array, Buffer, Resident, Spec, as_buffer, common_device
from fewbits.backends.cpu import step as cpu
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.gpu import step as gpu
from fewbits.backends.reference import step as reference
from fewbits.formats.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    DType,
    Format,
    Integer,
    working_format,
)
from fewbits.formats.rounding import GOLDEN
from fewbits.ops import outputs
from fewbits.ops.optimizers import tensor_lists
from fewbits.ops.seeds import noise_key
from fewbits.ops.trials import tried
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import SCALE_ROLES, STATE_BLOCK, OptimizerStep, Rates, Role, Rule
from fewbits.plan.dispatch import Operation

_SPEC, _ADDRESS = itemgetter(0), itemgetter(1)  # of a Buffer


class Update(NamedTuple):
    """Parameters that share their options, although not their types or devices."""

    rule: Rule  # without its formats
    rates: Rates
    key: int | None  # of the random bits, or None to draw one if it is needed
    arrays: Mapping[Role, Sequence[Array]]  # the parameters first, and then their gradients
    streams: tuple[tuple[int, int], ...]  # each one's number, and its first element's


def argument_name(rule: Rule, role: Role) -> str:
    """The name that torch, and so the caller, has for the array in this role."""
    momentum = "exp_avg" if rule.kind == "adam" else "momentum_buffer"
    names = {"momentum": momentum, "variance": "exp_avg_sq", "max_variance": "max_exp_avg_sq"}
    own = role.removesuffix("_scale")
    return names.get(own, own) + role.removeprefix(own)


def _allowed(rule: Rule, role: Role, param: Format) -> list[Format]:
    if rule.kind == "caffe2" or role in ("param", "grad"):
        return [param]
    underflows = param == FLOAT16 and role in ("variance", "max_variance", "compensation")
    return [BFLOAT16, FLOAT32] if underflows else list(dict.fromkeys([BFLOAT16, FLOAT32, param]))


def _checked(name: str, rule: Rule, specs: Mapping[Role, Spec], number: int) -> Rule:
    """Check the arrays of one parameter, and return the rule with their formats filled in."""
    param, formats = specs["param"], []
    common_device(name, *specs.values())
    kinds = (FLOAT16, BFLOAT16, FLOAT32) + (() if rule.kind == "caffe2" else (FLOAT64,))
    if not isinstance(param.dtype, Format) or param.dtype not in kinds:
        raise TypeError(f"{name}: parameter {number} is {param.dtype}, but must be one of {kinds}.")
    for role, spec in specs.items():
        what, shape = f"{argument_name(rule, role)} of parameter {number}", param.shape
        allowed: Sequence[DType] = _allowed(rule, role, param.dtype)
        if SCALE_ROLES.get(role) in specs:
            allowed = [Integer(8, True)]
            if len(shape) != 2 or param.dtype == FLOAT64:
                raise ValueError(
                    f"{name}: {what} is in bytes, which only a matrix of up to 32 bits can be."
                )
        elif role in SCALE_ROLES.values():
            allowed, shape = [Integer(16, True)], (shape[0], -(-shape[1] // STATE_BLOCK))
        if spec.shape != shape:
            raise ValueError(f"{name}: {what} has shape {spec.shape}, but needs {shape}.")
        if spec.dtype not in allowed:
            why = " In float16 it would underflow." if spec.dtype == param.dtype else ""
            raise TypeError(
                f"{name}: {what} is {spec.dtype}, but beside {param.dtype} it must be "
                f"{' or '.join(map(str, allowed))}.{why}"
            )
        if rule.writes(role):
            outputs.require_distinct(name, what, spec)
        formats.append((role, spec.dtype))
    is_wide = working_format(param.dtype) == param.dtype and len({f for _, f in formats}) == 1
    return rule._replace(formats=tuple(formats), update="nearest" if is_wide else rule.update)


class _Batch(NamedTuple):
    call: OptimizerStep
    positions: tuple[int, ...]  # of its arrays among an update's


@lru_cache(maxsize=256)
def _batches(
    name: str,
    rule: Rule,
    roles: tuple[Role, ...],
    specs: tuple[Spec, ...],
    streams: tuple[tuple[int, int], ...],
) -> list[_Batch]:
    """Split an update, whose specs are listed role by role, by formats and device."""
    alike: dict[tuple[Rule, str, str], list[int]] = {}
    count = len(streams)
    for i, (number, _) in enumerate(streams):
        typed = _checked(name, rule, dict(zip(roles, specs[i::count], strict=True)), number)
        alike.setdefault((typed, specs[i].library, specs[i].device), []).append(i)
    batches = []
    for (typed, *_), members in alike.items():
        salted = tuple((streams[i][0] * GOLDEN % 2**64, streams[i][1] % 2**32) for i in members)
        call = OptimizerStep(name, typed, tuple(specs[i::count] for i in members), salted)
        batches.append(_Batch(call, tuple(j for i in members for j in range(i, len(specs), count))))
    return batches


STEP: Operation[OptimizerStep] = Operation(
    "step",
    lambda _, call: call,
    [*tried(gpu.KERNEL), *cpu.KERNELS, reference.KERNEL],
    host,
    remembers=256,
)


@lru_cache(maxsize=16)
def _spans(specs: tuple[Spec, ...]) -> NDArray[np.int64]:
    return np.array([spec.span for spec in specs], np.int64).T


@lru_cache(maxsize=16)
def _neighbours(specs: tuple[Spec, ...], addresses: tuple[int, ...]) -> list[tuple[int, int]]:
    """The pairs of arrays whose ranges of bytes overlap, as indices."""
    lows, highs = _spans(specs) + np.array(addresses, np.int64)
    order = lows.argsort()
    reaches = lows[order].searchsorted(highs[order])
    reaching = np.flatnonzero(reaches > np.arange(1, len(order) + 1))
    return [(order[i], j) for i in reaching for j in order[i + 1 : reaches[i]]]


def _require_apart(name: str, updates: Sequence[Update], buffers: list[Buffer]) -> None:
    owners: list[tuple[Rule, Role, int]] = []
    for pair in _neighbours(tuple(map(_SPEC, buffers)), tuple(map(_ADDRESS, buffers))):
        if not owners:
            owners = [(u.rule, role, n) for u in updates for role in u.arrays for n, _ in u.streams]
        (a, b), both = (buffers[i] for i in pair), [owners[i] for i in sorted(pair)]
        is_written = any(rule.writes(role) for rule, role, _ in both)
        if is_written and a.spec.device == b.spec.device and outputs.may_share(a, b):
            names = (f"{argument_name(rule, role)} of parameter {n}" for rule, role, n in both)
            raise ValueError(
                f"{name}: {' and '.join(names)} share memory, but a step writes in place. "
                "Give each its own, and list a parameter only once."
            )


def run(name: str, updates: Sequence[Update]) -> None:
    planned, everything = [], []
    for rule, rates, key, given, streams in updates:
        buffers = []
        for role, column in given.items():
            written = partial(outputs.out_buffer, name, what=argument_name(rule, role))
            read = partial(as_buffer, name)
            buffers += tensor_lists.buffers(role, written if rule.writes(role) else read, column)
        everything += buffers
        specs = tuple(map(_SPEC, buffers))
        for call, positions in _batches(name, rule, tuple(given), specs, streams):
            if call.home.on_gpu and not rule.is_capturable and call.home.site.is_capturing():
                raise ValueError(
                    f"{name}: a CUDA graph would replay the same step count and random bits every "
                    "time. Call it outside the graph."
                )
            if isinstance(rates.lr, Resident):
                common_device(name, call.home, as_buffer(name, rates.lr.owner).spec)
            if key is None and call.rule.update != "nearest":
                key = noise_key(name, None, True, call.home)
            arrays = list(map(buffers.__getitem__, positions))
            slots: Slots = rates._asdict() | {"key": key or 0, "arrays": arrays}
            planned.append((STEP.plan(call)[1], slots))
    if everything:
        _require_apart(name, updates, everything)
    for plan, slots in planned:
        plan.run(slots)
    for update in updates:
        for role in filter(update.rule.writes, update.arrays):
            outputs.all_delivered(update.arrays[role])
