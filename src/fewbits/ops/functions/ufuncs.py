"""The elementwise functions. Each entry has a NumPy reference, a form in lanes and a derivative.

A derivative takes the result's gradient `g`, the result `y`, and the operands. At a tie or a kink
it gives what torch does.
"""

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
from fewbits.ops.functions.examples import EXAMPLES
from fewbits.ops.staging import stageable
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
        self.__doc__ += EXAMPLES.get(name, "")

    @stageable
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
    name: str,
    reference: Any,
    lower: _Function,
    precision: Precision = "exact",
    derivative: _Function | None = None,
) -> Primitive:
    """A `Primitive` whose form in lanes needs no `Isa`."""
    return Primitive(name, reference, lambda _, *operands: lower(*operands), precision, derivative)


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
    derivative: _Function | None,
    reference: Any = None,
    integers: bool = True,
    meaning: str = "",
) -> Ufunc:
    function = _plain(name, reference or getattr(np, name), lower, derivative=derivative)
    return _entry(name, arity, function, function if integers else None, meaning)


def _approximate(
    name: str,
    lower: _Function,
    precision: Precision,
    derivative: _Function | None,
    reference: Any = None,
    arity: int = 1,
    meaning: str = "",
) -> Ufunc:
    function = Primitive(name, reference or getattr(np, name), lower, precision, derivative)
    return _entry(name, arity, function, meaning=meaning)


def _division(name: str, lower: _Function, derivative: _Function | None) -> Ufunc:
    """A `Ufunc` for an exact quotient or remainder. Floats are divided in float64."""
    reference = getattr(np, name)
    floats = _plain(name, reference, lower, "double", derivative)
    return _entry(name, 2, floats, _plain(name, reference, lower))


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


# Derivatives use these before they are defined.
where: Ufunc
isnan: Ufunc
sigmoid: Ufunc
cos: Ufunc
cosh: Ufunc
ldexp: Ufunc


def _unchanged(g: Any, *_: Any) -> Any:
    return g


def _either(is_first: Any, g: Any) -> tuple[Any, Any]:
    return where(is_first, g, 0), where(is_first, 0, g)


