"""The public functions under `torch.compile` and JAX's transformations give their eager bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fewbits as fb
from fewbits.ops.staging import in_torch

PACKED = fb.pack(fb.quantize(np.random.default_rng(0).standard_normal((5, 64)), "q4_0"))


@fb.fuse
def gated(x, w, gain):
    return fb.silu(x) * w * gain, abs(x).max(-1)


DIFFERENTIABLE = {
    "elementwise": lambda x, w: fb.clip(fb.add(fb.exp(x), w), 0, 2.5),
    "reductions": lambda x, w: fb.add(fb.var(fb.multiply(x, x), 0, ddof=1), fb.sum(fb.cumsum(w))),
    "norms": lambda x, w: fb.softmax(fb.layer_norm(x, w, w, eps=1e-3), axis=0),
    "fused": lambda x, w: fb.multiply(gated(x, w, 0.3)[0].T, gated(x, w, gain=2)[1]),
    "casts": lambda x, w: fb.cast(fb.round_to(x, "e3m2", rounding="stochastic", seed=3), "bf16"),
    "product": lambda x, w: fb.matmul(
        x, x, transpose_a=True, bias=w, scale=0.1, activation=fb.tanh
    ),
    "packed": lambda x, w: fb.linear(x, PACKED, activation="gelu"),
    "attention": lambda x, w: fb.attention(
        x[None], x[None], x[None], causal=True, dropout=0.2, seed=1
    ),
    "inline": lambda x, w: fb.linear(x, x, activation=lambda z: fb.tanh(z * 0.1)),
    "masks": lambda x, w: fb.where(fb.less(x, w), x, fb.ones(64, "float32", like=x)),
    "fake": lambda x, w: fb.fake_quantize(x, "nvfp4"),
}
OTHERS = {
    "quantized": lambda x, w: fb.linear(w, fb.quantize(x, "nvfp4")),
    "round trip": lambda x, w: fb.dequantize(fb.quantize(x, "q4_k"), "bf16"),
    "scales": lambda x, w: fb.quantize(x, "q8_0").scale,
    "fills": lambda x, w: fb.add(
        fb.ones(x.shape, "bf16", like=x), fb.arange(64.0, dtype="float32", like=x)
    ),
    "flags": lambda x, w: fb.any(fb.less(x, w), 0),
}


def inputs(rows=6):
    rng = np.random.default_rng(rows)
    return np.float32(rng.standard_normal((rows, 64))), np.float32(rng.standard_normal(64))


def compiled(function, **options):
    pytest.importorskip("torch", minversion="2.13")
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def with_gradients(function, rows=6):
    leaves = [torch.from_numpy(x).requires_grad_() for x in inputs(rows)]
    y = function(*leaves)
    return y, *torch.autograd.grad(y, leaves, y.detach(), materialize_grads=True)


@pytest.mark.quick("fused", "packed")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_torch_compile_with_gradients(name):
    function = DIFFERENTIABLE[name]
    got, wanted = with_gradients(compiled(function)), with_gradients(function)
    assert torch.equal(got[0], wanted[0])
    torch.testing.assert_close(got, wanted, rtol=1e-6, atol=1e-6)  # torch adds terms in any order


@pytest.mark.parametrize("name", OTHERS)
def test_torch_compile(name):
    x, w = map(torch.from_numpy, inputs())
    assert torch.equal(compiled(OTHERS[name])(x, w), OTHERS[name](x, w))


@pytest.mark.quick("packed")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_an_older_torch_runs_the_calls_between_its_graphs(monkeypatch, name):
    monkeypatch.setattr(in_torch, "_IS_SUPPORTED", False)
    function = DIFFERENTIABLE[name]
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"from torch 2\.13 on"):
        with_gradients(torch.compile(function, backend="aot_eager", fullgraph=True))
    torch.compiler.reset()
    got = with_gradients(torch.compile(function, backend="aot_eager"))
    torch.testing.assert_close(got, with_gradients(function), rtol=1e-6, atol=1e-6)


def test_one_graph_serves_every_length_and_number():
    def function(x, w, gain):
        return fb.matmul(fb.rms_norm(gated(x, w, gain)[0], w), x, transpose_b=True)

    graphs = []
    ours = compiled(function, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for rows in (6, 7, 9, 64, 30, 2, 64):
        given = *map(torch.from_numpy, inputs(rows)), rows / 3
        assert torch.equal(ours(*given), function(*given))
    assert len(graphs) <= 3


@pytest.mark.slow
def test_a_graph_is_not_used_for_another_function_or_weight():
    x = torch.from_numpy(inputs()[0])
    ours = compiled(lambda f, q, act: fb.linear(f(x), q, activation=act))
    for gain in (1.0, 2.0):
        given = fb.fuse(lambda x, gain=gain: x * gain), fb.quantize(x * gain, "nvfp4"), "relu"
        assert torch.equal(ours(*given), fb.linear(given[0](x), given[1], activation="relu"))
    for gain in (1.0, 2.0):
        activation = (lambda factor: lambda z: z * factor)(gain)
        wanted = fb.linear(given[0](x), given[1], activation=activation)
        assert torch.equal(ours(*given[:2], activation), wanted)


def test_one_graph_serves_a_packed_weight_and_every_seed():
    def function(x, seed):
        return fb.cast(fb.linear(x, PACKED), "bf16", rounding="stochastic", seed=seed)

    graphs = []
    ours = compiled(function, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for rows in (6, 7, 9, 30, 5):
        x = torch.from_numpy(inputs(rows)[0])
        assert torch.equal(ours(x, rows), function(x, rows))
    assert len(graphs) <= 3


class Gain:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, z):
        return z * self.factor


@pytest.mark.sweep(at_most=1)
@pytest.mark.parametrize(
    "make",
    [
        lambda gain: lambda z, gain=gain: z * gain,
        lambda gain: (lambda inner: lambda z: inner(z))(lambda z: z * gain),
        lambda gain: Gain(gain).apply,
    ],
)
def test_an_activation_is_known_by_all_that_it_holds(make):
    x = torch.from_numpy(inputs()[0])
    ours = compiled(lambda f: fb.linear(x, x, activation=f), backend="eager")
    for activation in map(make, (2.0, 3.0)):
        assert torch.equal(ours(activation), fb.linear(x, x, activation=activation))


def test_what_dynamo_cannot_hand_over_breaks_the_graph():
    def function(x, gain):
        y = fb.linear(x, x, activation=lambda z: gain.apply(z) + 1)
        return fb.fuse(lambda y: y * y)(y)

    x, ours = torch.from_numpy(inputs()[0]), compiled(function, backend="eager", fullgraph=False)
    for gain in map(Gain, (2.0, 3.0)):
        assert torch.equal(ours(x, gain), function(x, gain))
    with pytest.raises(Exception, match="Make it a method"):
        compiled(function)(x, gain)


def test_an_out_of_another_shape_is_not_broadcast_to():
    with pytest.raises(Exception, match="but the result is"):
        compiled(lambda x, out: fb.exp(x, out=out))(torch.ones(4), torch.empty(3, 4))


def test_a_quantized_comes_out_and_out_is_written():
    x, out = torch.from_numpy(inputs()[0]), torch.empty(6, 64, dtype=torch.bfloat16)
    q, _ = compiled(lambda x: (fb.quantize(x, "nvfp4"), fb.exp(x, out=out)))(x)
    assert torch.equal(fb.dequantize(q[1:]), fb.dequantize(fb.quantize(x, "nvfp4"))[1:])
    assert torch.equal(out, fb.exp(x, dtype="bf16"))


def test_random_bits_follow_torchs_generator():
    def function(x, w):
        return fb.attention(x, x, fb.round_to(x, "e2m1", rounding="stochastic"), dropout=0.5)

    found = []
    for run in (function, compiled(function)):
        torch.manual_seed(0)
        found.append(with_gradients(run))
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_errors_arrive_when_compiling():
    with pytest.raises(Exception, match="do not broadcast"):
        compiled(fb.add)(torch.ones(2), torch.ones(3))
    with pytest.raises(Exception, match="a gradient is wanted"):
        with_gradients(compiled(OTHERS["round trip"]))


@pytest.mark.slow
def test_inductor():
    function = DIFFERENTIABLE["fused"]
    torch.testing.assert_close(
        with_gradients(compiled(function, backend="inductor")), with_gradients(function)
    )


@pytest.mark.quick("elementwise", "reductions", "casts", "product", "quantized", "fills")
@pytest.mark.parametrize("name", DIFFERENTIABLE | OTHERS)
def test_jit_and_vmap(name):
    function, (x, w) = (DIFFERENTIABLE | OTHERS)[name], map(jnp.asarray, inputs())
    assert np.array_equal(jax.jit(function)(x, w), function(x, w))
    batched = jax.vmap(function, (0, None))(jnp.stack([x, 2 * x]), w)
    assert np.array_equal(batched[1], function(2 * x, w))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_jax_gradients_are_torchs(name):
    function, given = DIFFERENTIABLE[name], tuple(map(jnp.asarray, inputs()))

    def loss(x, w):
        return (function(x, w).astype("float32") ** 2).sum() / 2

    for got, wanted in zip(
        jax.jit(jax.grad(loss, (0, 1)))(*given), with_gradients(function)[1:], strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def test_a_numpy_operand_may_change_before_the_backward_pass():
    factors, x = np.ones(3, np.float32), torch.ones(3, requires_grad=True)
    y, (_, backward) = (
        fb.multiply(x, factors),
        jax.vjp(lambda x: fb.multiply(x, factors), jnp.ones(3)),
    )
    factors += 1
    assert (
        torch.autograd.grad(y.sum(), x)[0].tolist() == backward(jnp.ones(3))[0].tolist() == [1] * 3
    )


def test_jax_passes_numbers_and_quantized_arrays():
    x, w = map(jnp.asarray, inputs())
    q = jax.jit(lambda x: fb.quantize(x, "nvfp4"))(x)
    assert np.array_equal(fb.dequantize(q), fb.dequantize(fb.quantize(x, "nvfp4")))
    scaled = jax.jit(lambda w, q, gain: fb.multiply(fb.linear(w, q, out_dtype="bf16"), gain))(
        w, q, 0.3
    )
    assert scaled.dtype == jnp.bfloat16
    assert np.array_equal(scaled, fb.multiply(fb.linear(w, q, out_dtype="bf16"), 0.3))
    assert jax.grad(lambda gain: fb.sum(fb.multiply(w, gain)))(2.0) == pytest.approx(
        float(w.sum()), rel=1e-5
    )
    assert jax.grad(fb.tanh)(0.0) == 1
    each = jax.vmap(jax.grad(lambda x: fb.logsumexp(x)))(x)
    np.testing.assert_allclose(each, jax.nn.softmax(x), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: fb.cast(x, "bf16", rounding="stochastic").sum(), "need a seed"),
        (lambda x: fb.dequantize(fb.quantize(x, "q8_0")).sum(), "a gradient is wanted"),
        (lambda x: fb.exp(x, out=np.ones(3)), "out="),
        (lambda x: fb.argmax(x), "jax_enable_x64"),
    ],
)
def test_what_jax_cannot_do_is_refused(function, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jax.grad(function)(jnp.ones(3))
