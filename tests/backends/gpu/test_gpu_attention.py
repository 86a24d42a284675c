"""Attention's kernels, and its gates."""

import itertools

import numpy as np
import pytest
import torch
from attention_cases import CASES, Case, normal
from places import on

import fewbits as fb
from fewbits.arrays.quantized import blank
from fewbits.cli.check import verdicts
from fewbits.cli.samples import samples
from fewbits.formats.schemes import SCHEMES


@pytest.fixture
def moves(gpu, monkeypatch):
    if gpu.library != "torch":
        pytest.skip("gradients are torch's")
    if gpu.machine:  # torch's engine would run outside the simulation

        def gradients(result, inputs, upstream):
            with torch.no_grad():
                return [x.to(upstream.dtype) for x in result.grad_fn.apply(upstream)[2:5]]

        monkeypatch.setattr(Case, "gradients", staticmethod(gradients))
    return lambda x: gpu.put(fb.to_numpy(x)), lambda x: x.cpu()


@pytest.mark.sweep(at_most=5)
@on("sm_90")
@pytest.mark.parametrize("name", [name for name in CASES if name != "decoding, split"])
def test_values_and_gradients(moves, name):
    CASES[name].check(*moves)


@pytest.mark.every_triton
@on("sm_75", "gfx942", "sm_61")
def test_bf16_is_right_everywhere(moves):
    Case((2, 20, 8), (1, 35, 8), 3, {"causal": "bottom_right"}, torch.bfloat16).check(*moves)


@on("sm_90")
@pytest.mark.parametrize("dtype", [torch.float32, torch.half], ids=str)
def test_what_is_hidden_never_arrives(moves, dtype):
    Case((1, 18, 8), (1, 20, 8), dtype=dtype).check_hiding(*moves)


@pytest.mark.sweep
@on("sm_90", "cupy sm_80")
@pytest.mark.parametrize(
    ("scheme", "keys"), [("fp8", 2100), ("fp8-tensor", 70), ("nvfp4", 70), ("mxfp6", 40)]
)
def test_decoding_with_a_quantized_cache(gpu, scheme, keys):
    q = normal(4, 1, 48).half().numpy()
    k, v = (
        fb.quantize(normal(1, keys, 48, seed=seed).numpy() * size, scheme)
        for seed, size in ((1, 1), (2, 0.01))
    )
    with fb.use("reference"):
        wanted = fb.attention(q, k, v, dropout=0.1, seed=3)
    got = gpu.get(fb.attention(*map(gpu.put, (q, k, v)), dropout=0.1, seed=3))
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-3 * abs(wanted).max())


@on()
def test_the_samples_of_check(gpu):
    mine = [sample for sample in samples() if sample.operation == "attention"]
    assert {problem for s in mine for _, problem in verdicts(s, gpu.library, gpu.device)} == {None}


OPTIONS = [
    {},
    {"causal": True},
    {"window": (3, 0), "softcap": 2.0},
    {"dropout": 0.5},
    {"mask": np.ones(9, bool)},
]


@pytest.mark.parametrize(
    "device",
    [
        "sm_50",
        "sm_61",
        "sm_70",
        "sm_75",
        "sm_80",
        "sm_89",
        "sm_90",
        "sm_120",
        "gfx906",
        "gfx90a",
        "gfx1100",
        "avx2",
        "neon",
    ],
)
def test_the_gates(device):
    has_triton = device not in ("sm_50", "sm_61", "gfx906", "avx2", "neon")
    has_unit = has_triton and device not in ("sm_70", "sm_75")
    caches = ["same", "float8_e4m3fn", "fp8", "nvfp4", "float32"]
    for dtype, cache, options, width in itertools.product(
        ("float32", "float16", "bfloat16"), caches, OPTIONS, (64, 300)
    ):
        q = np.zeros((2, 9, width), dtype)
        k = (
            q
            if cache == "same"
            else blank(q.shape, SCHEMES[cache])
            if cache in SCHEMES
            else q.astype(cache)
        )
        e = fb.explain(fb.attention, q, k, k, device=device, **options)
        if not has_triton or width > 256:
            assert e.kernel.startswith("cpu.")
        else:
            assert e.kernel == (
                "gpu.attention_half"
                if has_unit and "float32" not in (dtype, cache)
                else "gpu.attention_fma"
            )
        if device in ("sm_50", "sm_61", "sm_70", "sm_75"):
            assert e.refused["gpu.attention_half"]
    if device in ("sm_70", "sm_75"):
        assert "no bf16 matrix unit (that needs compute capability 8.0)" in str(
            fb.explain(fb.attention, q, q, q, device=device)
        )


@on("sm_90")
def test_small_gradients_in_fp16_are_as_good_as_torch_s(gpu, rng):
    if gpu.library != "torch":
        pytest.skip("gradients are torch's")
    *inputs, upstream = (
        rng.standard_normal((1, 1, n, 128)).astype("f2") for n in (32, 256, 256, 32)
    )
    upstream *= 1e-3

    def by_torch(dtype):
        leaves = [torch.from_numpy(x).to(dtype).requires_grad_() for x in inputs]
        result = torch.nn.functional.scaled_dot_product_attention(*leaves)
        return [
            x.numpy()
            for x in torch.autograd.grad(result, leaves, torch.from_numpy(upstream).to(dtype))
        ]

    result = fb.attention(*(gpu.put(x).requires_grad_() for x in inputs))
    with torch.no_grad():
        ours = map(gpu.get, result.grad_fn.apply(gpu.put(upstream))[2:5])
    for got, theirs, wanted in zip(ours, by_torch(torch.half), by_torch(torch.double), strict=True):
        assert np.linalg.norm(got - wanted) <= 2 * np.linalg.norm(theirs - wanted)
