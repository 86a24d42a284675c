"""A `Quantized` whose columns are stored in another order."""

import pickle

import numpy as np
import pytest
import torch
from oracles import assert_same

import fewbits as fb


@pytest.fixture
def case(rng):
    """Small integers, so that every product is exact."""
    codes, order = rng.integers(-9, 9, (5, 40)).astype("i1"), rng.permutation(40)
    scale = rng.integers(1, 4, (5, 3)).astype("f4")
    values = np.empty((5, 40), "f4")
    values[:, order] = codes * scale.repeat(16, 1)[:, :40]
    return fb.Quantized(codes, scale, fb.Scheme("int8", (1, 16)), order=order), values


@pytest.mark.parametrize("form", [lambda q: q, fb.pack, fb.to_torch])
def test_it_is_the_array_that_it_stands_for(case, form, rng):
    (q, values), x = case, rng.integers(-3, 3, (3, 40)).astype("f4")
    w, place = form(q), torch.from_numpy if form is fb.to_torch else np.asarray
    rows, bias = place(x[:, :5].copy()), place(x[0])
    for got, wanted in [
        (fb.dequantize(pickle.loads(pickle.dumps(w))), values),
        (fb.dequantize(w[1:3]), values[1:3]),
        (fb.linear(place(x), w, rows[0]), x @ values.T + x[0, :5]),
        (fb.matmul(place(x).T, w, transpose_a=True, transpose_b=True), x @ values.T),
        (fb.matmul(place(x), w[2]), x @ values[2]),
        (fb.matmul(rows, w, bias=bias), x[:, :5] @ values + x[0]),
        (fb.matmul(rows, w, out=place(np.empty_like(x))), x[:, :5] @ values),
    ]:
        assert_same(np.asarray(got), wanted)


def test_the_gradient_reaches_the_input(case):
    x = torch.ones(40, requires_grad=True)
    fb.linear(x, fb.pack(fb.to_torch(case[0]))).sum().backward()
    assert_same(x.grad.numpy(), case[1].sum(0))


def test_what_would_overlook_the_order_is_refused(case):
    q, values = case
    for call in (lambda: fb.linear(q, values), lambda: fb.attention(values, q, values)):
        with pytest.raises(ValueError, match="another order"):
            call()
    for columns in (slice(16), slice(None, None, -1)):
        with pytest.raises(IndexError, match="another order"):
            q[:, columns]
    with pytest.raises(ValueError, match="41"):
        fb.linear(np.ones(41), q)
    for order in ([0] * 40, range(39), np.arange(40.0)):
        with pytest.raises(ValueError, match="each of the 40 columns once"):
            fb.Quantized(q.data, q.scale, q.scheme, order=np.array(order))
    assert fb.Quantized(q.data, q.scale, q.scheme, order=np.arange(40)).order is None
