"""gpt-oss: stacks of MXFP4 experts, with an axis for the 16 bytes of each block.

They are read as (experts, outputs, inputs). transformers' dense parameter is the transpose.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fewbits.arrays.quantized import Quantized
from fewbits.checkpoints.source import Parts, Source, Weight, scaled
from fewbits.formats.schemes import SCHEMES

NAME = "gpt-oss"


def _stems(source: Source) -> Iterator[tuple[str, str]]:
    """Each stack's name, and what precedes "blocks": "_" in transformers, "." in OpenAI's files."""
    for joint in "_.":
        for name in source.ending_in(f"{joint}blocks"):
            blocks = source.tensors[f"{name}{joint}blocks"]
            if blocks.dtype == "uint8" and len(blocks.shape) > 2 and blocks.shape[-1] == 16:
                yield name, joint


def applies(source: Source) -> bool:
    """Whether the source is gpt-oss. OpenAI's configuration names no method, so shapes decide."""
    return source.method == "mxfp4" or (not source.method and any(_stems(source)))


def weights(source: Source) -> Iterator[Weight]:
    for name, joint in _stems(source):
        blocks = source.take(f"{name}{joint}blocks", name)
        scales = source.take(f"{name}{joint}scales", name)
        shape = (*blocks.shape[:-2], 32 * blocks.shape[-2])
        yield scaled(name, SCHEMES["mxfp4"], blocks, scales, shape=shape)


def parts_of(name: str, q: Quantized) -> Parts | None:
    has_factor = q.global_scale is not None or q.global_divisor is not None
    if q.scheme != SCHEMES["mxfp4"] or q.shape[-1] % 32 or has_factor:
        return None
    blocks = q.data.reshape(*q.scale.shape, 16)
    return {"data": (f"{name}_blocks", blocks), "scale": (f"{name}_scales", q.scale.view(np.uint8))}


def configuration(dense_modules: Iterable[str]) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": sorted(dense_modules)}
