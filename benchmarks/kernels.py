"""The main table: single operations, each beside its fastest peer and the machine's limit."""

import re

from benchmarks import (
    attention,
    cases,
    elementwise,
    integers,
    layouts,
    optimizers,
    timing,
    training,
)

_PARTS = (cases, integers, elementwise, attention, optimizers, training, layouts)
CASES = {name: make for part in _PARTS for name, make in part.CASES.items()}


def measure(rounds, pattern=""):
    """A record for each case whose name matches `pattern`."""
    for name, make in CASES.items():
        if re.search(pattern, name):
            yield timing.measure(name, make(), rounds)
