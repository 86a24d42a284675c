"""compressed-tensors, which vLLM and transformers read, and so the one that `save` writes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fewbits.arrays.quantized import Quantized
from fewbits.checkpoints.container import Stored
from fewbits.checkpoints.conventions import integers, pack_quantized
from fewbits.checkpoints.settings import Settings, brief
from fewbits.checkpoints.source import Parts, Source, Weight, fp8_format, is_fp8, scaled
from fewbits.formats.dtypes import E4M3FN, E8M0, FLOAT32, Integer
from fewbits.formats.schemes import SCHEMES, Scheme, in_words

NAME = "compressed-tensors"
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_INTEGER_FORMATS = (
    pack_quantized.FORMAT,
    "int-quantized",
    "naive-quantized",
    "mixed-precision",
    "",
)


def applies(source: Source) -> bool:
    return source.method == NAME


def _rank(target: str, module: str) -> int:
    """How well a target matches a module, from 0 to 4. Files hold no classes, so any may match."""
    if target == module:
        return 4
    if not target.startswith("re:"):
        if not target[:1].isupper() or "." in target:  # not a class's name
            return 0
        return 2 if ("Embedding" in target) == ("embed" in module) else 1
    try:
        return 3 if re.match(target[3:], module) else 0
    except (re.error, OverflowError, RecursionError):
        raise ValueError(f"the target {brief(target)} is not a regular expression.") from None


def _group_of(config: Settings, codes: Stored, module: str) -> Settings:
    groups = config.section("config_groups")
    ranked = [
        (max((_rank(target, module) for target in group.names("targets")), default=0), group)
        for group in map(groups.section, groups.raw)
        if group.section("weights")
    ]
    rank, group = max(ranked, key=lambda pair: pair[0], default=(0, config))
    if not rank:
        raise ValueError(f"{codes} has a scale, but is the target of no group in {groups.where}.")
    return group


def _scheme(settings: Settings, codes: Stored, scale: Stored) -> Scheme:
    kind, bits = settings.get("type", "int"), settings.get("num_bits", 8)
    if bits not in {"float": (4, 6, 8), "int": range(2, 9)}.get(kind, ()):
        raise ValueError(
            f"{codes} is {bits}-bit {brief(kind)}, but only FP8, FP6, FP4 and integers of 2 to 8 "
            "bits are read."
        )
    block: tuple[int, int | None] | None
    match settings.get("strategy", "group" if settings.raw.get("group_size") else "tensor"):
        case "tensor":
            block = None
        case "channel":
            block = (1, None)
        case "group" | "tensor_group":
            block = (1, settings.size("group_size", 0))
        case "block" if block := settings.block("block_structure"):
            pass
        case _:
            raise settings.refuse("strategy", "tensor, channel, group, tensor_group or a block")
    if kind == "int":
        if scale.dtype not in integers.SCALES:
            raise ValueError(f"{scale} scales integers, so it must be a float of 16 or 32 bits.")
        return integers.scheme_of(bits, bool(settings.raw.get("symmetric", True)), block, scale)
    scales = {"uint8": E8M0, E8M0.name: E8M0, E4M3FN.name: E4M3FN}.get(scale.dtype, FLOAT32)
    return Scheme({4: "e2m1", 6: "e2m3"}.get(bits) or fp8_format(codes), block, scales)


def _weight(source: Source, module: str, codes: Stored) -> Weight:
    name, config = f"{module}.weight", source.quantization
    sparsity = config.section("sparsity_config").get("format", "dense")
    if config.raw.get("transform_config") or sparsity != "dense":
        raise ValueError(f"{codes} has a transform_config or a sparse format, which are not read.")
    scale, group = source.take(f"{name}_scale", name), _group_of(config, codes, module)
    settings = group.section("weights")
    scheme, divisor = _scheme(settings, codes, scale), f"{name}_global_scale"
    if isinstance(scheme.element, Integer):
        if (layout := group.get("format", config.get("format", ""))) not in _INTEGER_FORMATS:
            raise ValueError(f"{codes} is in the format {brief(layout)}, which is not read.")
        return pack_quantized.weight(source, name, codes, scale, scheme)
    zero = source.tensors.pop(f"{name}_zero_point", None)
    if zero and zero.raw().any():
        raise ValueError(f"{zero} is not zero, but only symmetric floats are read.")
    source.tensors.pop(f"{name}_shape", None)
    if settings.get("strategy", "") == "tensor_group" or divisor in source.tensors:
        return scaled(name, scheme, codes, scale, global_divisor=source.take(divisor, name))
    return scaled(name, scheme, codes, scale)


def weights(source: Source) -> Iterator[Weight]:
    for module in source.ending_in(".weight_scale"):
        packed = source.tensors.get(f"{module}.weight_packed")
        codes = packed or source.tensors.get(f"{module}.weight")
        if codes and (is_fp8(codes) or "int" in codes.dtype):
            yield _weight(source, module, source.take(codes.name, module))


def _describe(scheme: Scheme) -> tuple[str, dict[str, Any]] | None:
    """The convention's format name and weight arguments for a scheme, or None if it has none."""
    if pack_quantized.holds(scheme):
        size = scheme.block and scheme.block[1]
        blocks = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
        signs = {"symmetric": False, "zp_dtype": "torch.int8"} if scheme.has_zero_point else {}
        return pack_quantized.FORMAT, {"type": "int", **blocks, **signs}
    if scheme in (SCHEMES["mxfp8"], SCHEMES["mxfp6"], SCHEMES["mxfp4"]):
        packing = "" if scheme.element.bits == 8 else "pack-"
        return f"{scheme}-{packing}quantized", _MX
    if scheme == SCHEMES["nvfp4"]:
        scales = {"scale_dtype": "torch.float8_e4m3fn"}
        return "nvfp4-pack-quantized", {"strategy": "tensor_group", "group_size": 16, **scales}
    if (scheme.element, scheme.scale) != (E4M3FN, FLOAT32) or scheme.global_last:
        return None
    match scheme.block:
        case None:
            return "naive-quantized", {"strategy": "tensor"}
        case (1, None):
            return "naive-quantized", {"strategy": "channel"}
        case (1, size):
            return "naive-quantized", {"strategy": "group", "group_size": size}
        case (int(), int()):
            return "naive-quantized", {"strategy": "block", "block_structure": list(scheme.block)}
    return None


