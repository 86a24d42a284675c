"""The optimizer steps give the reference's bits."""

import ctypes

import interpreter
import numpy as np
import pytest
import simulated
from places import Place, assert_same, on

import fewbits as fb
from fewbits.backends.gpu import launch
from fewbits.ops.optimizers import batches
from fewbits.plan.calls import Rates, Rule


@on("sm_90", "cupy sm_75")
@pytest.mark.parametrize(
    ("name", "wide"), [("float16", False), ("float16", True), ("bfloat16", False)]
)
def test_momentum_sgd_update(gpu, name, wide, rng):
    arrays = list(rng.standard_normal((3, 1025)).astype(name))
    placed, lr = [gpu.put(x) for x in arrays], np.float32([0.1])
    options = {"momentum": 0.9, "weight_decay": 0.01, "nesterov": True, "fp32_update": wide}
    fb.momentum_sgd_update(*placed[:2], gpu.put(lr), placed[2], **options)
    with fb.use("reference"):
        fb.momentum_sgd_update(*arrays[:2], lr, arrays[2], **options)
    for got, wanted in zip(placed, arrays, strict=True):
        assert_same(gpu.get(got), wanted)


@pytest.mark.sweep
@pytest.mark.every_triton
@on("sm_90", "cupy gfx942")
@pytest.mark.parametrize("kernel", ["gpu", "cpu"])
@pytest.mark.parametrize(("name", "update"), [("bfloat16", "stochastic"), ("float16", "kahan")])
def test_many_parameters(gpu, kernel, name, update, rng):
    shapes = [(), (3, 700), (0,), (1024,), (5,), (9, 2, 11)]
    hosted = [[np.array(rng.random(s), t) for s in shapes] for t in (name, name, *["bfloat16"] * 3)]
    placed = [list(map(gpu.put, column)) for column in hosted]

    def step(columns):
        *arrays, owed = ([*x[:-1], x[-1][:, 0], x[-1][:, 1]] for x in columns)
        owed = owed if update == "kahan" else None
        fb.adamw_step(*arrays, step=2, update=update, compensation=owed, seed=3)

    for _ in range(2):
        waits = gpu.machine and gpu.machine.waits
        with gpu.using(kernel):
            step(placed)
        with fb.use("reference"):
            step(hosted)
    if gpu.machine and kernel == "gpu":
        assert gpu.machine.waits == waits
        assert [source.name for source, *_ in gpu.machine.launches[-3:]] == [
            "steps",
            "step",
            "step",
        ]
    for got, wanted in zip(*(sum(columns, []) for columns in (placed, hosted)), strict=True):  # noqa: RUF017
        assert_same(gpu.get(got), wanted)


@pytest.mark.every_triton
@on("sm_90", "cupy gfx942")
@pytest.mark.parametrize("shape", [(37, 70), (3, 16)])
def test_state_in_bytes(gpu, shape, rng):
    blocks = shape[0], -(-shape[1] // 32)
    hosted = {role: rng.standard_normal(shape).astype("bfloat16") for role in ("param", "grad")}
    hosted |= {role: np.zeros(shape, np.int8) for role in ("momentum", "variance")}
    hosted |= {f"{role}_scale": np.zeros(blocks, np.int16) for role in ("momentum", "variance")}
    placed = {role: gpu.put(x) for role, x in hosted.items()}
    rates = Rates(0.1, 0, keep=0.9, take=0.1, unbias=1, keep2=0.99, take2=0.01, unbias2=1, eps=1e-8)
    for key in range(2):
        for arrays, kernel in ((placed, gpu.using("gpu")), (hosted, fb.use("reference"))):
            columns = {role: [x] for role, x in arrays.items()}
            with kernel:
                batches.run(
                    "step",
                    [batches.Update(Rule("adam", "stochastic"), rates, key, columns, ((0, 0),))],
                )
    for role, wanted in hosted.items():
        assert_same(gpu.get(placed[role]), wanted)


@on("sm_90")
def test_a_step_that_counts_is_not_captured(gpu, monkeypatch):
    param, grad = (gpu.put(np.ones(4, "float32")) for _ in range(2))
    monkeypatch.setattr("fewbits.arrays.gpu_libraries._Torch.is_capturing", lambda _: True)
    with pytest.raises(ValueError, match="CUDA graph"):
        fb.sgd_step(param, grad, lr=0.1)
    with pytest.raises(ValueError, match="different devices"):
        fb.momentum_sgd_update(grad, np.ones(4, "float32"), 0.1, param)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_captured_update_uploads_nothing_and_outlives_every_table(library, rng):
    """On a simulated GPU, whose graph is the list of launches with copies of their arguments."""
    graph = []

    def run(source, programs, pointers, allocations):
        if not machine.capturing:
            return interpreter.run(source, programs, pointers, allocations)
        values = [ctypes.c_uint64(ctypes.c_uint64.from_address(at).value) for at in pointers]
        graph.append((source, programs, values))

    def update(grads, buffers, params):
        fb.momentum_sgd_update(grads, buffers, 0.5, params, momentum=0.5)

    with simulated.machine_with("sm_90", run=run) as machine:
        gpu = Place(library, "cuda:0", machine)
        hosted = [[rng.random(n).astype("float16") for n in (5, 1100)] for _ in range(3)]
        placed, *others = ([list(map(gpu.put, xs)) for xs in hosted] for _ in range(7))
        update(*others.pop())
        waits, machine.capturing = machine.waits, True
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launch, "load", None)  # the warm-up call has loaded every kernel
            update(*placed)
        assert machine.waits == waits
        machine.capturing = False
        for arrays in others:
            update(*arrays)
        alive = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in machine.storages]
        for source, programs, values in graph:
            interpreter.run(source, programs, list(map(ctypes.addressof, values)), alive)
        with fb.use("reference"):
            update(*hosted)
        for got, wanted in zip(placed[2], hosted[2], strict=True):
            assert_same(gpu.get(got), wanted)


def test_each_simulated_stream_uploads_its_own_table():
    with simulated.machine_with("sm_90", run=interpreter.run) as machine:
        gpu = Place("torch", "cuda:0", machine)
        params, grads = ([gpu.put(np.ones(4, "float32")) for _ in range(2)] for _ in range(2))
        uploads = []
        for machine.streams["torch", 0] in (0, 0, 7, 7):
            waits = machine.waits
            fb.sgd_step(params, grads, lr=0.1)
            uploads.append(machine.waits > waits)
    assert uploads == [True, False, True, False]
