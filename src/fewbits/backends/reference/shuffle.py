"""Moving bits, one at a time."""

from __future__ import annotations

import numpy as np

from fewbits.backends.reference import kernel
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Shuffle


def shuffle(call: Shuffle, slots: Slots) -> None:
    wires, old = np.array(call.wires), np.unpackbits(slots["source"].numpy(), 1, bitorder="little")
    new = (old[:, wires >> 1] ^ (wires & 1).astype(np.uint8)) & (wires >= 0)
    slots["out"].numpy()[...] = np.packbits(new, 1, "little")


KERNEL = kernel(shuffle)
