"""A typed-tile language that writes Triton source, as `jit.ir` writes LLVM's.

Python's own `for` and `if` unroll and specialize, so the source is flat and has no constexpr. That
keeps it to the part of Triton which every release, and the interpreter, read alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Literal, NamedTuple, final

import numpy as np

from fewbits.arrays.buffers import ALIGNMENT
from fewbits.arrays.devices import Gpu
from fewbits.backends.shared.types import F32, F64, I32, I64, MASK, Type, uint
from fewbits.backends.shared.values import COMPARISONS, Lanes
from fewbits.formats.layout import Shape

_FP8 = {"e4m3fn": "e4nv", "e5m2": "e5", "e4m3fnuz": "e4b8", "e5m2fnuz": "e5b16"}

# Arrays that reach this many bytes or elements are indexed in 64 bits. It leaves room for a tile.
WIDE_FROM = 2**31 - 2**20


def _name(type: Type) -> str:
    if type.kind in _FP8:
        return f"tl.float8{_FP8[type.kind]}"
    return "tl.int1" if type == MASK else f"tl.{type.kind}{type.bits}"


def _short_name(type: Type) -> str:
    if type.kind in _FP8:
        return f"fp8{_FP8[type.kind]}"
    return {"int": "i", "uint": "u", "float": "fp", "bfloat": "bf"}[type.kind] + str(type.bits)


@final
class Tile(Lanes):
    """A run-time scalar or array. Shapes broadcast as in NumPy, and each length is a power of 2."""

    def __init__(self, f: Program, type: Type, shape: Shape, name: str) -> None:
        self.f, self.type, self.shape, self.name = f, type, shape, name

    def __str__(self) -> str:
        return self.name

    def _then(self, text: str, type: Type | None = None, shape: Shape | None = None) -> Tile:
        return self.f.emit(type or self.type, self.shape if shape is None else shape, text)

    def constant(self, number: float, element: Type | None = None) -> Tile:
        return self.f.constant(number, element or self.type)

    def _alike(self, other: Tile | float) -> Tile:
        other = other if isinstance(other, Tile) else self.constant(other)
        assert other.type == self.type, (self.type, other.type)
        return other

    def binary(self, symbol: str, other: Tile | float, swap: bool) -> Tile:
        a, b = (self._alike(other), self) if swap else (self, self._alike(other))
        # Triton's own float32 `/` is an approximation.
        text = f"tl.div_rn({a}, {b})" if symbol == "/" and a.type == F32 else f"{a} {symbol} {b}"
        return self.f.emit(MASK if symbol in COMPARISONS else a.type, _shape_of(a, b), text)

    def choose(self, yes: Tile | float, no: Tile | float) -> Tile:
        model = next(x for x in (yes, no) if isinstance(x, Tile))
        a, b = model._alike(yes), model._alike(no)
        return self.f.emit(a.type, _shape_of(self, a, b), f"tl.where({self}, {a}, {b})")

    def fma(self, factor: Tile | float, addend: Tile | float) -> Tile:
        b, c = self._alike(factor), self._alike(addend)
        shape = _shape_of(self, b, c)
        listed = ", ".join(str(x.broadcast(shape)) for x in (self, b, c))
        return self.f.emit(self.type, shape, f"tl.fma({listed})")

    def to(self, element: Type) -> Tile:
        return self if element == self.type else self._then(f"{self}.to({_name(element)})", element)

    def view(self, element: Type) -> Tile:
        assert element.bits == self.type.bits
        text = f"{self}.to({_name(element)}, bitcast=True)"
        return self if element == self.type else self._then(text, element)

    def leading_zeros(self) -> Tile:
        rest, zeros, bits = self, self.constant(0), self.type.bits
        for step in (bits >> i for i in range(1, bits.bit_length())):
            shift = (rest >> bits - step).eq(0).to(self.type) * step
            rest, zeros = rest << shift, zeros + shift
        return zeros

    def sqrt(self) -> Tile:
        return self._then(f"tl.sqrt_rn({self})" if self.type == F32 else f"tl.sqrt({self})")

    def fast_exp(self) -> Tile:
        """The hardware's approximation, which is good to about 22 bits near zero."""
        return self._then(f"tl.exp2({self * math.log2(math.e)})")

    def __abs__(self) -> Tile:
        return self._then(f"tl.abs({self})")

    def __neg__(self) -> Tile:
        if self.type.kind != "float":
            return 0 - self
        return (self.view(uint(self.type.bits)) ^ 1 << self.type.bits - 1).view(self.type)

    def as_pointer(self, element: Type) -> Pointer:
        address = self._then(f"{self}.to(tl.pointer_type({_name(element)}))")
        return Pointer(self.f, address.name, element)

    def broadcast(self, shape: Shape) -> Tile:
        text = f"tl.broadcast_to({self}, {list(shape)})"
        return self if shape == self.shape else self._then(text, shape=shape)

    def reshape(self, *shape: int) -> Tile:
        text = f"tl.reshape({self}, {list(shape)})"
        return self if shape == self.shape else self._then(text, shape=shape)

    def with_axis(self, axis: int) -> Tile:
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return self._then(f"tl.expand_dims({self}, {axis})", shape=shape)

    def transposed(self) -> Tile:
        return self._then(f"tl.trans({self})", shape=self.shape[::-1])

    def reduce(self, how: Literal["max", "sum"], axis: int) -> Tile:
        """Reduce along an axis, and drop it. "max" may or may not ignore a NaN."""
        shape = (*self.shape[:axis], *self.shape[axis + 1 :])
        assert self.type.bits >= 32, "Triton would widen it"
        return self._then(f"tl.{how}({self}, {axis})", shape=shape)

    def reduce_rows(self, how: Literal["max", "sum"]) -> Tile:
        """Each row's maximum or sum, as a column."""
        return self.reduce(how, 1).with_axis(1)

    def max(self) -> Tile:
        """The maximum of a whole two-dimensional tile."""
        return self.reduce("max", 1).reduce("max", 0)

    def scan(self, how: Literal["sum", "prod"], axis: int) -> Tile:
        return self._then(f"tl.cum{how}({self}, {axis})")

    def planes(self, n: int) -> list[Tile]:
        """Deinterleave the columns: plane `i` of the `n` is `self[..., i::n]`."""
        if n == 1:
            return [self]
        halves = self.reshape(*self.shape[:-1], self.shape[-1] // 2, 2)
        pair = halves._then(f"tl.split({halves})")
        even, odd = (self._then(f"{pair}[{i}]", shape=halves.shape[:-1]) for i in (0, 1))
        pairs = zip(even.planes(n // 2), odd.planes(n // 2), strict=True)
        return [plane for both in pairs for plane in both]


def _shape_of(*tiles: Tile) -> Shape:
    shapes = {tile.shape for tile in tiles} - {()}
    return np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())


def interleave(planes: Sequence[Tile]) -> Tile:
    """The inverse of `Tile.planes`."""
    if len(planes) == 1:
        return planes[0]
    even, odd = interleave(planes[::2]), interleave(planes[1::2])
    joined = even.f.emit(even.type, (*even.shape, 2), f"tl.join({even}, {odd})")
    return joined.reshape(*even.shape[:-1], 2 * even.shape[-1])


def dot(a: Tile, b: Tile, sums: Tile) -> Tile:
    """`sums + a @ b.T`, with nothing narrowed."""
    if a.type == F64:  # Triton 3.6 fails on a float64 dot product of converted operands
        return sums + (a.with_axis(1) * b.with_axis(0)).reduce("sum", 2)
    # From 64 rows on, Triton 3.6 gives float32 to Blackwell's tf32 unit, whatever it is told.
    assert a.type != F32 or a.shape[0] < 64
    precision = ', input_precision="ieee"' if a.type == F32 else ""
    return sums._then(f"tl.dot({a}, {b.transposed()}, {sums}{precision})")


class ScaledTile(NamedTuple):
    """Rows of MX codes as they are stored, with an e8m0 scale for every 32."""

    codes: Tile
    scales: Tile
    format: str  # as `tl.dot_scaled` spells it


def dot_scaled(a: ScaledTile, b: ScaledTile, sums: Tile) -> Tile:
    """`sums + a @ b.T`, where the matrix unit applies the scales."""
    left = f'{a.codes}, {a.scales}, "{a.format}"'
    right = f'{b.codes.transposed()}, {b.scales}, "{b.format}"'
    return sums._then(f"tl.dot_scaled({left}, {right}, {sums})")


class Descriptor(NamedTuple):
    """A matrix whose tiles the GPU copies by itself, with zeros past its edges."""

    f: Program
    name: str
    element: Type
    tile: Shape

    def load(self, row: Tile, column: Tile) -> Tile:
        text = f"{self.name}.load([{row.to(I32)}, {column.to(I32)}])"
        return self.f.emit(self.element, self.tile, text)


class Pointer(NamedTuple):
    """An argument that is an address. Offsets count elements."""

    f: Program
    name: str
    element: Type

    def _at(self, offsets: Sequence[Tile]) -> str:
        return " + ".join([self.name, *map(str, offsets)])

    def load(self, offsets: Sequence[Tile], mask: Tile | None = None) -> Tile:
        """The elements at the sum of `offsets`, or zero where `mask` is false."""
        zero = "0" if self.element.kind in ("int", "uint") else "0.0"
        masked = "" if mask is None else f", {mask}, {zero}"
        text = f"tl.load({self._at(offsets)}{masked})"
        return self.f.emit(self.element, _shape_of(*offsets), text)

    def store(self, offsets: Sequence[Tile], values: Tile, mask: Tile | None = None) -> None:
        assert values.type == self.element, (values.type, self.element)
        self.f.do(f"tl.store({self._at(offsets)}, {values}, {mask})")

    def atomic_max(self, offsets: Sequence[Tile], values: Tile, mask: Tile | None) -> None:
        self.f.do(f'tl.atomic_max({self._at(offsets)}, {values}, {mask}, sem="relaxed")')

    def describe(
        self, offsets: Sequence[Tile], shape: Shape, pitch: int, tile: Shape
    ) -> Descriptor:
        """The row-major matrix at the sum of `offsets`. Each row's start must be aligned."""
        f, name = self.f, f"d{self.f.descriptors}"
        f.descriptors += 1
        lengths = ", ".join(str(f.unhinted(n).to(I32)) for n in shape)
        layout = f"[{lengths}], [{f.size(pitch).to(I64)}, 1], {list(tile)}"
        f.do(f"{name} = tl.make_tensor_descriptor({self._at(offsets)}, {layout})")
        return Descriptor(f, name, self.element, tile)

    def is_null(self) -> Tile:
        return self.f.emit(I64, (), f"{self.name}.to(tl.int64)").eq(0)


class TileVariable:
    """A tile that changes across branches and iterations."""

    def __init__(self, initial: Tile) -> None:
        self._slot = initial._then(str(initial))

    @property
    def value(self) -> Tile:
        return self._slot._then(str(self._slot))

    @value.setter
    def value(self, new: Tile) -> None:
        assert (new.type, new.shape) == (self._slot.type, self._slot.shape)
        new.f.do(f"{self._slot} = {new}")


class Parameter(NamedTuple):
    name: str
    type: str  # as Triton's signatures spell it
    divisible: bool = False  # by ALIGNMENT


class Program:
    """A kernel being written, to run on a grid of `count` programs.

    Its `arguments` are given by each call, and its `sizes` are fixed when the plan is made.
    """

    def __init__(self, name: str, gpu: Gpu, extent: int, warps: int = 4, stages: int = 1) -> None:
        self.name, self.gpu, self.stages = name, gpu, stages
        self.warps = min(warps, 1024 // gpu.warp)
        self.index = I64 if extent >= WIDE_FROM else I32
        self.count = 1
        self.descriptors = 0  # that each program writes to scratch memory
        self.arguments: dict[str, Parameter] = {}
        self.sizes: dict[Parameter, int] = {}
        self._constants: dict[str, Tile] = {}
        self._body: list[str] = []
        self._indent, self._numbers = 1, count()

    def do(self, statement: str) -> None:
        self._body.append("    " * self._indent + statement)

    def emit(self, type: Type, shape: Shape, expression: str) -> Tile:
        tile = Tile(self, type, shape, f"v{next(self._numbers)}")
        self.do(f"{tile} = {expression}")
        return tile

    def constant(self, number: float, type: Type) -> Tile:
        if type.kind in ("int", "uint"):
            assert isinstance(number, int), (number, type)
            low = -(1 << type.bits - 1) if type.kind == "int" else 0
            literal = str((number - low) % (1 << type.bits) + low)
        else:
            assert number or not np.signbit(number), "Triton drops the sign of a zero"
            literal = repr(float(number)) if np.isfinite(number) else f'float("{number}")'
        text = f"tl.full([], {literal}, {_name(type)})"
        return self._constants.setdefault(text, Tile(self, type, (), f"c{len(self._constants)}"))

    def zeros(self, type: Type, *shape: int) -> Tile:
        return self.emit(type, shape, f"tl.full({list(shape)}, 0, {_name(type)})")

    def range(self, length: int) -> Tile:
        return self.emit(I32, (length,), f"tl.arange(0, {length})").to(self.index)

    def program_id(self) -> Tile:
        return self.emit(I32, (), "tl.program_id(0)").to(self.index)

    def argument(self, name: str, type: Type) -> Tile:
        self.arguments[name] = Parameter(name, _short_name(type))
        return Tile(self, type, (), name)

    def pointer(self, name: str, element: Type, aligned: bool = True) -> Pointer:
        parameter = Parameter(name, f"*{_short_name(element)}", aligned)
        known = self.arguments.setdefault(name, parameter)
        if known.type != parameter.type:
            name = f"{name}.to(tl.pointer_type({_name(element)}))"
        return Pointer(self, name, element)

    def size(self, n: int, hinted: bool = True) -> Tile:
        """An integer of the plan. The compiler learns only if it is 0, 1 or a multiple of 16."""
        if hinted and n in (0, 1):
            return self.constant(n, self.index)
        name, divisible = f"n{len(self.sizes)}", hinted and n % ALIGNMENT == 0
        self.sizes[Parameter(name, _short_name(self.index), divisible)] = n
        return Tile(self, self.index, (), name)

    def unhinted(self, n: int) -> Tile:
        """An integer of the plan that the code is not specialized on, as `do_not_specialize`."""
        return self.size(n, False)

    @contextmanager
    def _block(self, heading: str) -> Iterator[None]:
        self.do(heading)
        self._indent += 1
        yield
        self._indent -= 1

    def when(self, condition: Tile) -> AbstractContextManager[None]:
        return self._block(f"if {condition}:")

    @contextmanager
    def loop(self, stop: Tile) -> Iterator[Tile]:
        """`for index in range(stop)`."""
        index = f"i{next(self._numbers)}"
        with self._block(f"for {index} in range({stop}):"):
            yield self.emit(stop.type, (), f"tl.cast({index}, {_name(stop.type)})")

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return (*self.arguments.values(), *self.sizes)

    def text(self) -> str:
        heading = f"def {self.name}({', '.join(p.name for p in self.parameters)}):"
        constants = (f"    {tile} = {text}" for text, tile in self._constants.items())
        return "\n".join([heading, *constants, *self._body, ""])
