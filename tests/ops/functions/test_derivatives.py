"""The gradients of elementwise functions, reductions and fused functions, beside torch's."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import fewbits as fb
from fewbits.ops.functions.ufuncs import Ufunc

EDGES = [-30, -2, -1, -0.5, -1e-3, 0, 1e-3, 0.25, 0.5, 1, 1.5, 3, 30]
RENAMED = {
    "power": torch.pow,
    "rint": torch.round,
    "fabs": torch.abs,
    "conjugate": torch.conj,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "floor_divide": partial(torch.div, rounding_mode="floor"),
    "heaviside": lambda a, b: torch.where(a == 0, b, (a > 0) + 0 * a),
    "modf": torch.frac,
    "frexp": lambda x: torch.frexp(x)[0],
    "divmod": torch.remainder,
    "spacing": lambda x: 0 * x,
}
BOOLEAN = ("is", "less", "greater", "equal", "not_", "logical", "signbit")
FUNCTIONS = {
    x.__name__: x
    for x in vars(fb).values()
    if isinstance(x, Ufunc) and not x.__name__.startswith((*BOOLEAN, "where", "ldexp"))
}


def check(ours, theirs, *inputs, tolerance=2e-5):
    """Where torch's gradient is not finite, neither may ours be."""
    torch.manual_seed(0)
    leaves, doubles = (
        [x.detach().to(t or x.dtype).requires_grad_() for x in inputs]
        for t in (None, torch.float64)
    )
    got, wanted = (y if isinstance(y, tuple) else (y,) for y in (ours(*leaves), theirs(*doubles)))
    upstreams = [(torch.rand(y.shape) + 0.5).to(y.dtype) for y in got]
    found = torch.autograd.grad(got, leaves, upstreams, materialize_grads=True)
    exact = torch.autograd.grad(
        wanted, doubles, [g.double() for g in upstreams], materialize_grads=True
    )
    for x, own, right in zip(inputs, found, exact, strict=True):
        assert (own.dtype, own.shape) == (x.dtype, x.shape)
        is_finite = right.to(x.dtype).isfinite()
        assert torch.equal(own.isfinite(), is_finite), (own, right)
        torch.testing.assert_close(
            own.double()[is_finite], right[is_finite], rtol=tolerance, atol=tolerance
        )


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_at_its_kinks_and_ties(name):
    function, edges = FUNCTIONS[name], torch.tensor(EDGES)
    if name == "nextafter":  # whose derivative an older torch lacks
        pytest.importorskip("torch", minversion="2.13")
    if name == "cbrt":  # which torch lacks, and which is infinitely steep at zero
        edges = edges[edges != 0]
    if name in ("remainder", "fmod", "divmod"):  # whose quotients float32 would round
        edges = edges[(edges.abs() > 0.1)]
    inputs = torch.meshgrid(edges, edges, indexing="ij") if function._arity == 2 else [edges]
    if name in ("power", "float_power"):
        inputs = [inputs[0], inputs[1].clamp(-3, 3)]
    pick = {"modf": 0, "frexp": 0, "divmod": 1}.get(name)
    ours = function if pick is None else lambda *x: function(*x)[pick]
    check(ours, RENAMED.get(name) or getattr(torch, name), *inputs)


def test_choices():
    x, low = torch.tensor(EDGES), torch.tensor([[-1.0], [0.5]])
    check(lambda x, low: fb.clip(x, low, 1.5), lambda x, low: x.clamp(low, low * 0 + 1.5), x, low)
    check(partial(fb.clip, max=1), partial(torch.clamp, max=1), x)
    check(lambda a, b: fb.where(a > 0, a, b), lambda a, b: torch.where(a > 0, a, b), x, low)
    check(fb.nan_to_num, torch.nan_to_num, torch.tensor([1, math.nan, -math.inf]))
    check(lambda x: fb.ldexp(x, 3), lambda x: x * 8, x)
    assert not fb.less(x.requires_grad_(), 0).requires_grad


def _nanvar(x, dim):
    deviations = torch.where(x.isnan(), 0, x - x.nanmean(dim, keepdim=True))
    return deviations.square().sum(dim) / (~x.isnan()).sum(dim)


REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "prod": lambda x, dim: x.movedim(dim, tuple(range(len(dim)))).flatten(0, len(dim) - 1).prod(0),
    "max": torch.amax,
    "min": torch.amin,
    "var": partial(torch.var, correction=0),
    "std": partial(torch.std, correction=0),
    "logsumexp": torch.logsumexp,
    "softmax": lambda x, dim: (x - x.logsumexp(dim, keepdim=True)).exp(),
    "log_softmax": lambda x, dim: x - x.logsumexp(dim, keepdim=True),
    "nansum": torch.nansum,
    "nanmean": torch.nanmean,
    "nanvar": _nanvar,
    "nanstd": lambda x, dim: _nanvar(x, dim).sqrt(),
    "nanmax": lambda x, dim: torch.where(x.isnan(), -math.inf, x).amax(dim),
    "nanmin": lambda x, dim: torch.where(x.isnan(), math.inf, x).amin(dim),
    "nanprod": lambda x, dim: REDUCTIONS["prod"](torch.where(x.isnan(), 1, x), dim),
}


