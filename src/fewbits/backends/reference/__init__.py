"""Plain NumPy, slow and obvious, sharing no arithmetic with the other back ends."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from fewbits.formats.float_mode import keeping_subnormals
from fewbits.plan.blocks import Slots
from fewbits.plan.dispatch import REFERENCE, Call, Kernel
from fewbits.plan.launches import InPython


def kernel(run: Callable[[Call, Slots], bool | None]) -> Kernel[Call]:
    """The kernel that accepts every call, and whose plan is this one function."""
    quiet = keeping_subnormals()(np.errstate(all="ignore")(run))
    return Kernel(
        REFERENCE,
        refuses=lambda *_: [],
        prepare=lambda call, _: [InPython(run.__name__, partial(quiet, call))],
        summarize=lambda *_: "plain NumPy",
    )