def _shared_at_ties(g: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The gradients of the larger of `a` and `b`."""
    share = where(a == b, g / 2, g)
    return where(a < b, 0, share), where(a > b, 0, share)


def _of_absolute(g: Any, _: Any, x: Any) -> Any:
    return g * sign(x)


add = _exact("add", 2, operator.add, lambda g, *_: (g, g))
subtract = _exact("subtract", 2, operator.sub, lambda g, *_: (g, -g))
multiply = _exact("multiply", 2, operator.mul, lambda g, _, a, b: (g * b, g * a))
divide = true_divide = _exact(
    "divide", 2, operator.truediv, lambda g, y, _, b: (g / b, -g * (y / b)), integers=False
)
negative = _exact("negative", 1, operator.neg, lambda g, *_: -g)
positive = _exact("positive", 1, lambda x: x, _unchanged)
conjugate = conj = _exact("conjugate", 1, lambda x: x, _unchanged)
absolute = abs = _exact("absolute", 1, exact.magnitude, _of_absolute)
fabs = _exact("fabs", 1, exact.magnitude, _of_absolute, integers=False)
sign = _exact("sign", 1, exact.sign, None)
square = _exact("square", 1, lambda x: x * x, lambda g, _, x: g * 2 * x)
reciprocal = _exact("reciprocal", 1, lambda x: 1.0 / x, lambda g, y, _: -g * y * y, integers=False)
sqrt = _exact("sqrt", 1, lambda x: x.sqrt(), lambda g, y, _: g / (2 * y), integers=False)
rint = _exact("rint", 1, exact.rint, None, integers=False)
floor = _exact("floor", 1, exact.floor, None, lambda x: np.floor(x) if x.dtype.kind == "f" else x)
ceil = _exact("ceil", 1, exact.ceil, None, lambda x: np.ceil(x) if x.dtype.kind == "f" else x)
trunc = fix = _exact(
    "trunc", 1, exact.trunc, None, lambda x: np.trunc(x) if x.dtype.kind == "f" else x
)
copysign = _exact(
    "copysign", 2, exact.copy_sign, lambda g, y, a, _: (g * sign(a) * sign(y), None), integers=False
)
heaviside = _exact(
    "heaviside", 2, exact.heaviside, lambda g, _, a, b: (None, where(a == 0, g, 0)), integers=False
)
maximum = _exact("maximum", 2, exact.larger, lambda g, _, a, b: _shared_at_ties(g, a, b))
minimum = _exact("minimum", 2, exact.smaller, lambda g, _, a, b: _shared_at_ties(g, b, a))
fmax = _exact(
    "fmax",
    2,
    lambda a, b: lanes.select(a.ne(a), b, lanes.maximum(a, b)),
    lambda g, _, a, b: _either((a >= b) | isnan(b), g),
)
fmin = _exact(
    "fmin",
    2,
    lambda a, b: lanes.select(a.ne(a), b, lanes.minimum(a, b)),
    lambda g, _, a, b: _either((a <= b) | isnan(b), g),
)
relu = _exact(
    "relu",
    1,
    lambda x: lanes.maximum(x, 0),
    lambda g, _, x: where(x <= 0, 0, g),
    lambda x: np.where(x < 0, 0, x),
    meaning="max(x, 0)",
)
floor_divide = _division("floor_divide", exact.floor_divide, None)
remainder = mod = _division("remainder", exact.remainder, lambda g, _, a, b: (g, -g * (a // b)))
fmod = _division("fmod", exact.fmod, lambda g, y, a, b: (g, -g * rint((a - y) / b)))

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

_LN2, _DEGREE = math.log(2), math.pi / 180


def _of_sinc(g: Any, y: Any, x: Any) -> Any:
    """Near zero the closed form cancels, so there it is the series."""
    t = square(math.pi * x)
    series = 0
    for k in range(9, 0, -1):
        series = series * t + (-1) ** k * 2 * k * math.pi**2 / math.factorial(2 * k + 1)
    return g * where(t < 1, x * series, (cos(math.pi * (x % 2)) - y) / x)


def _of_arctan2(g: Any, _: Any, a: Any, b: Any) -> tuple[Any, Any]:
    size = where((a == 0) & (b == 0), 1, hypot(a, b))
    return g * (b / size / size), -g * (a / size / size)


def _of_gelu(g: Any, y: Any, x: Any) -> Any:
    density = exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return g * (0.5 + 0.5 * erf(x * math.sqrt(0.5)) + x * density)


def _of_gelu_tanh(g: Any, _: Any, x: Any) -> Any:
    near, gain = clip(x, -30, 30), math.sqrt(8 / math.pi)
    u = gain * near * (1 + 0.044715 * near * near)
    return g * sigmoid(u) * (1 + sigmoid(-u) * gain * near * (1 + 0.134145 * near * near))


def _of_power(g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    is_flat = (a == 0) & (b >= 0)
    return where(b == 0, 0, g * b * power(a, b - 1)), g * where(is_flat, 0, y * log(a))


exp = _approximate("exp", exponentials.exp, "single", lambda g, y, _: g * y)
exp2 = _approximate("exp2", exponentials.exp2, "single", lambda g, y, _: g * y * _LN2)
expm1 = _approximate("expm1", exponentials.expm1, "double", lambda g, _, x: g * exp(x))
log = _approximate("log", exponentials.log, "single", lambda g, _, x: g / x)
log2 = _approximate("log2", exponentials.log2, "single", lambda g, _, x: g / (x * _LN2))
log10 = _approximate(
    "log10",
    lambda isa, x: exponentials.log(isa, x) / math.log(10),
    "double",
    lambda g, _, x: g / (x * math.log(10)),
)
log1p = _approximate("log1p", exponentials.log1p, "single", lambda g, _, x: g / (x + 1))
logaddexp = _approximate(
    "logaddexp",
    exponentials.log_add_exp,
    "double",
    lambda g, _, a, b: (g * sigmoid(a - b), g * sigmoid(b - a)),
    arity=2,
)
logaddexp2 = _approximate(
    "logaddexp2",
    partial(exponentials.log_add_exp, unit=_LN2),
    "double",
    lambda g, _, a, b: (g / (1 + exp2(b - a)), g / (1 + exp2(a - b))),
    arity=2,
)
cbrt = _approximate("cbrt", exponentials.cbrt, "double", lambda g, y, _: g / (3 * y * y))
hypot = _approximate(
    "hypot", exponentials.hypot, "double", lambda g, y, a, b: (g * (a / y), g * (b / y)), arity=2
)
rsqrt = _approximate(
    "rsqrt",
    lambda _, x: 1.0 / x.sqrt(),
    "single",
    lambda g, y, _: -0.5 * g * y**3,
    lambda x: 1 / np.sqrt(x),
    meaning="1 / sqrt(x)",
)
sinh = _approximate("sinh", exponentials.sinh, "double", lambda g, _, x: g * cosh(x))
cosh = _approximate("cosh", exponentials.cosh, "double", lambda g, _, x: g * sinh(x))
tanh = _approximate("tanh", exponentials.tanh, "single", lambda g, y, _: g * (1 - y * y))
arcsinh = _approximate("arcsinh", exponentials.arcsinh, "double", lambda g, _, x: g / hypot(x, 1))
arccosh = _approximate(
    "arccosh", exponentials.arccosh, "double", lambda g, _, x: g / sqrt((x - 1) * (x + 1))
)
arctanh = _approximate(
    "arctanh", exponentials.arctanh, "double", lambda g, _, x: g / ((1 - x) * (1 + x))
)
_i1 = _approximate("i1", partial(exponentials.bessel, order=1), "double", None, own.i1)
i0 = _approximate("i0", exponentials.bessel, "double", lambda g, _, x: g * _i1(x), own.i0)
sin = _approximate("sin", trigonometry.sin, "double", lambda g, _, x: g * cos(x))
cos = _approximate("cos", trigonometry.cos, "double", lambda g, _, x: -g * sin(x))
tan = _approximate("tan", trigonometry.tan, "double", lambda g, y, _: g * (1 + y * y))
sinc = _approximate("sinc", trigonometry.sinc, "double", _of_sinc, own.sinc)
arcsin = _approximate(
    "arcsin", trigonometry.arcsin, "double", lambda g, _, x: g / sqrt((1 - x) * (1 + x))
)
arccos = _approximate(
    "arccos", trigonometry.arccos, "double", lambda g, _, x: -g / sqrt((1 - x) * (1 + x))
)
arctan = _approximate(
    "arctan",
    lambda isa, x: trigonometry.arctan2(isa, x, x.constant(1)),
    "double",
    lambda g, _, x: g / (1 + x * x),
)
arctan2 = _approximate("arctan2", trigonometry.arctan2, "double", _of_arctan2, arity=2)
angle = _approximate(
    "angle", lambda isa, x: trigonometry.arctan2(isa, x.constant(0), x), "double", None
)
deg2rad = radians = _approximate(
    "deg2rad", lambda _, x: x * _DEGREE, "single", lambda g, *_: g * _DEGREE
)
rad2deg = degrees = _approximate(
    "rad2deg", lambda _, x: x * (180 / math.pi), "single", lambda g, *_: g / _DEGREE
)
erf = _approximate(
    "erf",
    activations.erf,
    "single",
    lambda g, _, x: g * exp(-x * x) * (2 / math.sqrt(math.pi)),
    own.erf,
    meaning="the error function",
)
sigmoid = _approximate(
    "sigmoid",
    activations.sigmoid,
    "single",
    lambda g, y, x: g * y * sigmoid(-x),
    own.sigmoid,
    meaning="1 / (1 + exp(-x))",
)
silu = _approximate(
    "silu",
    activations.silu,
    "single",
    lambda g, y, x: g * (sigmoid(x) + y * sigmoid(-x)),
    own.silu,
    meaning="x * sigmoid(x)",
)
gelu = _approximate(
    "gelu", activations.gelu, "single", _of_gelu, own.gelu, meaning="x * (1 + erf(x / sqrt(2))) / 2"
)
gelu_tanh = _approximate(
    "gelu_tanh",
    activations.gelu_tanh,
    "single",
    _of_gelu_tanh,
    own.gelu_tanh,
    meaning="gelu's tanh approximation",
)
power = pow = _entry(
    "power",
    2,
    Primitive("power", np.power, exponentials.power, "double", _of_power),
    _plain("power", own.integer_power, exact.integer_power),
)

# The functions below have their own rules for types, or are built from other functions.

_WHERE = _plain(
    "where", np.where, lanes.select, derivative=lambda g, _, c, *__: (None, *_either(c, g))
)
_FRACTION = _plain("modf", lambda x: np.modf(x)[0], exact.fraction, derivative=_unchanged)
_EXPONENT = _plain("frexp", lambda x: np.frexp(x)[1], exact.exponent, "double")
_LDEXP = _plain(
    "ldexp",
    lambda x, n: np.ldexp(x, n.clip(-5000, 5000)),
    exact.ldexp,
    "double",
    lambda g, y, x, n: (ldexp(g, n), None),
)
_NEXT = _plain(
    "nextafter",
    np.nextafter,
    exact.next_after,
    derivative=lambda g, _, a, b: (where(a == b, 0, g), None),
)
# A value that lies on a bound of `clip` keeps its whole gradient, which `maximum` would share.
_at_least = _exact("maximum", 2, exact.larger, lambda g, _, x, low: _either(x >= low, g))
_at_most = _exact("minimum", 2, exact.smaller, lambda g, _, x, high: _either(x <= high, g))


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
    return _at_most(_at_least(x.typed(kind.dtype), low), high).typed(kind.dtype)  # type: ignore[no-any-return]


@stageable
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
    trace = (positive, _at_most if min is None else _at_least, _clip)[len(bounds)]
    return evaluate(Traceable("clip", trace), (x, *bounds), out, dtype)


def _nan_to_num(x: Traced, nan: Traced, *given: Any) -> Traced:
    *numbers, has_high, has_low = given
    if not isinstance(fmt := x.kind.dtype, Format):
        return x
    high = numbers.pop(0) if has_high else fmt.max
    low = numbers.pop(0) if has_low else (-fmt.max if fmt.signed else -0.0)
    result: Traced = where(isnan(x), nan, where(isinf(x), where(less(x, 0), low, high), x))
    return result.typed(fmt)


@stageable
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
