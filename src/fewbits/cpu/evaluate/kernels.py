"""The kernels for traced graphs."""

from __future__ import annotations

from fewbits.calls import Evaluate
from fewbits.cpu import tiers
from fewbits.cpu.evaluate import elementwise, reductions
from fewbits.dispatch import Runner
from fewbits.jit.compiler import Target


def _prepare(call: Evaluate, target: Target) -> Runner:
    if not any(result.size for result in call.results):
        return lambda *_: False
    return (reductions.prepare if call.reduces else elementwise.prepare)(call, target)


def _summarize(call: Evaluate, target: Target) -> str:
    if elementwise.is_tabulated(call.graph):
        return "a table of the correctly rounded result for every code"
    return f"{call.graph}, in {target.vector_bits}-bit vectors"


KERNELS = tiers.kernels(_prepare, _summarize, lambda call, _: call.graph.objections())
