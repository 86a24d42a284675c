"""`Quantized`: an array of narrow codes, with the scales that give their values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays import buffers, gpu_libraries, slicing, transfers
from fewbits.arrays.adopting import (
    adopt_codes,
    adopt_grid,
    checked_global,
    checked_order,
    in_one_byte,
)
from fewbits.arrays.buffers import Array, Number, Resident, Spec, as_buffer, as_numpy, device_of
from fewbits.arrays.libraries import Library, imported, library_of
from fewbits.arrays.operands import Operand, OperandData, Scales
from fewbits.errors import require_version
from fewbits.formats.dtypes import FLOATS, numpy_dtype
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Bits
from fewbits.formats.schemes import (
    ROLES,
    Role,
    Scheme,
    arguments_of,
    grids_of,
    resolve_scheme,
    shares_bytes,
    stored_grids,
)

# Version 2 added all that version 1 could not hold: integers, codebooks and further grids.
# Version 3 added an order of columns, and `global_last`.
_STATE_VERSION = 3

Grids: TypeAlias = Mapping[Role, Array]  # an array for each of a scheme's `stored_grids`
Order: TypeAlias = NDArray[np.int32]


class Quantized:
    """Codes, and a grid of scales with one entry per block. The arrays are adopted, not copied.

    A value is computed in float32, as whichever of these the scheme calls for:

        code * (scale * global_scale / global_divisor)       an absent factor being 1
        (code - zero_point) * scale
        code * scale + offset
        code * (scale * super_scale) + offset * super_offset

    Indexing gives another `Quantized` with exactly the same values. Any NumPy index will do for the
    leading axes, and slices give views. The last axis takes a slice that starts on a block, or on a
    super-block if there are any. Rows taken from taller blocks get a scale each, and so a scheme
    with blocks of one row.

    Args:
        data: the codes, in the scheme's element dtype or as uint8. Codes of fewer than 8 bits are
            uint8, packed along the last axis from the lowest bits, each row starting on a byte.
            Signed integers are two's complement.
        scale: the grid, with the rank of `data`. Edge blocks may be short. A number will do for a
            single scale, and a last axis of length 1 may be left off. 8-bit scales may be uint8
            codes. Other dtypes are converted: to a narrow format, only if that is exact.
        scheme: a name such as "fp8", or a `Scheme`.
        shape: the logical shape. By default, as many codes as `data` holds.
        global_scale, global_divisor: one number each, for a scheme that has no other grid than
            `scale`. A float32 array on a GPU stays there.
        zero_point, offset, super_scale, super_offset: those further grids that the scheme has,
            given as `scale` is. An integer takes a byte. But where scale and offset both have 4
            bits, as in q2_k, they are copied into one.
        order: for blocks whose columns are not neighbours, as with GPTQ's activation order. Column
            `j` of `data` is then column `order[j]` of the array. Such an array serves `dequantize`,
            `pack` and `save`, and as a product's second operand. Only its rows can be indexed.

    >>> codes = np.array([[0x21, 0xF7]], np.uint8)  # 0.5, 1, 6, -6 in e2m1
    >>> q = Quantized(codes, [[4.0]], "mxfp4")
    >>> q.shape, fb.dequantize(q[0, :3]).tolist()
    ((1, 4), [2.0, 4.0, 24.0])
    >>> fb.dequantize(Quantized(codes, [[0.5]], "uint4", zero_point=[[2]])).tolist()
    [[-0.5, 0.0, 2.5, 6.5]]
    """

    _data: Array
    _grids: Grids
    _scheme: Scheme
    _shape: Shape
    _globals: tuple[Number | None, Number | None]
    _order: Order | None = None

    def __init__(
        self,
        data: Array,
        scale: Array,
        scheme: str | Scheme,
        shape: Shape | None = None,
        *,
        global_scale: Array | None = None,
        global_divisor: Array | None = None,
        zero_point: Array | None = None,
        offset: Array | None = None,
        super_scale: Array | None = None,
        super_offset: Array | None = None,
        order: Array | None = None,
    ) -> None:
        record = resolve_scheme("Quantized", scheme)
        given = dict(
            zip(ROLES, (scale, zero_point, offset, super_scale, super_offset), strict=True)
        )
        for role in ROLES[1:]:
            if (is_absent := given[role] is None) == (role in grids_of(record)):
                problem = f"needs {role}=" if is_absent else f"has no {role}. Leave it out"
                raise TypeError(f"Quantized: {record} {problem}.")
        grids = {role: given[role] for role in grids_of(record)}
        self._adopt(data, grids, record, shape, global_scale, global_divisor)
        self._order = checked_order(order, self._shape)

    def _adopt(
        self, data: Array, grids: Grids, scheme: Scheme, shape: Shape | None, *globals: Array | None
    ) -> None:
        self._data, like = adopt_codes(data, scheme, shape)
        roles = (role for role in ROLES if role in grids)
        own = {role: adopt_grid("Quantized", role, grids[role], scheme, like) for role in roles}
        if shares_bytes(scheme) and "offset" in own:
            own["scale"] = in_one_byte(own["scale"], own.pop("offset"), scheme)
        factor = checked_global("Quantized", "global_scale", globals[0], like)
        divisor = checked_global("Quantized", "global_divisor", globals[1], like)
        if len(own) > 1 and (factor, divisor) != (None, None):
            raise TypeError(f"Quantized: {scheme} has no global factors. Leave them out.")
        self._grids, self._scheme, self._shape = own, scheme, like.shape
        self._globals = factor, divisor
        if imported("jax"):
            _register_with_jax()

    @property
    def data(self) -> Array:
        """The codes: uint8 if they are packed, or if the library lacks their dtype."""
        return self._data

    @property
    def scale(self) -> Array:
        """The grid of scales, with the array's rank: uint8 if the library lacks their dtype."""
        grid = self._grids["scale"]
        return grid & 15 if shares_bytes(self._scheme) else grid

    @property
    def zero_point(self) -> Array | None:
        """Each block's uint8 code for zero, or None if the scheme has no zero point."""
        return self._grids.get("zero_point")

    @property
    def offset(self) -> Array | None:
        """What is added to each block, or None if the scheme has no offset."""
        grids = self._grids
        return grids["scale"] >> 4 if shares_bytes(self._scheme) else grids.get("offset")

    @property
    def super_scale(self) -> Array | None:
        """What multiplies the integer scales of each super-block, or None if there are none."""
        return self._grids.get("super_scale")

    @property
    def super_offset(self) -> Array | None:
        """What multiplies the integer offsets of each super-block, or None if there are none."""
        return self._grids.get("super_offset")

    @property
    def order(self) -> Order | None:
        """The array's column for each column of `data`, or None if they are the same."""
        return self._order

    @property
    def scheme(self) -> Scheme:
        return self._scheme

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def global_scale(self) -> Array | None:
        """A float32 number. One that was computed or given on a GPU is a 0-d array there."""
        return _public_scalar(self._globals[0])

    @property
    def global_divisor(self) -> Array | None:
        return _public_scalar(self._globals[1])

    @property
    def nbytes(self) -> int:
        """The size of the codes and all the scales."""
        return sum(int(part.nbytes) for part in parts_of(self))

    def __repr__(self) -> str:
        return f"Quantized(shape={self._shape}, scheme={self._scheme.name!r})"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "a Quantized is not a plain array. Call dequantize for its values, or take its .data "
            "and .scale."
        )

    def to(self, device: object) -> Quantized:
        """The same codes and scales on another device, or this one itself if it is there.

        "cuda", "cuda:1" or a `torch.device` gives torch tensors, and a `cupy.cuda.Device` CuPy
        arrays. On "cpu", tensors stay tensors and CuPy arrays become NumPy's.
        """
        library, name = gpu_libraries.resolve_place("Quantized.to", device)
        now = library_of(self._data), device_of(self._data)
        target = library or ("numpy" if now[0] == "cupy" else now[0])
        return self if (target, name) == now else moved(self, target, name)

    def __getitem__(self, key: Any) -> Quantized:
        items = key if isinstance(key, tuple) else (key,)
        key = tuple(
            x if library_of(x) == "numpy" else transfers.fetch("Quantized", x) for x in items
        )
        if self._order is not None:
            slicing.require_whole_rows(key, self._shape)
        spec = as_buffer("Quantized", self._data).spec
        view = buffers.as_integers if spec.on_gpu else partial(as_numpy, "Quantized")
        grids = {role: view(grid) for role, grid in self._grids.items()}
        whole = slicing.QuantizedParts(view(self._data), grids, self._scheme, self._shape)
        part = slicing.take(whole, key)

        def back(x: Array, original: Array) -> Array:
            return (
                x.view(original.dtype) if spec.on_gpu else transfers.place(x, spec.library, "cpu")
            )

        grids = {role: back(grid, self._grids[role]) for role, grid in part.grids.items()}
        return with_arrays(self, back(part.data, self._data), grids, part.scheme, part.shape)

    def __iter__(self) -> Iterator[Quantized]:
        if len(self._shape) < 2:
            raise TypeError("Quantized: only rows can be iterated over. Call dequantize() first.")
        return (self[i] for i in range(self._shape[0]))

    def __getstate__(self) -> dict[str, Any]:
        grids = {role: transfers.fetch("pickle", grid) for role, grid in self._grids.items()}
        scheme, is_old = arguments_of(self._scheme), self._scheme.element in FLOATS.values()
        is_new = self._order is not None or self._scheme.global_last
        is_old = is_old and not is_new
        return {
            "version": 1 if is_old else _STATE_VERSION if is_new else 2,
            **({"order": self._order} if is_new else {}),
            **place_state(library_of(self._data), device_of(self._data)),
            "shape": self._shape,
            "data": transfers.fetch("pickle", self._data).view(np.uint8),
            **{role: grid.view(f"u{grid.itemsize}") for role, grid in grids.items()},
            "scheme": tuple(scheme.values()) if is_old else scheme,
            "globals": [None if factor is None else float(factor) for factor in self._globals],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version("Quantized: this pickle", state["version"], _STATE_VERSION)
        scheme = Scheme(*state["scheme"]) if state["version"] == 1 else Scheme(**state["scheme"])
        data = restored(state["data"], state)
        grids = {
            role: state[role].view(numpy_dtype(x.dtype)) for role, x in stored_grids(scheme).items()
        }
        if device_of(data) != "cpu":
            grids = {role: restored(grid, state) for role, grid in grids.items()}
        self._adopt(data, grids, scheme, state["shape"], *state["globals"])
        self._order = checked_order(state.get("order"), self._shape)


def grids_in(q: Quantized) -> Grids:
    """The grids as they are stored."""
    return q._grids


def parts_of(q: Quantized) -> list[Array]:
    """Every array and number that `q` holds."""
    parts = (q.data, *q._grids.values(), q.global_scale, q.global_divisor, q.order)
    return [part for part in parts if part is not None]


def from_stored(
    data: Array,
    grids: Grids,
    scheme: Scheme,
    shape: Shape | None = None,
    global_scale: Array | None = None,
    global_divisor: Array | None = None,
) -> Quantized:
    """The constructor, for grids in the form in which they are stored."""
    q = object.__new__(Quantized)
    q._adopt(data, grids, scheme, shape, global_scale, global_divisor)
    return q


def with_order(q: Quantized, order: Order | None) -> Quantized:
    """The same codes and grids, under another order of columns, which has been checked."""
    if order is q._order:
        return q
    other = object.__new__(Quantized)
    vars(other).update(vars(q), _order=order)
    return other


def place_state(library: Library, device: str) -> dict[str, str]:
    """The entries of a pickle that record an array's library and device."""
    return {"library": library, **({} if device == "cpu" else {"device": device})}


def restored(array: Array, state: dict[str, Any]) -> Array:
    """An unpickled array on its recorded device, or on the CPU if this machine lacks it."""
    library, device = state["library"], state.get("device", "cpu")
    if device != "cpu" and device not in gpu_libraries.present(library):
        library = "numpy" if library == "cupy" else library
        device = "cpu"
    return transfers.place(array, library, device)


def moved(q: Quantized, library: Library, device: str) -> Quantized:
    """`q` in another library or device: a view from host to host, and otherwise a copy."""

    def move(x: Array) -> Array:
        return transfers.place(transfers.fetch("Quantized", x), library, device)

    factors = (None if number is None else float(number) for number in q._globals)
    grids = {role: move(grid) for role, grid in q._grids.items()}
    return with_order(from_stored(move(q.data), grids, q.scheme, q.shape, *factors), q.order)


def _public_scalar(number: Number | None) -> Array | None:
    if isinstance(number, Resident):
        return number.owner.reshape(())
    return np.float32(number) if isinstance(number, float) else number


def global_factor(q: Quantized) -> float | None:
    """`global_scale / global_divisor`, or None if `q` has neither."""
    if all(number is None for number in q._globals):
        return None
    factor, divisor = (np.float32(1 if x is None else float(x)) for x in q._globals)
    with np.errstate(all="ignore"):
        return float(factor / divisor)


def assembled(
    data: Array, grids: Grids, scheme: Scheme, shape: Shape, global_scale: Number | None
) -> Quantized:
    """A `Quantized` made of a kernel's results, skipping the constructor's slow checks."""
    q = object.__new__(Quantized)
    q._data, q._grids, q._scheme, q._shape = data, grids, scheme, shape
    q._globals = global_scale, None
    if imported("jax"):
        _register_with_jax()
    return q


def blank(shape: Shape, scheme: Scheme, *globals: Array | None) -> Quantized:
    """A placeholder `Quantized` that has the right dtypes and shapes, and takes no memory."""
    data = np.broadcast_to(np.uint8(0), Bits(scheme.element.bits).storage_shape(shape))
    grids = {
        role: np.broadcast_to(np.ones((), numpy_dtype(grid.dtype)), grid.shape(shape))
        for role, grid in stored_grids(scheme).items()
    }
    return from_stored(data, grids, scheme, shape, *globals)


def with_arrays(
    q: Quantized,
    data: Array,
    grids: Grids,
    scheme: Scheme | None = None,
    shape: Shape | None = None,
) -> Quantized:
    """A `Quantized` of other codes and grids, with the global factors and the order of `q`."""
    factors = q.global_scale, q.global_divisor
    result = from_stored(data, grids, scheme or q.scheme, shape or q.shape, *factors)
    return with_order(result, q.order)


def mapped(q: Quantized, change: Callable[[Array], Array]) -> Quantized:
    """`q`, with `change` applied to its codes and to each of its grids."""
    return with_arrays(q, change(q.data), {role: change(x) for role, x in q._grids.items()})


def _number(factor: Any) -> Number:
    """A global factor, which a compiler may have left as an array."""
    return factor if isinstance(factor, Resident) else 1.0 if factor is None else float(factor)


# What a `Quantized` is apart from its arrays and its scheme: its grids' roles, the length of its
# rows or None if it has no axes, which global factors it has, and any order.
Outline: TypeAlias = tuple[tuple[Role, ...], int | None, tuple[bool, ...], tuple[int, ...] | None]


def taken_apart(q: Quantized) -> tuple[list[Any], Outline]:
    """Its arrays and numbers, which a compiler may replace with its own. It checks nothing."""
    factors = [x.owner if isinstance(x, Resident) else x for x in q._globals]
    order = None if q._order is None else tuple(q._order.tolist())
    length = q._shape[-1] if q._shape else None
    outline = tuple(q._grids), length, tuple(x is not None for x in factors), order
    return [q._data, *q._grids.values(), *(x for x in factors if x is not None)], outline


def put_together(parts: Sequence[Any], scheme: Scheme, outline: Outline) -> Quantized:
    """The inverse of `taken_apart`. The arrays may have gained or lost leading axes."""
    (roles, length, has_factors, order), q = outline, object.__new__(Quantized)
    q._data, q._scheme, factors = parts[0], scheme, list(parts[1 + len(roles) :])
    q._grids = dict(zip(roles, parts[1:], strict=False))
    q._shape = () if length is None else (*getattr(parts[0], "shape", ())[:-1], length)
    factor, divisor = (factors.pop(0) if has else None for has in has_factors)
    q._globals, q._order = (factor, divisor), None if order is None else np.array(order, np.int32)
    return q


@cache
def _register_with_jax() -> None:
    """As a pytree, a `Quantized` can be passed to a JAX transformation, or be returned from one."""

    def flatten(q: Quantized) -> tuple[list[Any], tuple[Scheme, Outline]]:
        parts, outline = taken_apart(q)
        return parts, (q.scheme, outline)

    tree = imported("jax").tree_util
    tree.register_pytree_node(Quantized, flatten, lambda rest, parts: put_together(parts, *rest))


def operand_of(operation: str, q: Quantized) -> OperandData:
    """`q` as a product's operand. Its arrays are read afresh, as their owner may resize them."""
    codes = as_buffer(operation, q._data)
    stored = {role: as_buffer(operation, grid) for role, grid in q._grids.items()}
    factor, divisor = map(_number, q._globals)
    specs = (grid.spec for grid in stored.values())
    described = _scaled_operand(operation, q._scheme, q._shape, codes.spec, *specs)
    grids = tuple(stored.get(role, stored["scale"]) for role in described.roles)
    return OperandData(described, codes, grids, (factor, divisor))


@lru_cache(maxsize=4096)
def _scaled_operand(
    operation: str, scheme: Scheme, shape: Shape, codes: Spec, *grids: Spec
) -> Operand:
    stored = dict(zip(stored_grids(scheme), grids, strict=True))
    fits = (codes.shape, codes.dtype.itemsize) == (
        Bits(scheme.element.bits).storage_shape(shape),
        1,
    )
    for own, grid in zip(stored_grids(scheme).values(), grids, strict=True):
        if not fits or (grid.shape, grid.dtype.itemsize) != (own.shape(shape), own.dtype.itemsize):
            raise ValueError(
                f"{operation}: a Quantized's arrays were changed in place, and its {grid.dtype} "
                f"scales of shape {grid.shape} no longer fit its {codes.dtype} codes of shape "
                f"{codes.shape}."
            )
    return Operand(replace(codes, dtype=scheme.element, shape=shape), Scales.of(scheme, stored))
