import struct
from functools import partial

import numpy as np
import pytest
from oracles import assert_same

import fewbits as fb
from fewbits.arrays.buffers import Resident, as_buffer
from fewbits.backends.cpu.jit.compiler import Routine
from fewbits.formats.rounding import for_store
from fewbits.ops.attention import ATTENTION
from fewbits.ops.convert.cast import CAST
from fewbits.plan.blocks import Address, AddressOrScalar, Scalar, packer, rebound
from fewbits.plan.launches import Plan, bound


def test_a_block_is_packed_from_its_slots():
    x = as_buffer("test", np.zeros(4))
    block = (Address("x", 8), b"constant", Scalar("n"), AddressOrScalar("a"), AddressOrScalar("b"))
    packed = packer(block)({"x": x, "n": -3, "a": 0.5, "b": Resident(4096, None)})
    assert struct.unpack("=Q8sqQdQd", packed) == (x.address + 8, b"constant", -3, 0, 0.5, 4096, 0)


def test_binding_renames_moves_and_fixes_slots():
    block = (Address("x", 8), Address("y"), Scalar("n"), Address("z"))
    new = rebound(block, {"x": Address("y", 16), "y": "x", "n": 7})
    assert new == (Address("y", 24), Address("x"), struct.pack("=q", 7), Address("z"))


def test_the_plans_of_two_calls_chain_into_one():
    x, half, out = np.array([1.001, -3.0], "f4"), np.empty(2, "bfloat16"), np.empty(2, "f8")
    slots = {name: as_buffer("test", a) for name, a in {"x": x, "half": half, "y": out}.items()}
    commands = []
    for source, result in (("x", "half"), ("half", "y")):
        dtype = slots[result].spec.dtype
        rounding = for_store(dtype)
        _, plan = CAST.plan(slots[source].spec, dtype, rounding, None)
        commands += bound(plan.commands, source=source, out=result)
    Plan(commands).run(slots)
    assert out.tolist() == [1.0, -3.0]


@pytest.mark.parametrize("device", [None, "graviton3", "sm_75", "gfx942"])
def test_explain_lists_the_launches_and_compiles_none(device, monkeypatch):
    x = np.ones((300, 64), "bfloat16")
    weight = fb.quantize(x, "nvfp4")
    monkeypatch.setattr(Routine, "code", property(lambda _: pytest.fail("it compiled")))
    calls = [
        partial(fb.cast, x, "e4m3fn"),
        partial(fb.sin, x),
        partial(fb.softmax, x),
        partial(fb.linear, x, weight),
        partial(fb.pack, weight),
        partial(fb.attention, x, x, x),
        partial(fb.full, 3, 1.5, "bf16"),
        partial(fb.to_layout, x, "FRACTAL_NZ"),
        partial(fb.sgd_step, x, x.copy(), lr=0.1),
    ]
    for call in calls:
        explanation = fb.explain(call, device=device)
        assert any("launch " in line for line in explanation.launches), call
        assert explanation.launches[0] in str(explanation)


def test_explain_shows_each_pass_of_a_global_scale():
    launches = fb.explain(fb.quantize, np.ones((4, 64), "f4"), "nvfp4").launches
    assert [line.split()[0] for line in launches] == ["allocate", "launch", "in", "launch"]
    assert launches[-1] == "launch cast(source, out, grid, factor) in 1 task"


def test_a_plan_does_not_grow_with_the_number_of_panels():
    x = np.broadcast_to(np.float16(1), (1 << 17, 1 << 17))
    explanation = fb.explain(fb.linear, x, x, device="sm_75")
    assert explanation.kernel == "gpu.panels"
    assert len(explanation.launches) < 10
    assert "launch stage" in explanation.launches[-1]


def _cache(rng, kind, length):
    """Its strides change with its length, unless it is a slice."""
    values = rng.standard_normal((2, 2, length + 3, 32)).astype("bfloat16")
    if kind == "sliced":
        return values[:, :, :length]
    if kind == "transposed":
        return np.ascontiguousarray(values[:, :, :length].swapaxes(1, 2)).swapaxes(1, 2)
    if kind == "columns":
        return np.ascontiguousarray(values[:, :, :length].swapaxes(2, 3)).swapaxes(2, 3)
    return fb.quantize(values[:, :, :length], kind) if kind else values[:, :, :length].copy()


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [None, "sliced", "transposed", "columns", "fp8", "mxfp4"])
@pytest.mark.parametrize(
    "options", [{}, {"causal": "bottom_right", "window": (40, 0)}, {"mask": True}], ids=str
)
def test_a_growing_cache_shares_its_plans(kind, options, monkeypatch):
    rng, lengths = np.random.default_rng(0), [*range(0, 67), *range(2040, 2052), 2113, 2110, 1]
    q = rng.standard_normal((2, 4, 2, 32)).astype("bfloat16")
    calls = []
    for n in lengths:
        mask = {"mask": rng.random((2, 1, 2, n)) < 0.8} if "mask" in options else {}
        k, v = _cache(rng, kind, n), _cache(rng, kind, n)
        calls.append(partial(fb.attention, q, k, v, **options | mask))
    ATTENTION.forget_plans()
    describe, described = ATTENTION.describe, []
    monkeypatch.setattr(ATTENTION, "describe", lambda *a: described.append(1) or describe(*a))
    shared = [call() for call in calls]
    assert len(described) <= 9
    for call, result in zip(calls, shared, strict=True):
        ATTENTION.forget_plans()
        assert_same(result, call())


def test_a_shared_plan_still_checks_the_lengths():
    q, k = np.ones((2, 4, 8), "f4"), np.ones((2, 9, 8), "f4")
    fb.attention(q, k, k, mask=np.ones(9, bool))
    fb.attention(q, k[:, :4], k[:, :4], causal=True)
    fb.attention(q, k, k)
    with pytest.raises(ValueError, match="must be"):
        fb.attention(q, k, k[:, :8])
    with pytest.raises(ValueError, match="does not broadcast"):
        fb.attention(q, k, k, mask=np.ones(8, bool))
    with pytest.raises(ValueError, match="ambiguous"):
        fb.attention(q, k, k, causal=True)
