"""The example that ends the docstring of each elementwise function and each reduction.

An example takes two lines, and belongs to the first function that it names.
"""

_LINES = """\
>>> fb.add(fb.cast([1, 256], "bf16"), 0.5).tolist()
[1.5, 256.0]
>>> fb.subtract(fb.cast([1, 2], "e4m3fn"), 0.25).tolist()
[0.75, 1.75]
>>> fb.multiply(fb.cast([3, 5], "e4m3fn"), 7).tolist()
[20.0, 36.0]
>>> fb.divide(fb.cast([1, 6], "bf16"), 3).tolist()
[0.333984375, 2.0]
>>> fb.floor_divide(fb.cast([7, -7], "bf16"), 2).tolist()
[3.0, -4.0]
>>> fb.remainder(fb.cast([7, -7], "bf16"), 3).tolist()
[1.0, 2.0]
>>> fb.fmod(fb.cast([7, -7], "bf16"), 3).tolist()
[1.0, -1.0]
>>> fb.power(fb.cast([2, -3], "bf16"), 3).tolist()
[8.0, -27.0]
>>> fb.float_power(fb.cast([4, 9], "bf16"), 0.5).tolist()
[2.0, 3.0]
>>> fb.negative(fb.cast([1, -2], "e4m3fn")).tolist()
[-1.0, 2.0]
>>> fb.positive(fb.cast([1, -2], "e4m3fn")).tolist()
[1.0, -2.0]
>>> fb.absolute(fb.cast([-1.5, 2], "e4m3fn")).tolist()
[1.5, 2.0]
>>> fb.fabs(fb.cast([-0.5, 3], "e4m3fn")).tolist()
[0.5, 3.0]
>>> fb.sign(fb.cast([-3, 0, 2], "e4m3fn")).tolist()
[-1.0, 0.0, 1.0]
>>> fb.conjugate(fb.cast([1.5, -2], "bf16")).tolist()
[1.5, -2.0]
>>> fb.reciprocal(fb.cast([4, 3], "e4m3fn")).tolist()
[0.25, 0.34375]
>>> fb.square(fb.cast([3, 5], "e4m3fn")).tolist()
[9.0, 24.0]
>>> fb.sqrt(fb.cast([9, 2], "bf16")).tolist()
[3.0, 1.4140625]
>>> fb.rsqrt(fb.cast([4, 2], "bf16")).tolist()
[0.5, 0.70703125]
>>> fb.cbrt(fb.cast([27, -8], "bf16")).tolist()
[3.0, -2.0]
>>> fb.hypot(fb.cast([5, 9], "bf16"), 12).tolist()
[13.0, 15.0]
>>> fb.heaviside(fb.cast([-2, 0, 2], "bf16"), 0.5).tolist()
[0.0, 0.5, 1.0]
>>> fb.exp(fb.cast([0, 1], "bf16")).tolist()
[1.0, 2.71875]
>>> fb.exp2(fb.cast([3, -1], "bf16")).tolist()
[8.0, 0.5]
>>> fb.expm1(fb.cast([0, 1], "bf16")).tolist()
[0.0, 1.71875]
>>> fb.log(fb.cast([1, 10], "bf16")).tolist()
[0.0, 2.296875]
>>> fb.log2(fb.cast([8, 0.5], "bf16")).tolist()
[3.0, -1.0]
>>> fb.log10(fb.cast([100, 1], "bf16")).tolist()
[2.0, 0.0]
>>> fb.log1p(fb.cast([0, 1], "bf16")).tolist()
[0.0, 0.69140625]
>>> fb.logaddexp(fb.cast([0, 100], "bf16"), 0).tolist()
[0.69140625, 100.0]
>>> fb.logaddexp2(fb.cast([3, 100], "bf16"), 3).tolist()
[4.0, 100.0]
>>> fb.sinh(fb.cast([0, 1], "bf16")).tolist()
[0.0, 1.171875]
>>> fb.cosh(fb.cast([0, 1], "bf16")).tolist()
[1.0, 1.546875]
>>> fb.tanh(fb.cast([0, 1, 9], "bf16")).tolist()
[0.0, 0.76171875, 1.0]
>>> fb.arcsinh(fb.cast([0, 1], "bf16")).tolist()
[0.0, 0.8828125]
>>> fb.arccosh(fb.cast([1, 2], "bf16")).tolist()
[0.0, 1.3203125]
>>> fb.arctanh(fb.cast([0, 0.5], "bf16")).tolist()
[0.0, 0.55078125]
>>> fb.erf(fb.cast([0, 1], "bf16")).tolist()
[0.0, 0.84375]
>>> fb.i0(fb.cast([0, 1], "bf16")).tolist()
[1.0, 1.265625]
>>> fb.sin(fb.cast([0, 1], "bf16")).tolist()
[0.0, 0.83984375]
>>> fb.cos(fb.cast([0, 1], "bf16")).tolist()
[1.0, 0.5390625]
>>> fb.tan(fb.cast([0, 1], "bf16")).tolist()
[0.0, 1.5546875]
>>> fb.sinc(fb.cast([0, 0.5], "bf16")).tolist()
[1.0, 0.63671875]
>>> fb.arcsin(fb.cast([0, 1], "bf16")).tolist()
[0.0, 1.5703125]
>>> fb.arccos(fb.cast([1, -1], "bf16")).tolist()
[0.0, 3.140625]
>>> fb.arctan(fb.cast([0, 1], "bf16")).tolist()
[0.0, 0.78515625]
>>> fb.arctan2(fb.cast([0, 1], "bf16"), -1).tolist()
[3.140625, 2.359375]
>>> fb.angle(fb.cast([2, -2], "bf16")).tolist()
[0.0, 3.140625]
>>> fb.deg2rad(fb.cast([90, 180], "bf16")).tolist()
[1.5703125, 3.140625]
>>> fb.rad2deg(fb.cast([0, 1], "bf16")).tolist()
[0.0, 57.25]
>>> fb.relu(fb.cast([-1, 2], "e4m3fn")).tolist()
[0.0, 2.0]
>>> fb.sigmoid(fb.cast([0, 2], "bf16")).tolist()
[0.5, 0.87890625]
>>> fb.silu(fb.cast([-1, 2], "bf16")).tolist()
[-0.26953125, 1.7578125]
>>> fb.gelu(fb.cast([-3, 1], "bf16")).tolist()
[-0.004058837890625, 0.83984375]
>>> fb.gelu_tanh(fb.cast([-3, 1], "bf16")).tolist()
[-0.003631591796875, 0.83984375]
>>> fb.rint(fb.cast([0.5, 1.5, 2.5], "e4m3fn")).tolist()
[0.0, 2.0, 2.0]
>>> fb.floor(fb.cast([-1.5, 1.5], "e4m3fn")).tolist()
[-2.0, 1.0]
>>> fb.ceil(fb.cast([-1.5, 1.5], "e4m3fn")).tolist()
[-1.0, 2.0]
>>> fb.trunc(fb.cast([-1.5, 1.5], "e4m3fn")).tolist()
[-1.0, 1.0]
>>> fb.ldexp(fb.cast([1, 1.5], "bf16"), 3).tolist()
[8.0, 12.0]
>>> fb.copysign(fb.cast([1, -2], "bf16"), -1).tolist()
[-1.0, -2.0]
>>> fb.maximum(fb.cast([1, 5, np.nan], "bf16"), 2).tolist()
[2.0, 5.0, nan]
>>> fb.minimum(fb.cast([1, 5, np.nan], "bf16"), 2).tolist()
[1.0, 2.0, nan]
>>> fb.fmax(fb.cast([1, 5, np.nan], "bf16"), 2).tolist()
[2.0, 5.0, 2.0]
>>> fb.fmin(fb.cast([1, 5, np.nan], "bf16"), 2).tolist()
[1.0, 2.0, 2.0]
>>> fb.equal(fb.cast([1, 2, 3], "e4m3fn"), 2).tolist()
[False, True, False]
>>> fb.not_equal(fb.cast([1, 2, 3], "e4m3fn"), 2).tolist()
[True, False, True]
>>> fb.less(fb.cast([1, 2, 3], "e4m3fn"), 2).tolist()
[True, False, False]
>>> fb.less_equal(fb.cast([1, 2, 3], "e4m3fn"), 2).tolist()
[True, True, False]
>>> fb.greater(fb.cast([1, 2, 3], "e4m3fn"), 2).tolist()
[False, False, True]
>>> fb.greater_equal(fb.cast([1, 2, 3], "e4m3fn"), 2).tolist()
[False, True, True]
>>> fb.isnan(fb.cast([1, np.inf, np.nan], "bf16")).tolist()
[False, False, True]
>>> fb.isinf(fb.cast([1, np.inf, np.nan], "bf16")).tolist()
[False, True, False]
>>> fb.isfinite(fb.cast([1, np.inf, np.nan], "bf16")).tolist()
[True, False, False]
>>> fb.signbit(fb.cast([-1, -0.0, 0.0], "bf16")).tolist()
[True, True, False]
>>> fb.logical_and(fb.cast([0, 2], "bf16"), True).tolist()
[False, True]
>>> fb.logical_or(fb.cast([0, 2], "bf16"), False).tolist()
[False, True]
>>> fb.logical_xor(fb.cast([0, 2], "bf16"), True).tolist()
[True, False]
>>> fb.logical_not(fb.cast([0, 2], "bf16")).tolist()
[True, False]
>>> fb.where(np.array([True, False]), fb.cast([1, 2], "e4m3fn"), 0).tolist()
[1.0, 0.0]
>>> fb.nextafter(fb.cast([1, 16], "e4m3fn"), 100).tolist()
[1.125, 18.0]
>>> fb.spacing(fb.cast([1, 256], "bf16")).tolist()
[0.0078125, 2.0]
>>> [part.tolist() for part in fb.divmod(fb.cast([7, -7], "bf16"), 2)]
[[3.0, -4.0], [1.0, 1.0]]
>>> [part.tolist() for part in fb.modf(fb.cast([2.5, -1.25], "bf16"))]
[[0.5, -0.25], [2.0, -1.0]]
>>> [part.tolist() for part in fb.frexp(fb.cast([8, 3], "bf16"))]
[[0.5, 0.75], [4, 2]]
>>> fb.sum(fb.cast([[1, 2], [3, 4]], "e4m3fn"), axis=0).tolist()
[4.0, 6.0]
>>> fb.nansum(fb.cast([1, np.nan, 2], "bf16")).tolist()
3.0
>>> fb.prod(fb.cast([2, 3, 4], "e4m3fn")).tolist()
24.0
>>> fb.nanprod(fb.cast([2, np.nan, 4], "bf16")).tolist()
8.0
>>> fb.mean(fb.cast([[1, 2], [3, 4]], "e4m3fn"), axis=1).tolist()
[1.5, 3.5]
>>> fb.nanmean(fb.cast([1, np.nan, 2], "bf16")).tolist()
1.5
>>> fb.var(fb.cast([1, 2, 3, 4], "bf16")).tolist()
1.25
>>> fb.nanvar(fb.cast([1, np.nan, 3], "bf16"), ddof=1).tolist()
2.0
>>> fb.std(fb.cast([1, 3, 5], "bf16"), ddof=1).tolist()
2.0
>>> fb.nanstd(fb.cast([1, np.nan, 4], "bf16")).tolist()
1.5
>>> fb.max(fb.cast([[1, 4], [3, 2]], "e4m3fn"), axis=1).tolist()
[4.0, 3.0]
>>> fb.min(fb.cast([[1, 4], [3, 2]], "e4m3fn"), axis=1).tolist()
[1.0, 2.0]
>>> fb.nanmax(fb.cast([1, np.nan, 2], "bf16")).tolist()
2.0
>>> fb.nanmin(fb.cast([1, np.nan, 2], "bf16")).tolist()
1.0
>>> fb.argmax(fb.cast([1, 3, 3], "e4m3fn")).tolist()
1
>>> fb.argmin(fb.cast([2, 3, 1], "e4m3fn")).tolist()
2
>>> fb.nanargmax(fb.cast([1, np.nan, 2], "bf16")).tolist()
2
>>> fb.nanargmin(fb.cast([1, np.nan, 2], "bf16")).tolist()
0
>>> fb.any(fb.cast([[0, 0], [0, 2]], "e4m3fn"), axis=1).tolist()
[False, True]
>>> fb.all(fb.cast([[1, 2], [0, 2]], "e4m3fn"), axis=1).tolist()
[True, False]
>>> fb.logsumexp(fb.cast([100, 100], "bf16")).tolist()
100.5
""".splitlines()

EXAMPLES = {
    call.partition("fb.")[2].partition("(")[0]: f"\n{call}\n{result}\n"
    for call, result in zip(_LINES[::2], _LINES[1::2], strict=True)
}
