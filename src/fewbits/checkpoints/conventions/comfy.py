"""ComfyUI, which has no configuration file and marks the weights' own file instead."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from fewbits.checkpoints.container import Stored
from fewbits.checkpoints.settings import Settings, brief
from fewbits.checkpoints.source import Source, Weight, fp8_format, require_shape, scaled
from fewbits.formats.layout import LAYOUTS, Placement
from fewbits.formats.packing import Bits, round_up
from fewbits.formats.schemes import SCHEMES, Scheme, grid_shape

NAME = "ComfyUI"
_HEADER_KEY = "_quantization_metadata"


def applies(source: Source) -> bool:
    marked = any(name.endswith((".comfy_quant", "scaled_fp8")) for name in source.tensors)
    return marked or any(_HEADER_KEY in metadata for metadata in source.metadata)


def _layers(source: Source) -> dict[str, Settings]:
    """Each quantized module's settings. The header may name a module without its prefix."""
    listed: dict[str, Settings] = {}
    layers = {}
    for metadata in source.metadata:
        section = Settings.parse(metadata.get(_HEADER_KEY, "{}"), _HEADER_KEY).section("layers")
        listed |= {name: section.section(name) for name in section.raw}
    for module in source.ending_in(".weight_scale"):
        words = module.split(".")
        tails = (".".join(words[i:]) for i in range(len(words)))
        if tail := next((tail for tail in tails if tail in listed), None):
            layers[module] = listed[tail]
    for module in source.ending_in(".comfy_quant"):
        marker = source.take(f"{module}.comfy_quant", module)
        layers[module] = Settings.parse(marker.raw().tobytes(), str(marker))
    return layers


def _tiled(name: str, scheme: Scheme, codes: Stored, scale: Stored, **options: Any) -> Weight:
    """A weight whose scales are padded, and stored in tiles of 128 x 4 as cuBLAS takes them."""
    if len(codes.shape) != 2:
        raise ValueError(f"{codes} must be a matrix.")
    shape = Bits(scheme.element.bits).logical_shape(codes.shape)
    rows, columns = grid_shape(scheme, shape)
    height, width = round_up(rows, 128), round_up(columns, 4)
    require_shape(scale, [(height, width)], f"tiled {scheme} on {list(shape)}")

    def untile(grid: NDArray[Any]) -> NDArray[Any]:
        return Placement.of("load", LAYOUTS["SCALE_128x4"], (rows, columns), 1).unpack(grid).copy()

    return scaled(name, scheme, codes, scale, adapt_scale=untile, **options)


def _swap_nibbles(data: NDArray[Any]) -> NDArray[Any]:
    swapped: NDArray[Any] = data << 4
    swapped |= data >> 4
    return swapped


def weights(source: Source) -> Iterator[Weight]:
    for prefix in source.ending_in("scaled_fp8"):
        del source.tensors[f"{prefix}scaled_fp8"]
    for module in source.ending_in(".scale_weight"):
        name, scale = f"{module}.weight", source.take(f"{module}.scale_weight", module)
        codes = source.take(name, scale.name)
        yield scaled(name, Scheme(fp8_format(codes), None), codes, scale)
    for module, settings in _layers(source).items():
        name, kind = f"{module}.weight", settings.get("format", "")
        codes, scale = source.take(name, module), source.take(f"{name}_scale", name)
        if kind in ("float8_e4m3fn", "float8_e5m2"):
            yield scaled(name, Scheme(kind, None), codes, scale)
        elif kind == "mxfp8":
            yield _tiled(name, SCHEMES[kind], codes, scale)
        elif kind == "nvfp4":
            factor = source.take(f"{name}_scale_2", name)
            options = {"adapt_codes": _swap_nibbles, "global_scale": factor}
            yield _tiled(name, SCHEMES[kind], codes, scale, **options)
        else:
            raise ValueError(f"{codes} is in ComfyUI's format {brief(kind)}, which is not read.")
