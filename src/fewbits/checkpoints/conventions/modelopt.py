"""NVIDIA's Model Optimizer. Older exports have only hf_quant_config.json."""

from __future__ import annotations

from collections.abc import Iterator

from fewbits.checkpoints.container import Stored
from fewbits.checkpoints.files import MODELOPT_CONFIG
from fewbits.checkpoints.settings import Settings
from fewbits.checkpoints.source import (
    Source,
    Weight,
    fp8_format,
    holds_exponents,
    is_fp8,
    require_shape,
    scaled,
)
from fewbits.formats.schemes import Scheme, grid_shape

NAME = "ModelOpt"


def _settings(source: Source) -> Settings:
    older = Settings.read(source.folder / MODELOPT_CONFIG).section("quantization")
    return Settings({**older.raw, **source.quantization.raw}, source.quantization.where)


def applies(source: Source) -> bool:
    is_older = not source.method and "quant_algo" in _settings(source).raw
    return source.method.startswith("modelopt") or is_older


def _fp8(name: str, codes: Stored, scale: Stored) -> Weight:
    element = fp8_format(codes)
    if holds_exponents(scale):
        return scaled(name, Scheme(element, (1, 32), "e8m0"), codes, scale)
    if len(scale.shape) != 4 or len(codes.shape) != 2:
        block = None if set(scale.shape) <= {1} else (1, None)
        return scaled(name, Scheme(element, block), codes, scale)
    scheme = Scheme(element, (128, 128))
    rows, columns = grid_shape(scheme, codes.shape)
    require_shape(scale, [(rows, 1, columns, 1)], f"{scheme} on {list(codes.shape)}")
    return scaled(name, scheme, codes, scale, adapt_scale=lambda grid: grid[:, 0, :, 0])


def weights(source: Source) -> Iterator[Weight]:
    settings = _settings(source)
    algorithm = settings.get("quant_algo", "").upper()
    for module in source.ending_in(".weight_scale"):
        name = f"{module}.weight"
        codes, scale = source.take(name, f"{name}_scale"), source.take(f"{name}_scale", name)
        if f"{module}.pre_quant_scale" in source.tensors:
            raise ValueError(
                f"{codes} is wrong without its AWQ pre_quant_scale, which is not read."
            )
        if is_fp8(codes):
            yield _fp8(name, codes, scale)
        elif "NVFP4" in algorithm or (algorithm == "MIXED_PRECISION" and is_fp8(scale)):
            scheme = Scheme("e2m1", (1, settings.size("group_size", 16)), "e4m3fn")
            factor = source.take(f"{name}_scale_2", name)
            yield scaled(name, scheme, codes, scale, global_scale=factor)
        else:
            raise ValueError(
                f"{codes} is in ModelOpt's {algorithm!r}, but only FP8 and NVFP4 are read."
            )
