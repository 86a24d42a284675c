"""A new decoder, instruction or microkernel is one record in a list."""

import numpy as np
import pytest
from routines import routines_of

import fewbits as fb
from fewbits.backends.cpu.matmul import decoders, instructions, kernels, microkernels, strategy
from fewbits.backends.cpu.primitives import panel_width
from fewbits.backends.shared.types import F32, I32
from fewbits.formats.packing import Panels
from fewbits.ops.control import OPERATIONS
from fewbits.ops.matmul.products import LINEAR


class SignedBytes(decoders.Decoder):
    """int8 in a layout of its own: four values of K in each lane."""

    @classmethod
    def accepts(cls, target, weight, instruction):
        return weight.dtype.name == "int8" and instruction.lane == F32

    @classmethod
    def layout(cls, target, dtype):
        return Panels(panel_width(target), 4)

    def read(self, address, lanes):
        words = address.load(I32[lanes])
        return [(words << 24 - 8 * i >> 24).to(F32) for i in range(4)]


class FiveRows(microkernels.Narrow):
    description = "five rows at a time"

    def suits(self, m, n, k):
        return m % 5 == 0

    def tiles(self):
        return [(5, self.width)]


def forget():
    strategy.candidates.cache_clear()
    for operation in OPERATIONS:
        operation.forget_plans()


@pytest.fixture
def _listed(monkeypatch):
    monkeypatch.setattr(decoders, "DECODERS", [SignedBytes, *decoders.DECODERS])
    monkeypatch.setattr(microkernels, "MICROKERNELS", [FiveRows, *microkernels.MICROKERNELS])
    forget()
    yield
    forget()


@pytest.mark.usefixtures("_listed")
@pytest.mark.parametrize("rows", [1, 51, 105])
def test_records_from_elsewhere_are_picked_up(rng, rows):
    weight = rng.integers(-128, 128, (70, 601), np.int8)
    x, packed = rng.integers(-9, 9, (rows, 601)).astype(np.float32), fb.pack(weight)
    for left, stored in ((x, packed), (np.asfortranarray(x), np.asfortranarray(weight))):
        assert (fb.linear(left, stored) == x @ weight.T).all()
        detail = fb.explain(fb.linear, left, stored).detail
        assert ("5-row tiles; five rows at a time" in detail) == (rows == 105)
    assert (packed[:] == weight).all()
    routines = routines_of(OPERATIONS[0].host(), lambda: fb.linear(x, packed))
    assert any("ashr <" in routine.text() for routine in routines if routine.name == "tile")


class Subtracting(instructions.Instruction):
    """Wrong on purpose, so that its use shows."""

    def refuses(self, call, device):
        return ["it takes one row"] if call.out.shape[0] > 1 else []

    def accumulate(self, target, a, b, sums):
        return super().accumulate(target, -a, b, sums)


@pytest.mark.usefixtures("_listed")
def test_an_instruction_runs_only_where_it_does_not_refuse(monkeypatch):
    monkeypatch.setattr(LINEAR, "kernels", [*kernels.kernels_of(Subtracting()), *LINEAR.kernels])
    x = np.ones((2, 64), np.float32)
    assert fb.linear(x[:1], x).tolist() == [[-64, -64]]
    assert fb.linear(x, x).tolist() == [[64, 64]] * 2
