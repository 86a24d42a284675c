"""A tensor that stands for a quantized weight, so that code which reads `layer.weight` still works.

Products, look-ups and the rearrangements that checkpoints go through work on the codes. Anything
else gets a dense copy, and a warning.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from fewbits.arrays import rearranging
from fewbits.arrays.quantized import Quantized, global_factor
from fewbits.errors import PerformanceWarning, warn
from fewbits.formats.activations import why_no_integer_dots
from fewbits.formats.schemes import Scheme, has_global_scale
from fewbits.ops.convert.interop import to_torch
from fewbits.ops.convert.quantize import dequantize, quantize
from fewbits.ops.matmul.pack import Packed, as_stored, order_of, pack, unpacked
from fewbits.torch import operators
from fewbits.torch.products import Matrix, Piece, autocast, combine, look_up, project


def portable(piece: Piece) -> Quantized:
    q: Quantized = unpacked(piece) if isinstance(piece, Packed) else piece
    return q


class PackedWeight(Tensor):
    """The `weight` of a quantized layer. It is frozen, and has the dense weight's shape and dtype.

    `dequantize()` gives its values, and `nbytes` its real size.
    """

    _matrices: list[Matrix]  # tied weights share the list itself
    _is_stack: bool
    _is_flipped: bool  # whether the tensor is the transpose of its matrices
    _is_data = False  # whether it is another's `.data`
    _is_param = True  # it passes for a Parameter

    @staticmethod
    def __new__(
        cls, matrices: list[Matrix], is_stack: bool, is_flipped: bool, dtype: torch.dtype
    ) -> Self:
        sides = sum(piece.shape[0] for piece in matrices[0]), matrices[0][0].shape[1]
        shape: tuple[int, ...] = sides[::-1] if is_flipped else sides
        if is_stack:
            shape = (len(matrices), *shape)
        device = as_stored("PackedWeight", matrices[0][0]).codes.spec.device
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device(device))
        self._matrices, self._is_stack, self._is_flipped = matrices, is_stack, is_flipped
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return PackedWeight, (self._matrices, self._is_stack, self._is_flipped, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeight:
        return changed(self, copy.deepcopy(self._matrices, memo))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({tuple(self.shape)}, {self._matrices[0][0].scheme}, as {self.dtype})"

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(piece.nbytes for piece in pieces(self))

    def _is_stored_as(self, scheme: Scheme) -> bool:
        return all(piece.scheme == scheme for piece in pieces(self))

    def dequantize(self) -> Tensor:
        each = [torch.cat([to_torch(dequantize(p, self.dtype)) for p in m]) for m in self._matrices]
        dense = torch.stack(each) if self._is_stack else each[0]
        return dense.mT if self._is_flipped else dense

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        name = function.__self__.__name__ if name == "__get__" else name
        result = _HANDLERS[name](*args, **kwargs) if name in _HANDLERS else None
        if result is not None:
            return result
        if name == "__set__" and function.__self__.__name__ == "data" and isinstance(args[0], cls):
            return _assign(*args)
        if name == "__setitem__" and isinstance(args[0], cls):
            raise _frozen(name)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for i, argument in enumerate(function._schema.arguments):
            given = args[i] if i < len(args) else (kwargs or {}).get(argument.name)
            if argument.alias_info and argument.alias_info.is_write and isinstance(given, cls):
                raise _frozen(function)
        message = f"{function} has no kernel for a packed weight, and gets a dense copy each time."
        warn(f"{message} Leave that layer out of quantize_.", PerformanceWarning)
        return function(*_dense(args), **{key: _dense(x) for key, x in (kwargs or {}).items()})


def _dense(argument: Any) -> Any:
    """An operator's argument, with dense copies for packed weights."""
    if type(argument) in (list, tuple):
        return list(map(_dense, argument))
    return argument.dequantize().contiguous() if isinstance(argument, PackedWeight) else argument


def _frozen(what: object) -> TypeError:
    return TypeError(
        f"{what} would change a packed weight, which is frozen. Assign a new Parameter to the "
        "layer, or use load_state_dict."
    )


def dense_values(x: Tensor) -> Tensor:
    """The values of a weight, packed or not, detached from any graph."""
    return x.dequantize() if isinstance(x, PackedWeight) else x.detach()


def identity(x: Tensor) -> int:
    """A number that tied weights share, packed or not."""
    return id(x._matrices if isinstance(x, PackedWeight) else x)


def pieces(weight: PackedWeight) -> list[Piece]:
    return [piece for matrix in weight._matrices for piece in matrix]


def matrices_of(weight: PackedWeight) -> list[Matrix] | None:
    """A matrix for each expert, or just one. None if the tensor is their transpose."""
    return None if weight._is_flipped else weight._matrices


def scheme_of(weight: PackedWeight) -> Scheme:
    """The scheme of a weight's first piece."""
    scheme = pieces(weight)[0].scheme
    assert scheme is not None
    return scheme


def standing_for(q: Quantized, is_flipped: bool, dtype: torch.dtype) -> PackedWeight:
    is_stack = len(q.shape) > 2
    return PackedWeight([(x,) for x in (q if is_stack else [q])], is_stack, is_flipped, dtype)


