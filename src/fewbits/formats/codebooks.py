"""Codebooks: elements whose values are listed, and not computed from their codes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fewbits.formats.float_mode import keeping_subnormals

_MOST_VALUES = 256
# Within these magnitudes, squares and quotients of the values stay well inside float32's range.
_SMALLEST, _LARGEST = 2.0**-40, 2.0**40


@dataclass(frozen=True, init=False, repr=False)
class Codebook:
    """A table of values, for a `Scheme`'s element. A code is an index into it.

    Codes take as few bits as the table needs. Any code past its end stands for the last value.

    Args:
        values: 2 to 256 finite numbers, in any order, which are rounded to float32. The largest
            magnitude must be from 2^-40 to 2^40.

    >>> ternary = fb.Scheme(Codebook([-1, 0, 1]), (1, 4))
    >>> ternary.element.bits, fb.dequantize(fb.quantize([0.5, -2, 1.5, 0], ternary)).tolist()
    (2, [0.0, -2.0, 2.0, 0.0])
    """

    _table: bytes  # of little-endian float32, so that 0 and -0 differ
    itemsize: ClassVar = 1
    has_nan: ClassVar = False

    def __init__(self, values: ArrayLike) -> None:
        given = np.asarray(values.tolist() if hasattr(values, "tolist") else values)
        if given.dtype.kind not in "iuf":
            raise TypeError(f"Codebook: got {given.dtype} values, but needs a list of numbers.")
        if given.ndim != 1 or not 2 <= given.size <= _MOST_VALUES:
            raise ValueError(
                f"Codebook: values has shape {given.shape}, but must be a list of 2 to "
                f"{_MOST_VALUES} numbers."
            )
        if not np.isfinite(given).all():
            raise ValueError("Codebook: got a NaN or an infinity, but every value must be finite.")
        if not _SMALLEST <= (largest := abs(given.astype(float)).max()) <= _LARGEST:
            raise ValueError(
                f"Codebook: the largest magnitude is {largest}, but must be from 2^-40 to 2^40. "
                "Each block has a scale, so a table from -1 to 1 serves values of any size."
            )
        with keeping_subnormals():
            table = given.astype("<f4")
        if table.min() == table.max():
            raise ValueError(f"Codebook: every value is {table[0]}, but at least two must differ.")
        self.__dict__["_table"] = table.tobytes()

    @property
    def name(self) -> str:
        """The name of a well-known table, or else the constructor call."""
        known = (name for name, codebook in CODEBOOKS.items() if codebook == self)
        return next(known, None) or f"Codebook([{', '.join(map(repr, self.values.tolist()))}])"

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[type[Codebook], tuple[list[float]]]:
        return Codebook, (self.values.tolist(),)

    @property
    def values(self) -> NDArray[np.float64]:
        """Each code's value."""
        with keeping_subnormals():
            return np.frombuffer(self._table, "<f4").astype(np.float64)

    @property
    def bits(self) -> int:
        return (len(self._table) // 4 - 1).bit_length()

    @property
    def min(self) -> float:
        return float(self.values.min())

    @property
    def max(self) -> float:
        return float(self.values.max())


# fmt: off
CODEBOOKS = {
    # NormalFloat: quantiles of the normal distribution, from the QLoRA paper's appendix E.
    "nf4": Codebook([
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ]),
    # The non-linear table of ggml's IQ4 types.
    "iq4": Codebook([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
}
# fmt: on
