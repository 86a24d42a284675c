"""Elementwise functions, reductions and fusion against the reference."""

import itertools

import numpy as np
import pytest
from places import assert_same, on

import fewbits as fb
from fewbits.backends.gpu import evaluate
from fewbits.cli.check import verdicts
from fewbits.cli.samples import samples
from fewbits.ops.functions.ufuncs import Ufunc

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
UFUNCS = sorted(
    {x for x in vars(fb).values() if isinstance(x, Ufunc)} - {fb.float_power, fb.ldexp}, key=repr
)


def compare(gpu, function, *arguments, tolerance=0, **options):
    got = function(*(gpu.put(x) if isinstance(x, np.ndarray) else x for x in arguments), **options)
    with fb.use("reference"):
        wanted = function(*arguments, **options)
    for ours, theirs in zip(
        *(x if isinstance(x, tuple) else (x,) for x in (got, wanted)), strict=True
    ):
        ours = gpu.get(ours)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if tolerance:
            np.testing.assert_allclose(
                ours.astype(float),
                theirs.astype(float),
                tolerance,
                tolerance,
                err_msg=str(function),
            )
        else:
            np.testing.assert_array_equal(ours.astype(float), theirs.astype(float), str(function))


@pytest.mark.every_triton
@on("sm_90")
def test_every_function(gpu, rng):
    special = np.array(
        [0, -0.0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan, 1e-40, 3e38], np.float32
    )
    for function in UFUNCS:
        grids = np.meshgrid(
            *[special] * min(function._arity, 2), *[special[:1]] * (function._arity > 2)
        )
        arguments = [np.append(grid, rng.standard_normal(200, np.float32)) for grid in grids]
        compare(gpu, function, *arguments, tolerance=4e-7)
    integers = rng.integers(-128, 128, (2, 99), np.int8)
    for function in (fb.floor_divide, fb.remainder, fb.power, fb.absolute, fb.less, fb.logical_xor):
        compare(gpu, function, *integers[: function._arity])


@on("sm_90", "cupy gfx90a", "sm_61")
def test_fused_arithmetic_gives_the_same_bits(gpu, rng):
    function = fb.fuse(
        lambda x, y, z, gain, n: ((x * gain + y) / fb.sqrt(abs(z)), fb.where(x > y, n, -0.0), z)
    )
    x, y, z = (
        rng.standard_normal(shape).astype("float16") for shape in ((2, 9, 70), (70,), (9, 1))
    )
    compare(gpu, function, x, y, z, 0.3, 2)
    compare(gpu, fb.fuse(lambda a, b: ((a * b).sum(-1), b)), x[0, :, :0], z)
    there = gpu.put(x)
    assert_same(gpu.get(fb.add(there.swapaxes(1, 2), 1)), x.swapaxes(1, 2) + 1)
    assert_same(gpu.get(fb.add(there[0], there[:, :1], out=there)), x[0] + x[:, :1])
    assert_same(
        gpu.get(fb.arange(300, 5000, 3, "fp16", like=there)), np.arange(300, 5000, 3).astype("f2")
    )


@on("sm_90")
@pytest.mark.parametrize(
    "name", ["nansum", "prod", "nanvar", "min", "nanargmax", "all", "logsumexp", "layer_norm"]
)
def test_reductions(gpu, rng, name):
    x = (rng.standard_normal((3, 5, 21)) / 4 + 1).astype(np.float32)
    x[1, 2, 3], x[2, 3, 4] = np.nan, 0
    for axis in (None, 0, -1, (0, 2)):
        compare(gpu, getattr(fb, name), x, axis=axis, tolerance=2e-6)
    compare(
        gpu,
        getattr(fb, name),
        x[:0],
        axis=0 if "min" not in name != "nanargmax" else 1,
        tolerance=2e-6,
    )


@pytest.mark.sweep(at_most=1)
@pytest.mark.every_triton
@on("sm_90")
@pytest.mark.parametrize("shape", [(2, 2100), (300, 20)], ids=str)
def test_every_way_of_cutting_the_work(gpu, rng, monkeypatch, shape):
    monkeypatch.setattr(evaluate, "_TILE", 512)
    monkeypatch.setattr(evaluate, "_LONGEST_ROW", 1024)
    x = rng.integers(-4, 5, shape).astype("float16")
    both = fb.fuse(lambda x, axis: (x - x.max(axis, keepdims=True), x.sum(axis)))
    for axis in (None, int(shape[0] < shape[1])):
        compare(gpu, both, x, None if axis is None else (axis,))
        compare(gpu, fb.argmin, x, axis=axis)
        compare(gpu, fb.cumsum, x, axis=axis)
        compare(gpu, fb.log_softmax, x, axis=axis, dtype="float32", tolerance=2e-6)


@on("sm_90")
@pytest.mark.parametrize("rows", [1, 20])
def test_a_function_as_an_activation(gpu, rng, rows):
    x, weight = (rng.integers(-3, 4, (n, 32)).astype("float16") for n in (rows, 9))
    compare(gpu, fb.linear, x, weight, activation=lambda z: fb.where(z > 0, z * z, fb.floor(z / 4)))


@on()
def test_the_samples_of_check_and_large_arrays(gpu, rng):
    mine = [
        s
        for s in samples()
        if fb.explain(s.function, *s.arguments, device="sm_90").kernel == "gpu.evaluate"
    ]
    assert {problem for s in mine for _, problem in verdicts(s, gpu.library, gpu.device)} == {None}
    x = rng.integers(-4, 5, (300, 20000)).astype("float16")
    for function, axis in itertools.product((fb.sum, fb.argmax, fb.cumsum), (None, 0, 1)):
        compare(gpu, function, x, axis=axis)


@on("sm_90", "cupy gfx942")
def test_captured_numbers_share_one_program(gpu):
    x = np.arange(80, dtype=np.float32).reshape(2, 40)
    for c in (3, 5):
        compare(gpu, fb.fuse(lambda x, n, c=c: (x * (c + 0.5) + n - c).max(-1)), x, 7)
    assert not gpu.machine or len({source for source, *_ in gpu.machine.launches}) == 1
