"""Spending a number of bits per weight where they save the most.

A layer's error is independent noise, so to second order the model loses the sum of each weight's
squared error times its Fisher information. One backward pass measures that for all layers at once.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewbits.arrays.quantized import blank
from fewbits.formats.dtypes import Format, Integer
from fewbits.formats.schemes import SCHEMES, Scheme
from fewbits.ops.convert.quantize import dequantize, quantize
from fewbits.torch.calibration.batches import Batch

_ROWS = 2048  # at which measuring stops
_SAMPLE = 256  # rows of a weight whose error is measured
# Each scheme's next wider one, among those that the same files hold and the same kernels serve.
_WIDER = {
    **{
        "q2_k": "q3_k",
        "q3_k": "q4_k",
        "q4_k": "q5_k",
        "iq4_xs": "q5_k",
        "q5_k": "q6_k",
        "q6_k": "q8_0",
    },
    **{"q4_0": "q5_0", "iq4_nl": "q5_0", "q5_0": "q8_0", "q4_1": "q5_1", "q5_1": "q8_0"},
    **{"mxfp4": "mxfp6", "mxfp6": "mxfp8"},
}


class Option(NamedTuple):
    scheme: Scheme
    bits: int  # for the whole weight
    loss: float


def ladder(scheme: Scheme, is_rounding: bool) -> Iterator[Scheme]:
    """The scheme, and ever wider ones. vLLM has kernels for integers of 4 and 8 bits."""
    yield scheme
    element = scheme.element
    if scheme.name in _WIDER and not (is_rounding and scheme.name == "mxfp6"):
        yield from ladder(SCHEMES[_WIDER[scheme.name]], is_rounding)
    elif isinstance(element, Integer) and element.bits < 8 and not scheme.super_block:
        wider = Integer(4 if element.bits < 4 else 8, element.signed)
        yield from ladder(
            Scheme(wider, scheme.block, scheme.scale, offset=scheme.offset), is_rounding
        )
    elif element.bits < 8:
        yield SCHEMES["fp8" if isinstance(element, Format) and not is_rounding else "q8_0"]


def bits_of(shape: Sequence[int], scheme: Scheme) -> int:
    return 8 * blank(tuple(shape), scheme).nbytes


def _probe(result: Any, generator: torch.Generator) -> Tensor:
    """A number whose gradient's square has the Fisher information as its mean.

    For a model that predicts tokens that is the log-probability of a token drawn from it, and so
    the loss is the KL divergence. For any other it is a random projection, and the squared error.
    """
    logits = result.get("logits") if isinstance(result, Mapping) else None
    while not isinstance(result, Tensor):
        result = next(iter(result.values())) if isinstance(result, Mapping) else result[0]
    if logits is None or logits.ndim != 3:
        return (result * torch.randn(result.shape, generator=generator).to(result)).sum()
    logits = logits.flatten(0, 1).float()
    drawn = torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=generator)
    return nn.functional.cross_entropy(logits, drawn[:, 0].to(logits.device), reduction="sum")


def _pieces(batches: Sequence[Batch]) -> Iterator[Batch]:
    """Text is taken a row at a time, since the backward pass keeps every layer's activations."""
    for batch in batches:
        if "input_ids" in batch.kwargs and all(
            x.endswith(("input_ids", "mask")) for x in batch.kwargs
        ):
            for i in range(len(batch.kwargs["input_ids"])):
                yield Batch((), {key: x[i : i + 1] for key, x in batch.kwargs.items()})
        else:
            yield batch


@torch.inference_mode(False)
@torch.enable_grad()
def sensitivities(
    model: nn.Module, paths: Sequence[str], batches: Sequence[Batch], seed: int
) -> dict[str, float]:
    """For each layer, its output's squared gradient times its input's square, summed over tokens.

    A stack of experts is taken as one layer, by its output's square.
    """
    totals, calls = dict.fromkeys(paths, 0.0), list[tuple[str, Tensor, Tensor]]()
    generator, rows = torch.Generator().manual_seed(seed), 0

    def note(path: str, layer: nn.Module, args: Any, y: Tensor) -> Tensor:
        y = y if y.requires_grad else y.detach().requires_grad_()
        x = args[0] if args and hasattr(layer, "weight") else y
        calls.append((path, x.detach().float().square().mean(-1).flatten(), y))
        return y.clone()  # which the model may change in place

    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(
                model.get_submodule(path).register_forward_hook(partial(note, path))
            )
        for batch in _pieces(batches):
            probe = _probe(batch.through(model), generator)
            if not (calls and probe.requires_grad):
                raise ValueError(
                    "calibration: bits measures each layer by a backward pass, but no gradient "
                    "reaches one from the model's first output. Leave out bits, or any no_grad()."
                )
            gradients = torch.autograd.grad(probe, [y for *_, y in calls], materialize_grads=True)
            for (path, squares, _), gradient in zip(calls, gradients, strict=True):
                totals[path] += float(gradient.float().square().sum(-1).flatten() @ squares)
            rows += len(calls[0][1])
            calls.clear()
            if rows >= _ROWS:
                break
    return totals


def options(
    weight: Tensor, schemes: Sequence[Scheme], sensitivity: float, is_stack: bool
) -> list[Option]:
    """For a dense weight whose last axis is its inputs."""
    rows = weight.flatten(0, -2)
    sample = rows[:: -(-len(rows) // _SAMPLE)].float()
    size = float(sample.square().sum()) if is_stack else len(sample)
    errors = (float((dequantize(quantize(sample, x)) - sample).square().sum()) for x in schemes)
    losses = (sensitivity * error / (size or 1) for error in errors)
    return [
        Option(scheme, bits_of(weight.shape, scheme), loss if math.isfinite(loss) else 0.0)
        for scheme, loss in zip(schemes, losses, strict=True)
    ]


def spend(choices: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """Which option each takes. The step that saves most for each bit is taken while one fits."""
    chosen, left = [0] * len(choices), budget - sum(own[0].bits for own in choices)

    def steps(i: int) -> Iterator[tuple[float, int, int, int]]:
        now = choices[i][chosen[i]]
        for j, new in list(enumerate(choices[i]))[chosen[i] + 1 :]:
            if new.loss < now.loss:
                yield (new.loss - now.loss) / max(new.bits - now.bits, 1), i, chosen[i], j

    heap = sorted(step for i in range(len(choices)) for step in steps(i))
    while heap:
        _, i, old, new = heapq.heappop(heap)
        if chosen[i] == old and (cost := choices[i][new].bits - choices[i][old].bits) <= left:
            chosen[i], left = new, left - cost
            for step in steps(i):
                heapq.heappush(heap, step)
    return chosen
