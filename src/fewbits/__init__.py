"""Fast, exact kernels for arrays of few bits: narrow floats, integers and codebooks.

The names in `__all__` are the public API, with those that it leaves out for being Python's too:
`abs`, `all`, `any`, `divmod`, `max`, `min`, `pow` and `sum`. Every submodule is private but
`fewbits.torch`.
"""

from typing import TYPE_CHECKING

from fewbits import pickles as _pickles
from fewbits.arrays.quantized import Quantized
from fewbits.checkpoints.load import Checkpoint, load
from fewbits.checkpoints.save import save
from fewbits.errors import NoKernelError, PerformanceWarning
from fewbits.formats.codebooks import Codebook
from fewbits.formats.dtypes import Format
from fewbits.formats.layout import Layout
from fewbits.formats.schemes import Scheme
from fewbits.ops.attention import attention
from fewbits.ops.control import explain, get_num_threads, set_num_threads, use
from fewbits.ops.convert.blocked import Blocked, from_layout, to_layout
from fewbits.ops.convert.cast import cast, round_to
from fewbits.ops.convert.fake import fake_quantize
from fewbits.ops.convert.interop import to_numpy, to_torch
from fewbits.ops.convert.quantize import dequantize, quantize
from fewbits.ops.functions.fill import arange, full, ones, zeros
from fewbits.ops.functions.fuse import fuse
from fewbits.ops.matmul.pack import Packed, pack
from fewbits.ops.matmul.products import linear, matmul
from fewbits.ops.optimizers.steps import adamw_step, momentum_sgd_update, sgd_step
from fewbits.plan.dispatch import Explanation

# isort: off
# fmt: off
from fewbits.ops.functions.reductions import (
    all, any, argmax, argmin, cumsum, layer_norm, log_softmax, logsumexp, max, mean, min, nanargmax,
    nanargmin, nanmax, nanmean, nanmin, nanprod, nanstd, nansum, nanvar, norm, prod, rms_norm,
    softmax, std, sum, var,
)
from fewbits.ops.functions.ufuncs import (
    abs, absolute, add, angle, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, cbrt,
    ceil, clip, conj, conjugate, copysign, cos, cosh, deg2rad, degrees, divide, divmod, equal, erf,
    exp, exp2, expm1, fabs, fix, float_power, floor, floor_divide, fmax, fmin, fmod, frexp, gelu,
    gelu_tanh, greater, greater_equal, heaviside, hypot, i0, isfinite, isinf, isnan, ldexp, less,
    less_equal, log, log10, log1p, log2, logaddexp, logaddexp2, logical_and, logical_not,
    logical_or, logical_xor, maximum, minimum, mod, modf, multiply, nan_to_num, negative, nextafter,
    not_equal, positive, pow, power, rad2deg, radians, reciprocal, relu, remainder, rint, rsqrt,
    sigmoid, sign, signbit, silu, sin, sinc, sinh, spacing, sqrt, square, subtract, tan, tanh,
    true_divide, trunc, where,
)

__version__ = "0.1.0"
__all__ = [  # noqa: RUF022
    "Checkpoint", "Codebook", "Explanation", "Format", "NoKernelError", "Packed",
    "PerformanceWarning",
    "Quantized", "Scheme", "arange", "cast", "dequantize", "explain", "full", "fuse",
    "get_num_threads", "linear", "load", "matmul", "ones", "pack", "quantize", "round_to", "save",
    "set_num_threads", "to_numpy", "to_torch", "use", "zeros", "fake_quantize",
    "attention", "adamw_step", "momentum_sgd_update", "sgd_step",
    "Blocked", "Layout", "from_layout", "to_layout",
    # reductions
    "argmax", "argmin", "cumsum", "layer_norm", "log_softmax", "logsumexp", "mean", "nanargmax",
    "nanargmin", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum", "nanvar", "norm",
    "prod", "rms_norm", "softmax", "std", "var",
    # elementwise functions
    "absolute", "add", "angle", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2",
    "arctanh", "cbrt", "ceil", "clip", "conj", "conjugate", "copysign", "cos", "cosh", "deg2rad",
    "degrees", "divide", "equal", "erf", "exp", "exp2", "expm1", "fabs", "fix", "float_power",
    "floor", "floor_divide", "fmax", "fmin", "fmod", "frexp", "gelu", "gelu_tanh", "greater",
    "greater_equal", "heaviside", "hypot", "i0", "isfinite", "isinf", "isnan", "ldexp", "less",
    "less_equal", "log", "log10", "log1p", "log2", "logaddexp", "logaddexp2", "logical_and",
    "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "mod", "modf", "multiply",
    "nan_to_num", "negative", "nextafter", "not_equal", "positive", "power", "rad2deg", "radians",
    "reciprocal", "relu", "remainder", "rint", "rsqrt", "sigmoid", "sign", "signbit", "silu", "sin",
    "sinc", "sinh", "spacing", "sqrt", "square", "subtract", "tan", "tanh", "true_divide", "trunc",
    "where",
]
# fmt: on
if TYPE_CHECKING:  # at run time, `from fewbits import *` leaves Python's own alone
    __all__ += ["abs", "all", "any", "divmod", "max", "min", "pow", "sum"]

_pickles.publish(__name__, [*__all__, "abs", "all", "any", "divmod", "max", "min", "pow", "sum"])
