"""How a value is narrowed: the rounding mode, the overflow rule, and stochastic rounding's seed."""

from __future__ import annotations

import operator
from typing import Literal, NamedTuple, TypeAlias, get_args

from fewbits.formats.dtypes import DType, Format, is_integer

Mode: TypeAlias = Literal[
    "nearest", "nearest_away", "toward_zero", "up", "down", "odd", "stochastic"
]
MODES: tuple[Mode, ...] = get_args(Mode)

# "all" clamps overflow and infinity, "finite" clamps overflow only, and "none" is IEEE 754.
Saturation: TypeAlias = Literal["all", "finite", "none"]

# Stochastic rounding goes away from zero when floor(dropped fraction * 2^24) + noise >= 2^24.
# The noise of element i is the top 24 bits of mix(mix(low(i) ^ low(key)) + high(i) + high(key)),
# where mix is `h ^= h >> shift; h *= multiplier` for each pair below (MurmurHash3's constants).
NOISE_BITS = 24
NOISE_MIXER = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))
GOLDEN = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio, whose multiples lie far apart


class Rounding(NamedTuple):
    mode: Mode
    saturation: Saturation


def checked_mode(operation: str, mode: Mode) -> Mode:
    for known in MODES:
        if isinstance(mode, str) and mode.lower() == known:
            return known
    raise ValueError(f"{operation}: unknown rounding {mode!r}. Use one of {', '.join(MODES)}.")


def for_cast(operation: str, dtype: DType, mode: Mode, saturate: bool | None) -> Rounding:
    """The rule for an explicit conversion to `dtype`."""
    if getattr(saturate, "ndim", 0) or saturate not in (None, True, False):
        raise TypeError(f"{operation}: saturate is {saturate!r}, but must be True, False or None.")
    if saturate is None:
        saturate = dtype.bits <= 8
    can_overflow = isinstance(dtype, Format) and dtype.has_nan
    saturation: Saturation = "none" if can_overflow and not saturate else "all"
    return Rounding(checked_mode(operation, mode), saturation)


def for_store(dtype: DType, mode: Mode = "nearest") -> Rounding:
    """The rule for storing a computed result, in which an infinity must not look finite."""
    if not (isinstance(dtype, Format) and dtype.has_nan):
        return Rounding(mode, "all")
    return Rounding(mode, "finite" if dtype.bits <= 8 else "none")


def key_of_seed(operation: str, seed: int) -> int:
    """The generator's 64-bit key. Neighbouring seeds give unrelated keys (SplitMix64)."""
    if not is_integer(seed):
        raise TypeError(f"{operation}: seed is {seed!r}, but must be an integer or None.")
    key = (operator.index(seed) + GOLDEN) % 2**64
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        key = (key ^ key >> shift) * multiplier % 2**64
    return key ^ key >> 31
