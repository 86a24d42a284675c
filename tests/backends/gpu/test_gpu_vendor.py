"""The vendor's kernels, through torch. In a simulation, torch's CPU kernels stand in for them."""

from functools import partial

import interpreter
import numpy as np
import pytest
import simulated
import torch
from places import Place, assert_same, on
from torch.nn.attention import SDPBackend, sdpa_kernel

import fewbits as fb
from fewbits.arrays import torch_kernels
from fewbits.cli.samples import values_of
from fewbits.ops import probes

RNG = np.random.default_rng(0)
X, W = (RNG.integers(-3, 4, shape).astype("bfloat16") for shape in ((2, 6, 256), (256, 256)))
BIAS, ROWS = W[0].copy(), X.reshape(12, 256)
Q, K, V = (RNG.standard_normal((2, heads, 130, 16)).astype("f2") for heads in (2, 1, 1))


def fp8(x, scheme="fp8"):
    scale = 2.0 ** RNG.integers(-1, 2, (*x.shape[:-1], 1)) if scheme == "fp8" else 0.5
    return fb.quantize(x, scheme, scale=scale)


@pytest.fixture
def check(gpu):
    def check(kernel, function, *arguments, tolerance=0):
        there = list(map(gpu.put, arguments))
        if gpu.machine:
            assert fb.explain(function, *there).kernel == kernel
            gpu.machine.waits, gpu.machine.vendor_calls = 0, []
        with gpu.using(kernel):
            got = function(*there)
        assert not gpu.machine or (gpu.machine.waits, len(gpu.machine.vendor_calls)) == (0, 1)
        with fb.use("reference"):
            wanted = function(*arguments)
        assert gpu.get(got).dtype == wanted.dtype
        np.testing.assert_allclose(values_of(got), values_of(wanted), rtol=0, atol=tolerance)

    if gpu.library != "torch":
        pytest.skip("the vendor's kernels are reached through torch")
    return check


@on("sm_90")
def test_16_bit_products(check, gpu):
    vendor = partial(check, "gpu.vendor")
    vendor(fb.linear, X, W)
    vendor(fb.linear, X, W, BIAS)
    vendor(partial(fb.linear, out_dtype="float32"), X.astype("f2"), W.astype("f2"))
    vendor(partial(fb.matmul, transpose_a=True), W[:, :9].copy(), W)
    vendor(lambda x, w: fb.linear(x[2:, 1:257], w), np.tile(ROWS, 2), W)
    there = gpu.put(W)
    with gpu.using("gpu.vendor"):
        fb.linear(there, there, out=there)
    assert_same(gpu.get(there), fb.linear(W, W))
    assert_same(gpu.get(fb.linear(gpu.put(X), fb.pack(gpu.put(W)))), fb.linear(X, W))


@on("sm_90")
def test_fp8_products(check, gpu):
    check("gpu.vendor_fp8", fb.linear, fp8(X), fp8(W))
    whole = fp8(ROWS, "fp8-tensor"), fp8(W, "fp8-tensor")
    check("gpu.vendor_fp8", partial(fb.linear, out_dtype="float32"), *whole)
    packed = fb.pack(gpu.put(fp8(W)))
    assert_same(gpu.get(fb.linear(gpu.put(fp8(X)), packed)), fb.linear(X, W))


def test_sums_are_float32_whatever_torch_allows(monkeypatch):
    settings = torch.backends.cuda.matmul
    with simulated.machine_with("sm_90", run=interpreter.run):
        assert probes.mismatch("gpu.vendor", "torch", "cuda:0") is None
        assert settings.allow_fp16_reduced_precision_reduction
        assert not settings.allow_fp16_accumulation
        monkeypatch.setattr(torch_kernels, "_NARROWING", ())
        assert "values differ" in probes.mismatch("gpu.vendor", "torch", "cuda:0")


@on("sm_90")
def test_attention(check):
    vendor = partial(check, "gpu.vendor_attention", tolerance=4e-3)
    vendor(partial(fb.attention, causal=True), Q, K, V)
    vendor(partial(fb.attention, scale=-0.2), Q[0], K[0, :, :7], V[0, :, :7])
    by_token = [x.swapaxes(1, 2).copy() for x in (Q[:1], Q[1:], Q[:1])]
    vendor(lambda *arrays: fb.attention(*(x.swapaxes(1, 2) for x in arrays)), *by_token)


