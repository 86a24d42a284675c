"""torch's functions that move no data, as views of values.

Each takes the graph, and then torch's own arguments. torch has already accepted those, so what is
left is to guard the sizes. A result of None leaves the call to torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from fewbits.ops.chains.flow import Flow, Value
from fewbits.plan.sizes import Polynomial, Size, grows, product


def _is_size(x: object) -> bool:
    return type(x) in (int, Polynomial)


def _listed(given: Sequence[Any]) -> list[Size] | None:
    """Sizes that were passed one by one, or in one sequence."""
    sizes = given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given
    return list(sizes) if all(map(_is_size, sizes)) else None


def _is_natural(flow: Flow, size: Size) -> bool:
    return not flow.assume.less(size, 0)


def reshape(flow: Flow, x: Value, *given: Any) -> Value | None:
    if (shape := _listed(given)) is None or not all(n == -1 or _is_natural(flow, n) for n in shape):
        return None
    if -1 in shape:
        shape[shape.index(-1)] = flow.assume.quotient(product(x.shape), -1 * product(shape))
    flow.assume.equal(product(shape), product(x.shape))
    is_costly = grows(x.sizes[:-1]) and x.view.reshaped(tuple(shape)) is None
    return None if is_costly else flow.reshape(x, shape)


def flatten(flow: Flow, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value | None:
    after = x.shape[end_dim:][1:]
    joined = product(x.shape[start_dim:][: len(x.shape[start_dim:]) - len(after)])
    return reshape(flow, x, (*x.shape[:start_dim], joined, *after))


def unflatten(flow: Flow, x: Value, dim: int, sizes: Sequence[Size]) -> Value | None:
    return reshape(flow, x, (*x.shape[:dim], *sizes, *x.shape[dim:][1:]))


def expand(flow: Flow, x: Value, *given: Any) -> Value | None:
    if (sizes := _listed(given)) is None or not all(n == -1 or _is_natural(flow, n) for n in sizes):
        return None
    shape = tuple(x.shape[i] if n == -1 else n for i, n in enumerate(sizes, -len(sizes)))
    return x.seen(x.view.expanded(shape)) if flow.assume.can_broadcast(x.shape, shape) else None


def permute(_: Flow, x: Value, *dims: Any) -> Value:
    return x.seen(x.view.permuted(dims[0] if isinstance(dims[0], tuple | list) else dims))


def transpose(flow: Flow, x: Value, dim0: int = -2, dim1: int = -1) -> Value:
    if len(order := list(range(len(x.shape)))) < 2:
        return x
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(flow, x, order)


def unsqueeze(_: Flow, x: Value, dim: int) -> Value:
    return x.seen(x.view.with_axis(dim % (len(x.shape) + 1)))


def squeeze(flow: Flow, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    axes = range(len(x.shape))
    asked = (
        axes
        if dim is None or not axes
        else [axes[i] for i in ([dim] if isinstance(dim, int) else dim)]
    )
    kept = [i for i in axes if not (i in asked and flow.assume.equal(x.shape[i], 1))]
    return x.seen(x.view.permuted(kept))


def _sliced(flow: Flow, x: Value, axis: int, cut: slice) -> Value | None:
    assume, length, step = flow.assume, x.shape[axis], 1 if cut.step is None else cut.step

    def place(i: Size | None, default: Size) -> Size:
        if i is None:
            return default
        if not _is_natural(flow, i):
            return i + length if _is_natural(flow, i + length) else 0
        return length if i != 0 and assume.less(length, i) else i

    if type(step) is not int or not all(i is None or _is_size(i) for i in (cut.start, cut.stop)):
        return None
    start, stop = place(cut.start, 0), place(cut.stop, length)
    count = assume.quotient(stop - start + (step - 1), step)
    return x.seen(x.view.narrowed(axis, start, count if assume.less(0, count) else 0, step))


def select(flow: Flow, x: Value, dim: int, index: Size) -> Value:
    place = index if _is_natural(flow, index) else index + x.shape[dim]
    assert _is_natural(flow, place)
    assert flow.assume.less(place, x.shape[dim])
    return x.seen(x.view.narrowed(dim, place, 1).without(dim))


def indexed(flow: Flow, x: Value, key: Any) -> Value | None:
    keys = list(key) if type(key) is tuple else [key]
    if not all(k is None or k is ... or type(k) is slice or _is_size(k) for k in keys):
        return None
    spare, axis = len(x.shape) - sum(k is not None and k is not ... for k in keys), 0
    for each in keys:
        if each is ...:
            axis += spare
        elif each is None:
            x, axis = unsqueeze(flow, x, axis), axis + 1
        elif type(each) is not slice:
            x = select(flow, x, axis, each)
        elif part := _sliced(flow, x, axis, each):
            x, axis = part, axis + 1
        else:
            return None
    return x


def split(flow: Flow, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    if _is_size(sizes):
        size, length = flow.assume.fixed(sizes), flow.assume.fixed(x.shape[dim])
        sizes = [min(size, length - start) for start in range(0, length, size)]
    *starts, total = accumulate(sizes, initial=0)
    assert all(_is_natural(flow, n) for n in sizes)
    flow.assume.equal(total, x.shape[dim])
    return [x.seen(x.view.narrowed(dim, *part)) for part in zip(starts, sizes, strict=True)]


def chunk(flow: Flow, x: Value, chunks: int, dim: int = 0) -> list[Value]:
    return split(flow, x, -(-flow.assume.fixed(x.shape[dim]) // chunks), dim)


def unbind(flow: Flow, x: Value, dim: int = 0) -> list[Value]:
    return [select(flow, x, dim, i) for i in range(flow.assume.fixed(x.shape[dim]))]


def same(_: Flow, x: Value, *__: Any, **___: Any) -> Value:
    """Nothing in a record is changed in place, so a copy is as good as its original."""
    return x


# By torch's names for them, as functions, methods or attributes of a tensor.
VIEWS: dict[str, Callable[..., Value | list[Value] | None]] = {
    **dict.fromkeys(("view", "reshape"), reshape),
    **dict.fromkeys(("view_as", "reshape_as"), lambda flow, x, y: reshape(flow, x, y.shape)),
    **dict.fromkeys(("transpose", "swapaxes", "t", "mT"), transpose),
    **dict.fromkeys(("contiguous", "clone", "detach", "data"), same),
    **{f.__name__: f for f in (flatten, unflatten, expand, permute, unsqueeze, squeeze)},
    **{f.__name__: f for f in (split, chunk, unbind)},
    "T": lambda flow, x: permute(flow, x, list(range(len(x.shape)))[::-1]),
    "expand_as": lambda flow, x, y: expand(flow, x, y.shape),
    "__getitem__": indexed,
}
