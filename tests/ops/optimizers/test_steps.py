"""The optimizer steps on plain arrays, against exact fractions and float64."""

import itertools
import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from harness import guarded
from oracles import assert_same

import fewbits as fb

BOTH = (False, True)


def bits(*codes):
    return np.array(codes, np.uint16).view(np.float16)


def nearest(x, name):
    info = ml_dtypes.finfo(name)
    exponent = abs(x).numerator.bit_length() - x.denominator.bit_length()
    exponent -= abs(x) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    return round(x / unit) * unit


def by_the_table(g, m, p, numbers, name, nesterov, wide):
    def r(x):
        return nearest(x, "float32" if wide else name)

    lr, mu, wd = (r(nearest(Fraction(x), "float32")) for x in numbers)
    t = r(mu * m)
    v = r(lr * r(wd * p + g) + t)
    u = r(r(mu * v + v) - t) if nesterov else v
    return [float(nearest(x, name)) for x in (u, v, r(p - u))]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("nesterov", "wide", "wanted"),
    [
        (False, False, (0x3D23, 0x3D23, 0x3968)),
        (False, True, (0x3D24, 0x3D24, 0x3966)),
        (True, False, (0x3C81, 0x3D23, 0x3AAC)),
        (True, True, (0x3C82, 0x3D24, 0x3AA9)),
    ],
)
def test_a_worked_example_at_any_length(backend, nesterov, wide, wanted):
    for length, at_end in itertools.product((1, 3, 32, 77), BOTH):
        g, m, p = (guarded(bits(*[code] * length), at_end) for code in (0xB4F6, 0x3DD7, 0x3FD7))
        options = {"momentum": 0.9, "weight_decay": 0.01, "nesterov": nesterov, "fp32_update": wide}
        fb.momentum_sgd_update(g, m, np.float32([0.1]), p, **options)
        assert [set(x.view(np.uint16).tolist()) for x in (g, m, p)] == [{code} for code in wanted]


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("wide", BOTH)
def test_every_rounding_of_the_table(backend, name, wide, rng):
    arrays = (rng.standard_normal((3, 150)) * 2.0 ** rng.integers(-22, 6, (3, 150))).astype(name)
    exact = [[Fraction(float(x)) for x in column] for column in arrays.T]
    wanted = [by_the_table(*each, (0.3, 0.9, 0.07), name, True, wide) for each in exact]
    g, m, p = arrays
    fb.momentum_sgd_update(
        g, m, 0.3, p, momentum=0.9, weight_decay=0.07, nesterov=True, fp32_update=wide
    )
    np.testing.assert_array_equal(arrays.T.astype(float), wanted)


@pytest.mark.parametrize(
    ("name", "factor", "other", "tiny"),
    [
        ("float16", 1.5, 1025, 2.0**-24),
        ("bfloat16", 1.5, 129, 2.0**-100),
        ("float32", 1.5, 2**23 + 1, 2.0**-100),
    ],
)
def test_a_tiny_addend_breaks_a_tie(backend, name, factor, other, tiny):
    g, m, p = np.array([[other] * 2, [tiny, -tiny], [0, 0]], name)
    fb.momentum_sgd_update(g, m, factor, p, momentum=1)
    assert m.astype(float).tolist() == [factor * other + 0.5, factor * other - 0.5]


def test_an_infinite_parameter_without_decay_spoils_nothing_else(backend):
    g, m, p = np.array([[1, np.inf], [0, 0], [np.inf, 1]], np.float16)
    fb.momentum_sgd_update(g, m, 0.5, p)
    assert (m.tolist(), p.tolist()) == ([0.5, np.inf], [np.inf, -np.inf])


def problem(rng, name, shape=(1000,), state="bfloat16"):
    p, g = (rng.standard_normal(shape).astype(name) for _ in range(2))
    return [p, g, *(rng.random(shape).astype(state) for _ in range(4))]