@on("sm_90")
def test_what_is_hidden_never_arrives(check):
    q, k, v = (x[0, 0].copy() for x in (Q, K, V))
    v[-2, 3] = np.nan
    q[0, 0], k[0, 0] = -np.inf, 1  # so the first row has nothing to see
    check("gpu.vendor_attention", partial(fb.attention, causal=True), q, k, v, tolerance=4e-3)


@pytest.mark.parametrize(
    ("kernel", "reason", "call"),
    [
        ("vendor", "after rounding", lambda: fb.linear(X, W, scale=0.5)),
        ("vendor", "after rounding", lambda: fb.linear(X, W, activation="relu")),
        ("vendor", "with a bias", lambda: fb.linear(X, W, BIAS.astype("f4"))),
        ("vendor", "with a bias", lambda: fb.linear(X, W, X)),
        ("vendor", "its result is", lambda: fb.linear(X, W, out_dtype="e4m3fn")),
        ("vendor", "it takes float16", lambda: fb.linear(X, W.astype("f2"))),
        ("vendor", "one matrix each", lambda: fb.linear(X, np.stack([W, W]))),
        ("vendor", "one matrix each", lambda: fb.linear(X[:, :5], W)),
        ("vendor", "contiguous result", lambda: fb.linear(W, W, out=W.copy().T)),
        ("vendor", "65536 values", lambda: fb.linear(X, W[:99])),
        ("vendor_fp8", "one float32 scale", lambda: fb.linear(A8, W8_WHOLE)),
        ("vendor_fp8", "cannot be float32", lambda: fb.linear(A8, W8, out_dtype="float32")),
        ("vendor_fp8", "bias", lambda: fb.linear(A8, W8, BIAS)),
        ("vendor_fp8", "multiples of 16", lambda: fb.linear(A8, W8_RAGGED)),
        ("vendor_attention", "as many queries", lambda: attend(Q[:, :, 1:], causal="bottom_right")),
        ("vendor_attention", "no window", lambda: attend(Q, causal=True, window=(128, 0))),
        ("vendor_attention", "no mask", lambda: attend(Q, mask=np.ones(130, bool))),
        ("vendor_attention", "dropout", lambda: attend(Q, dropout=0.5)),
        ("vendor_attention", "128 queries", lambda: attend(Q[:, :, :1])),
        ("vendor_attention", "one key", lambda: fb.attention(Q, K[:, :, :0], V[:, :, :0])),
        ("vendor_attention", "broadcast", lambda: fb.attention(Q, K[0], V[0])),
        ("vendor_attention", "all as wide", lambda: fb.attention(Q, K, V[..., :8])),
    ],
)
def test_refusals(kernel, reason, call):
    assert reason in "; ".join(fb.explain(call, device="sm_90").refused[f"gpu.{kernel}"])


A8, W8, W8_WHOLE, W8_RAGGED = fp8(ROWS), fp8(W), fp8(W, "fp8-tensor"), fp8(np.vstack([W, ROWS]))


def attend(q, **options):
    return fb.attention(q, K, V, **options)


def test_where_the_vendor_is_out_of_reach(monkeypatch):
    assert "NVIDIA" in fb.explain(fb.linear, X, W, device="gfx942").refused["gpu.vendor"][0]
    with simulated.machine_with("sm_90", run=interpreter.run):
        cupy, x = Place("cupy", "cuda:0").put(W), Place("torch", "cuda:0").put(Q)
        assert "CuPy" in fb.explain(fb.linear, cupy, cupy).refused["gpu.vendor"][0]
        trained = fb.explain(fb.attention, x.detach().requires_grad_(), x, x)
        assert "gradients" in trained.refused["gpu.vendor_attention"][0]
        monkeypatch.setattr(torch.backends.cuda, "flash_sdp_enabled", lambda: False)
        assert "switched off" in str(fb.explain(fb.attention, x, x, x))


def test_flash_attention_may_be_switched_off_after_a_call_is_planned():
    gpu, arrays = Place("torch", "cuda:0"), [x[0, 0] for x in (Q, K, V)]
    with simulated.machine_with("sm_90", run=interpreter.run) as machine:
        there = list(map(gpu.put, arrays))
        first = fb.attention(*there)
        with sdpa_kernel(SDPBackend.MATH):
            second = fb.attention(*there)
        assert len(machine.vendor_calls) == 1
        np.testing.assert_allclose(gpu.get(second), gpu.get(first), rtol=0, atol=4e-3)