def has(scheme: Scheme) -> bool:
    return _describe(scheme) is not None


def fits(scheme: Scheme, length: int) -> bool:
    """Whether the convention has the scheme, and can divide rows of this length into its groups."""
    described = _describe(pack_quantized.as_written(scheme, length))
    return described is not None and length % described[1].get("group_size", 1) == 0


def parts_of(name: str, q: Quantized) -> Parts | None:
    """The tensors that store `q` in this convention, or None if it cannot be stored so.

    The convention had an order of columns, but its own library no longer reads that.
    """
    if not fits(q.scheme, q.shape[-1]) or q.order is not None:
        return None
    factors = [factor for factor in (q.global_scale, q.global_divisor) if factor is not None]
    if pack_quantized.holds(q.scheme):
        # GPTQ's zero points may be one past the last code.
        is_past = q.zero_point is not None and (q.zero_point > q.scheme.element.max).any()
        return None if factors or is_past or not all(q.shape) else pack_quantized.parts_of(name, q)
    scale = q.scale.view(np.uint8) if q.scheme.scale == E8M0 else q.scale
    parts = {
        "data": (f"{name}_packed" if q.scheme.element.bits < 8 else name, q.data),
        "scale": (f"{name}_scale", scale if q.scheme.block else scale.reshape(1)),
    }
    if q.scheme != SCHEMES["nvfp4"]:
        return None if factors else parts
    divisor = reciprocal(q.global_scale) if q.global_divisor is None else q.global_divisor
    if len(factors) > 1 or not np.isfinite(divisor):
        return None
    return {**parts, "global_divisor": (f"{name}_global_scale", np.array([divisor]))}


def reciprocal(global_scale: np.float32 | None) -> np.float32:
    with np.errstate(all="ignore"):
        return np.float32(1) / np.float32(1 if global_scale is None else global_scale)


def _fp8_activations(scheme: Scheme) -> dict[str, Any]:
    """The arguments that declare dynamic FP8 activations, in blocks that match the weights'."""
    common = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True}
    if scheme == SCHEMES["nvfp4"] or pack_quantized.holds(scheme):
        raise ValueError(
            f"vLLM runs no {in_words(scheme)} weight with fp8 activations. Leave activations out."
        )
    if scheme.scale == E8M0:
        return common | _MX
    match scheme.block:
        case None:
            return common | {"strategy": "tensor"}
        case (_, int(size)):
            return common | {"strategy": "group", "group_size": size}
    return common | {"strategy": "token"}


def _group(scheme: Scheme, targets: list[str], has_activations: bool) -> dict[str, Any]:
    described = _describe(scheme)
    assert described is not None
    name, arguments = described
    common = {"num_bits": scheme.element.bits, "type": "float", "symmetric": True, "dynamic": False}
    return {
        "format": name.replace("naive", "float") if has_activations else name,
        "targets": targets,
        "weights": common | arguments,
        "input_activations": _fp8_activations(scheme) if has_activations else None,
        "output_activations": None,
    }


def configuration(
    schemes: Mapping[str, Scheme], ignored: Iterable[str], has_activations: bool
) -> dict[str, Any]:
    """The `quantization_config` for modules in these schemes.

    With several schemes it names each layer twice, as models with and without a head know it.
    """
    targets: dict[Scheme, list[str]] = {}
    for module, scheme in schemes.items():
        targets.setdefault(scheme, []).extend(sorted({module, module.removeprefix("model.")}))
    is_uniform = len(targets) == 1
    groups = [
        _group(scheme, ["Linear"] if is_uniform else names, has_activations)
        for scheme, names in targets.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": NAME,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": sorted(ignored),
        "kv_cache_scheme": None,
    }
