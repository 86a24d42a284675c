"""Error feedback: each column is rounded after the errors of those before it have been added in.

This is GPTQ (Frantar et al., 2022). For a row with errors e, the error of its products is e H e^T,
where H = x^T x. With H = U^T U and U upper triangular, that is the sum of the squares of

    U[j, j] * e[j] + U[j, j + 1:] @ e[j + 1:]

So the columns go from last to first, and each is moved to cancel what the later ones left in its
term. They are sorted so that the most important goes first. Each keeps its own block's scale.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays.quantized import Quantized, global_factor
from fewbits.formats import elements
from fewbits.formats.dtypes import DType, Integer
from fewbits.formats.schemes import grids_of
from fewbits.ops.matmul.products import matmul

Floats: TypeAlias = NDArray[np.float32]
_DAMPING = 0.01  # of the mean diagonal, which is added to it
_BATCH = 64  # columns: between batches, the work is one product


class Factored(NamedTuple):
    order: NDArray[np.intp]  # the columns, from the least important
    upper: Floats  # U, in that order. Below its diagonal is rubbish.

    @property
    def importance(self) -> Floats:
        """What each column's own error weighs, once the others have made up for it."""
        return (self.upper.diagonal() ** 2)[np.argsort(self.order)]


def factored(hessian: NDArray[Any]) -> Factored:
    """Cholesky's factor, a batch of rows at a time. NumPy's takes six times the room."""
    diagonal = hessian.diagonal().astype(np.float64)
    order, mean = np.argsort(diagonal, kind="stable"), diagonal.mean() or 1.0
    u = np.empty(hessian.shape, np.float32)
    for start in range(0, len(u), _BATCH):
        rows = hessian[order[start : start + _BATCH]].take(order[start:], 1) / np.float64(mean)
        done, count = u[:start, start:], len(rows)
        rows[range(count), range(count)] += _DAMPING
        rows -= matmul(done[:, :count], done, transpose_a=True)
        try:
            corner = np.linalg.cholesky(rows[:, :count])
        except np.linalg.LinAlgError:
            raise ValueError(
                "quantize: hessian is not positive semidefinite, as x.T @ x is."
            ) from None
        u[start : start + count, start:] = matmul(np.linalg.inv(corner), rows)
    return Factored(order, u)


def _rounding(element: DType) -> Callable[[Floats], Floats]:
    if isinstance(element, Integer) and element.unit == 1:
        lowest, highest = elements.span(element)
        return lambda x: np.fmin(np.fmax(np.rint(x), lowest), highest)  # 0 / 0 is any code
    values = np.unique(np.array([x for x in elements.table(element) if np.isfinite(x)], np.float32))
    midpoints = (values[1:] + values[:-1]) / 2
    return lambda x: values[midpoints.searchsorted(x)]


def _by_column(q: Quantized) -> Callable[[int], tuple[Floats, Floats | float]]:
    """A function from a column to its scale and offset in every row. A zero point is an offset."""
    grids = {}
    for role, own in grids_of(q.scheme).items():
        *heights, width = own.extents(len(q.shape))
        rows = np.ix_(
            *(np.arange(n) // height for n, height in zip(q.shape, heights, strict=False))
        )
        grid = getattr(q, role).astype(np.float32)[rows]
        grids[role] = grid.reshape(-1, grid.shape[-1]).T.copy(), width

    def whole(role: Any, above: Any) -> Floats:
        grid, width = grids[role]
        if above not in grids:
            return grid  # type: ignore[no-any-return]
        return grid * grids[above][0][np.arange(len(grid)) * width // grids[above][1]]  # type: ignore[no-any-return]

    scale, width = (
        whole("scale", "super_scale") * np.float32(global_factor(q) or 1),
        grids["scale"][1],
    )
    offset = whole("offset", "super_offset") if "offset" in grids else None
    offset = -grids["zero_point"][0] * scale if "zero_point" in grids else offset
    return lambda j: (scale[j // width], 0.0 if offset is None else offset[j // width])


@np.errstate(all="ignore")
def adjusted(values: Floats, q: Quantized, factor: Factored) -> Floats:
    """The values which, rounded to nearest under the grids of `q`, make up for one another.

    A row that is not finite throughout stays as it is.
    """
    (order, u), rows = factor, values.reshape(-1, values.shape[-1])
    numbers, nearest = _by_column(q), _rounding(q.scheme.element)
    errors, result = rows.T[order], np.empty(rows.shape[::-1], np.float32)
    for stop in range(len(order), 0, -_BATCH):
        start = max(stop - _BATCH, 0)
        shares = u[start:stop, start:] / u.diagonal()[start:stop, None]
        targets = matmul(shares[:, stop - start :], errors[stop:], bias=errors[start:stop])
        for i in reversed(range(stop - start)):
            j, (scale, offset) = start + i, numbers(order[start + i])
            target = targets[i] + np.einsum(
                "i,ir->r", shares[i, i + 1 : stop - start], errors[j + 1 : stop]
            )
            result[order[j]] = target
            errors[j] -= nearest((target - offset) / scale) * scale + offset
    is_finite = np.isfinite(result).all(0) & np.isfinite(errors[0])
    return np.where(is_finite[:, None], result.T, rows).reshape(values.shape)
