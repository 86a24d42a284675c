"""Llama 4's experts, which checkpoints store in two ways.

A dense checkpoint stacks them: `experts.gate_up_proj` is (experts, inputs, 2 * outputs), with the
gate first, and `experts.down_proj` is (experts, inputs, outputs). In a compressed-tensors
checkpoint, transformers looks for linear layers instead, such as `experts.0.gate_proj.weight`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from fewbits.checkpoints.models import ModelConfig
from fewbits.formats.layout import Shape

_LAYERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_STACK = re.compile(r"(.*feed_forward\.experts)\.(gate_up_proj|down_proj)")
_PART = re.compile(r"(.*feed_forward\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class Part(NamedTuple):
    """The weight of a linear layer, which is `stack[expert, :, outputs].T`."""

    name: str
    expert: int
    outputs: slice


def applies(config: ModelConfig) -> bool:
    return (config or {}).get("model_type") in ("llama4", "llama4_text")


def is_stack(name: str) -> bool:
    return bool(_STACK.fullmatch(name))


def is_part(name: str) -> bool:
    return bool(_PART.fullmatch(name))


def parts(stack: str, shape: Shape) -> Iterator[Part]:
    module, _, parameter = stack.rpartition(".")
    layers = _LAYERS[parameter]
    width = shape[2] // len(layers)
    for expert in range(shape[0]):
        for i, layer in enumerate(layers):
            outputs = slice(i * width, (i + 1) * width)
            yield Part(f"{module}.{expert}.{layer}.weight", expert, outputs)


def stacks(names: Collection[str]) -> dict[str, list[list[str]]]:
    """The stacks that these tensors make up, each with the names of every expert's parts."""
    counts: dict[str, int] = {}
    for found in filter(None, map(_PART.fullmatch, names)):
        counts[found[1]] = max(counts.get(found[1], 0), min(int(found[2]) + 1, len(names)))
    result = {
        f"{module}.{parameter}": [
            [f"{module}.{expert}.{layer}.weight" for layer in layers] for expert in range(count)
        ]
        for module, count in counts.items()
        for parameter, layers in _LAYERS.items()
    }
    for name in (name for stack in result.values() for expert in stack for name in expert):
        if name not in names:
            raise ValueError(f"the experts lack tensor {name!r}.")
    return result
