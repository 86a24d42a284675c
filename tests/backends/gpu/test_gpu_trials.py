"""Each kind of kernel is tried against the reference before its first use on a device."""

import warnings

import interpreter
import numpy as np
import pytest
import simulated
import support
import torch
from places import Place, assert_same, on

import fewbits as fb
from fewbits.ops import probes, trials

X = np.random.default_rng(0).integers(-3, 4, (12, 64)).astype(np.float16)
GPU = Place("torch", "cuda:0")


def untried(*names, run=interpreter.run):
    return simulated.machine_with(*names, run=run, tried=False)


def accepted(kind, gpu):
    """Whether the hardware admits this kind of kernel for its own probe."""
    with fb.use("reference"):
        probe = probes.PROBES[kind]()
    with fb.use(kind.partition(",")[0]):
        return bool(fb.explain(probe.function, *map(gpu.put, probe.arguments)).kernel)


@pytest.mark.sweep(at_most=3)
@on("sm_100", "cupy sm_75", "gfx942")
@pytest.mark.parametrize("kind", probes.PROBES)
def test_a_right_kernel_passes(gpu, kind):
    if not accepted(kind, gpu):
        pytest.skip("this GPU refuses the kernel")
    assert probes.mismatch(kind, gpu.library, gpu.device) is None


@pytest.mark.slow
@pytest.mark.parametrize("target", support.TARGETS)
def test_each_kernel_has_a_probe_that_it_accepts_and_that_notices_if_it_does_nothing(target):
    kernels = support.admitted(target, support.samples()) | {"gpu.fma", "gpu.attention_fma"}
    kinds = [kind for kind in probes.PROBES if kind.partition(",")[0] in kernels]
    assert kernels <= set(kinds)
    with simulated.machine_with(target, run=lambda *_: None):
        for kind in kinds:
            problem = probes.mismatch(kind, "torch", "cuda:0")
            assert problem is None if kind in support.UNCOMPILED else "values differ" in problem


def test_no_kernel_lacks_a_probe():
    assert {kind.partition(",")[0] for kind in probes.PROBES} == set(support.KERNELS)


def wrong(source, *arguments):
    """The tensor cores' programs halve their sums."""
    if "tl.dot" in source.text and "ieee" not in source.text:
        source = source._replace(text=source.text.replace("tl.dot(", "0.5 * tl.dot("))
    interpreter.run(source, *arguments)


def unlaunchable(source, *arguments):
    if "tl.dot" in source.text and "ieee" not in source.text:
        raise RuntimeError("cuLaunchKernel failed on GPU 0: too many resources requested.")
    interpreter.run(source, *arguments)


@pytest.mark.parametrize(
    ("run", "reason"), [(wrong, "values differ"), (unlaunchable, "RuntimeError: cuLaunchKernel")]
)
def test_a_bad_kernel_gives_way(run, reason):
    with untried("sm_90", "sm_90", run=run) as machine:
        x = GPU.put(X)
        assert (fb.explain(fb.linear, x, x).kernel, machine.launches) == ("gpu.half", [])
        with pytest.warns(fb.PerformanceWarning, match=f"gpu.half failed.*{reason}") as caught:
            assert_same(GPU.get(fb.linear(x, x)), X @ X.T)
        assert [warning.filename for warning in caught] == [__file__]
        explained = fb.explain(fb.linear, x, x)
        assert explained.kernel == "gpu.fma"
        assert reason in explained.refused["gpu.half"][0]

        machine.launches = []  # it warns once, and another shape needs no trial
        with fb.use("gpu"):
            assert_same(GPU.get(fb.linear(x[1:], x)), X[1:] @ X.T)
        assert len(machine.launches) == 1

        other = Place("torch", "cuda:1").put(X)
        assert fb.explain(fb.linear, other, other).kernel == "gpu.half"
        assert fb.explain(fb.linear, x, x, device="sm_90").kernel == "gpu.half"
        with fb.use("gpu.half"):
            assert fb.explain(fb.linear, x, x).kernel == "gpu.half"


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        ("gpu.cast", lambda: fb.dequantize(GPU.put(fb.quantize(X, "nvfp4")))),
        ("gpu.evaluate", lambda: fb.add(GPU.put(X), 1)),
    ],
)
def test_a_fault_in_a_kernels_second_job_is_noticed(kind, call):
    def partly(source, *arguments):
        has_scales = any("grid" in parameter.name for parameter in source.parameters)
        if not has_scales if source.name == "cast" else "tl.sum" in source.text:
            interpreter.run(source, *arguments)

    with untried("sm_90", run=partly), pytest.warns(fb.PerformanceWarning) as caught:
        call()
    assert f"{kind} failed its trial" in str(caught[0].message)


def test_the_host_is_the_last_resort():
    with untried("sm_90", run=lambda *_: None), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(GPU.get(fb.cast(GPU.put(X), "float32")), X.astype("f4"))
    assert "gpu.cast failed its trial" in str(caught[0].message)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_capture_puts_the_trial_off(library):
    with untried("sm_90") as machine:
        x = Place(library, "cuda:0").put(X)
        for capturing, launches, waits in [(True, 1, False), (False, 3, True), (False, 1, False)]:
            machine.capturing, machine.launches, machine.waits = capturing, [], 0
            fb.cast(x, "float32")
            assert (len(machine.launches), bool(machine.waits)) == (launches, waits)


def test_random_state_is_left_alone():
    def stepped(tried):
        with simulated.machine_with("sm_90", run=interpreter.run, tried=tried):
            torch.manual_seed(0)
            arrays = [GPU.put(abs(X).astype("bfloat16")) for _ in range(4)]
            fb.adamw_step(*arrays, step=1)
            assert trials.VERDICTS["gpu.step", "torch", "cuda:0"] == []
            return GPU.get(arrays[0]), torch.get_rng_state().numpy()

    with torch.random.fork_rng(devices=[]):
        for ours, wanted in zip(stepped(False), stepped(True), strict=True):
            assert_same(ours, wanted)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_lack_of_memory_is_not_held_against_a_kernel(error):
    def full(*_):
        raise error.with_traceback(None)

    with untried("sm_90", run=full) as machine:
        with pytest.raises(type(error)):
            fb.cast(GPU.put(X), "float32")
        machine.run = interpreter.run
        fb.cast(GPU.put(X), "float32")
        assert trials.VERDICTS == {("gpu.cast", "torch", "cuda:0"): []}


@pytest.mark.slow
def test_fitting_and_gradients_have_trials_of_their_own():
    with untried("sm_90"):
        fb.quantize(GPU.put(X), "q4_1")
        x = GPU.put(X).requires_grad_()
        result = fb.attention(x, x, x)
        with torch.no_grad():
            result.grad_fn.apply(x)
        kinds = "quantize, fitting", "attention_half", "attention_half, for gradients", "evaluate"
        assert {(f"gpu.{kind}", "torch", "cuda:0"): [] for kind in kinds} == trials.VERDICTS