def changed(
    w: PackedWeight,
    matrices: list[Matrix] | None = None,
    *,
    is_stack: bool | None = None,
    flip: bool = False,
    dtype: torch.dtype | None = None,
) -> PackedWeight:
    is_stack = w._is_stack if is_stack is None else is_stack
    return PackedWeight(matrices or w._matrices, is_stack, w._is_flipped != flip, dtype or w.dtype)


def oriented(w: PackedWeight, is_flipped: bool) -> PackedWeight | None:
    """The same values, stored transposed or not. None if its pieces do not allow that."""
    if w._is_flipped == is_flipped:
        return w
    if any(len(matrix) > 1 or order_of(matrix[0]) is not None for matrix in w._matrices):
        return None
    return changed(w, [(rearranging.transposed(portable(p)),) for p in pieces(w)], flip=True)


def activations_of(w: PackedWeight) -> str | None:
    """ "int8" if any of the weight's products may round their input."""
    return next((p.activations for p in pieces(w) if isinstance(p, Packed) and p.activations), None)


def repack(
    w: PackedWeight, device: torch.device | None = None, activations: str | None = None
) -> None:
    """Pack every piece in place, on `device` if given. A failure changes nothing.

    `activations`, by default those that the weight has, apply to each piece that can take them.
    """
    activations = activations or activations_of(w)

    def packed(piece: Piece) -> Packed:
        is_able = piece.scheme and not why_no_integer_dots(piece.scheme)
        placed = piece if device is None else portable(piece).to(device)
        return pack(placed, activations=activations if is_able else None)

    w._matrices[:] = [tuple(map(packed, matrix)) for matrix in w._matrices]


def requantized(like: PackedWeight, dense: Tensor, keeps_scale: bool = False) -> PackedWeight:
    """`dense` in the scheme of `like`, not yet packed. `keeps_scale` keeps its global scale."""
    dense = dense_values(dense)
    old = pieces(like)[0][:0]
    factor = global_factor(old) if keeps_scale and has_global_scale(scheme_of(like)) else None
    q = quantize(dense.mT if like._is_flipped else dense, scheme_of(like), global_scale=factor)
    return standing_for(q, like._is_flipped, like.dtype)


def overwrite(w: PackedWeight, new: PackedWeight) -> None:
    """Give `w`, and all that is tied to it, the values of `new`."""
    repack(new, w.device, activations_of(w) or activations_of(new))
    operators.overwrite(w._matrices, new._matrices)


def _assign(w: PackedWeight, values: Tensor) -> None:
    """`w.data = values`, as when an adapter is merged."""
    if values.shape != w.shape:
        raise _frozen(f"assigning data of shape {tuple(values.shape)}")
    if getattr(values, "_matrices", None) is not w._matrices:
        message = (
            "a packed weight was assigned to, so it is quantized again. Small changes are lost."
        )
        warn(message, UserWarning)
        overwrite(w, requantized(w, values))


def _data(w: PackedWeight) -> PackedWeight:
    alias = changed(w)
    alias._is_data = True
    return alias


def _copy(w: Any, values: Any, *_: Any, **__: Any) -> PackedWeight | None:
    """`w.data.copy_(values)`, which is PEFT's other way to merge. `w.copy_` is refused."""
    if not (isinstance(w, PackedWeight) and w._is_data and isinstance(values, Tensor)):
        return None
    _assign(w, values)
    return w


def _equal(a: Tensor, b: Tensor) -> bool:
    """`torch.equal`, which transformers calls once to see whether two stored weights are tied."""
    return torch.equal(*(x.dequantize() if isinstance(x, PackedWeight) else x for x in (a, b)))


def _is_matrix(w: object) -> bool:
    return isinstance(w, PackedWeight) and not w._is_stack


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    if not _is_matrix(weight) or isinstance(input, PackedWeight):
        return None
    x, (matrix,) = autocast(input), weight._matrices
    if not weight._is_flipped:
        return project(x, matrix, bias)
    return combine(x, matrix) if bias is None else combine(x, matrix) + autocast(bias)


def _matmul(input: Any, other: Any, **options: Any) -> Tensor | None:
    if options or _is_matrix(input) == _is_matrix(other):
        return None
    if _is_matrix(other):
        return _linear(input, changed(other, flip=True))
    result = _linear(other.mT if other.ndim > 1 else other, input)
    return result.mT if result is not None and other.ndim > 1 else result


def _bmm(input: Tensor, mat2: Any, **options: Any) -> Tensor | None:
    """`torch.bmm` with a stack of experts: each multiplies its own batch of rows."""
    is_stack = isinstance(mat2, PackedWeight) and mat2._is_stack
    if options or not is_stack or isinstance(input, PackedWeight):
        return None
    if input.shape[:-2] != (len(mat2),):
        return None
    return torch.stack([rows @ mat2[i] for i, rows in enumerate(input)])


