"""Refusing the codes and scales that no convention took, which would load as wrong values."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from fewbits.checkpoints.container import FP4, Stored
from fewbits.checkpoints.settings import brief
from fewbits.checkpoints.source import Source, Weight, is_fp8
from fewbits.formats.dtypes import E8M0

_ACTIVATION_SCALE = re.compile(
    r"[._]((input|output|activation|[qkv]|kv|prob)_(global_scale|scale|zero_point)"
    r"|scale_input|qscale_act)$"
)
_WEIGHT_SCALE = re.compile(
    r"(weight_(global_)?scale(_inv|_2)?|_scale_inv|scale_weight|qscale_weight|pre_quant_scale"
    r"|weight_zero_point|weight_g_idx|weight\.(nested_)?absmax|\.SCB|\.qzeros)$"
)
_PACKED = re.compile(r"(weight_packed|_qdata|qweight|[._]blocks|[._]scales|weight\.codes)$")


def is_part_name(name: str) -> bool:
    """Whether some convention gives this name to a part of a quantized weight."""
    return bool(_WEIGHT_SCALE.search(name) or _PACKED.search(name))


def drop_activation_scales(source: Source, weights: Sequence[Weight]) -> None:
    """Drop the scales of activations. A vector in an unquantized module may be a parameter."""
    modules = {weight.name.removesuffix(".weight") for weight in weights}
    for name, tensor in list(source.tensors.items()):
        found = _ACTIVATION_SCALE.search(name)
        if found and (math.prod(tensor.shape) == 1 or name[: found.start()] in modules):
            del source.tensors[name]


def _is_scale(tensor: Stored, in_quantized_file: bool) -> bool:
    """Whether a tensor looks like a scale. A vector named "scale" may be a model's parameter."""
    grid = tensor.dtype == E8M0.name or (tensor.name.endswith(".scale") and len(tensor.shape) == 2)
    return bool(_WEIGHT_SCALE.search(tensor.name)) or (grid and in_quantized_file)


def _is_codes(tensor: Stored, suspect: bool) -> bool:
    """Whether a tensor looks like codes. `suspect` says that something hints at a scale."""
    if len(tensor.shape) < 2 or _is_scale(tensor, suspect):
        return False
    packed = tensor.dtype in (FP4, "uint8", "int8", "int32")
    if _PACKED.search(tensor.name):
        return packed or is_fp8(tensor)
    return suspect and (is_fp8(tensor) or (packed and tensor.name.endswith("weight")))


def _scaled_stems(source: Source) -> set[str]:
    """The names of the tensors that those with "scale" in their names could belong to."""
    names = [name for name in source.tensors if "scale" in name]
    return {name.rpartition(joint)[0].removesuffix(".weight") for name in names for joint in "._"}


def refuse(source: Source, convention: str | None, known: Sequence[str], trusted: bool) -> None:
    """Raise if any tensor that is left in `source` looks like codes or a scale.

    A `trusted` file, one that we wrote, may be plain although a quantized configuration is beside
    it.
    """
    tensors, quantized = source.tensors.values(), bool(convention or source.quantization)
    suspect, stems = quantized or source.is_partial, _scaled_stems(source)
    scales = [tensor for tensor in tensors if _is_scale(tensor, quantized)]
    codes = [t for t in tensors if _is_codes(t, suspect or t.name.removesuffix(".weight") in stems)]
    if convention is None and (codes or (quantized and not trusted)):
        method = f"quant_method {brief(source.method)}" if source.method else "no quant_method"
        said = f"config.json has {method}" if source.config else "no config.json lies beside it"
        raise ValueError(
            f"{[*codes, *scales, source.folder][0]} is quantized in an unknown convention: "
            f"{said}. Those known are {', '.join(known)}."
        )
    if codes:
        raise ValueError(f"{codes[0]} holds codes, but has no scale that {convention} knows.")
    if scales:
        raise ValueError(f"{scales[0]} is a scale that no quantized weight uses.")
