"""Running a CPU's commands on a GPU's arrays, by way of copies in host memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fewbits.arrays import transfers
from fewbits.arrays.buffers import Buffer, Resident
from fewbits.plan.blocks import Slots
from fewbits.plan.launches import Commands, InPython


def _on_host(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_on_host, value))
    if isinstance(value, Buffer) and value.spec.on_gpu:
        return transfers.download(value)
    return float(value) if isinstance(value, Resident) else value


def _download(slots: Slots) -> None:
    slots.update({name: _on_host(value) for name, value in slots.items()}, originals=slots.copy())


def through_host(commands: Commands, written: Sequence[str]) -> Commands:
    def upload(slots: Slots) -> None:
        for name in written:
            old, new = slots["originals"][name], slots[name]
            for out, copy in zip(old, new, strict=True) if isinstance(old, list) else [(old, new)]:
                transfers.write_back(out, copy)

    return [InPython("copy to the host", _download), *commands, InPython("copy back", upload)]
