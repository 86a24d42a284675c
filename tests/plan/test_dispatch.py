import re
import threading

import numpy as np
import pytest
from harness import run_python

import fewbits as fb
from fewbits.ops.matmul.products import LINEAR
from fewbits.ops.tracing.evaluate import EVALUATE

HALF, SINGLE = np.ones((4, 4), "bfloat16"), np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("device", "x", "kernel"),
    [
        ("zen4", HALF, "cpu.avx512_bf16"),
        ("zen4", SINGLE, "cpu.avx512"),
        ("avx512", HALF, "cpu.avx512"),
        ("zen3", HALF, "cpu.avx2"),
        ("avx2", SINGLE, "cpu.avx2"),
        ("generic", HALF, "cpu.generic"),
        ("neon", HALF, "cpu.neon"),
    ],
)
def test_explain_lists_every_better_kernel(device, x, kernel):
    e = fb.explain(fb.linear, x, fb.quantize(SINGLE, "fp8"), device=device)
    for_other_calls = re.compile("vnni|dot|i8mm|amx")
    order = [k.name for k in LINEAR.kernels if not (k.on_gpu or for_other_calls.search(k.name))]
    order = [name for name in order if ("avx" if device == "neon" else "neon") not in name]
    assert (e.kernel, list(e.refused)) == (kernel, order[: order.index(kernel)])
    assert all(why and why[0] in str(e) for why in e.refused.values())


def test_explain_runs_nothing():
    out = np.zeros_like(SINGLE)
    assert fb.explain(fb.cast, SINGLE, "float32", out=out).kernel.startswith("cpu.")
    assert not out.any()


def test_a_forced_kernel_runs_or_raises():
    x = SINGLE.astype(float)
    assert fb.explain(fb.linear, x, x, activation="gelu").kernel == "reference"
    with fb.use("cpu.generic"):
        assert fb.explain(fb.linear, x, x).kernel == "cpu.generic"
        with pytest.raises(fb.NoKernelError, match="accurate only to float32"):
            fb.linear(x, x, activation="gelu")
    assert fb.linear(x, x, activation="gelu")[0, 0] == pytest.approx(4, rel=1e-4)


def test_use_belongs_to_its_thread():
    seen = []
    with fb.use("reference"):
        thread = threading.Thread(target=lambda: seen.append(fb.explain(fb.cast, HALF, "f32")))
        thread.start()
        thread.join()
    assert seen[0].kernel.startswith("cpu.")


def test_a_large_fall_back_warns_once(monkeypatch):
    monkeypatch.setattr(EVALUATE, "_warned", set())
    fb.sin(np.ones(4))
    with pytest.warns(fb.PerformanceWarning, match="slow kernel") as caught:
        fb.sin(np.ones(1 << 20))
    assert caught[0].filename == __file__
    assert (fb.sin(np.zeros(1 << 21)) == 0).all()


def test_the_environment_caps_the_instruction_set():
    script = """
        import fewbits as fb
        try:
            print(fb.explain(fb.cast, 1.0, "bf16").kernel)
        except ValueError as error:
            print(error)
    """
    assert run_python(script, {"FEWBITS_ISA": "generic"}) == "cpu.generic"
    assert run_python(script, {"FEWBITS_ISA": "sse"}).startswith("FEWBITS_ISA is 'sse'")


def test_a_model_of_many_layers_shares_one_plan():
    weights = [fb.pack(fb.quantize(SINGLE * i, "fp8")) for i in range(5)]
    LINEAR.forget_plans()
    assert [fb.linear(SINGLE, w)[0, 0].round() for w in weights] == [0, 4, 8, 12, 16]
    assert LINEAR._planned.cache_info().currsize == 1
