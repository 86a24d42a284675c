"""What a back end is told about a call. Arguments are valid by the time they get here.

Each class names the arguments of the function that a kernel's `prepare` returns for it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from fewbits.arrays import Shape, Spec
from fewbits.formats import Format
from fewbits.layouts import Panels
from fewbits.rounding import Rounding

Activation: TypeAlias = Literal["relu", "gelu", "gelu_tanh", "silu"]


class Scales(NamedTuple):
    """Element `i` of an array has the float32 scale `grid[i // block]`, axis by axis.

    Along any axis but the last two, a block has length 1 or else the grid has stride 0.
    """

    grid: Spec
    block: Shape


@dataclass(frozen=True)
class _OnSource:
    source: Spec

    @property
    def device(self) -> str:
        return self.source.device

    @property
    def work(self) -> int:
        return self.source.size


@dataclass(frozen=True)
class Cast(_OnSource):
    """`out = round(source)`, run as `(source, out, grid, key) -> whether a NaN was lost`.

    With `scales` the source is first multiplied by them, or divided if `divide` is set. With
    `via` it is rounded to that format under `rounding`, and then stored under `store`.
    """

    out: Spec
    rounding: Rounding
    scales: Scales | None = None
    divide: bool = False
    via: Format | None = None
    store: Rounding | None = None


@dataclass(frozen=True)
class Quantize(_OnSource):
    """Run as `(source, out, grid, key)`. Fills `grid` first, unless the scales were `given`.

    A block's scale is its largest finite magnitude over the element format's maximum, in float32,
    kept within `scale_limits`; a block of zeros has scale 1.
    """

    encode: Cast
    scales: Scales
    grid: Spec
    given: bool
    scale_limits: tuple[float, float]


@dataclass(frozen=True)
class Pack(_OnSource):
    """Run as `(source) -> (storage, panels, whether every code is finite)`."""


@dataclass(frozen=True, eq=False)
class Factor:
    """One side of a product, of logical shape `codes.shape`.

    With `panels`, the strides of `codes` mean nothing: the storage holds the matrix in that
    layout, or its transpose if `flipped`.
    """

    codes: Spec
    scales: Scales | None = None
    panels: Panels | None = None
    flipped: bool = False
    finite: bool = False  # known to hold no infinity or NaN

    def transposed(self) -> Factor:
        scales = self.scales
        if scales:
            *batch, rows, columns = scales.block
            scales = Scales(scales.grid.transposed(), (*batch, columns, rows))
        return Factor(self.codes.transposed(), scales, self.panels, not self.flipped, self.finite)


@dataclass(frozen=True)
class Matmul:
    """Run as `(a, a_grid, b, b_grid, bias, out, scale) -> whether a NaN was lost`.

    `out = activation(scale * a @ b.T + bias)`, where the shapes are (*batch, M, K), (*batch, N, K)
    and, for `bias` and `out`, (*batch, M, N). `result` is the array that the user sees, of which
    `out` is a view.
    """

    a: Factor
    b: Factor
    bias: Spec | None
    activation: Activation | None
    accumulator: Format
    out: Spec
    result: Spec

    @property
    def device(self) -> str:
        return self.out.device

    @property
    def work(self) -> int:
        return math.prod(self.out.shape) * self.a.codes.shape[-1]
