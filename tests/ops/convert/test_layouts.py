"""Layouts, against index maps that are written out."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from conftest import running_on
from harness import DATA, guarded
from layout_cases import MAPS, THIRDS, random_chain, stored
from oracles import FLOATS, assert_same

import fewbits as fb


def any_bits(rng, shape, dtype):
    return rng.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]


@pytest.mark.sweep
@pytest.mark.parametrize("name", MAPS)
def test_every_layout_is_its_index_map(backend, name, rng):
    number, shape, _ = MAPS[name]
    assert number is None or fb.Layout.named(number).name == name
    for dtype in ("float16", "float8_e8m0fnu", "int32")[: 3 if backend == "avx512" else 1]:
        x = any_bits(rng, shape, dtype)
        storage, wanted = fb.to_layout(guarded(x), name).storage, stored(x, name)
        assert (storage.shape, storage.dtype, storage.tobytes()) == (
            wanted.shape,
            dtype,
            wanted.tobytes(),
        )
        assert (
            fb.from_layout(fb.Blocked(guarded(wanted.ravel()), name, shape)).tobytes()
            == x.tobytes()
        )


def test_worked_examples():
    storage = fb.to_layout(np.arange(1, 7).reshape(1, 3, 1, 2), 3).storage
    assert storage.ravel().tolist() == [1, 3, 5, *[0] * 13, 2, 4, 6, *[0] * 13]
    x = np.arange(1, 61).reshape(3, 20)
    flat = fb.to_layout(x, 29, dtype="fp16").storage.ravel()
    assert flat[[0, 15, 16, 47, 256, 259, 272, 291]].tolist() == [1, 16, 21, 56, 17, 20, 37, 60]
    assert (flat.size, np.count_nonzero(flat)) == (512, 60)
    assert (fb.to_layout(x, 29, dtype="int8").storage[0, 0, :3, :20] == x).all()


@pytest.mark.parametrize(
    ("name", "shape", "wanted"),
    [
        ("NC1HWC0", (), (1, 1, 1, 1, 16)),
        ("NC1HWC0", (20,), (1, 2, 1, 1, 16)),
        ("NC1HWC0", (20, 3), (1, 2, 3, 1, 16)),
        ("FRACTAL_Z", (20, 3, 5), (30, 1, 16, 16)),
        ("NCHW", (2, 3), (1, 2, 3, 1)),
        ("FRACTAL_NZ", (), (1, 1, 16, 16)),
        ("FRACTAL_NZ", (40,), (1, 3, 16, 16)),
        ("FRACTAL_NZ", (1, 40), (3, 1, 16, 16)),
        ("FRACTAL_NZ", (2, 0, 5), (2, 1, 0, 16, 16)),
    ],
)
def test_low_ranks_and_empty_arrays(backend, name, shape, wanted, rng):
    x = np.array(rng.random(shape), np.float32)
    b = fb.to_layout(x, name)
    assert (b.storage.shape, b.shape, np.count_nonzero(b.storage)) == (wanted, shape, x.size)
    np.testing.assert_array_equal(fb.from_layout(b), x, strict=True)


@pytest.mark.sweep(at_most=8)
@pytest.mark.filterwarnings("ignore:.*has no NaN")
@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int64"])
def test_a_cast_in_the_same_pass(dtype, rng):
    x = (rng.standard_normal((2, 19, 6, 11)) * 40).astype(np.float32)
    x[0, 0, 0, :2] = np.nan, np.inf
    b, wanted = fb.to_layout(x, "NC1HWC0", dtype=dtype), fb.cast(x, dtype)
    assert_same(b.storage, stored(wanted, "NC1HWC0").astype(float))
    assert_same(fb.from_layout(b.T, dtype="float64"), wanted.T.astype(float))


def test_a_lost_nan_warns_from_a_patch_and_from_a_view():
    x = np.full((32, 32), np.nan, np.float32)
    for source in (x, fb.to_layout(x, "ND").T):
        with pytest.warns(RuntimeWarning, match="no NaN"):
            fb.to_layout(source, "FRACTAL_NZ", dtype="e2m1")


def test_from_any_strides_and_any_layout(backend, rng, threads):
    x = any_bits(rng, (20, 70, 9, 30), "bfloat16")
    threads(3)
    for source in (
        np.asfortranarray(x),
        x[::-1, ::2, :, ::-1],
        np.broadcast_to(x[:1, :, :1], x.shape),
    ):
        b = source
        for name in ("nChw8c", "FRACTAL_Z", "NHWC", "NC1HWC0"):
            b = fb.to_layout(b, name)
            assert b.storage.tobytes() == stored(source, name).tobytes()
    adopted = fb.Blocked(np.asfortranarray(b.storage)[::-1], "NC1HWC0", x.shape)
    assert fb.from_layout(adopted).tobytes() == source[::-1].tobytes()
    assert fb.from_layout(adopted.T).tobytes() == source[::-1].T.tobytes()


def strided(x, shape, strides):
    return torch.from_numpy(x).as_strided(shape, strides).numpy()


VIEWS = [
    ("NC1HWC0", (4, 8, 28, 28), lambda x: x.reshape(4, -1), None, "NCHW", "sizes"),
    ("NC1HWC0", (4, 8, 28, 28), None, ((4, 8, 28, 7), (1, 3136, 112, 4)), "NCHW", "sizes"),
    ("NC1HWC0", (4, 8, 28, 28), None, ((4, 8, 28, 28), (1, 3136, 112, 4)), "NCHW", "strides"),
    ("ND", (32, 64), lambda x: x.reshape(-1), None, "FRACTAL_NZ", "sizes"),
    ("FRACTAL_NZ", (32, 64), lambda x: x.reshape(-1), None, "FRACTAL_NZ", "sizes"),
    ("FRACTAL_NZ", (32, 64), lambda x: x.T, None, "FRACTAL_NZ", "sizes"),
    ("FRACTAL_NZ", (32, 32), lambda x: x.T, None, "FRACTAL_NZ", "strides"),
    ("FRACTAL_NZ", (32, 64), None, ((32, 64), (1, 32)), "FRACTAL_NZ", "strides"),
    ("FRACTAL_NZ", (1, 40), lambda x: x.reshape(40, 1), None, "FRACTAL_NZ", "sizes"),
    ("FRACTAL_NZ", (32, 64), lambda x: x[3, None, ..., 5:], None, "ND", "sizes"),
]


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x.reshape(-1, 3), lambda x: x[::-1, 7:], lambda x: x[3:, :300]],
)
@pytest.mark.parametrize(("second", "dtype"), [("ND", "float32"), ("FRACTAL_NZ", "float16")])
def test_a_large_view_is_taken_from_an_unblocked_copy(view, second, dtype, rng):
    x = rng.standard_normal((333, 470)).astype(np.float16)
    seen = view(fb.Blocked(guarded(fb.to_layout(x, "FRACTAL_NZ").storage), "FRACTAL_NZ", x.shape))
    assert "unblocked" in str(fb.explain(fb.to_layout, seen, second, dtype=dtype))
    with fb.use("reference"):
        wanted = fb.to_layout(view(x), second, dtype=dtype).storage
    result = fb.to_layout(seen, second, dtype=dtype).storage
    np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize(("first", "shape", "view", "restride", "second", "why"), VIEWS)
def test_a_view_goes_to_the_general_kernel(first, shape, view, restride, second, why, rng):
    x = rng.standard_normal(shape).astype(np.float16)
    b = fb.Blocked(guarded(fb.to_layout(x, first).storage), first, shape)
    seen, wanted = (view(b), view(x)) if view else (b.as_strided(*restride), strided(x, *restride))
    assert (seen.storage is b.storage, seen.base.shape, b.base) == (True, shape, None)
    explanation = fb.explain(fb.to_layout, seen, second)
    assert explanation.kernel == "cpu.gather"
    assert f"a view with {why}" in explanation.refused["cpu.generic"][0]
    assert fb.explain(fb.to_layout, b, second).kernel != "cpu.gather"
    result = fb.to_layout(seen, second)
    np.testing.assert_array_equal(result.storage, fb.to_layout(wanted, second).storage, strict=True)
    np.testing.assert_array_equal(fb.from_layout(result), wanted, strict=True)
    with fb.use("cpu.generic"), pytest.raises(fb.NoKernelError, match="a view"):
        fb.to_layout(seen, second)


@pytest.mark.parametrize("where", ["reference", "avx2"])
def test_random_chains_of_views_and_layouts(where, rng):
    with running_on(where):
        for _ in range(60):
            random_chain(rng)


@pytest.mark.parametrize(("step", "copies"), [(1, 2), (4, 1)])
def test_a_view_needs_at_most_one_copy_besides_the_result(step, copies):
    view = fb.to_layout(np.ones((1024, 1024), "float16"), "FRACTAL_NZ").T[::step]
    fb.to_layout(view, "VNNI")
    tracemalloc.start()
    fb.to_layout(view, "VNNI")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (copies + 0.05) * 2 * np.prod(view.shape)


def _to_jax(x):
    return pytest.importorskip("jax.numpy").asarray(x)


@pytest.mark.parametrize("library", [fb.to_torch, _to_jax])
def test_other_libraries(library, rng):
    x = rng.standard_normal((17, 33)).astype("bfloat16")
    b = pickle.loads(pickle.dumps(fb.to_layout(library(x), "FRACTAL_NZ").T))
    assert type(b.storage) is type(fb.from_layout(b)) is type(library(x))
    assert (fb.to_numpy(fb.from_layout(b)) == x.T).all()


def test_products_take_blocked_operands(rng):
    a, w = (rng.integers(-4, 5, shape).astype("float16") for shape in ((17, 33), (40, 33)))
    left, right = fb.to_layout(a, "FRACTAL_NZ"), fb.to_layout(w, THIRDS)
    for result in (fb.linear(left, right), fb.matmul(a, right.T), fb.linear(a, fb.pack(right))):
        assert (result == a @ w.T).all()
    assert fb.explain(fb.linear, left, right).operation == "linear"
    right.storage[...] = 0
    assert not fb.linear(left, right).any()
    x = torch.ones(33, requires_grad=True)
    fb.linear(x, fb.to_layout(fb.to_torch(w), "VNNI")).sum().backward()
    assert (x.grad.numpy() == w.sum(0)).all()


def test_a_packed_weight_is_in_a_layout_too(tier, rng):
    w = any_bits(rng, (70, 37), "bfloat16")
    factor, storage, *_ = fb.pack(w)._operand
    assert storage.owner.tobytes() == fb.to_layout(w, factor.panels.layout).storage.tobytes()


def samples():
    x = np.arange(35).reshape(5, 7)
    return {
        "nz": fb.to_layout(x, 29, dtype="fp16"),
        "view": fb.to_layout(x, THIRDS, dtype="e3m4").T[1:],
    }


def assert_samples(found):
    for name, b in samples().items():
        assert (found[name].layout, found[name].layout.name) == (b.layout, b.layout.name)
        assert found[name].storage.tobytes() == b.storage.tobytes()
        np.testing.assert_array_equal(fb.from_layout(found[name]), fb.from_layout(b), strict=True)


def test_files_keep_the_layout(tmp_path, run):
    fb.save(path := tmp_path / "a.safetensors", samples())
    assert_samples(fb.load(path))
    assert "float16 in FRACTAL_NZ" in run("inspect", path)
    run("quantize", path, tmp_path / "b.safetensors", "--scheme", "fp8")
    np.testing.assert_allclose(
        fb.dequantize(fb.load(tmp_path / "b.safetensors")["nz"]), np.arange(35).reshape(5, 7), 0.07
    )
    path.write_bytes(path.read_bytes().replace(b'offset\\":1', b'offset\\":9'))
    with pytest.raises(ValueError, match="damaged"):
        fb.load(path)


def test_stored_layouts_open():
    assert_samples(fb.load(DATA / "version2.safetensors"))
    assert_samples(pickle.loads((DATA / "blocked1.pickle").read_bytes()))


def test_printing():
    assert str(fb.Layout.named("fractal_z")).splitlines()[2:] == [
        "  storage  (ceil(C/16)*H*W, ceil(N/16), 16, 16)",
        "  index    ([c//16, h, w], n//16, n%16, c%16)",
    ]
    for layout in (THIRDS, fb.Layout.named("VNNI"), fb.Layout("i", {2: "i"})):
        assert eval(repr(layout), vars(fb)) == layout


B = fb.Blocked(np.ones(256), "FRACTAL_NZ", (3, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fb.to_layout(B, "NZ"), r"unknown layout 'NZ'.*FRACTAL_NZ \(29\).*VNNI"),
        (lambda: fb.to_layout(B, 35), "unknown layout 35"),
        (lambda: fb.to_layout(B, "NDC1HWC0"), r"holds the axes \(N, C, D, H, W\)"),
        (lambda: fb.to_layout(np.ones((1,) * 5), "NC1HWC0"), "holds the axes"),
        (lambda: fb.to_layout(np.ones(5), "NC1HWC0_C04"), "has room for"),
        (lambda: fb.to_layout(B, "VNNI"), "8-byte"),
        (lambda: fb.Blocked(np.ones(12), "FRACTAL_NZ", (3, 4)), "has 12 elements.*takes 256"),
        (lambda: fb.Blocked(np.ones((2, 3, 16, 16)), 29, (17, 33)), r"takes \(3, 2, 16, 16\)"),
        (lambda: fb.Blocked(np.ones(512)[::2], 29, (3, 4)), "ravel"),
        (lambda: np.asarray(B), "from_layout"),
        (lambda: fb.from_layout(B.as_strided((2**40,) * 2, (0, 0))), "no machine"),
        (lambda: B.as_strided((3, 4), (5, 1)), "within the 12 values"),
        (lambda: B[1:].as_strided((3, 4), (4, 1)), "within"),
        (lambda: B.as_strided((2,), (-1,)), "within"),
        (lambda: B.as_strided((2,), (1, 1)), "a stride for each"),
        (lambda: B.reshape(5, -1), "cannot reshape"),
        (lambda: B.reshape(-1, -1), "cannot reshape"),
        (lambda: B.transpose(0, 0), "not an order"),
        (lambda: B[3], "outside"),
        (lambda: B[[0, 1]], "only integers"),
        (lambda: fb.exp(B), "from_layout"),
        (lambda: fb.from_layout(B.storage), "needs a Blocked"),
        (lambda: fb.Layout("i", "i//4 i%8"), "exactly once"),
        (lambda: fb.Layout("i j", "i"), "exactly once"),
        (lambda: fb.Layout("i", "i//0"), "cannot read"),
        (lambda: fb.Layout("... i", "i"), "distinct names"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError, IndexError, MemoryError), match=message):
        call()


def test_storage_that_was_changed_in_place_is_refused():
    b = fb.to_layout(torch.ones(20, 20), "FRACTAL_NZ")
    b.storage.resize_(4)
    with pytest.raises(ValueError, match="changed in place"):
        fb.from_layout(b)


@pytest.mark.parametrize("shape", [(17, 18), [17, 18], range(17, 19), np.array([17, 18])])
def test_a_shape_is_any_sequence_of_lengths(shape):
    layout = fb.Layout.named("FRACTAL_NZ")
    assert layout.storage_shape(shape, "fp16") == (2, 2, 16, 16)
    for bad in (17, np.array([[17, 18]]), (17, -1), (17, 1.5)):
        with pytest.raises(ValueError, match="must be lengths"):
            layout.storage_shape(bad, "fp16")
