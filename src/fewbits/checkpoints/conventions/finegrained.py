"""DeepSeek's and Qwen's FP8: a grid of blocks, whose size only the configuration can give."""

from __future__ import annotations

from collections.abc import Iterator

from fewbits.checkpoints.container import FP4, Stored
from fewbits.checkpoints.source import Source, Weight, fp8_format, holds_exponents, is_fp8, scaled
from fewbits.formats.dtypes import E8M0
from fewbits.formats.schemes import SCHEMES, Scheme

NAME = "fine-grained FP8"

# A scale's suffix, and its weight's. Despite the "inv", the scale multiplies.
_SUFFIXES = {
    "_scale_inv": "",
    ".weight_scale": ".weight",
    ".qscale_weight": ".weight",
    ".scale": ".weight",
}


def applies(source: Source) -> bool:
    is_mistral = not source.method and any(source.ending_in(".qscale_weight"))
    return source.method in ("fp8", "mxfp8") or is_mistral


def _is_fp4(codes: Stored) -> bool:
    return codes.dtype in ("int8", "uint8", FP4)


def _scheme(source: Source, codes: Stored, scale: Stored) -> Scheme:
    exponents = holds_exponents(scale)
    if _is_fp4(codes):
        return SCHEMES["mxfp4"] if exponents else Scheme("e2m1", (1, 32))
    block = source.quantization.block("weight_block_size")
    block = block or ((1, 32) if source.method == "mxfp8" else None)
    if block:
        return Scheme(fp8_format(codes), block, E8M0 if exponents and block[0] == 1 else "float32")
    if set(scale.shape) <= {1}:
        return Scheme(fp8_format(codes), None)
    per_expert = len(codes.shape) == 3 and scale.shape[1:] == (1, 1)
    return Scheme(fp8_format(codes), (None if per_expert else 1, None))


def weights(source: Source) -> Iterator[Weight]:
    for suffix, weight_suffix in _SUFFIXES.items():
        for stem in source.ending_in(suffix):
            name = stem + weight_suffix
            codes = source.tensors.get(name)
            if codes and (is_fp8(codes) or _is_fp4(codes)):  # else the scale is a parameter
                scale = source.take(stem + suffix, name)
                yield scaled(name, _scheme(source, codes, scale), source.take(name, name), scale)
