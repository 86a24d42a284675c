"""Devices, streams, waiting, and what a Quantized or a Packed does on a GPU."""

import copy
import json
import pickle
import sys

import interpreter
import numpy as np
import pytest
import simulated
import torch
from harness import run_python
from places import Place, assert_same, assert_same_quantized, on

import fewbits as fb
import fewbits.torch as fbt
from fewbits.backends.gpu import compiler
from fewbits.cli import samples
from fewbits.cli.samples import values_of
from fewbits.ops.convert.cast import CAST

X = np.random.default_rng(0).standard_normal((12, 64)).astype(np.float16)


def everything(x):
    """Each operation, on one array."""
    q = fb.quantize(x, "nvfp4")
    weight, one = fb.pack(q), fb.ones(1, "float32", like=x)
    fb.round_to(x, "e2m1"), fb.dequantize(weight), fb.quantize(x, "fp8", scale=0.5)
    fb.cast(x[:4], "fp16", out=x[1:5])
    return fb.linear(x, weight, scale=one), fb.linear(x[:1], q[2:5], 1.0), fb.softmax(x)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_each_array_gets_its_own_device_and_stream_and_nothing_waits(library):
    with simulated.machine_with("sm_90", "sm_75", run=interpreter.run) as machine:
        machine.streams = {key: 100 + i for i, key in enumerate(machine.streams)}
        for index, kernel in enumerate(["gpu.half", "gpu.panels"]):
            place = Place(library, f"cuda:{index}")
            x = place.put(X)
            assert fb.explain(fb.linear, x, x).kernel == kernel
            machine.waits, machine.launches = 0, []
            results = everything(x)
            assert (machine.waits, machine.current) == (0, 0)
            used = {(source.gpu.name, *where) for source, *where in machine.launches}
            assert used == {(machine.names[index], index, machine.streams[library, index])}
            for got, wanted in zip(results, everything(X.copy()), strict=True):
                np.testing.assert_allclose(place.get(got), wanted, atol=0.05)
        machine.streams[library, 1] = 7
        fb.cast(x, "float32")
        assert machine.launches[-1][1:] == (1, 7)


@on()
def test_a_graph_captures_every_operation(gpu):
    if gpu.library != "torch":
        pytest.skip("torch's graphs")
    x, graph = gpu.put(X), torch.cuda.CUDAGraph()
    with torch.cuda.device(gpu.device):
        everything(x)
        with torch.cuda.graph(graph):
            results = everything(x)
        x.copy_(gpu.put(X[::-1]))
        graph.replay()
        for got, wanted in zip(results, everything(gpu.put(X[::-1])), strict=True):
            assert_same(gpu.get(got), gpu.get(wanted))


@on()
def test_work_is_ordered_on_a_side_stream(gpu):
    if gpu.library != "torch":
        pytest.skip("torch's streams")
    x = gpu.put(X)
    fb.cast(x, "float32")
    torch.cuda.synchronize(gpu.device)
    with torch.cuda.stream(torch.cuda.Stream(gpu.device)):
        torch.cuda._sleep(10**8)
        assert_same(gpu.get(fb.cast(x.neg_(), "float32")), -X.astype(np.float32))


@pytest.mark.sweep(at_most=2)
@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp4"])
def test_no_weight_is_expanded(target, scheme, monkeypatch):
    with simulated.machine_with(target, run=lambda *_: None) as machine:
        sizes, allocate = [], machine.allocate
        dense = torch.empty((32768, 8192), dtype=torch.half, device="cuda:0")
        weight = fb.quantize(dense, scheme)
        assert fb.pack(weight).nbytes == weight.nbytes
        monkeypatch.setattr(
            machine, "allocate", lambda *a: (x := allocate(*a), sizes.append(x.nbytes))[0]
        )
        for rows in (1, 9):
            fb.linear(dense[:rows], weight)
        assert (
            sum(sizes) < 36 << 20 < weight.nbytes / 3
            if target == "sm_75"
            else sizes == [65536, 9 * 65536]
        )


