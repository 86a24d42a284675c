"""The elementwise functions. Each entry gives a name, a NumPy reference and a form in lanes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from fewbits.arrays.buffers import Array
from fewbits.backends.reference import functions as own
from fewbits.backends.shared import activations, exact, exponentials, trigonometry
from fewbits.backends.shared import values as lanes
from fewbits.formats.dtypes import BOOL, FLOAT64, DType, Format, Integer
from fewbits.formats.promotion import INT32, INT64, promote
from fewbits.formats.rounding import for_store
from fewbits.ops.tracing.evaluate import asked_type, evaluate
from fewbits.ops.tracing.graphs import Traceable
from fewbits.ops.tracing.recorder import Kind, Recorder, Traced
from fewbits.plan.graph import Precision, Primitive, work_of

_Function: TypeAlias = Callable[..., Any]
_DOC = """`{name}({parameters}, *, out=None, dtype=None)`: {meaning}, elementwise.

Arrays of any type and numbers broadcast and promote. The arithmetic is float32, or float64 if the
promoted type is, and is narrowed once: to `dtype`, else that of `out`, else the promoted type.
"""


class Ufunc:
    """An elementwise function. `trace` records it, given stand-ins for its arguments.

    With `widens`, `trace` also gets the result type that the caller asked for, or None.
    """

    def __init__(
        self, name: str, arity: int, trace: _Function, meaning: str = "", widens: bool = False
    ) -> None:
        self.__name__, self.__module__ = name, "fewbits"
        self._arity, self._widens = arity, widens
        self._traceable = Traceable(name, trace, (None,) if widens else ())
        meaning = meaning or f"NumPy's {name}"
        self.__doc__ = _DOC.format(name=name, parameters=", ".join("xyz"[:arity]), meaning=meaning)

    def __call__(self, *arguments: Array, out: Any = None, dtype: object = None) -> Any:
        if len(arguments) != self._arity:
            raise TypeError(
                f"{self.__name__}: got {len(arguments)} arguments, but takes {self._arity}. "
                "Pass out= and dtype= by name."
            )
        traceable = self._traceable
        if self._widens and (asked := asked_type(self.__name__, dtype, out)):
            traceable = traceable._replace(options=(asked,))
        return evaluate(traceable, arguments, out, dtype)

    def __repr__(self) -> str:
        return f"<fewbits.{self.__name__}>"

    def __reduce__(self) -> str:
        return self.__name__


def _plain(
    name: str, reference: Any, lower: _Function, precision: Precision = "exact"
) -> Primitive:
    """A `Primitive` whose form in lanes needs no `Isa`."""
    return Primitive(name, reference, lambda _, *operands: lower(*operands), precision)


def _entry(
    name: str, arity: int, floats: Primitive, integers: Primitive | None = None, meaning: str = ""
) -> Ufunc:
    """A `Ufunc` with a primitive for `floats`. Integers have their own, or become floats."""

    def trace(*given: Any) -> Traced:
        *arguments, asked = given
        recorder: Recorder = arguments[0].recorder
        arguments = [_widened(x, asked) for x in arguments] if integers else arguments
        # As in Python, where 2 ** -3 is a float.
        is_power_of_numbers = name == "power" and all(x.kind.weak for x in arguments)
        kind, operands = recorder.unified(arguments, floats=not integers or is_power_of_numbers)
        if kind.dtype == BOOL and name in ("subtract", "negative"):
            raise TypeError(
                f"{name}: got only booleans. Use logical_xor or logical_not, or cast them."
            )
        is_whole = isinstance(kind.dtype, Integer)
        return recorder.apply(integers if integers and is_whole else floats, kind, operands)

    return Ufunc(name, arity, trace, meaning, widens=True)


def _widened(x: Traced, asked: DType | None) -> Traced:
    """Widen integers to the type `asked` for, so that they do not wrap where it has room."""
    if asked is None or x.kind.weak or isinstance(x.kind.dtype, Format):
        return x
    dtype = promote(x.kind.dtype, asked)
    return x.held_in(work_of(dtype)).typed(dtype)


def _exact(
    name: str,
    arity: int,
    lower: _Function,
    reference: Any = None,
    integers: bool = True,
    meaning: str = "",
) -> Ufunc:
    function = _plain(name, reference or getattr(np, name), lower)
    return _entry(name, arity, function, function if integers else None, meaning)


def _approximate(
    name: str,
    lower: _Function,
    precision: Precision,
    reference: Any = None,
    arity: int = 1,
    meaning: str = "",
) -> Ufunc:
    function = Primitive(name, reference or getattr(np, name), lower, precision)
    return _entry(name, arity, function, meaning=meaning)


def _division(name: str, lower: _Function) -> Ufunc:
    """A `Ufunc` for an exact quotient or remainder. Floats are divided in float64."""
    reference = getattr(np, name)
    return _entry(name, 2, _plain(name, reference, lower, "double"), _plain(name, reference, lower))


def _predicate(name: str, arity: int, lower: _Function) -> Ufunc:
    function = _plain(name, getattr(np, name), lower)

    def trace(*arguments: Traced) -> Traced:
        _, operands = arguments[0].recorder.unified(arguments, floats=False, compares=True)
        return arguments[0].recorder.apply(function, Kind(BOOL), operands, BOOL)

    return Ufunc(name, arity, trace)


def _logical(name: str, arity: int, lower: _Function) -> Ufunc:
    function = _plain(name, getattr(np, name), lower)

    def trace(*arguments: Traced) -> Traced:
        flags = [x.held_in(BOOL) for x in arguments]
        return arguments[0].recorder.apply(function, Kind(BOOL), flags)

    return Ufunc(name, arity, trace)


add = _exact("add", 2, operator.add)
subtract = _exact("subtract", 2, operator.sub)
multiply = _exact("multiply", 2, operator.mul)
divide = true_divide = _exact("divide", 2, operator.truediv, integers=False)
negative = _exact("negative", 1, operator.neg)
positive = _exact("positive", 1, lambda x: x)
conjugate = conj = _exact("conjugate", 1, lambda x: x)
absolute = abs = _exact("absolute", 1, exact.magnitude)
fabs = _exact("fabs", 1, exact.magnitude, integers=False)
sign = _exact("sign", 1, exact.sign)
square = _exact("square", 1, lambda x: x * x)
reciprocal = _exact("reciprocal", 1, lambda x: 1.0 / x, integers=False)
sqrt = _exact("sqrt", 1, lambda x: x.sqrt(), integers=False)
rint = _exact("rint", 1, exact.rint, integers=False)
floor = _exact("floor", 1, exact.floor, lambda x: np.floor(x) if x.dtype.kind == "f" else x)
ceil = _exact("ceil", 1, exact.ceil, lambda x: np.ceil(x) if x.dtype.kind == "f" else x)
trunc = fix = _exact("trunc", 1, exact.trunc, lambda x: np.trunc(x) if x.dtype.kind == "f" else x)
copysign = _exact("copysign", 2, exact.copy_sign, integers=False)
heaviside = _exact("heaviside", 2, exact.heaviside, integers=False)
maximum = _exact("maximum", 2, exact.larger)
minimum = _exact("minimum", 2, exact.smaller)
fmax = _exact("fmax", 2, lambda a, b: lanes.select(a.ne(a), b, lanes.maximum(a, b)))
fmin = _exact("fmin", 2, lambda a, b: lanes.select(a.ne(a), b, lanes.minimum(a, b)))
relu = _exact(
    "relu", 1, lambda x: lanes.maximum(x, 0), lambda x: np.where(x < 0, 0, x), meaning="max(x, 0)"
)
floor_divide = _division("floor_divide", exact.floor_divide)
remainder = mod = _division("remainder", exact.remainder)
fmod = _division("fmod", exact.fmod)

equal = _predicate("equal", 2, lambda a, b: a.eq(b))
not_equal = _predicate("not_equal", 2, lambda a, b: a.ne(b))
less = _predicate("less", 2, operator.lt)
less_equal = _predicate("less_equal", 2, operator.le)
greater = _predicate("greater", 2, operator.gt)
greater_equal = _predicate("greater_equal", 2, operator.ge)
isnan = _predicate("isnan", 1, exact.is_nan)
isinf = _predicate("isinf", 1, exact.is_infinite)
isfinite = _predicate("isfinite", 1, exact.is_finite)
signbit = _predicate("signbit", 1, exact.sign_bit)
logical_and = _logical("logical_and", 2, operator.and_)
logical_or = _logical("logical_or", 2, operator.or_)
logical_xor = _logical("logical_xor", 2, operator.xor)
logical_not = _logical("logical_not", 1, operator.invert)

exp = _approximate("exp", exponentials.exp, "single")
exp2 = _approximate("exp2", exponentials.exp2, "single")
expm1 = _approximate("expm1", exponentials.expm1, "double")
log = _approximate("log", exponentials.log, "single")
log2 = _approximate("log2", exponentials.log2, "single")
log10 = _approximate("log10", lambda isa, x: exponentials.log(isa, x) / math.log(10), "double")
log1p = _approximate("log1p", exponentials.log1p, "single")
logaddexp = _approximate("logaddexp", exponentials.log_add_exp, "double", arity=2)
logaddexp2 = _approximate(
    "logaddexp2", partial(exponentials.log_add_exp, unit=math.log(2)), "double", arity=2
)
cbrt = _approximate("cbrt", exponentials.cbrt, "double")
hypot = _approximate("hypot", exponentials.hypot, "double", arity=2)
rsqrt = _approximate(
    "rsqrt", lambda _, x: 1.0 / x.sqrt(), "single", lambda x: 1 / np.sqrt(x), meaning="1 / sqrt(x)"
)
sinh = _approximate("sinh", exponentials.sinh, "double")
cosh = _approximate("cosh", exponentials.cosh, "double")
tanh = _approximate("tanh", exponentials.tanh, "single")
arcsinh = _approximate("arcsinh", exponentials.arcsinh, "double")
arccosh = _approximate("arccosh", exponentials.arccosh, "double")
arctanh = _approximate("arctanh", exponentials.arctanh, "double")
i0 = _approximate("i0", exponentials.i0, "double", own.i0)
sin = _approximate("sin", trigonometry.sin, "double")
cos = _approximate("cos", trigonometry.cos, "double")
tan = _approximate("tan", trigonometry.tan, "double")
sinc = _approximate("sinc", trigonometry.sinc, "double", own.sinc)
arcsin = _approximate("arcsin", trigonometry.arcsin, "double")
arccos = _approximate("arccos", trigonometry.arccos, "double")
arctan = _approximate(
    "arctan", lambda isa, x: trigonometry.arctan2(isa, x, x.constant(1)), "double"
)
arctan2 = _approximate("arctan2", trigonometry.arctan2, "double", arity=2)
angle = _approximate("angle", lambda isa, x: trigonometry.arctan2(isa, x.constant(0), x), "double")
deg2rad = radians = _approximate("deg2rad", lambda _, x: x * (math.pi / 180), "single")
rad2deg = degrees = _approximate("rad2deg", lambda _, x: x * (180 / math.pi), "single")
erf = _approximate("erf", activations.erf, "single", own.erf, meaning="the error function")
sigmoid = _approximate(
    "sigmoid", activations.sigmoid, "single", own.sigmoid, meaning="1 / (1 + exp(-x))"
)
silu = _approximate("silu", activations.silu, "single", own.silu, meaning="x * sigmoid(x)")
gelu = _approximate(
    "gelu", activations.gelu, "single", own.gelu, meaning="x * (1 + erf(x / sqrt(2))) / 2"
)
gelu_tanh = _approximate(
    "gelu_tanh", activations.gelu_tanh, "single", own.gelu_tanh, meaning="gelu's tanh approximation"
)
power = pow = _entry(
    "power",
    2,
    Primitive("power", np.power, exponentials.power, "double"),
    _plain("power", own.integer_power, exact.integer_power),
)

# The functions below have their own rules for types, or are built from other functions.

_WHERE = _plain("where", np.where, lanes.select)
_FRACTION = _plain("modf", lambda x: np.modf(x)[0], exact.fraction)
_EXPONENT = _plain("frexp", lambda x: np.frexp(x)[1], exact.exponent, "double")
_LDEXP = _plain("ldexp", lambda x, n: np.ldexp(x, n.clip(-5000, 5000)), exact.ldexp, "double")
_NEXT = _plain("nextafter", np.nextafter, exact.next_after)


def _floated(*arguments: Traced) -> list[Traced]:
    kind, operands = arguments[0].recorder.unified(arguments, floats=True)
    return [x.typed(kind.dtype) for x in operands]


def _where(condition: Traced, yes: Traced, no: Traced) -> Traced:
    kind, operands = yes.recorder.unified([yes, no], floats=False)
    return yes.recorder.apply(_WHERE, kind, [condition.held_in(BOOL), *operands])


def _ldexp(x: Traced, n: Traced) -> Traced:
    if isinstance(n.kind.dtype, Format):
        raise TypeError(f"ldexp: the exponent is {n.kind.dtype}, but must be an integer.")
    (x,) = _floated(x)
    return x.recorder.apply(_LDEXP, x.kind, [x, n.held_in(INT64)], x.work)


def _frexp(x: Traced) -> tuple[Traced, Traced]:
    (x,) = _floated(x)
    exponent = x.recorder.apply(_EXPONENT, Kind(INT32), [x], INT32)
    return ldexp(x, negative(exponent)), exponent


def _modf(x: Traced) -> tuple[Traced, Traced]:
    (x,) = _floated(x)
    return x.recorder.apply(_FRACTION, x.kind, [x]), trunc(x)


def _nextafter(x: Traced, toward: Traced) -> Traced:
    """nextafter in a narrow format: step in float32 or float64, then round on the same way."""
    x, toward = _floated(x, toward)
    recorder, fmt = x.recorder, x.kind.dtype
    near = recorder.apply(_NEXT, x.kind, [x, toward])
    up, down = (recorder.round(near, fmt, for_store(fmt, mode)) for mode in ("up", "down"))
    return _where(less(x, toward), up, down)


def _spacing(x: Traced) -> Traced:
    (x,) = _floated(x)
    outward = where(less(x, 0), -math.inf, math.inf)
    difference: Traced = subtract(nextafter(x, outward), x)
    return difference


where = Ufunc("where", 3, _where, "y where x is true, and z elsewhere")
ldexp = Ufunc("ldexp", 2, _ldexp)
frexp = Ufunc("frexp", 1, _frexp)
modf = Ufunc("modf", 1, _modf)
nextafter = Ufunc("nextafter", 2, _nextafter)
spacing = Ufunc("spacing", 1, _spacing)
divmod = Ufunc("divmod", 2, lambda a, b: (floor_divide(a, b), remainder(a, b)))
float_power = Ufunc("float_power", 2, lambda a, b: power(a.typed(FLOAT64).held_in(FLOAT64), b))


def _clip(x: Traced, low: Traced, high: Traced) -> Traced:
    kind, (x, low, high) = x.recorder.unified([x, low, high], floats=False)
    return minimum(maximum(x.typed(kind.dtype), low), high).typed(kind.dtype)  # type: ignore[no-any-return]


def clip(
    x: Array,
    min: Array | None = None,
    max: Array | None = None,
    *,
    out: Array | None = None,
    dtype: object = None,
) -> Array:
    """`x` kept between `min` and `max`, each an array, a number or None. NaN stays NaN.

    >>> clip(fb.cast([-3.0, 0.5, 9.0], "e4m3fn"), 0, 6).tolist()
    [0.0, 0.5, 6.0]
    """
    bounds = [bound for bound in (min, max) if bound is not None]
    trace = (positive, minimum if min is None else maximum, _clip)[len(bounds)]
    return evaluate(Traceable("clip", trace), (x, *bounds), out, dtype)


def _nan_to_num(x: Traced, nan: Traced, *given: Any) -> Traced:
    *numbers, has_high, has_low = given
    if not isinstance(fmt := x.kind.dtype, Format):
        return x
    high = numbers.pop(0) if has_high else fmt.max
    low = numbers.pop(0) if has_low else (-fmt.max if fmt.signed else -0.0)
    result: Traced = where(isnan(x), nan, where(isinf(x), where(less(x, 0), low, high), x))
    return result.typed(fmt)


def nan_to_num(
    x: Array,
    *,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    out: Array | None = None,
    dtype: object = None,
) -> Array:
    """`x` with numbers in place of NaN and the infinities: by default 0, and the format's limits.

    >>> nan_to_num(np.array([np.nan, -np.inf], np.float16)).tolist()
    [0.0, -65504.0]
    """
    traceable = Traceable("nan_to_num", _nan_to_num, (posinf is not None, neginf is not None))
    return evaluate(
        traceable, (x, nan, *(n for n in (posinf, neginf) if n is not None)), out, dtype
    )
