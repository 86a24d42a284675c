"""Quantizing and dequantizing a whole checkpoint, one tensor at a time."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewbits.checkpoints import files, models, save
from fewbits.checkpoints.conventions import compressed_tensors
from fewbits.checkpoints.load import Checkpoint, weights_of
from fewbits.checkpoints.source import Value, Weight
from fewbits.formats import FLOATS, Format, numpy_dtype
from fewbits.layouts import Bits
from fewbits.ops.cast import cast
from fewbits.ops.quantize import dequantize, quantize
from fewbits.quantized import Quantized
from fewbits.schemes import ScaleRule, Scheme, grid_shape, has_global_scale

_CHUNK = 1 << 18  # values


class Layer(NamedTuple):
    """What became of one tensor."""

    name: str
    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    kept: str | None  # why it was not converted
    error: float | None  # relative RMS
    public: bool  # whether other loaders can read it


def matches(name: str, pattern: str) -> bool:
    """Whether a glob matches the name, or any run of its dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def is_float(weight: Weight) -> bool:
    return isinstance(weight.kind, Scheme) or weight.kind in FLOATS


def _float64(x: Value) -> Any:
    return dequantize(x, "float64") if isinstance(x, Quantized) else cast(x, "float64")


def squares(approximate: Value, exact: Any) -> np.ndarray[Any, np.dtype[np.float64]]:
    """The sums of squares of the error and of the exact values, a strip of rows at a time."""
    sums, step = np.zeros(2), max(1, _CHUNK // max(1, exact.shape[-1]))
    for index in np.ndindex(exact.shape[:-2]):
        for start in range(0, exact.shape[-2], step):
            strips = (x[(*index, slice(start, start + step))] for x in (approximate, exact))
            a, b = map(_float64, strips)
            with np.errstate(all="ignore"):
                a -= b
                sums += np.einsum("ij,ij", a, a), np.einsum("ij,ij", b, b)
    return sums


def relative(sums: Any) -> float:
    """The relative RMS error, which is NaN if any value is not finite."""
    return math.sqrt(float(sums[0]) / float(sums[1])) if sums[1] else 0.0


def forget(weight: Weight) -> None:
    """Unmap the pages that reading it brought in, along with any change to them."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for memory in {part.memory for part in weight.parts}:
            memory.madvise(mmap.MADV_DONTNEED)


def _blank(shape: tuple[int, ...], dtype: Any) -> Any:
    return np.broadcast_to(np.zeros((), dtype), shape)


class Conversion:
    """Call `quantize` or `dequantize`. Each calls `progress` with the bytes that it has read."""

    def __init__(self, source: str, destination: Path) -> None:
        self._destination = destination = destination.expanduser()
        self._files = files.locate(source, with_companions=not save.is_file(destination))
        sources = self._files.shards if save.is_file(destination) else [self._files.folder]
        if destination.exists() and any(map(destination.samefile, sources)):
            raise ValueError(f"{destination} holds the source. Choose another destination.")
        self.checkpoint = Checkpoint(self._files)
        self.weights = {weight.name: weight for weight in weights_of(self.checkpoint)}
        self._config = self.checkpoint.config

    def _why_kept(
        self, weight: Weight, scheme: Scheme, include: Sequence[str], named: bool
    ) -> str | None:
        name, shape = weight.name, weight.shape
        if len(shape) < 2 or not all(shape) or not is_float(weight):
            return "not a float matrix"
        if weight.kind == scheme:
            return f"already {scheme}"
        if include:
            return None if any(matches(name, pattern) for pattern in include) else "not included"
        if len(shape) > 2 or (named and not name.endswith(".weight")):
            return "not a linear layer"
        ragged = compressed_tensors.holds(scheme, 0) and not compressed_tensors.holds(
            scheme, shape[-1]
        )
        return models.delicate_part(name) or ("ragged blocks" if ragged and self._config else None)

    def _dense(self, weight: Weight) -> Any:
        """The values, with inputs along the last axis."""
        value = weight.read()
        if isinstance(value, Quantized):
            return dequantize(value)
        flipped = models.is_stored_transposed(weight.name, weight.shape, self._config)
        return value.swapaxes(-1, -2) if flipped else value

    def _global_scales(
        self, chosen: list[Weight], scheme: Scheme, progress: Callable[[int], None]
    ) -> dict[str, Any]:
        """For each group of joined layers, the largest that any of them needs."""
        largest: dict[str, Any] = {}
        for weight in chosen if has_global_scale(scheme) else ():
            q, key = quantize(self._dense(weight), scheme), models.joined_with(weight.name)
            if (q.data & 0x77).any():  # a matrix of zeros has no needs
                largest[key] = max(q.global_scale or 0, largest.get(key, 0))
            forget(weight)
            progress(0)
        default = 1.0 if has_global_scale(scheme) else None
        return {w.name: largest.get(models.joined_with(w.name), default) for w in chosen}

    def quantize(
        self,
        scheme: Scheme,
        rule: ScaleRule | None,
        include: Sequence[str],
        exclude: Sequence[str],
        progress: Callable[[int], None],
    ) -> list[Layer]:
        named = any(name.endswith(".weight") for name in self.weights)
        kept = {name: self._why_kept(w, scheme, include, named) for name, w in self.weights.items()}
        for name in kept:
            if not kept[name] and any(matches(name, pattern) for pattern in exclude):
                kept[name] = "excluded"
        chosen = [weight for name, weight in self.weights.items() if not kept[name]]
        if not chosen and f"already {scheme}" not in kept.values():
            raise ValueError("no tensor is left to quantize. See `fewbits inspect`, and --include.")
        factors, errors = self._global_scales(chosen, scheme, progress), {}

        def outline(weight: Weight) -> Value:
            shape = weight.shape
            if isinstance(weight.kind, str) and models.is_stored_transposed(
                weight.name, shape, self._config
            ):
                shape = (*shape[:-2], shape[-1], shape[-2])
            data = _blank(Bits(scheme.element.bits).storage_shape(shape), np.uint8)
            scale = _blank(grid_shape(scheme, shape), numpy_dtype(scheme.scale))
            return Quantized(data, scale, scheme, shape, global_scale=factors[weight.name])

        def convert(weight: Weight) -> Value:
            dense = self._dense(weight)
            q = quantize(dense, scheme, scale_rule=rule, global_scale=factors[weight.name])
            errors[weight.name] = relative(squares(q, dense))
            return q

        layers = self._run(kept, outline, convert, self._config, progress)
        return [layer._replace(error=errors.get(layer.name)) for layer in layers]

    def dequantize(self, dtype: Format | None, progress: Callable[[int], None]) -> list[Layer]:
        config = dict(self._config or {})
        key = "torch_dtype" if "torch_dtype" in config and "dtype" not in config else "dtype"
        wide = dtype.name if dtype else config.get(key)
        wide = wide if wide in ("float64", "float32", "float16") else "bfloat16"
        if config:
            config[key] = wide

        def oriented(weight: Weight, array: Any) -> Any:
            flipped = models.is_stored_transposed(weight.name, weight.shape, config)
            return array.swapaxes(-1, -2) if flipped else array

        def convert(weight: Weight) -> Any:
            q = weight.read()
            assert isinstance(q, Quantized)
            return oriented(weight, dequantize(q, wide))

        kept = {
            n: "not quantized" if isinstance(w.kind, str) else None for n, w in self.weights.items()
        }
        return self._run(
            kept, lambda w: oriented(w, _blank(w.shape, wide)), convert, config, progress
        )

    def _run(
        self,
        kept: dict[str, str | None],
        outline: Callable[[Weight], Value],
        convert: Callable[[Weight], Value],
        config: models.Config,
        progress: Callable[[int], None],
    ) -> list[Layer]:
        weights, done = self.weights, list[Weight]()

        def read(name: str, change: Callable[[Weight], Value]) -> Value:
            while done:
                forget(done.pop())
            done.append(weights[name])
            return weights[name].read() if kept[name] else change(weights[name])

        def produce(name: str) -> Value:
            value = read(name, convert)
            progress(weights[name].nbytes)
            return value

        planned = save.plan(((name, read(name, outline)) for name in weights), config)
        save.write(self._destination, planned, produce, config, self._files.companions())
        return [
            Layer(
                w.name,
                w.shape,
                w.nbytes,
                p.nbytes,
                kept[w.name],
                None,
                bool(p.public or not p.entry),
            )
            for w, p in zip(weights.values(), planned, strict=True)
        ]
