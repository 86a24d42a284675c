"""Markers that keep a few cases of a parametrized test in `make test`, and mark the rest `slow`.

Most of the suite's time goes to compiling, and each case of a sweep over tiers and formats needs
kernels of its own.

`@pytest.mark.sweep` keeps few cases, but enough for each value of each parameter to appear: 14
formats on 3 tiers are 14 cases, in which the tiers take turns. `sweep(at_most=5)` stops at 5. The
reference shares no code with the tiers, so it takes none of their turns, and gets 3 cases besides.

`@pytest.mark.quick("sm_90-1", ...)` keeps the cases with these ids.
"""

import zlib
from collections import Counter, defaultdict

_BACKENDS = ("backend", "backend_name", "matmul_backend")
_ON_THE_REFERENCE = 3


def register(config):
    config.addinivalue_line("markers", "sweep(at_most): `make test` runs each value once")
    config.addinivalue_line("markers", "quick(*ids): the only cases that `make test` runs")


def _values(case):
    """What a case covers. Arguments that are parametrized together count as one."""
    values = {(name,): (id(value),) for name, value in case.callspec.params.items()}
    for mark in case.iter_markers("parametrize"):
        if not isinstance(names := mark.args[0], str):
            values[tuple(names)] = tuple(values.pop((name,)) for name in names)
    return set(values.items())


def _covering(cases):
    """Take the case whose values have been used least, until every value has been used."""
    order = sorted(cases, key=lambda case: zlib.crc32(case.name.encode()))
    values, uses, chosen = {case: _values(case) for case in order}, Counter(), []
    while wanted := [case for case in order if not all(uses[value] for value in values[case])]:
        best = min(wanted, key=lambda case: sorted(uses[value] for value in values[case]))
        uses.update(values[best])
        chosen.append(best)
    return chosen


def _is_on_the_reference(case):
    return any(case.callspec.params.get(name) == "reference" for name in _BACKENDS)


def mark_the_slow(items):
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow") or not hasattr(item, "callspec"):
            continue
        if quick := item.get_closest_marker("quick"):
            if item.callspec.id not in quick.args:
                item.add_marker("slow")
        elif item.get_closest_marker("sweep"):
            sweeps[item.parent, item.originalname, _is_on_the_reference(item)].append(item)
    for (_, _, is_on_the_reference), cases in sweeps.items():
        limit = cases[0].get_closest_marker("sweep").kwargs.get("at_most", len(cases))
        limit = min(limit, _ON_THE_REFERENCE) if is_on_the_reference else limit
        for case in set(cases) - set(_covering(cases)[:limit]):
            case.add_marker("slow")
