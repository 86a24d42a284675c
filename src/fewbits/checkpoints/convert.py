"""Quantizing and dequantizing a whole checkpoint, one tensor at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fewbits.arrays import Shape
from fewbits.checkpoints import accuracy, files, models, placement, save
from fewbits.checkpoints.load import Checkpoint, weights_of
from fewbits.checkpoints.selection import Selection
from fewbits.checkpoints.source import Value, Weight
from fewbits.formats import Format
from fewbits.ops import ufuncs
from fewbits.ops.fuse import fuse
from fewbits.ops.quantize import dequantize, quantize
from fewbits.quantized import Quantized, blank
from fewbits.schemes import ScaleRule, Scheme, has_global_scale

Progress: TypeAlias = Callable[[int], None]  # is told of the source's bytes as they are done


class Layer(NamedTuple):
    """What became of one tensor."""

    name: str
    shape: Shape
    bytes_before: int
    bytes_after: int
    kept: str | None  # why it was not converted
    error: float | None = None  # relative RMS


@fuse
def _finite_peak(x: Any) -> Any:
    return ufuncs.where(ufuncs.isfinite(x), abs(x), 0).max() if all(x.shape) else 0.0


def _zeros(shape: Shape, dtype: Any) -> Any:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _refuse_overlap(found: files.Files, destination: Path) -> None:
    targets = [Path(os.path.realpath(shard)) for shard in found.shards]
    if not save.is_file(destination):
        targets = [found.folder, *(target.parent for target in targets)]
    if destination.exists() and any(map(destination.samefile, targets)):
        raise ValueError(f"{destination} holds the source. Choose another destination.")


class Conversion:
    """Call `quantize` or `dequantize`, and then read `caveats`."""

    def __init__(self, source: str, destination: Path) -> None:
        self._destination = Path(os.path.expanduser(destination))
        self._files = files.locate(source, with_companions=not save.is_file(destination))
        _refuse_overlap(self._files, self._destination)
        checkpoint = Checkpoint(self._files)
        self._config = checkpoint.config or save.existing_config(self._destination)
        self.weights = {weight.name: weight for weight in weights_of(checkpoint)}
        self.caveats: list[str] = []

    def _turned(self, weight: Weight, dense: Any) -> Any:
        """From transformers' orientation to the one with inputs along the last axis, or back."""
        turns = models.is_gpt_oss_experts(weight.name, weight.shape, self._config)
        return dense.swapaxes(-1, -2) if turns else dense

    def _dense(self, weight: Weight) -> Any:
        value = weight.read_plain()
        return dequantize(value) if isinstance(value, Quantized) else self._turned(weight, value)

    def _global_scales(self, chosen: list[Weight], scheme: Scheme) -> dict[str, float]:
        """For each set of joined layers, the largest that any of them needs."""
        largest: dict[str, float] = {}
        for weight in chosen:
            peak, key = _finite_peak(self._dense(weight)), models.joined_with(weight.name)
            q = quantize(peak.reshape(1), scheme)
            if q.global_scale and (q.data & 0x77).any():  # fp4 zeros, of either sign, need nothing
                largest[key] = max(float(q.global_scale), largest.get(key, 0))
            weight.forget()
        return {w.name: largest.get(models.joined_with(w.name), 1.0) for w in chosen}

    def quantize(
        self, selection: Selection, rule: ScaleRule | None, progress: Progress
    ) -> list[Layer]:
        scheme = selection.scheme
        kept = selection.reasons_to_keep(self.weights.values(), self._config)
        chosen = [weight for name, weight in self.weights.items() if name not in kept]
        factors = self._global_scales(chosen, scheme) if has_global_scale(scheme) else {}
        errors = {}

        def outline(weight: Weight) -> Value:
            shape = weight.shape
            if not isinstance(weight.kind, Scheme):
                shape = self._turned(weight, _zeros(shape, np.uint8)).shape
            return blank(shape, scheme, factors.get(weight.name))

        def convert(weight: Weight) -> Value:
            dense = self._dense(weight)
            q = quantize(dense, scheme, scale_rule=rule, global_scale=factors.get(weight.name))
            errors[weight.name] = accuracy.relative(accuracy.squares(q, dense))
            return q

        layers = self._run(kept, outline, convert, self._config, progress)
        return [layer._replace(error=errors.get(layer.name)) for layer in layers]

    def dequantize(self, dtype: Format | None, progress: Progress) -> list[Layer]:
        config = dict(self._config or {})
        key = "torch_dtype" if "torch_dtype" in config and "dtype" not in config else "dtype"
        wide = dtype.name if dtype else config.get(key)
        wide = wide if wide in ("float64", "float32", "float16") else "bfloat16"
        if "model_type" in config:
            config[key] = wide

        def outline(weight: Weight) -> Any:
            return self._turned(weight, _zeros(weight.shape, wide))

        def convert(weight: Weight) -> Any:
            q = weight.read()
            assert isinstance(q, Quantized)
            return self._turned(weight, dequantize(q, wide))

        plain = (name for name, w in self.weights.items() if not isinstance(w.kind, Scheme))
        return self._run(dict.fromkeys(plain, "not quantized"), outline, convert, config, progress)

    def _run(
        self,
        kept: Mapping[str, str],
        outline: Callable[[Weight], Value],
        convert: Callable[[Weight], Value],
        config: models.Config,
        progress: Progress,
    ) -> list[Layer]:
        weights, last = self.weights, list[Weight]()

        def read(name: str, change: Callable[[Weight], Value]) -> Value:
            if last:
                last.pop().forget()
            last.append(weights[name])
            return weights[name].read() if name in kept else change(weights[name])

        def produce(name: str) -> Value:
            value = read(name, convert)
            progress(weights[name].nbytes)
            return value

        placed = placement.place(((name, read(name, outline)) for name in weights), config)
        save.write(self._destination, placed, produce, config, self._files.companions())
        self.caveats = placement.caveats(config, placed)
        return [
            Layer(
                item.name, item.shape, weights[item.name].nbytes, item.nbytes, kept.get(item.name)
            )
            for item in placed
        ]
