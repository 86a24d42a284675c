"""Running a CPU's commands on a GPU's arrays, by way of copies in host memory."""

from __future__ import annotations

from collections.abc import Sequence

from fewbits.arrays import transfers
from fewbits.arrays.buffers import Buffer, Resident
from fewbits.plan.blocks import Slots
from fewbits.plan.launches import Commands, InPython


def _download(slots: Slots) -> None:
    originals = slots.copy()
    for name, value in originals.items():
        if isinstance(value, Resident):
            slots[name] = float(value)
        elif isinstance(value, Buffer) and value.spec.on_gpu:
            slots[name] = transfers.download(value)
    slots["originals"] = originals


def through_host(commands: Commands, written: Sequence[str]) -> Commands:
    def upload(slots: Slots) -> None:
        for name in written:
            transfers.write_back(slots["originals"][name], slots[name])

    return [InPython("copy to the host", _download), *commands, InPython("copy back", upload)]