@on("sm_90", "cupy sm_90", "sm_61")
def test_pickles_and_files(gpu, tmp_path):
    q, wanted = fb.quantize(gpu.put(X), "nvfp4"), fb.quantize(X, "nvfp4")
    assert q.nbytes == wanted.nbytes
    assert_same_quantized(gpu, copy.deepcopy(q), wanted)
    for weight, values in ((q, fb.dequantize(wanted)), (gpu.put(X), X.astype(np.float32))):
        again = pickle.loads(pickle.dumps(fb.pack(weight)))
        assert_same(gpu.get(fb.dequantize(again)), values)
    fb.save(tmp_path / "a.safetensors", {"q": fb.pack(q), "x": gpu.put(X)[:, ::2]})
    loaded = fb.load(tmp_path / "a.safetensors")
    assert_same(fb.dequantize(loaded["q"]), fb.dequantize(wanted))
    assert_same(loaded["x"], X[:, ::2])


@pytest.mark.parametrize(("library", "kind"), [("torch", torch.Tensor), ("cupy", np.ndarray)])
def test_a_pickle_opens_without_its_gpu(library, kind):
    with simulated.machine_with("sm_90", "sm_90", run=interpreter.run):
        x = Place(library, "cuda:1").put(X)
        stored = pickle.dumps([fb.quantize(x, "nvfp4"), fb.pack(x)])
    with simulated.machine_with("sm_90", run=interpreter.run):
        q, packed = pickle.loads(stored)
    assert isinstance(q.data, kind)
    assert_same(values_of(q), values_of(fb.quantize(X, "nvfp4")))
    assert_same(values_of(packed), X.astype(float))


@on("sm_90", "cupy sm_90")
def test_a_packed_weight_owns_its_memory(gpu):
    q = fb.quantize(gpu.put(X), "nvfp4")
    packed, before = fb.pack(q), values_of(q)
    for part in (q.data, q.global_scale):
        fb.cast(fb.ones(part.shape, part.dtype, like=part), part.dtype, out=part)
    assert_same(values_of(packed), before)


@on("sm_90", "cupy sm_90")
@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4"])
def test_indexing(gpu, rng, scheme):
    q = fb.quantize(rng.standard_normal((2, 3, 5, 160)), scheme)
    there, rows = gpu.put(q), np.array([2, 0])
    for key in [
        1,
        (..., slice(128, None)),
        (0, slice(None), rows),
        slice(None, None, -1),
        (None, 1, rows),
        rows > 0,
    ]:
        assert_same_quantized(gpu, there[key], q[key])
    assert_same_quantized(gpu, there[0, gpu.put(rows)], q[0, rows])


def test_moving():
    q = fb.quantize(X, "nvfp4")
    with simulated.machine_with("sm_90", "sm_90", run=interpreter.run):
        there = q.to("cuda")
        assert there.to(torch.device("cuda", 0)) is there
        assert q.to("cpu") is q
        assert_same_quantized(Place("torch", "cuda:0"), there, q)
        other = there.to(sys.modules["cupy"].cuda.Device(1))
        assert_same_quantized(Place("cupy", "cuda:1"), other, q)
        assert_same_quantized(Place("numpy", "cpu"), other.to("cpu"), q)
        assert_same_quantized(Place("torch", "cpu"), there.to("cpu"), q)
        adopted = fb.Quantized(fb.quantize(X, "fp8").to("cuda").data, 2.0, "fp8-tensor")
        assert Place("torch", "cuda:0").get(adopted.scale).tolist() == [[2.0]]


@on()
def test_cupy_to_torch_shares_memory(gpu):
    if gpu.library != "cupy" or not torch.cuda.is_available():
        pytest.skip("needs both libraries")
    x = gpu.put(X)
    assert fb.to_torch(x[:, ::2]).data_ptr() == x.data.ptr


