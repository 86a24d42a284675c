"""The main table: single operations, each beside its fastest peer and the machine's limit."""

import re

from benchmarks import attention, cases, elementwise, layouts, optimizers, timing

CASES = cases.CASES | elementwise.CASES | attention.CASES | optimizers.CASES | layouts.CASES


def measure(rounds, pattern=""):
    """A record for each case whose name matches `pattern`."""
    for name, make in CASES.items():
        if re.search(pattern, name):
            yield timing.measure(name, make(), rounds)
