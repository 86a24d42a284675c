"""Plain NumPy, slow and obvious, sharing no arithmetic with the other back ends."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fewbits.arrays.devices import Device
from fewbits.formats.float_mode import keeping_subnormals
from fewbits.plan.dispatch import REFERENCE, Call, Kernel


def kernel(run: Callable[..., Any]) -> Kernel[Call]:
    """The kernel that calls `run(call, *arguments)`."""

    def refuses(call: Call, device: Device) -> list[str]:
        where = call.home.device
        return [] if where == "cpu" else [f"the arrays are on {where}, not the CPU"]

    quiet = keeping_subnormals()(np.errstate(all="ignore")(run))
    return Kernel(
        REFERENCE, refuses, lambda call, _: partial(quiet, call), lambda *_: "plain NumPy"
    )
