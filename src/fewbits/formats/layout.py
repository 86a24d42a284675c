"""Blocked layouts as data: where in storage each element of an array lies.

A layout splits each logical index into *digits*, as k = 16 * (k//16) + k%16, and lists the digits
in storage order. The digits that are merged into one axis of the storage make a *word*.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fewbits.formats.dtypes import is_integer, resolve

Shape: TypeAlias = tuple[int, ...]

_NAME = r"[A-Za-z_]\w*"
_COUNT = r"([1-9]\d{0,8})"
_DIGIT = re.compile(rf"({_NAME})(?:%{_COUNT})?(?://{_COUNT})?")


class Digit(NamedTuple):
    """A part of an index: `index[axis] // low % size`. Axes count from the end."""

    axis: int
    low: int
    size: int  # 0 for the top digit, which has no limit

    def length(self, shape: Shape) -> int:
        return self.size or -(-shape[self.axis] // self.low)


@cache
def _parsed(axes: str, storage: str) -> tuple[tuple[Digit, ...], ...]:
    """The digits of each storage axis, leaving out the leading axes that "..." stands for."""
    names, words = axes.split(), storage.split()
    if names[:1] == words[:1] == ["..."]:
        names, words = names[1:], words[1:]
    if len(set(names)) < len(names) or not all(re.fullmatch(_NAME, name) for name in names):
        raise ValueError(
            f"Layout: axes is {axes!r}, but must be distinct names. It may start with ... if the "
            "storage does too."
        )

    def digit(text: str) -> Digit:
        found = _DIGIT.fullmatch(text)
        high, low = (int(found[2] or 0), int(found[3] or 1)) if found else (0, 1)
        if not found or found[1] not in names or high % low:
            raise ValueError(
                f"Layout: cannot read {text!r} in {storage!r}. For an axis i of {axes!r}, write i, "
                "i//16, i%16, or i%64//16 with a divisor of 64."
            )
        return Digit(names.index(found[1]) - len(names), low, high // low)

    parsed = tuple(tuple(digit(x) for x in word.split("*") if x != "1") for word in words)
    for axis, name in enumerate(names, -len(names)):
        own = sorted((d.low, d.size or math.inf) for word in parsed for d in word if d.axis == axis)
        if not own or [low for low, _ in own] != [1, *(low * size for low, size in own[:-1])]:
            raise ValueError(
                f"Layout: {storage!r} must hold each part of the index {name} exactly once, as "
                f"{name}//16 and {name}%16 do."
            )
    return parsed


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """Where each element of an array is stored. `str()` shows the storage's shape and index.

    Args:
        axes: a name for each logical axis. A first "..." stands for any leading axes.
        storage: the axes of the row-major storage, each an index or a part of one: `i`, `i//16`,
            `i%16` or `i%64//16`. `*` merges parts into one axis, and `1` is an axis of length 1.
            An axis is padded with zeros to whole blocks. A mapping gives one text for each size of
            element in bytes, with 0 for all other sizes.
        name: what to call it.
        fill_from: lets the layout take an array with too few axes. The array's axes are matched to
            the layout's from this position on, and the others get length 1.

    >>> print(Layout("... r k", "... k//8 r k%8", name="strips"))
    strips
      logical  (..., R, K)
      storage  (..., ceil(K/8), R, 8)
      index    (..., k//8, r, k%8)
    >>> Layout.named(29).storage_shape((17, 33), "fp16")
    (3, 2, 16, 16)
    """

    axes: str
    storage: tuple[tuple[int, str], ...]
    fill_from: int | None
    name: str = field(compare=False)

    def __init__(
        self,
        axes: str,
        storage: str | Mapping[int, str],
        *,
        name: str = "custom",
        fill_from: int | None = None,
    ) -> None:
        texts = storage if isinstance(storage, Mapping) else {0: storage}
        words = (axes, name, *texts.values())
        are_texts = all(isinstance(x, str) for x in words)
        if not (are_texts and texts and texts.keys() <= {0, 1, 2, 4, 8}):
            raise TypeError(
                "Layout: axes, storage and name must be text, or storage a mapping to text from "
                "sizes in bytes."
            )
        if fill_from not in (None, 0, 1) or isinstance(fill_from, float):
            raise ValueError(f"Layout: fill_from is {fill_from!r}, but must be 0, 1 or None.")
        for text in texts.values():
            _parsed(axes, text)
        tidy = tuple(sorted((size, " ".join(text.split())) for size, text in texts.items()))
        axes = " ".join(axes.split())
        self.__dict__.update(axes=axes, storage=tidy, fill_from=fill_from, name=name)

    @staticmethod
    def named(name: str | int) -> Layout:
        """A known layout, by its name or its ACL id."""
        return resolve_layout("Layout.named", name)

    def storage_shape(self, shape: Shape, dtype: object) -> Shape:
        given = tuple(shape) if np.iterable(shape) else (None,)
        if not all(is_integer(n) and n >= 0 for n in given):
            raise ValueError(f"Layout: shape is {shape}, but must be lengths.")
        lengths = tuple(map(int, given))
        return Placement.of("Layout", self, lengths, resolve("Layout", dtype).itemsize).stored

    def __repr__(self) -> str:
        if LAYOUTS.get(self.name) == self:
            return f"Layout.named({self.name!r})"
        storage = dict(self.storage) if self.storage[-1][0] else self.storage[0][1]
        return f"Layout({self.axes!r}, {storage!r}, name={self.name!r}, fill_from={self.fill_from})"

    def __str__(self) -> str:
        names = self.axes.upper().split()

        def length(digit: Digit) -> str:
            whole = names[digit.axis]
            return str(digit.size or (whole if digit.low == 1 else f"ceil({whole}/{digit.low})"))

        lines = [self.name, f"  logical  ({', '.join(names)})"]
        for size, text in self.storage:
            lengths = ["*".join(map(length, word)) or "1" for word in _parsed(self.axes, text)]
            if "..." in names:
                lengths.insert(0, "...")
            note = f"  for {size}-byte elements" if size else ""
            lines.append(f"  storage  ({', '.join(lengths)}){note}")
            lines.append(f"  index    ({', '.join(map(_index_text, text.split()))})")
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        texts = {str(size): text for size, text in self.storage}
        return {"name": self.name, "axes": self.axes, "storage": texts, "fill_from": self.fill_from}

    def __setstate__(self, state: dict[str, Any]) -> None:
        storage = {int(size): text for size, text in state["storage"].items()}
        options = {key: state[key] for key in ("name", "fill_from")}
        Layout.__init__(self, state["axes"], storage, **options)


def _index_text(word: str) -> str:
    return "0" if word == "1" else f"[{word.replace('*', ', ')}]" if "*" in word else word


class Placement(NamedTuple):
    """A layout applied to one logical shape and element size, which fixes the storage's shape."""

    shape: Shape
    lifted: Shape  # the shape, with axes of length 1 added to reach the layout's rank
    first: int  # where in `lifted` the array's own axes begin
    words: tuple[tuple[Digit, ...], ...]  # the digits of each axis of the storage

    @staticmethod
    def of(operation: str, layout: Layout, shape: Shape, itemsize: int) -> Placement:
        texts, names = dict(layout.storage), layout.axes.split()
        if (text := texts.get(itemsize, texts.get(0))) is None:
            raise TypeError(f"{operation}: {layout.name} does not hold {itemsize}-byte elements.")
        missing = len(names) - ("..." in names) - len(shape)
        if (missing > 0 and layout.fill_from is None) or (missing < 0 and "..." not in names):
            raise ValueError(
                f"{operation}: {layout.name} holds the axes ({', '.join(names).upper()}), and not "
                f"the shape {shape}. Reshape the array first."
            )
        first = (layout.fill_from or 0) if missing > 0 else 0
        lifted = (1,) * first + shape + (1,) * (missing - first)
        leading = tuple((Digit(i - len(shape), 1, 0),) for i in range(-missing))
        placement = Placement(shape, lifted, first, leading + _parsed(layout.axes, text))
        if any(room < n for room, n in zip(placement.padded, lifted, strict=True)):
            raise ValueError(
                f"{operation}: {layout.name} has room for {placement.padded}, and not {lifted}."
            )
        return placement

    @property
    def digits(self) -> list[Digit]:
        return [digit for word in self.words for digit in word]

    @property
    def stored(self) -> Shape:
        return tuple(math.prod(d.length(self.lifted) for d in word) for word in self.words)

    @property
    def padded(self) -> Shape:
        return tuple(
            math.prod(d.length(self.lifted) for d in self.digits if d.axis == axis)
            for axis in range(-len(self.lifted), 0)
        )

    def _logical_order(self) -> list[int]:
        digits = self.digits
        return sorted(range(len(digits)), key=lambda i: (digits[i].axis, -digits[i].low))

    def pack(self, array: NDArray[Any]) -> NDArray[Any]:
        order = self._logical_order()
        padded = np.zeros(self.padded, array.dtype)
        padded[tuple(map(slice, self.lifted))] = array.reshape(self.lifted)
        split = padded.reshape([self.digits[i].length(self.lifted) for i in order])
        return split.transpose([order.index(i) for i in range(len(order))]).reshape(self.stored)

    def unpack(self, storage: NDArray[Any]) -> NDArray[Any]:
        split = storage.reshape([digit.length(self.lifted) for digit in self.digits])
        padded = split.transpose(self._logical_order()).reshape(self.padded)
        inside: Any = (*map(slice, self.lifted), ...)
        array: NDArray[Any] = padded[inside]
        return array.reshape(self.shape)


def _nz(c0: int) -> str:
    return f"... k//{c0} r//16 r%16 k%{c0}"


def _channels(c0: int) -> str:
    return f"n c//{c0} h w c%{c0}"


_IMAGE, _VOLUME, _MATRIX = "n c h w", "n c d h w", "... r k"
_ACL = {
    0: Layout("... n c h w", "... n c h w", name="NCHW", fill_from=1),
    1: Layout(_IMAGE, "n h w c", name="NHWC"),
    2: Layout("...", "...", name="ND"),
    3: Layout(_IMAGE, _channels(16), name="NC1HWC0", fill_from=1),
    4: Layout(_IMAGE, "c//16*h*w n//16 n%16 c%16", name="FRACTAL_Z", fill_from=1),
    12: Layout(_IMAGE, "n 1 h w c%4", name="NC1HWC0_C04", fill_from=1),
    16: Layout(_IMAGE, "h w c n", name="HWCN", fill_from=1),
    27: Layout(_VOLUME, "n d h w c", name="NDHWC"),
    29: Layout(_MATRIX, {0: _nz(16), 1: _nz(32)}, name="FRACTAL_NZ", fill_from=0),
    30: Layout(_VOLUME, _VOLUME, name="NCDHW"),
    32: Layout(_VOLUME, "n d c//16 h w c%16", name="NDC1HWC0"),
    33: Layout(_VOLUME, "d*c//16*h*w n//16 n%16 c%16", name="FRACTAL_Z_3D"),
    **{
        number: Layout(_MATRIX, _nz(c0), name=f"FRACTAL_NZ_C0_{c0}", fill_from=0)
        for number, c0 in enumerate((16, 32, 2, 4, 8), 50)
    },
}
_OTHERS = [
    *(Layout(_IMAGE, _channels(c0), name=f"nChw{c0}c", fill_from=1) for c0 in (8, 16)),
    Layout("... k n", {4 // v: f"... k//{v} n k%{v}" for v in (1, 2, 4)}, name="VNNI"),
    Layout("... r c", "... r//128 c//4 r%32 r%128//32 c%4", name="SCALE_128x4"),
]
LAYOUTS = {layout.name: layout for layout in (*_ACL.values(), *_OTHERS)}
ND = LAYOUTS["ND"]


def resolve_layout(operation: str, layout: object) -> Layout:
    if isinstance(layout, Layout):
        return layout
    found = None
    if isinstance(layout, str):
        found = next((x for x in LAYOUTS.values() if x.name.lower() == layout.lower()), None)
    elif is_integer(layout) and not isinstance(layout, bool):
        found = _ACL.get(layout.__index__())
    if found is None:
        known = [f"{x.name} ({number})" for number, x in _ACL.items()] + [x.name for x in _OTHERS]
        raise ValueError(
            f"{operation}: unknown layout {layout!r}. Use a Layout, or one of {', '.join(known)}."
        )
    return found