def test_an_old_gpu_warns_once_and_is_right(monkeypatch):
    monkeypatch.setattr(CAST, "_warned", set())
    with simulated.machine_with("sm_61", run=interpreter.run) as machine:
        place = Place("torch", "cuda:0")
        with pytest.warns(fb.PerformanceWarning, match="needs compute capability 7.0") as caught:
            fb.cast(place.put(X), "float32")
        assert caught[0].filename == __file__
        assert_same(place.get(fb.cast(place.put(X), "bf16")), X.astype("bfloat16"))
        assert not machine.launches


@on("sm_90")
@pytest.mark.parametrize("kernel", ["cpu", "reference"])
def test_a_host_kernel_can_be_forced(gpu, kernel):
    with fb.use(kernel):
        q = fb.quantize(gpu.put(X[:, :61]), "mxfp6")
    with fb.use("reference"):
        packed = fb.pack(q)
    assert_same_quantized(gpu, q, fb.quantize(X[:, :61], "mxfp6"))
    np.testing.assert_array_equal(
        gpu.get(fb.linear(gpu.put(np.eye(61, dtype="f4")), packed)).T, values_of(q)
    )


@on("sm_90")
def test_a_weight_can_be_packed_by_way_of_the_cpu(gpu):
    with fb.use("cpu"):
        packed = fb.pack(gpu.put(X))
    assert_same(gpu.get(fb.linear(gpu.put(np.eye(64, dtype="f2")), packed)), X.T)


@on("sm_90", "cupy sm_90")
def test_scales_are_converted(gpu):
    q = fb.quantize(X, "fp8", scale=0.25)
    assert_same_quantized(
        gpu, fb.Quantized(gpu.put(q).data, gpu.put(q.scale.astype("f2")), "fp8"), q
    )


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_graph_may_not_freeze_fresh_entropy(library):
    with simulated.machine_with("sm_90", run=interpreter.run) as machine:
        x, machine.capturing = Place(library, "cuda:0").put(X), True
        for function, target in [(fb.cast, "bf16"), (fb.round_to, "e2m1"), (fb.quantize, "fp8")]:
            function(x, target, rounding="stochastic", seed=1)
            with pytest.raises(ValueError, match="same random bits"):
                function(x, target, rounding="stochastic")


def test_a_driver_that_is_too_old_means_no_gpu():
    with simulated.machine_with("sm_90", run=interpreter.run) as machine:
        stored, machine.works = pickle.dumps(fb.quantize(X, "fp8").to("cuda")), False
        assert pickle.loads(stored).data.is_cpu


def test_bad_input():
    def forced(name, *call):
        with fb.use(name):
            call[0](*call[1:])

    with simulated.machine_with("sm_75", "sm_90", run=interpreter.run) as machine:
        x, other, cupy = (
            Place(*where).put(X)
            for where in [("torch", "cuda:0"), ("torch", "cuda:1"), ("cupy", "cuda:0")]
        )
        q, askew = fb.quantize(X, "fp8"), sys.modules["cupy"].ndarray((3,), "f2", cupy.data + 1)
        for error, message, call in [
            (
                ValueError,
                r"different devices \(cuda:0 and cuda:1\). Move",
                lambda: fb.linear(x, other),
            ),
            (ValueError, r"\(cuda:0 and cpu\).*\.to\(device\)", lambda: fb.linear(x, q)),
            (ValueError, "different devices", lambda: fb.linear(x, x, X[:, 0])),
            (ValueError, "different devices", lambda: fb.linear(X, X, scale=x[0, 0])),
            (ValueError, "different devices", lambda: fb.quantize(x, "fp8", scale=np.ones(12))),
            (ValueError, "positive and finite", lambda: fb.quantize(x, "fp8", scale=0)),
            (TypeError, "on a GPU it must be float32", lambda: fb.linear(x, x, scale=x[0, 0])),
            (TypeError, "cupy has no dtype.*quantize", lambda: fb.cast(cupy, "e4m3fn")),
            (TypeError, "both torch and CuPy", lambda: fb.linear(x, cupy)),
            (ValueError, "misaligned", lambda: fb.cast(askew, "float32")),
            (ValueError, "Move it to the CPU", lambda: fb.to_numpy(x)),
            (ValueError, "there is no cuda:2", lambda: q.to("cuda:2")),
            (ValueError, "unknown device 'tpu'", lambda: q.to("tpu")),
            (
                fb.NoKernelError,
                "(?s)capability 8.9.*Leave out use",
                lambda: forced("gpu.fp8", fb.linear, x, x),
            ),
            (fb.NoKernelError, "move them to a GPU", lambda: forced("gpu", fb.cast, X, "bf16")),
        ]:
            with pytest.raises(error, match=message):
                call()
        assert not machine.launches


