"""The gradients of products and casts, against torch's in float64."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import fewbits as fb

ACTIVATIONS = {
    None: lambda z: z,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def assert_gradients(ours, theirs, inputs, tolerance=1e-5):
    doubles = [x.detach().double().requires_grad_() for x in inputs]
    result = ours(*inputs)
    upstream = torch.randn(result.shape).to(result.dtype)
    wanted = torch.autograd.grad(theirs(*doubles), doubles, upstream.double())
    for x, got, exact in zip(
        inputs, torch.autograd.grad(result, inputs, upstream), wanted, strict=True
    ):
        assert (got.dtype, got.shape) == (x.dtype, x.shape)
        assert (got - exact).norm() <= tolerance * exact.norm()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("left", [(5,), (3, 5), (2, 1, 3, 5), (0, 5)])
@pytest.mark.parametrize("right", [(5,), (5, 4), (6, 5, 4), (1, 5, 5)])
def test_any_ranks_and_transposes(left, right):
    def flipped(x, flip):
        return x.mT if flip and x.ndim > 1 else x

    for i, j in itertools.product((False, True), repeat=2):
        assert_gradients(
            lambda a, b, c, i=i, j=j: fb.matmul(
                flipped(a, i), flipped(b, j), transpose_a=i, transpose_b=j, scale=0.5, bias=c
            ),
            lambda a, b, c: 0.5 * (a @ b) + c,
            [leaf(*left), leaf(*right), leaf()],
        )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-3)])
def test_activations(activation, dtype, tolerance):
    assert_gradients(
        partial(fb.linear, activation=activation),
        lambda *inputs: ACTIVATIONS[activation](functional.linear(*inputs)),
        [leaf(*shape, dtype=dtype) for shape in ((2, 9, 20), (7, 20), (7,))],
        tolerance,
    )


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block", "nvfp4"])
@pytest.mark.parametrize("prepare", [fb.pack, lambda q: q])
def test_the_input_of_a_frozen_weight(scheme, prepare, rng):
    q = fb.quantize(rng.standard_normal((70, 48)), scheme)
    dense = torch.from_numpy(fb.dequantize(q, "float64"))
    assert_gradients(lambda x: fb.linear(x, prepare(q)), lambda x: x @ dense.T, [leaf(2, 3, 48)])
    result = fb.linear(leaf(48), prepare(q))
    assert not any(x is not None for x in result.grad_fn.saved_tensors)


@pytest.mark.parametrize(
    "function", [partial(fb.cast, dtype="bf16"), partial(fb.round_to, format="e2m1")]
)
def test_casts_pass_gradients_straight_through(function):
    x, upstream = leaf(9), torch.arange(9.0)
    result = function(x)
    assert torch.equal(result, function(x.detach()))
    result.backward(upstream.to(result.dtype))
    assert torch.equal(x.grad, upstream)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fb.cast(x, "int8"),
        lambda x: fb.cast(x, "float32", out=torch.empty(2, 2)),
        lambda x: fb.matmul(x, x, out=torch.empty(2, 2)),
        lambda x: fb.matmul(x, x, out_dtype="int32"),
        lambda x: fb.exp(x, out=torch.empty(2, 2)),
        lambda x: fb.quantize(x, "fp8"),
        lambda x: fb.matmul(x, x, scale=x[0, 0]),
        lambda x: fb.matmul(x, np.ones((2, 2))),
        lambda x: fb.linear(x, fb.pack(x)),
    ],
)
def test_a_gradient_that_is_not_computed_is_an_error(call):
    with pytest.raises((TypeError, ValueError), match="gradient"):
        call(leaf(2, 2))


def test_a_shut_relu_passes_no_infinity():
    x = torch.tensor([[-1.0, 0.0]], requires_grad=True)
    fb.linear(x, torch.eye(2), activation="relu").sqrt().sum().backward()
    assert x.grad.tolist() == [[0, 0]]


def test_a_change_before_the_backward_pass_is_harmless_or_refused():
    x, scale, q = leaf(3), torch.tensor(2.0), fb.quantize(torch.ones(1, 3), "fp8")
    plain, narrow = fb.linear(x, torch.ones(1, 3), scale=scale), fb.linear(x, q)
    scale.mul_(10), q.scale.mul_(10)
    assert torch.autograd.grad(plain, x)[0].tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        narrow.backward()
