"""The AMX tiers, modelled unless the host has them, and their machine code."""

import re
import sys
from types import SimpleNamespace

import machines
import numpy as np
import pytest
import torch
from conftest import pretending
from fusing import pair, small, tokens
from harness import guarded

import fewbits as fb
from fewbits.arrays.devices import DEVICES
from fewbits.backends.cpu import tiers
from fewbits.backends.cpu.jit import llvm, permission
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.cpu.matmul import strategy
from fewbits.backends.cpu.matmul.instructions import INSTRUCTIONS
from fewbits.backends.cpu.matmul.integer_dots import INTEGER_DOTS
from fewbits.backends.cpu.matmul.scaling import form_of
from fewbits.cli import check, samples
from fewbits.ops.matmul.pack import as_operand

pytestmark = pytest.mark.skipif(not machines.can_run("avx512"), reason="it needs an x86 with AVX2")
XEON = DEVICES["sapphirerapids"]
UINT8 = fb.Scheme("uint8", (1, 32), "float16")  # which the signed tiles take with a bias
SHAPES = [(16, 16, 1), (33, 70, 45), (70, 17, 1100), (32, 130, 64)]


@pytest.fixture
def amx():
    with pretending(machines.with_amx()), fb.use("cpu"):
        yield


@pytest.mark.sweep
@pytest.mark.parametrize("prepare", [fb.pack, lambda w: w])
@pytest.mark.parametrize("kind", ["bf16", "e4m3fn", "fp8", "fp8-block", "mxfp4", "nvfp4", "int8"])
def test_bfloat16_tiles(kind, prepare, amx, rng):
    for m, n, k in SHAPES:
        x, w = guarded(fb.cast(rng.standard_normal((m, k)), "bf16")), rng.standard_normal((n, k))
        w = guarded(fb.cast(w, kind)) if kind in ("bf16", "e4m3fn") else fb.quantize(w, kind)
        exact = fb.dequantize(w, "float64") if isinstance(w, fb.Quantized) else np.float64(w)
        x[1, -1], weight = np.nan, prepare(w)
        assert fb.explain(fb.linear, x, weight).kernel == "cpu.amx_bf16"
        got, wide = fb.linear(x, weight, out_dtype="float32"), np.float64(x)
        assert np.isnan(got[1]).all()
        error = np.delete(abs(got - wide @ exact.T) - 1e-5 * (abs(wide) @ abs(exact).T), 1, 0)
        assert (error <= 0).all()


@pytest.mark.parametrize("scheme", ["q8_0", fb.Scheme("int4", (1, 16), "float16")])
def test_bfloat16_tiles_scale_the_sums_of_blocks(scheme, amx, rng):
    x, q = (
        fb.cast(rng.standard_normal((20, 300)), "bf16"),
        fb.quantize(rng.standard_normal((40, 300)), scheme),
    )
    assert fb.explain(fb.linear, x, fb.pack(q)).kernel == "cpu.amx_bf16"
    wanted = np.float64(x) @ fb.dequantize(q, "float64").T
    np.testing.assert_allclose(fb.linear(x, fb.pack(q), out_dtype="float32"), wanted, atol=1e-4)


@pytest.mark.sweep(at_most=4)
@pytest.mark.parametrize("scheme", ["q8_0", "q4_0", "q4_k", UINT8, "int8", "uint4", "mxfp4"])
def test_integer_tiles_give_the_bits_of_the_vectors(scheme, amx, rng):
    for m, n, k in [(64, 1, 1), (65, 70, 45), (70, 17, 1100), (80, 130, 96)]:
        x, q = (
            guarded(np.float32(rng.standard_normal((m, k)))),
            fb.quantize(rng.standard_normal((n, k)), scheme),
        )
        weight = fb.pack(q, activations="int8")
        kernels = [fb.explain(fb.linear, rows, weight).kernel for rows in (x, x[:1])]
        assert kernels == ["cpu.amx_int8", "cpu.avx512_vnni"]
        assert np.array_equal(fb.linear(x, weight), [fb.linear(row, weight) for row in x])


@pytest.mark.parametrize(
    ("rows", "scheme", "reason"), [(63, "q4_0", "under 64 rows"), (64, "q6_k", "within 32 values")]
)
def test_integer_tiles_give_way_where_the_vectors_are_faster(rows, scheme, reason, amx):
    weight = fb.pack(fb.quantize(np.ones((64, 256)), scheme), activations="int8")
    found = fb.explain(fb.linear, np.ones((rows, 256), "float32"), weight)
    assert found.kernel == "cpu.avx512_vnni"
    assert reason in str(found.refused["cpu.amx_int8"])


def test_check_has_samples_for_both_tiers(amx):
    calls = (x.on("numpy", "cpu") for x in samples.samples() if x.operation == "linear")
    reached = {kernel for call in calls if call for kernel in check.admitted(call, False)}
    assert reached >= {"cpu.amx_bf16", "cpu.amx_int8"}


def test_a_fused_prompt(amx, without_gradients):
    model, fused, _ = pair(small("llama", activations="int8"))
    for length in (17, 70):
        got, wanted = (x(tokens(1, length)).logits for x in (fused, model))
        assert torch.dist(got, wanted) < 0.03 * wanted.norm()


@pytest.mark.parametrize(
    ("tier", "dot", "activations", "wanted"),
    [
        (tiers.AMX_BF16, INSTRUCTIONS[0], None, "tdpbf16ps"),
        (tiers.AMX_INT8, INTEGER_DOTS[0], "int8", "tdpbssd"),
    ],
)
def test_the_machine_code(tier, dot, activations, wanted, amx, monkeypatch):
    operands = (
        fb.ones((32, 64), "bf16"),
        fb.pack(fb.quantize(np.ones((64, 64)), "mxfp4"), activations=activations),
    )
    forms = (form_of(as_operand("", x).operand) for x in operands)
    (found,) = strategy.candidates(tier.target(XEON), dot, *forms)
    (routine,) = found.tiles.values()
    monkeypatch.setattr(type(routine), "text", machines.real_text)
    used = re.findall(r"\t(ldtilecfg|tdp\w+|tilerelease)", routine.assembly())
    assert (used[0], set(used[1:])) == ("ldtilecfg", {wanted, "tilerelease"})
    if tier is tiers.AMX_BF16:  # whose every step multiplies two tiles by two
        assert used.count(wanted) % 4 == 0


@pytest.mark.parametrize(
    ("cap", "answers", "kernel"),
    [("", [True], "cpu.amx_bf16"), ("", [False], "cpu.avx512"), ("avx512", [], "cpu.avx512")],
)
def test_the_tiers_need_permission_which_a_cap_forgoes(cap, answers, kernel, monkeypatch):
    answers, x = answers.copy(), np.ones((16, 16), "bfloat16")
    monkeypatch.setenv("FEWBITS_ISA", cap)
    monkeypatch.setattr(llvm, "describe_host", lambda: (XEON.triple, XEON.cpu, XEON.features))
    monkeypatch.setattr(permission, "_is_granted", answers.pop)
    monkeypatch.setattr(permission, "sys", SimpleNamespace(platform="linux"))
    with pretending(host.__wrapped__()):
        assert (fb.explain(fb.linear, x, x).kernel, answers) == (kernel, [])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux needs a request")
def test_linux_denies_what_the_cpu_lacks():
    assert not permission._is_granted() or "amx-tile" in llvm.describe_host()[2]