def take_step(kind, arrays, update, **options):
    p, g, m, v, peak, owed = arrays
    options |= {"update": update, "seed": 5, "step": 3, "weight_decay": 0.1, "grad_scale": 3.0}
    options["compensation"] = owed if update == "kahan" else None
    if kind == "sgd":
        return fb.sgd_step(p, g, m, lr=0.01, momentum=0.9, nesterov=True, **options)
    return fb.adamw_step(p, g, m, v, max_exp_avg_sq=peak, maximize=True, **options)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "name", "update"),
    [
        ("adam", "bfloat16", "stochastic"),
        ("adam", "float16", "kahan"),
        ("adam", "float64", "stochastic"),
        ("sgd", "float16", "stochastic"),
        ("sgd", "bfloat16", "kahan"),
        ("sgd", "float32", "nearest"),
    ],
)
def test_the_bits_are_the_same_for_any_kernel_strides_and_threads(
    backend, kind, name, update, rng, threads
):
    start = problem(rng, name, (3, 67, 401))
    start[0][0, 0, :3], start[1][0, 0, 2:6] = (np.inf, 0, 65504), (-9e3, np.nan, np.inf, 0)
    wanted = [x.copy() for x in start]
    with fb.use("reference"):
        take_step(kind, wanted, update)
    for count, layout in enumerate(
        [guarded, np.asfortranarray, lambda x: x[::-1, :, ::-1].copy()[::-1, :, ::-1]], 1
    ):
        threads(count)
        got = [layout(x) if count != 2 or i != 1 else x for i, x in enumerate(start)]
        take_step(kind, got, update)
        for ours, theirs in zip(got, wanted, strict=True):
            assert_same(ours, theirs.astype(float))


def test_a_list_is_stepped_as_a_whole_with_noise_of_its_own_for_each(backend, rng):
    shapes = [(), (0,), (5, 7), (70_000,), (3, 0), (33,), (33,)]
    names = ["bfloat16", "bfloat16", "float32", *["bfloat16"] * 4]
    start = [problem(np.random.default_rng(0), *pair) for pair in zip(names, shapes, strict=True)]
    got, wanted = ([[guarded(np.array(x)) for x in each] for each in start] for _ in range(2))
    take_step("adam", list(map(list, zip(*got, strict=True))), "stochastic")
    with fb.use("reference"):
        take_step("adam", list(map(list, zip(*wanted, strict=True))), "stochastic")
    for ours, theirs in zip(itertools.chain(*got), itertools.chain(*wanted), strict=True):
        assert ours.tobytes() == theirs.tobytes()
    assert got[-1][2].tobytes() != got[-2][2].tobytes()


@pytest.mark.sweep(at_most=2)
@pytest.mark.parametrize("name", ["bfloat16", "float16"])
@pytest.mark.parametrize("update", ["stochastic", "kahan"])
def test_weights_and_moments_track_float64(name, update, rng):
    """The gradients shrink tenfold, which a variance rounded to nearest would not follow."""
    p, exact = np.ones(2048, name), np.array([np.ones(2048), np.zeros(2048), np.zeros(2048)])
    m, v, owed = np.zeros((3, 2048), "bfloat16")
    for step in range(1, 2001):
        g = ((1 + rng.standard_normal(2048)) * (1e-4 if step < 500 else 1e-5)).astype(name)
        options = {"update": update, "compensation": owed if update == "kahan" else None}
        fb.adamw_step(p, g, m, v, step=step, lr=1e-4, seed=0, **options)
        exact[1:] += [[0.1], [0.001]] * ([g.astype(float), g.astype(float) ** 2] - exact[1:])
        size = np.sqrt(exact[2] / (1 - 0.999**step)) + 1e-8
        exact[0] -= 1e-4 * (exact[1] / (1 - 0.9**step) / size + 0.01 * exact[0])
    for ours, theirs in zip((1 - p.astype(float), m, v), (1 - exact[0], *exact[1:]), strict=True):
        assert ours.astype(float).mean() == pytest.approx(theirs.mean(), rel=0.02)
    assert (
        np.abs(v.astype(float) / exact[2] - 1).mean() < 0.08
    )  # a random walk, of a bfloat16's steps
    assert np.abs(p - exact[0]).max() < (0.005 if update == "kahan" else 0.08)