def _embedding(
    input: Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Tensor | None:
    is_plain = _is_matrix(weight) and not weight._is_flipped and len(pieces(weight)) == 1
    return look_up(input, pieces(weight)[0], weight.dtype) if is_plain and not max_norm else None


def _index(w: Any, key: Any) -> PackedWeight | None:
    if not isinstance(w, PackedWeight) or key is ...:
        return w if key is ... else None
    if isinstance(key, slice) and not w._is_stack and not w._is_flipped:
        start, stop, step = key.indices(len(w))
        is_range = step == 1 and start < stop
        return changed(w, [_rows(w._matrices[0], start, stop)]) if is_range else None
    if not w._is_stack and not w._is_flipped and len(pieces(w)) == 1 and w.is_cpu:
        match key:
            case Tensor(dtype=torch.int64, ndim=1) if len(key):
                return changed(w, [(pieces(w)[0][key],)])
            case (slice() as rows, Tensor(dtype=torch.int64) as columns) if rows == slice(None):
                q = rearranging.with_columns(portable(pieces(w)[0]), columns.numpy())
                return None if q is None else changed(w, [(q,)])
    is_number = type(key) is int or (isinstance(key, Tensor) and not key.ndim and key.itemsize > 1)
    return changed(w, [w._matrices[key]], is_stack=False) if is_number and w._is_stack else None


def _to(w: Any, *args: Any, **kwargs: Any) -> PackedWeight | None:
    if not isinstance(w, PackedWeight):
        return None
    probe = torch.empty(0, dtype=w.dtype, device=w.device).to(*args, **kwargs)
    stays = probe.device == w.device and probe.is_floating_point()
    return (w if probe.dtype == w.dtype else changed(w, dtype=probe.dtype)) if stays else None


def _transpose(input: PackedWeight, dim0: int, dim1: int) -> PackedWeight | None:
    last_two = {dim0 % input.ndim, dim1 % input.ndim} == {input.ndim - 2, input.ndim - 1}
    return changed(input, flip=True) if last_two else None


def _is_row_axis(w: PackedWeight, dim: int) -> bool:
    """Whether axis `dim` of the tensor indexes the rows of its stored matrices."""
    return dim % w.ndim == w.ndim - 2 + w._is_flipped


def _are_alike(tensors: Sequence[Any], but: int | None = None) -> bool:
    """Whether all are packed weights of one kind and shape, except along the axis `but`."""

    def kind(w: PackedWeight) -> object:
        lengths = [n for axis, n in enumerate(w.shape) if but not in (axis, axis - w.ndim)]
        return w._is_stack, w._is_flipped, *lengths

    return all(isinstance(x, PackedWeight) for x in tensors) and len(set(map(kind, tensors))) == 1


def _stack(tensors: Sequence[Any], dim: int = 0) -> PackedWeight | None:
    if dim or not _are_alike(tensors) or tensors[0]._is_stack:
        return None
    return changed(tensors[0], [x._matrices[0] for x in tensors], is_stack=True)


def _cat(tensors: Sequence[Any], dim: int = 0) -> PackedWeight | None:
    if not _are_alike(tensors, but=dim) or not _is_row_axis(tensors[0], dim):
        return None
    joined = zip(*(x._matrices for x in tensors), strict=True)
    return changed(tensors[0], [sum(parts, ()) for parts in joined])


def _rows(matrix: Matrix, start: int, stop: int) -> Matrix:
    kept = []
    for piece in matrix:
        if taken := range(piece.shape[0])[max(start, 0) : max(stop, 0)]:
            is_whole = len(taken) == piece.shape[0]
            kept.append(piece if is_whole else portable(piece)[taken.start : taken.stop])
        start, stop = start - piece.shape[0], stop - piece.shape[0]
    return tuple(kept)


def _chunk(w: PackedWeight, chunks: int, dim: int = 0) -> list[PackedWeight] | None:
    step = -(-w.shape[dim] // chunks)
    starts = range(0, w.shape[dim], step)
    if _is_row_axis(w, dim):
        return [changed(w, [_rows(m, i, i + step) for m in w._matrices]) for i in starts]
    is_outer = w._is_stack and dim % 3 == 0
    return [changed(w, w._matrices[i : i + step]) for i in starts] if is_outer else None


def _flipped(w: PackedWeight) -> PackedWeight | None:
    return None if w._is_stack else changed(w, flip=True)


# The torch functions that work on the codes, by name. Each gives None for a case it cannot handle.
_HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("contiguous", "requires_grad_"), lambda w, *_, **__: w),
    "detach": changed,
    "data": _data,
    "copy_": _copy,
    **dict.fromkeys(("matmul", "mm", "__matmul__"), _matmul),
    **dict.fromkeys(("T", "t"), _flipped),
    "mT": lambda w: changed(w, flip=True),
    "clone": lambda w, **_: changed(w, list(w._matrices)),
    "squeeze": lambda w, dim=None: w[0] if w._is_stack and (dim, len(w)) == (0, 1) else None,
    "linear": _linear,
    "bmm": _bmm,
    "embedding": _embedding,
    "__getitem__": _index,
    "equal": _equal,
    "to": _to,
    "transpose": _transpose,
    "stack": _stack,
    "cat": _cat,
    "chunk": _chunk,
}
