"""Attention by torch's fused kernels, where they compute the same thing.

They multiply a hidden value by a weight of zero, so a hidden NaN spreads within its tile. One of
our own programs therefore reads the result, and computes again each tile that is not finite.
"""

from __future__ import annotations

import math
from dataclasses import replace

from fewbits.arrays import torch_kernels
from fewbits.arrays.buffers import ALIGNMENT, Buffer, Spec, as_integers
from fewbits.arrays.devices import BF16_MATRIX, Gpu
from fewbits.backends.gpu import attention, launch
from fewbits.formats.dtypes import BFLOAT16, FLOAT16
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Attention
from fewbits.plan.launches import Commands, InPython

_FEWEST_QUERIES = 128  # its tile of one head's queries. Ours takes a whole group's, so pads less.


def _by_head(spec: Spec) -> Spec | None:
    """The array as (batch, heads, length, width), if the fused kernels can read it."""
    *batch, heads, _, group, length, width = spec.shape
    outer = [(n, step) for n, step in zip(batch, spec.strides, strict=False) if n > 1]
    if len(outer) > 1 or spec.strides[-1] != spec.dtype.itemsize or not spec.aligned:
        return None
    axes = [*(outer or [(1, 0)]), (heads * group, spec.strides[-3]), (length, spec.strides[-2])]
    whole = max(width * spec.dtype.itemsize, *(n * step for n, step in axes))
    strides = [step if n > 1 else whole for n, step in axes]
    if any(step <= 0 or step % ALIGNMENT for step in strides):
        return None
    shape = (*(n for n, _ in axes), width)
    return replace(spec, shape=shape, strides=(*strides, spec.dtype.itemsize))


def _arrays(call: Attention) -> dict[str, Spec | None]:
    return {"q": _by_head(call.q), "k": _by_head(call.k.codes), "v": _by_head(call.v.codes)}


def _refuses(call: Attention, gpu: Gpu) -> list[str]:
    (queries, width), (low, high) = call.q.shape[-2:], call.band
    sides = (call.k, call.v)
    is_plain = all(not x.scales and x.codes.dtype == call.q.dtype for x in sides)
    if not is_plain or call.q.dtype not in (FLOAT16, BFLOAT16):
        return ["q, k and v must all be float16, or all bfloat16"]
    if reasons := launch.lacks_torch(call.home, gpu) or gpu.lacks(BF16_MATRIX):
        return reasons
    is_square = high == 0 and queries == call.keys
    refusals = {
        "it does not keep the statistics that our gradients need": call.is_trained,
        "it takes no mask, softcap or dropout": call.mask or call.softcap or call.dropout,
        "it takes no window, and is causal only with as many queries as keys": (
            low > 1 - queries or not (is_square or high >= call.keys - 1)
        ),
        f"it is for {_FEWEST_QUERIES} queries or more, and at least one key": (
            queries < _FEWEST_QUERIES or not (call.keys and math.prod(call.q.shape))
        ),
        "its heads are all as wide, in a multiple of 8 up to 128": (
            width != call.out.shape[-1] or width % 8 or width > 128
        ),
    }
    if reasons := [reason for reason, holds in refusals.items() if holds] + call.objections():
        return reasons
    if not all(_arrays(call).values()):
        return ["it needs aligned rows, one batch axis, and nothing broadcast"]
    if call.home.on_gpu and not torch_kernels.has_flash_attention(call.home.site):
        return ["torch's flash attention is missing, or switched off"]
    return []


def _prepare(call: Attention, gpu: Gpu) -> Commands:
    specs = {name: spec for name, spec in _arrays(call).items() if spec}
    is_causal = call.band[1] < call.keys - 1

    def attend(slots: Slots) -> None:
        site, spec = call.home.site, slots["out"].spec
        if not torch_kernels.has_flash_attention(site):  # switched off since this plan was made
            site.assign(as_integers(slots["out"].owner), -1)  # NaN, so every tile is repaired
            return
        q, k, v = (torch_kernels.tensor(slots[name], spec) for name, spec in specs.items())
        result = torch_kernels.attention(site, q, k, v, is_causal, slots["scale"])
        slots["out"] = Buffer(spec, site.address(result), result.view(spec.shape))

    return [InPython("the vendor's attention", attend), attention.repair(call, gpu)]


KERNEL = launch.kernel(
    "vendor_attention",
    _prepare,
    lambda *_: "torch's fused attention, and then ours for any tile that is not finite",
    _refuses,
)
