"""Attention against torch in float64, forward and backward."""

import itertools

import numpy as np
import pytest
import torch
from attention_cases import CASES, Case, exact, normal
from conftest import running_on
from harness import guarded, run_python
from oracles import dequantized
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import fewbits as fb
import fewbits.torch as fbt


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(backend, name):
    CASES[name].check(lambda x: x, lambda x: x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_error_is_at_most_twice_torchs(dtype):
    def errors(function):
        inputs = [x.to(dtype).detach().requires_grad_() for x in tensors[:3]]
        result = function(*inputs, is_causal=True)
        found = [result, *torch.autograd.grad(result, inputs, tensors[3].to(dtype))]
        return np.array(
            [
                [e.abs().max(), e.norm()]
                for e in (a.detach() - b for a, b in zip(found, wanted, strict=True))
            ]
        )

    tensors = [normal(2, 3, 500, 64, seed=seed).to(dtype).double() for seed in range(4)]
    result = exact(*(x.requires_grad_() for x in tensors[:3]), causal=True)
    wanted = [result.detach(), *torch.autograd.grad(result, tensors[:3], tensors[3])]
    assert (
        errors(fbt.scaled_dot_product_attention)
        <= 2 * errors(functional.scaled_dot_product_attention)
    ).all()


@pytest.mark.sweep
@pytest.mark.parametrize(("queries", "width"), [(1, 133), (3, 128), (70, 133)])
@pytest.mark.parametrize(
    "kind", ["e4m3fn", "e5m2", "fp8", "fp8-tensor", "fp8-block", "mxfp6", "nvfp4"]
)
def test_narrow_keys_and_values(backend, queries, width, kind):
    narrow = (lambda x: fb.cast(x, kind)) if kind[0] == "e" else lambda x: fb.quantize(x, kind)
    q, k, v = (
        normal(4, queries, width),
        narrow(normal(2, 150, width, seed=1).numpy()),
        narrow(normal(2, 150, width - 64, seed=2).numpy()),
    )
    wide = (torch.tensor(x.astype("f4") if kind[0] == "e" else dequantized(x)) for x in (k, v))
    np.testing.assert_allclose(fb.attention(q, k, v), exact(q, *wide), atol=3e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("keys", [40, 2100])
def test_what_is_hidden_never_arrives(backend, queries, keys):
    Case((2, queries, 64), (1, keys, 64)).check_hiding(lambda x: x, lambda x: x)


def test_rows_with_nothing_to_see(backend):
    q, k, v = np.ones((1, 2), "f4"), np.ones((3, 2), "f4"), np.array([[1], [2], [6]], "f4")
    for mask, value in [
        (np.zeros(3, bool), 0),
        (np.full(3, -np.inf), 0),
        (np.full(3, np.finfo("f4").min), 3),
    ]:
        assert fb.attention(q, k, v, mask=mask) == value
    assert fb.attention(q, k, v, causal="bottom_right") == 3
    assert fb.attention(q, k[:0], v[:0]).tolist() == [[0]]
    assert fb.attention(q[:, :0], k[:, :0], v).tolist() == [[3]]
    assert fb.attention(q[:0], k, v).shape == (0, 1)
    assert fb.attention(np.ones((0, 2, 20, 2), "f4"), k, v[:, :0]).shape == (0, 2, 20, 0)


@pytest.mark.parametrize("queries", [3, 90])
def test_dropout(backend, queries):
    q, k, v = np.zeros((2, queries, 4), "f4"), np.zeros((1, 300, 4), "f4"), np.eye(300, dtype="f4")
    weights = fb.attention(q, k, v, dropout=0.25, seed=7) * 300
    assert np.unique(weights.round(3)).tolist() == [0, np.float32(1.333)]
    assert abs((weights == 0).mean() - 0.25) < 0.04
    with fb.use("reference"):
        assert ((fb.attention(q, k, v, dropout=0.25, seed=7) == 0) == (weights == 0)).all()
    assert (weights[0] != weights[1]).any()
    assert (fb.attention(q, k, v, dropout=0.25) != fb.attention(q, k, v, dropout=0.25)).any()
    assert not fb.attention(q, k, v, dropout=1).any()


def test_the_reference_passes_gradcheck_with_dropout():
    inputs = [
        normal(*shape, seed=i).double().requires_grad_()
        for i, shape in enumerate([(2, 3, 2), (1, 4, 2), (1, 4, 3)])
    ]
    assert torch.autograd.gradcheck(
        lambda *x: fb.attention(*x, dropout=0.3, seed=1, softcap=2.0), inputs
    )


def test_strides_libraries_and_guard_pages(backend):
    for (queries, keys, width), at_end in itertools.product(
        [(1, 5, 3), (2, 67, 64), (19, 67, 33)], (True, False)
    ):
        q, k, v = (
            normal(2, n, width, seed=n + i).numpy() for i, n in enumerate((queries, keys, keys))
        )
        mask = normal(queries, keys).numpy() > -1
        wanted = fb.attention(q, k, v, mask=mask)
        got = fb.attention(*(guarded(x, at_end) for x in (q, k, v)), mask=guarded(mask, at_end))
        np.testing.assert_array_equal(got, wanted)
        turned = (np.asfortranarray(x[..., ::-1])[..., ::-1] for x in (q, k, v))
        np.testing.assert_array_equal(fb.attention(*turned, mask=np.asfortranarray(mask)), wanted)
    long = pytest.importorskip("jax.numpy").ones((2100, 4))
    assert type(result := fb.attention(long[:1], long, long)) is type(long)
    assert result.tolist() == [[1] * 4]


def test_threads_change_no_bit(threads):
    results = set()
    for count in (1, 3):
        threads(count)
        q, k = (normal(4, n, 32, seed=n).requires_grad_() for n in (200, 2200))
        found = [
            fb.attention(q.detach()[:, :1], k.detach(), k.detach()),
            *torch.autograd.grad(fb.attention(q, k, k).sum(), (q, k)),
        ]
        results.add(b"".join(x.numpy().tobytes() for x in found))
    assert len(results) == 1


def test_torchs_signature():
    q, k, v, mask = (
        normal(2, 4, 5, 8),
        normal(2, 2, 9, 8, seed=1),
        normal(2, 2, 9, 8, seed=2),
        normal(5, 9),
    )
    for options in (
        {"is_causal": True},
        {"attn_mask": mask, "scale": -0.3},
        {"attn_mask": mask > 0},
    ):
        pair = (
            f(q, k, v, enable_gqa=True, **options)
            for f in (fbt.scaled_dot_product_attention, functional.scaled_dot_product_attention)
        )
        torch.testing.assert_close(*pair)
    with torch.autocast("cpu"):
        assert fbt.scaled_dot_product_attention(q, k, v).dtype == torch.bfloat16
    results = [
        fbt.scaled_dot_product_attention(q, k, v, None, 0.5)
        for seed in (1, 1, 2)
        if torch.manual_seed(seed)
    ]
    assert [torch.equal(results[0], other) for other in results[1:]] == [True, False]


@pytest.mark.slow
def test_memory_is_linear_both_ways():
    script = """
        import torch, fewbits as fb
        from harness import peak_memory

        def work(length):
            q, k, v = (torch.randn(1, length, 16).requires_grad_() for _ in range(3))
            fb.attention(q, k, v, window=(2000, 0)).sum().backward()

        work(100)
        before = peak_memory()
        work(32768)
        print((peak_memory() - before) / (32768 * 16 * 4))
    """
    assert float(run_python(script)) < 12  # the scores would be 2048


Q, K = np.ones((2, 4, 3, 8), "f4"), np.ones((2, 2, 5, 8), "f4")
LIVE = torch.ones(3, 3, requires_grad=True)
ERRORS = [
    (
        ValueError,
        "3 query heads do not divide among 2 key heads. Heads go",
        lambda: fb.attention(Q[:, :3], K, K),
    ),
    (
        ValueError,
        r"mask has shape \(2, 5\).*mask\[:, None",
        lambda: fb.attention(Q, K, K, mask=np.ones((2, 5), bool)),
    ),
    (
        ValueError,
        "ambiguous for 3 queries and 5 keys.*bottom_right",
        lambda: fb.attention(Q, K, K, causal=True),
    ),
    (ValueError, "causal is 'lower'", lambda: fb.attention(Q, K, K, causal="lower")),
    (ValueError, r"must be \(..., L, D\)", lambda: fb.attention(Q, K, K[:, :, :4])),
    (ValueError, "leading axes", lambda: fb.attention(Q, *[np.ones((3, 2, 5, 8))] * 2)),
    (TypeError, r"window is 4.*\(n - 1, 0\)", lambda: fb.attention(Q, K, K, window=4)),
    (TypeError, "each a count of keys", lambda: fb.attention(Q, K, K, window=(np.ones(2, int), 0))),
    (ValueError, "no side may be negative", lambda: fb.attention(Q, K, K, window=(-1, 0))),
    (ValueError, "softcap is 0", lambda: fb.attention(Q, K, K, softcap=0)),
    (ValueError, "dropout is 1.5", lambda: fb.attention(Q, K, K, dropout=1.5)),
    (ValueError, "scale is nan", lambda: fb.attention(Q, K, K, scale=np.nan)),
    (TypeError, "mask is int64", lambda: fb.attention(Q, K, K, mask=np.ones(5, int))),
    (TypeError, "q is float8_e4m3fn", lambda: fb.attention(fb.cast(Q, "e4m3fn"), K, K)),
    (TypeError, "k must be a float array", lambda: fb.attention(Q, fb.pack(K[0, 0]), K)),
    (
        TypeError,
        "must be a plain torch tensor",
        lambda: fb.attention(LIVE, fb.quantize(np.eye(3), "fp8"), LIVE),
    ),
    (ValueError, "the mask requires a gradient", lambda: fb.attention(LIVE, LIVE, LIVE, mask=LIVE)),
    (ValueError, "requires a gradient", lambda: fb.attention(*[LIVE.detach()] * 3, mask=LIVE)),
    (
        ValueError,
        "no second derivative",
        lambda: torch.autograd.grad(fb.attention(LIVE, LIVE, LIVE).sum(), LIVE, create_graph=True),
    ),
]


@pytest.mark.parametrize(
    ("error", "message", "call"), ERRORS, ids=[message for _, message, _ in ERRORS]
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
def test_torch_s_causal_biases_and_broadcast_queries(make):
    q, k, v = torch.randn(5, 8), *torch.randn(2, 2, 3, 7, 8)
    wanted = functional.scaled_dot_product_attention(q, k, v, make(5, 7)._materialize())
    torch.testing.assert_close(fbt.scaled_dot_product_attention(q, k, v, make(5, 7)), wanted)
    with pytest.raises(TypeError, match="causal="):
        fb.attention(q, k[0, 0], v[0, 0], mask=make(5, 7))


def test_torch_s_compiler_takes_it_whole():
    pytest.importorskip("torch", minversion="2.13")
    x, function = torch.randn(2, 5, 8), lambda x: fbt.scaled_dot_product_attention(x, x, x) * 2
    assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block", "mxfp6", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 20])
def test_quantized_keys_and_values_of_no_width(scheme, rows):
    empty, ones = fb.quantize(torch.ones(3, 0), scheme), torch.ones(3, 8)
    assert fb.attention(torch.ones(rows, 8), ones, empty).shape == (rows, 0)
    torch.testing.assert_close(fb.attention(torch.ones(rows, 0), empty, ones), torch.ones(rows, 8))


@pytest.mark.parametrize("trained", [False, True])
def test_gradients_beside_broadcast_fp8(trained):
    q, k = torch.randn(2, 4, 5, 8, requires_grad=True), torch.randn(4, 7, 8).to(torch.float8_e4m3fn)
    fb.attention(q, k.requires_grad_(trained), k.detach()).sum().backward()
    wide = k.detach().float()
    (wanted,) = torch.autograd.grad(functional.scaled_dot_product_attention(q, wide, wide).sum(), q)
    torch.testing.assert_close(q.grad, wanted)
    assert (k.grad is not None) == trained


def test_the_weights_of_a_gradient_sum_to_one_at_any_scale(rng):
    q, k, v = (
        torch.from_numpy(rng.standard_normal(s, "f4")) for s in ((1, 128), (99, 128), (99, 1))
    )
    fb.attention(q * 1e8, k, v.requires_grad_()).sum().backward()
    assert v.grad.sum().item() == pytest.approx(1)


def test_a_finite_mask_hides_nothing(backend):
    x = np.float32([[0], [2]])
    assert fb.attention(x, x, x, mask=np.full(2, np.finfo(float).min)).tolist() == [[1], [1]]


@pytest.mark.parametrize("width", [2, 64, 70])
def test_scores_by_bfloat16_dot_products(width):
    case = Case(
        (1, 4, 67, width), (1, 2, 130, width), 6, {"causal": "bottom_right"}, torch.bfloat16
    )
    with running_on("avx512-bf16"):
        assert "bfloat16 dot" in fb.explain(fb.attention, *case.tensors()).detail
        case.check(lambda x: x, lambda x: x)
        q, k, v = case.tensors()
        k[..., -1, 0] = torch.nan
        assert fb.attention(q, k, v, causal="bottom_right").isnan().any(-1).sum() == 4


@pytest.mark.sweep
@pytest.mark.parametrize("block", [16, 32, 64])
def test_keys_and_values_with_a_scale_for_each_block(backend, block):
    q, k, v = normal(2, 3, 128), normal(2, 150, 192, seed=1), normal(2, 150, 192, seed=2)
    k, v = (fb.quantize(x, fb.Scheme("int8", (1, block), "float16")) for x in (k, v))
    dense = fb.Quantized(
        fb.to_torch(guarded(fb.to_numpy(v.data[..., :128]))),
        v.scale[..., : 128 // block].clone(),
        v.scheme,
    )
    for keys, values in ((k[..., :128], dense), (dense, v)):
        wanted = exact(q, fb.dequantize(keys), fb.dequantize(values))
        torch.testing.assert_close(
            fb.attention(q, keys, values).double(), wanted, rtol=0, atol=1e-5
        )
