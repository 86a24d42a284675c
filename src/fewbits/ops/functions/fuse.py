"""`fuse`, and the stand-in that gives a fused function its operators."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np

from fewbits.arrays.buffers import Spec
from fewbits.arrays.libraries import library_of
from fewbits.arrays.quantized import Quantized
from fewbits.formats.dtypes import BOOL, Format, numpy_dtype, resolve
from fewbits.ops.convert.cast import cast
from fewbits.ops.functions import reductions, ufuncs
from fewbits.ops.functions.ufuncs import Ufunc
from fewbits.ops.matmul.pack import Packed
from fewbits.ops.staging import stageable
from fewbits.ops.tracing.evaluate import evaluate
from fewbits.ops.tracing.graphs import Traceable, pruned, trace
from fewbits.ops.tracing.recorder import Traced
from fewbits.plan.graph import Graph, Output

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: function
    for module in (ufuncs, reductions)
    for name, function in vars(module).items()
    if name.islower()
    and name[0] != "_"
    and getattr(function, "__module__", "") in ("fewbits", module.__name__)
}


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return (lambda a, b: function(b, a)) if reflected else lambda *operands: function(*operands)


def _on_booleans(function: Ufunc) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        recorder = operands[0].recorder
        if any(recorder.lift(x).kind.dtype != BOOL for x in operands):
            raise TypeError(f"{recorder.name}: &, |, ^ and ~ take only booleans. Compare first.")
        return function(*operands)

    return apply


def _counterpart(stand_in: Traced, name: str) -> Callable[..., Any]:
    # NumPy's norm of a matrix is not that of its values as one vector, so it is refused.
    name = {"amax": "max", "amin": "min", "norm": "linalg.norm"}.get(name, name)
    if name not in _FUNCTIONS:
        raise TypeError(f"{stand_in.recorder.name}: NumPy's {name} has no counterpart in fewbits.")
    return _FUNCTIONS[name]


class FusedValue(Traced):
    """An array or a number inside a fused function. It has a shape and a dtype, but no elements."""

    __hash__ = None  # type: ignore[assignment]
    __add__ = __radd__ = _operator(ufuncs.add)
    __mul__ = __rmul__ = _operator(ufuncs.multiply)
    __sub__, __rsub__ = _operator(ufuncs.subtract), _operator(ufuncs.subtract, True)
    __truediv__, __rtruediv__ = _operator(ufuncs.divide), _operator(ufuncs.divide, True)
    __floordiv__ = _operator(ufuncs.floor_divide)
    __rfloordiv__ = _operator(ufuncs.floor_divide, True)
    __mod__, __rmod__ = _operator(ufuncs.remainder), _operator(ufuncs.remainder, True)
    __divmod__, __rdivmod__ = _operator(ufuncs.divmod), _operator(ufuncs.divmod, True)
    __rpow__ = _operator(ufuncs.power, True)
    __neg__, __pos__, __abs__ = map(_operator, (ufuncs.negative, ufuncs.positive, ufuncs.absolute))
    __lt__, __le__ = _operator(ufuncs.less), _operator(ufuncs.less_equal)
    __gt__, __ge__ = _operator(ufuncs.greater), _operator(ufuncs.greater_equal)
    __eq__, __ne__ = _operator(ufuncs.equal), _operator(ufuncs.not_equal)
    __and__ = __rand__ = _on_booleans(ufuncs.logical_and)
    __or__ = __ror__ = _on_booleans(ufuncs.logical_or)
    __xor__ = __rxor__ = _on_booleans(ufuncs.logical_xor)
    __invert__ = _on_booleans(ufuncs.logical_not)
    clip, cumsum = ufuncs.clip, reductions.cumsum
    argmin, argmax = reductions.argmin, reductions.argmax
    sum, prod, mean = reductions.sum, reductions.prod, reductions.mean
    var, std = reductions.var, reductions.std
    min, max, any, all = reductions.min, reductions.max, reductions.any, reductions.all

    def __pow__(self, power: Any) -> Any:
        if type(power) is int and power in (2, 3):  # far faster than pow, and accurate enough
            return ufuncs.square(self) if power == 2 else ufuncs.square(self) * self
        return ufuncs.power(self, power)

    def astype(self, dtype: object) -> Any:
        """Convert as `cast` does, except that an integer type drops the fraction, as in NumPy."""
        is_float = isinstance(resolve(self.recorder.name, dtype), Format)
        return cast(self, dtype, rounding="nearest" if is_float else "toward_zero")

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.kind.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<traced {self.kind.dtype} of shape {self.shape}>"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _counterpart(self, name)(*arguments, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.clip:  # NumPy has two names for each bound
            options = {key.removeprefix("a_"): value for key, value in options.items()}
        return _counterpart(self, function.__name__)(*arguments, **options)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self.recorder.name}: a fused function cannot branch on the value of an array or a "
            "number, as `if`, `and`, `or`, `max` and `min` do. Use fb.where(condition, a, b)."
        )

    def _has_no_elements(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{self.recorder.name}: a fused function cannot index an array, or take a number out "
            "of one. Slice before the call, and use fewbits' functions rather than math's."
        )

    __getitem__ = __setitem__ = __float__ = __int__ = __array__ = _has_no_elements


def _is_traced(x: object) -> bool:
    """Whether an argument becomes a stand-in. Booleans, text and tuples stay constants."""
    is_numeric = isinstance(x, Traced | int | float | list | np.generic | np.ndarray)
    return not isinstance(x, bool) and (is_numeric or library_of(x) != "numpy")


def _is_constant(x: object) -> bool:
    if isinstance(x, tuple):
        return all(map(_is_constant, x))
    is_array = isinstance(x, Quantized | Packed) or library_of(x) != "numpy"
    return isinstance(x, Hashable) and not is_array


def _called(*arguments: Any) -> Any:
    *stand_ins, reference, layout = arguments
    function, values = reference(), iter(stand_ins)
    pairs = [(key, constant[0] if constant else next(values)) for key, constant in layout]
    return function(*(x for key, x in pairs if key is None), **{key: x for key, x in pairs if key})


def _weakly_referable(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, wrapped if need be: plans hold it weakly, so as not to keep it alive."""
    try:
        weakref.ref(function)
    except TypeError:
        return functools.partial(function)
    return function


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make one kernel of a function of operators, fewbits' functions and NumPy's ufuncs.

    It makes one pass over memory, computes in float32 (float64 where a type promotes to that), and
    narrows each result once. It may return a tuple, `cast` along the way, and hold reductions if
    they are all over the same axes. Its gradient is derived from it, and is fused likewise.

    The function is traced once for each set of shapes and types, with stand-ins for the arrays and
    numbers that it is passed. So new numbers compile nothing, but it cannot branch on them. Its
    other arguments, such as booleans and tuples, and what it reads from outside, are fixed
    when it is traced. Functions that differ only in such numbers share one kernel, unless the
    number is a divisor or an exponent of integers, or a divisor that is a power of two.

    >>> @fuse
    ... def gated(x, y, gain):
    ...     z = fb.relu(x) * y * gain
    ...     return fb.cast(z, "e4m3fn"), abs(z).max()
    >>> [r.tolist() for r in gated(fb.cast([-1, 3], "bf16"), fb.cast([5, 7], "bf16"), 0.5)]
    [[0.0, 10.0], 10.5]
    """
    if not callable(function):
        raise TypeError(f"fuse: got {type(function).__name__}, but needs a function.")
    name = getattr(function, "__name__", "fuse")
    held = _weakly_referable(function)

    @functools.wraps(function)
    def fused(*arguments: Any, **named: Any) -> Any:
        items = [*((None, x) for x in arguments), *named.items()]
        traced = [x for _, x in items if _is_traced(x)]
        for _, x in items:
            if not (_is_traced(x) or _is_constant(x)):
                raise TypeError(
                    f"{name}: got {type(x).__name__}, but needs plain arrays, numbers and "
                    "hashable constants."
                )
        if not traced:
            raise TypeError(f"{name}: got no array or number, but a fused function needs one.")
        # The repr is part of the key, since 1 and 1.0 are equal but give different graphs.
        layout = tuple((key, () if _is_traced(x) else (x, repr(x))) for key, x in items)
        traceable = Traceable(name, _called, (weakref.ref(held), layout), FusedValue)
        # A constant could refer to the function, and would then keep its own plan for ever.
        return evaluate(traceable, traced, owner=held if len(traced) == len(items) else None)

    return stageable(fused)


def activation_graph(operation: str, function: Callable[..., Any], work: Format) -> Graph:
    """Trace a product's activation: an elementwise function of one value, from and to `work`."""
    traceable = Traceable(operation, function, stand_in=FusedValue)
    recorder, values, several = trace(traceable, [Spec(work, (), ())])
    if several or recorder.swept:
        raise ValueError(f"{operation}: the activation must be elementwise, and have one result.")
    return pruned(recorder.steps, [Output(values[0].held_in(work).number, work)])[0]