@pytest.mark.parametrize(
    ("version", "message"), [(None, "which is missing"), ("3.5.1", "later Triton than 3.5.1")]
)
def test_a_missing_triton(monkeypatch, version, message):
    if version:
        monkeypatch.setattr("triton.__version__", version)
    else:
        monkeypatch.setitem(sys.modules, "triton", None)
    compiler.compiled.cache_clear()
    with simulated.machine_with("sm_90", run=None):
        x = Place("torch", "cuda:0").put(X)
        with pytest.raises(ImportError, match=f"{message}.*pip install"):
            fb.cast(x, "float32")
        with fb.use("cpu"):
            assert_same(values_of(fb.cast(x, "float32")), X.astype(float))


def test_explaining_needs_neither_triton_nor_torch():
    script = """
        import sys
        sys.modules["triton"] = sys.modules["torch"] = None
        from fewbits.cli import main
        assert main(["info", "--device", "sm_75", "--json"]) == 0
    """
    report = json.loads(run_python(script))
    assert report["kernels"]["matmul with many rows of fp16"]["nvfp4"] == "gpu.panels"
    assert "8.9" in report["unavailable"]["gpu.fp8"][0]


def test_the_commands_find_a_gpu(run, monkeypatch, capsys):
    few = [s for s in samples.samples() if s.label in ("to e4m3fn", "one row of float16 x mxfp4")]
    monkeypatch.setattr("fewbits.cli.check.samples", lambda: few)
    with simulated.machine_with("sm_86", run=interpreter.run) as machine:
        assert "On sm_86" in run("info")
        cpu, by_torch, by_cupy = json.loads(run("check", "--json"))["devices"]
        assert cpu["kernels"]["cpu.generic"] == {"passed": 2, "failed": []}
        assert list(by_torch["kernels"]) == ["gpu.cast", "gpu.rows", "gpu.half", "gpu.fma"]
        assert (by_cupy["library"], by_cupy["target"], len(by_cupy["kernels"])) == (
            "cupy",
            "sm_86",
            3,
        )
        machine.run = lambda *_: None
        assert fb.cli.main(["check", "--device", "gpu"]) == 1
        assert (
            "gpu.rows, linear, one row of float16 x mxfp4: 136 values differ"
            in capsys.readouterr().out
        )
        assert "no device 'cuda:3', only cpu, cuda:0" in run(
            "check", "--device", "cuda:3", status=1
        )


@on("sm_90")
def test_a_packed_model_moves_to_the_gpu_and_back(gpu):
    if gpu.library != "torch":
        pytest.skip("models are torch's")
    model = torch.nn.Sequential(torch.nn.Embedding(40, 64), torch.nn.Linear(64, 40, bias=False))
    model[1].weight, ids = model[0].weight, torch.tensor([3, 39])
    fbt.quantize_(model, "nvfp4")
    wanted = model(ids)
    move = (
        (lambda x: torch.empty(x.shape, dtype=x.dtype, device=gpu.device)) if gpu.machine else None
    )
    model = model._apply(move) if move else model.to(gpu.device)
    assert model[0].weight._matrices is model[1].weight._matrices
    torch.testing.assert_close(model(gpu.put(ids.numpy())).cpu(), wanted, rtol=1e-4, atol=1e-4)
    assert torch.equal(model.cpu()(ids), wanted)
