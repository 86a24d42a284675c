"""Products as steps of a chain. Each function gives None for arguments that do not fit."""

from __future__ import annotations

from collections.abc import Sequence

from fewbits.arrays.buffers import Spec, contiguous
from fewbits.arrays.operands import Operand
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.cpu.matmul import kernels
from fewbits.backends.cpu.matmul import routed as cpu
from fewbits.formats.dtypes import DType
from fewbits.formats.promotion import INT64
from fewbits.ops.chains.flow import Flow, Step, Value
from fewbits.ops.chains.rows import reordered
from fewbits.ops.matmul.pack import Packed, as_operand, as_stored, order_of, plain_operand
from fewbits.ops.matmul.products import LINEAR
from fewbits.plan.calls import Matmul, Routed
from fewbits.plan.dispatch import Operation
from fewbits.plan.graph import Graph
from fewbits.plan.launches import Commands

CHAINED_LINEAR = Operation("linear", LINEAR.describe, kernels.SHARING_KERNELS, host)
_MOST_ROUTED_ROWS = 96  # that an expert takes at once


def _plan(weight: Operand | None, activation: Graph | None, *specs: Spec) -> Commands:
    a, *others, out = specs
    b = weight or plain_operand(others.pop(0))
    signature = (
        plain_operand(a),
        b,
        False,
        True,
        next(iter(others), None),
        activation,
        out.dtype,
        out,
    )
    return CHAINED_LINEAR.plan(*signature)[1].commands


def linear(flow: Flow, x: Value, weight: Packed | Value, bias: Value | None) -> Value | None:
    """`x @ weight.T + bias`, in the type of `x`. A weight that is not packed may be a batch."""
    if not x.shape or len(weight.shape) < 2 or not flow.assume.equal(x.shape[-1], weight.shape[-1]):
        return None
    rows = x.shape[:-1]
    if len(weight.shape) > 2:
        if (
            len(x.shape) < 2
            or (batch := flow.assume.broadcast(rows[:-1], weight.shape[:-2])) is None
        ):
            return None
        rows = (*batch, rows[-1])
    shape = (*rows, weight.shape[-2])
    if bias and not flow.assume.can_broadcast(bias.shape, shape):
        return None
    reads, fixed, operand = {"a": x}, {"scale": 1.0}, None
    if isinstance(weight, Packed):
        data = as_stored("linear", weight)
        if (order := order_of(weight)) is not None:
            reads["a"] = reordered(flow, x, order)
        fixed, operand = fixed | data.slots("b"), data.operand
    else:
        reads["b"] = weight
    reads |= {"bias": bias} if bias else {}
    out = flow.new(x.dtype, shape, *reads.values())
    flow.operations.append(Step("linear", _plan, (operand, None), reads, {"out": out}, fixed, True))
    return out


def _of_one_expert(weight: Operand, dtype: DType, rows: int) -> Matmul:
    x = Operand(contiguous(dtype, (rows, weight.codes.shape[-1])))
    return LINEAR.describe("experts", x, weight, False, True, None, None, dtype, None)


def _describe(_: str, weight: Operand, experts: int, a: Spec, choices: Spec, out: Spec) -> Routed:
    """Batches are twice as large as an expert's even share, so that most experts need only one."""
    rows = min(-(-2 * choices.size // experts), choices.shape[0], _MOST_ROUTED_ROWS)
    return Routed(a, choices, out, experts, _of_one_expert(weight, a.dtype, max(rows, 1)))


ROUTED = Operation("experts", _describe, cpu.KERNELS, host)


def _plan_routed(*signature: object) -> Commands:
    return ROUTED.plan(*signature)[1].commands


def routed(flow: Flow, x: Value, experts: Sequence[Packed], choices: Value) -> Value | None:
    """`x[t, j] @ experts[choices[t, j]].T`, for every token `t` and each of its choices `j`."""
    if any(order_of(expert) is not None for expert in experts):
        return None
    each = [as_operand("experts", expert) for expert in experts]
    weight, (outputs, inputs) = each[0].operand, experts[0].shape
    fits = len(choices.shape) == 2 and flow.assume.can_broadcast(x.shape, (*choices.shape, inputs))
    if not fits or choices.dtype != INT64 or any(data.operand is not weight for data in each):
        return None
    x = x if x.view.strides[-1] == 1 else flow.copy(x)
    reads = {"a": x.seen(x.view.expanded((*choices.shape, inputs))), "choices": choices}
    out = flow.new(x.dtype, (*choices.shape, outputs), x, choices)
    table = cpu.addresses_of(_of_one_expert(weight, x.dtype, 1), each)
    fixed = {"experts": table, "kept alive": each}
    step = Step("experts", _plan_routed, (weight, len(each)), reads, {"out": out}, fixed)
    flow.operations.append(step)
    return out