@pytest.mark.sweep
@pytest.mark.parametrize("axes", [(2,), (0,), (0, 2)])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_every_reduction_with_ties_and_zeros(name, axes):
    x = (normal(5, 3, 9) * 2).round() / 2
    if name.startswith("nan"):
        x[1, 1, 1] = math.nan
    else:
        x[:, 0] = 0
    check(lambda x: getattr(fb, name)(x, axes), lambda x: REDUCTIONS[name](x, axes), x)


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_norms(order):
    x = normal(4, 7).round() * torch.arange(4)[:, None]
    check(lambda x: fb.norm(x, order, 1), lambda x: torch.linalg.vector_norm(x, order, 1), x)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 5e-3), (torch.float64, 1e-12)]
)
def test_normalization_layers(dtype, tolerance, backend):
    x, weight, bias = (
        normal(3, 5, 70, dtype=dtype),
        normal(70, dtype=dtype),
        normal(1, 70, dtype=dtype),
    )
    theirs = lambda x, w, b: functional.layer_norm(x, [70], w) + b  # noqa: E731
    check(fb.layer_norm, theirs, x, weight, bias, tolerance=tolerance)
    check(
        fb.rms_norm,
        lambda x, w: functional.rms_norm(x, [70], w, 1e-6),
        x,
        weight,
        tolerance=tolerance,
    )


FUSED = {
    "gate": lambda m, x, y, z: m.sigmoid(x) * y + z * 0.5,
    "two results": lambda m, x, y, z: (x * y + z, (x * z).sum(-1)),
    "a row's and a column's": lambda m, x, y, z: (
        m.exp(x - (x * y + z).mean(-1, keepdims=True)) * y * z
    ),
    "results of two shapes": lambda m, x, y, z: (x * y + z, y * z, m.tanh(y)),
    "a running sum": lambda m, x, y, z: m.tanh((x * y + z).cumsum(-1) / 4) * y,
    "two running sums": lambda m, x, y, z: x.cumsum(-1) * (x * y).cumsum(-1) + z,
    "an unused input": lambda m, x, y, z: x * x,
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(
    "shapes",
    [
        ((4, 6), (6,), (4, 1)),
        ((4, 6), (4, 6), ()),
        ((2, 1, 6), (3, 1), (2, 3, 6)),
        ((0, 6), (6,), (1, 1)),
    ],
)
def test_fused_functions_with_broadcasting(name, shapes):
    if name == "results of two shapes" and 0 in shapes[0]:
        pytest.skip("no one pass covers them")
    inputs = [normal(*shape) for shape in shapes]
    check(fb.fuse(partial(FUSED[name], fb)), partial(FUSED[name], torch), *inputs)


def test_a_flattened_running_sum_and_arrays_of_no_axes():
    check(fb.cumsum, lambda x: x.flatten().cumsum(0), normal(3, 4).T)
    check(fb.multiply, torch.mul, normal(), normal())
    check(fb.sum, torch.sum, normal())


def test_the_gradient_is_that_of_the_graph_that_ran():
    gain = 2.0
    scaled, x = (
        fb.fuse(lambda x, n, w: fb.cast(x * gain * n * w, "bf16")),
        torch.ones(3, requires_grad=True),
    )
    y, gain = scaled(x, 3, np.float32([1, 2, 4])), 100.0
    del scaled
    y.sum().backward()
    assert x.grad.tolist() == [6, 12, 24]


def test_it_keeps_only_its_inputs_and_notices_their_change():
    x = normal(4, 8).requires_grad_()
    y = fb.softmax(z := x * 2)
    assert [kept.data_ptr() for kept in y.grad_fn.saved_tensors] == [z.data_ptr()]
    z += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_a_result_that_goes_unused_adds_no_nan():
    x = torch.zeros(2, requires_grad=True)
    fb.fuse(lambda x: (x + 1, fb.log(x), x.argmax()))(x)[0].sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_any_function_as_an_activation():
    def ours(x, w, b):
        return fb.linear(x, w, b, activation=lambda z: z * fb.tanh(fb.logaddexp(z, 0)) * 0.7)

    check(
        ours,
        lambda *x: functional.mish(functional.linear(*x)) * 0.7,
        normal(5, 8),
        normal(3, 8),
        normal(3),
    )


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "q4_k", "nf4"])
def test_fake_quantize(scheme):
    x = normal(3, 70, dtype=torch.bfloat16).requires_grad_()
    y = fb.fake_quantize(x, scheme)
    assert torch.equal(y, fb.dequantize(fb.quantize(x.detach(), scheme), "bf16"))
    y.backward(upstream := normal(3, 70).bfloat16().flip(0))
    assert torch.equal(x.grad, upstream)


def test_a_weight_with_more_axes_than_its_input(backend):
    check(
        fb.rms_norm,
        lambda x, w: functional.rms_norm(x, [4], eps=1e-6) * w,
        normal(3, 4),
        normal(2, 1, 1),
    )