def test_the_roundings_of_neighbouring_steps_and_roles_are_unrelated():
    moved = []
    for step in (2, 3):
        p, g, m = np.ones((3, 100_000), "bfloat16")
        fb.sgd_step(p, g, m, lr=2.0**-9, momentum=2.0**-8, step=step, seed=1)
        moved += [p != 1, m != 1]
    assert np.abs(np.mean(moved, 1) - 0.5).max() < 0.01
    assert np.abs(np.corrcoef(moved) - np.eye(4)).max() < 0.015


def test_a_step_makes_no_temporaries():
    arrays = np.ones((4, 1 << 22), "bfloat16")
    fb.adamw_step(*arrays, step=1)
    tracemalloc.start()
    fb.adamw_step(*arrays, step=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000


def frozen(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"grad": a["grad"][:3]}, ValueError, "grad of parameter 1 has shape"),
        (lambda a: {"grad": a["grad"].astype("float32")}, TypeError, "is float32, but beside"),
        (lambda a: {"exp_avg_sq": np.ones(4, "float16")}, TypeError, "would underflow"),
        (lambda a: {"param": np.ones(4, int)}, TypeError, "parameter 1 is int64"),
        (lambda a: {"param": frozen(a["param"].view())}, ValueError, "param is read-only"),
        (lambda a: {"exp_avg": a["exp_avg_sq"][::-1]}, ValueError, "share memory"),
        (lambda a: {"grad": a["param"]}, ValueError, "share memory"),
        (
            lambda a: {"param": np.lib.stride_tricks.as_strided(a["param"], strides=(0,))},
            ValueError,
            "share memory",
        ),
        (lambda a: {"lr": -1}, ValueError, "lr is -1"),
        (lambda a: {"lr": np.float32([-1])}, ValueError, "lr is -1"),
        (lambda a: {"lr": np.nan}, ValueError, "lr is nan"),
        (lambda a: {"lr": np.ones(2)}, TypeError, "one number"),
        (lambda a: {"step": 0}, ValueError, "step is 0"),
        (lambda a: {"betas": (0.9, 1)}, ValueError, "below 1"),
        (lambda a: {"update": "kahan"}, ValueError, "compensation"),
        (lambda a: {"update": "up"}, ValueError, "unknown update"),
    ],
)
def test_bad_input_changes_nothing(change, error, message):
    types = {"param": "float16", "grad": "float16", "exp_avg": "bfloat16", "exp_avg_sq": "bfloat16"}
    good, other = ({key: np.ones(4, name) for key, name in types.items()} for _ in range(2))
    bad = {"step": 1, **other, **change(other)}
    with pytest.raises(error, match=message):
        fb.adamw_step(**bad | {key: [good[key], bad[key]] for key in types})
    assert all((x == 1).all() for x in (*good.values(), *other.values()))


def test_interleaved_arrays_and_shared_gradients_do_not_overlap():
    table, grad = np.ones((5, 2), np.float32), np.broadcast_to(np.float32(1), 5)
    fb.sgd_step(list(table.T), [grad, grad], lr=0.25)
    assert (table == 0.75).all()


def test_a_seed_needs_a_step_and_a_momentum_its_buffer():
    p, g = np.ones((2, 3), "bfloat16")
    with pytest.raises(ValueError, match="Pass step="):
        fb.sgd_step(p, g, lr=1, seed=0)
    with pytest.raises(ValueError, match="needs a momentum_buffer"):
        fb.sgd_step(p, g, lr=1, momentum=0.9)
