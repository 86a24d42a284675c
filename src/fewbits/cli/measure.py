"""The size, error and speed of a set of weights in each format."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import fewbits as fb
from fewbits.checkpoints import files
from fewbits.checkpoints.accuracy import relative, squares
from fewbits.checkpoints.load import Checkpoint, weights_of
from fewbits.checkpoints.source import Weight as Tensor
from fewbits.errors import warn
from fewbits.formats.activations import why_no_integer_dots
from fewbits.formats.dtypes import FLOATS
from fewbits.formats.schemes import Scheme

BASELINE = "bf16"
ROUNDS = 7

# Timing keeps every format in memory at once, so of a larger model it keeps an even sample.
_TIMED_VALUES = 2 << 30  # in all the formats together
_PROBE_ROWS = 8


class NamedMatrix(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


def generated_layer(shape: tuple[int, int] = (14336, 4096)) -> NamedMatrix:
    """An MLP layer of an 8B model: Gaussian values, with rows and columns of unequal size."""

    def read() -> Any:
        rng = np.random.default_rng(0)
        values = rng.standard_normal(shape, np.float32)
        values *= rng.lognormal(-4, 0.3, (shape[0], 1)).astype(np.float32)
        values *= rng.lognormal(0, 0.3, shape[1]).astype(np.float32)
        return fb.cast(values, BASELINE)

    return NamedMatrix("generated", shape, read)


def _is_rounded(tensor: Tensor) -> bool:
    kind = tensor.kind
    return isinstance(kind, Scheme) or (kind in FLOATS and FLOATS[kind].bits <= 8)


def checkpoint_weights(source: str) -> tuple[list[NamedMatrix], int]:
    """The matrices, each taken as (outputs, inputs), and the number of other values."""
    weights, others = [], 0
    tensors = list(weights_of(Checkpoint(files.locate(source))))
    if rounded := next(filter(_is_rounded, tensors), None):
        warn(
            f"{source} is already quantized ({rounded.name} is {rounded.kind}). Errors are "
            "measured from its rounded values, which flatters the schemes that are like its own.",
            UserWarning,
        )
    for tensor in tensors:
        name, shape = tensor.name, tensor.shape
        experts = len(shape) == 3 and min(shape[1:]) >= 32  # rather than a convolution
        is_real = tensor.is_float or _is_rounded(tensor)
        if not (is_real and all(shape) and (len(shape) == 2 or experts)):
            others += math.prod(shape)
            continue
        for index in np.ndindex(shape[:-2]):
            label = f"{name}{list(index) if index else ''}"
            weights.append(NamedMatrix(label, shape[-2:], partial(_matrix, tensor, index)))
    if not weights:
        raise ValueError(f"{source} holds no float matrix, so there is nothing to compare.")
    return weights, others


def _matrix(tensor: Tensor, index: tuple[int, ...]) -> Any:
    tensor.forget()
    value = tensor.read_plain()[index]
    return fb.dequantize(value) if isinstance(value, fb.Quantized) else value


def _activations(rows: int, width: int) -> Any:
    return fb.cast(np.random.default_rng(1).standard_normal((rows, width), np.float32), BASELINE)


@dataclass
class _Tally:
    """The running totals of one format, over all the weights so far."""

    nbytes: int = 0
    weight_squares: NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))
    output_squares: NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))
    worst: tuple[float, str] = (0.0, "")
    timed: list[fb.Packed] = field(default_factory=list)
    seconds: dict[int, list[float]] = field(default_factory=dict)


class Comparison:
    """Measures every format: `add` each weight, `time` each batch size in rounds, then `report`."""

    def __init__(
        self, weights: Sequence[NamedMatrix], schemes: Sequence[Scheme], activations: str | None
    ) -> None:
        self._schemes = {scheme.name: scheme for scheme in schemes}
        self._tallies = {name: _Tally() for name in (BASELINE, *self._schemes)}
        self._activations = activations
        total = sum(math.prod(weight.shape) for weight in weights)
        self._share = _TIMED_VALUES / max(len(self._tallies), 12) / total
        self._matrices = self._parameters = self._timed_parameters = 0
        self._skipped: list[str] = []

    def add(self, weight: NamedMatrix) -> None:
        values = weight.read()
        probe = _activations(_PROBE_ROWS, weight.shape[1])
        exact = fb.linear(probe, values, out_dtype="float32")
        if not np.isfinite(exact).all():
            self._skipped.append(weight.name)
            return
        timed = self._timed_parameters <= self._share * self._parameters
        self._matrices += 1
        self._parameters += values.size
        if timed:
            self._timed_parameters += values.size
        for name, tally in self._tallies.items():
            scheme = self._schemes.get(name)
            narrow = fb.quantize(values, scheme) if scheme else fb.cast(values, name)
            rounds = scheme and not why_no_integer_dots(scheme)
            packed = fb.pack(narrow, activations=self._activations if rounds else None)
            sums = squares(narrow, values)
            tally.nbytes += narrow.nbytes
            tally.weight_squares += sums
            tally.output_squares += squares(fb.linear(probe, packed, out_dtype="float32"), exact)
            tally.worst = max(tally.worst, (relative(sums), weight.name))
            if timed:
                tally.timed.append(packed)

    def time(self, rows: int) -> None:
        """One round: every format in turn multiplies `rows` rows by each of its weights."""
        if not self._matrices:
            raise ValueError("every matrix holds NaN or infinity, so there is nothing to compare.")
        widths = {weight.shape[1] for weight in self._tallies[BASELINE].timed}
        inputs = {width: _activations(rows, width) for width in widths}
        for tally in self._tallies.values():
            work = [(inputs[weight.shape[1]], weight) for weight in tally.timed]
            if rows not in tally.seconds:  # compile and plan, off the clock
                for x, weight in {weight.shape: (x, weight) for x, weight in work}.values():
                    fb.linear(x, weight)
            passes, start = 0, time.perf_counter()
            while not passes or time.perf_counter() - start < 0.03:
                for x, weight in work:
                    fb.linear(x, weight)
                passes += 1
            tally.seconds.setdefault(rows, []).append((time.perf_counter() - start) / passes)

    def report(self) -> dict[str, Any]:
        return {
            "matrices": self._matrices,
            "parameters": self._parameters,
            "timed_parameters": self._timed_parameters,
            "skipped": self._skipped,
            "formats": [self._describe(name) for name in self._tallies],
        }

    def _describe(self, name: str) -> dict[str, Any]:
        tally, baseline = self._tallies[name], self._tallies[BASELINE]
        weight = tally.timed[0]
        return {
            "name": name,
            "bytes": tally.nbytes,
            "code_bits": self._schemes[name].element.bits if name in self._schemes else 16,
            "activations": weight.activations or BASELINE,
            "weight_error": relative(tally.weight_squares),
            "output_error": relative(tally.output_squares),
            "worst_matrix": {"name": tally.worst[1], "weight_error": tally.worst[0]},
            "kernel": fb.explain(fb.linear, np.zeros(weight.shape[1], "bfloat16"), weight).kernel,
            "speed": [
                {
                    "rows": rows,
                    "seconds": statistics.median(seconds),
                    "fastest": min(seconds),
                    "slowest": max(seconds),
                    "speedup": statistics.median(baseline.seconds[rows])
                    / statistics.median(seconds),
                }
                for rows, seconds in tally.seconds.items()
            ],
        }
