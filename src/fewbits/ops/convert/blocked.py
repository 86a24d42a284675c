"""`Blocked`, `to_layout` and `from_layout`."""

from __future__ import annotations

import math
import operator
from typing import Any, NoReturn

import numpy as np

from fewbits.arrays import transfers
from fewbits.arrays.buffers import Array, Buffer, as_buffer, checked_shape, contiguous, device_of
from fewbits.arrays.libraries import library_of
from fewbits.arrays.quantized import place_state, restored
from fewbits.errors import require_version
from fewbits.formats.dtypes import numpy_dtype, resolve
from fewbits.formats.layout import ND, Layout, Placement, Shape, resolve_layout
from fewbits.formats.views import View
from fewbits.ops.convert.relayout import BlockedSource, relayout
from fewbits.plan import dispatch

_STATE_VERSION = 1


def _integers(what: str, given: Any) -> Shape:
    items = given[0] if len(given) == 1 and np.iterable(given[0]) else given
    try:
        return tuple(map(operator.index, items))
    except TypeError:
        raise TypeError(f"Blocked: {what} must be integers, and not {given!r}.") from None


class Blocked:
    """Values in a layout's storage, which is adopted, not copied.

    Reshaping, transposing, indexing and `as_strided` give views of the logical values, which share
    the storage. Such a view's `storage` and `layout` are still those of its `base`.

    Args:
        storage: an array of the layout's storage shape, with any strides, or else a contiguous
            one of that size and another rank.
        layout: a name such as "FRACTAL_NZ", an ACL id, or a `Layout`.
        shape: the logical shape.

    >>> b = Blocked(np.arange(32, dtype=np.float32), "NC1HWC0", (1, 3, 1, 2))
    >>> b.storage.shape, fb.from_layout(b[0, :, 0].T).tolist()
    ((1, 1, 1, 2, 16), [[0.0, 1.0, 2.0], [16.0, 17.0, 18.0]])
    """

    def __init__(self, storage: Array, layout: str | int | Layout, shape: Shape) -> None:
        buffer = as_buffer("Blocked", storage)
        spec = buffer.spec
        self._layout = resolve_layout("Blocked", layout)
        self._whole = checked_shape("Blocked", shape)
        stored = Placement.of("Blocked", self._layout, self._whole, spec.dtype.itemsize).stored
        if math.prod(stored) != spec.size:
            raise ValueError(
                f"Blocked: storage has {spec.size} elements, but {self._whole} of {spec.dtype} in "
                f"{self._layout.name} takes {math.prod(stored)}, of shape {stored}. View raw bytes "
                "in their dtype first."
            )
        flat = contiguous(spec.dtype, spec.shape).broadcast_to(spec.shape)
        is_flat = spec.broadcast_to(spec.shape).strides == flat.strides
        may_reshape = self._layout == ND or (is_flat and len(spec.shape) != len(stored))
        if spec.shape != stored and spec.size and not may_reshape:
            raise ValueError(
                f"Blocked: storage has shape {spec.shape}, but {self._layout.name} takes {stored}. "
                "If its elements are in the right order, pass storage.ravel()."
            )
        storage = buffer.owner if spec.library == "numpy" else storage
        self._storage = storage if spec.shape == stored else storage.reshape(stored)
        self._view = View.whole(self._whole)

    @property
    def storage(self) -> Array:
        return self._storage

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self._storage.dtype

    @property
    def nbytes(self) -> int:
        """The size of the storage, padding included."""
        return int(self._storage.nbytes)

    @property
    def base(self) -> Blocked | None:
        """The whole array that the storage holds, or None unless this is another view of it."""
        whole = View.whole(self._whole)
        return None if self._view == whole else self._with_view(whole)

    def __repr__(self) -> str:
        base = "" if self.base is None else f", a view of {self._whole}"
        return f"Blocked(shape={self.shape}, {self.dtype}, {self._layout.name}{base})"

    def _with_view(self, view: View) -> Blocked:
        other = object.__new__(Blocked)
        vars(other).update(vars(self), _view=view)
        return other

    def __getitem__(self, key: Any) -> Blocked:
        return self._with_view(self._view.indexed(key if isinstance(key, tuple) else (key,)))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("Blocked: it is not an array. Call from_layout, or take its .storage.")

    __iter__ = __array__

    def reshape(self, *shape: Any) -> Blocked:
        """Reshape as NumPy does. Where NumPy would copy, the result is a copy in the ND layout."""
        asked, size = _integers("a shape", shape), math.prod(self.shape)
        known = math.prod(n for n in asked if n != -1)
        can_infer = known and asked.count(-1) == 1
        lengths = [size // known if n == -1 and can_infer else n for n in asked]
        if min(lengths, default=0) < 0 or math.prod(lengths) != size:
            raise ValueError(f"Blocked: cannot reshape {self.shape} to {asked}.")
        if view := self._view.reshaped(lengths):
            return self._with_view(view)
        with dispatch.same_back_end():
            return Blocked(from_layout(self), ND, tuple(lengths))

    def transpose(self, *axes: Any) -> Blocked:
        """A view with the axes in this order, or reversed if none are given."""
        order = _integers("axes", axes) or tuple(reversed(range(self.ndim)))
        if sorted(i + self.ndim * (i < 0) for i in order) != list(range(self.ndim)):
            raise ValueError(f"Blocked: {order} is not an order of all the axes of {self.shape}.")
        return self._with_view(self._view.permuted(order))

    @property
    def T(self) -> Blocked:
        return self.transpose()

    def as_strided(self, shape: Shape, strides: Shape, offset: int | None = None) -> Blocked:
        """A view as in torch, counting the base's row-major values. `offset` defaults to ours."""
        shape, strides = checked_shape("Blocked", shape), _integers("strides", [strides])
        (start,) = _integers("an offset", [self._view.offset if offset is None else offset])
        size = math.prod(self._whole)
        if len(shape) != len(strides) or not (view := View.of(shape, strides, start)).fits(size):
            raise ValueError(
                f"Blocked: the shape {shape} with strides {strides} from offset {start} must stay "
                f"within the {size} values of {self._whole}, and have a stride for each axis."
            )
        return self._with_view(view)

    def __getstate__(self) -> dict[str, Any]:
        storage = transfers.fetch("pickle", self._storage)
        return {
            "version": _STATE_VERSION,
            **place_state(library_of(self._storage), device_of(self._storage)),
            "storage": storage.view(f"u{storage.itemsize}"),
            "dtype": storage.dtype.name,
            **description(self),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version("Blocked: this pickle", state["version"], _STATE_VERSION)
        storage = state["storage"].view(numpy_dtype(resolve("Blocked", state["dtype"])))
        vars(self).update(vars(described(restored(storage, state), state)))


def description(b: Blocked) -> dict[str, Any]:
    """A `Blocked`'s layout, shape and view as plain data, for a pickle or a file's header."""
    view = {} if b.base is None else {"view": b._view._asdict()}
    return {"layout": b.layout.__getstate__(), "shape": b._whole, **view}


def described(storage: Array, state: dict[str, Any]) -> Blocked:
    """The `Blocked` over `storage` that has this `description`."""
    layout = object.__new__(Layout)
    layout.__setstate__(state["layout"])
    whole = Blocked(storage, layout, state["shape"])
    return whole.as_strided(**state["view"]) if "view" in state else whole


def _source(operation: str, x: Array) -> BlockedSource:
    if isinstance(x, Blocked):
        return BlockedSource(as_buffer(operation, x.storage), x.layout, x._whole, x._view)
    buffer = as_buffer(operation, x)
    return BlockedSource(buffer, ND, buffer.spec.shape, View.whole(buffer.spec.shape))


def to_layout(x: Array, layout: str | int | Layout, *, dtype: object = None) -> Blocked:
    """Copy an array of any strides, or a `Blocked`, into new storage. Padding is zero bits.

    Args:
        layout: a name such as "FRACTAL_NZ" or "NC1HWC0", an ACL id, or a `Layout`.
        dtype: if given, the values are converted in the same pass, as `cast` does by default.

    >>> b = to_layout(np.ones((17, 33)), "FRACTAL_NZ", dtype="fp16")
    >>> b, b.storage.shape
    (Blocked(shape=(17, 33), float16, FRACTAL_NZ), (3, 2, 16, 16))
    """
    source, record = _source("to_layout", x), resolve_layout("to_layout", layout)
    fmt = None if dtype is None else resolve("to_layout", dtype)
    return Blocked(relayout("to_layout", source, record, fmt), record, source.view.shape)


def from_layout(b: Blocked, *, dtype: object = None) -> Array:
    """The logical values of a `Blocked`, as a new contiguous array, converted if `dtype` is given.

    >>> from_layout(fb.to_layout(np.arange(6).reshape(2, 3), "FRACTAL_NZ").T).tolist()
    [[0, 3], [1, 4], [2, 5]]
    """
    if not isinstance(b, Blocked):
        raise TypeError(
            f"from_layout: got {type(b).__name__}, but needs a Blocked. For raw storage, make one "
            "with Blocked(storage, layout, shape)."
        )
    record = None if dtype is None else resolve("from_layout", dtype)
    return relayout("from_layout", _source("from_layout", b), ND, record)


def plain_buffer(operation: str, b: Blocked) -> Buffer:
    """A row-major copy of `b` for another operation to read. Under `explain` none is made."""
    source = _source(operation, b)
    if dispatch.is_asking():
        spec = source.storage.spec
        return Buffer(contiguous(spec.dtype, b.shape, spec.library, spec.device), 0, None)
    with dispatch.same_back_end():
        return as_buffer(operation, relayout(operation, source, ND, None))
