"""Timing a case's contenders side by side."""

import statistics
import sys
import time

from benchmarks.report import comparison


def _turn(function):
    """The median time of a burst of calls, after the last contender's threads have gone idle."""
    time.sleep(0.12)
    times, stop = [], time.perf_counter() + 0.25
    while len(times) < 2 or time.perf_counter() < stop:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
        if times[-1] > 2:
            break
    return statistics.median(times[1:] or times)


def race(case, rounds):
    """Each contender's time in each round. Peers four times behind their group's best retire."""
    times = {}
    field = {"ours": case.ours, **{i: function for i, (function, _) in enumerate(case.limits)}}
    for _, group in case.peers:
        first = {name: _turn(function) for name, function in group.items()}
        field |= {name: group[name] for name in group if first[name] < 4 * min(first.values())}
    for _ in range(rounds):
        for name, function in field.items():
            times.setdefault(name, []).append(_turn(function))
    return times


def rows(name, case, rounds):
    times = race(case, rounds)
    median = {key: statistics.median(samples) for key, samples in times.items()}
    print(name, {key: f"{value:.3g}" for key, value in median.items()}, file=sys.stderr)
    share = ""
    if case.limits:
        limit = max(amount / median[i] for i, (_, amount) in enumerate(case.limits))
        share = f"{case.amount / median['ours'] / limit:.0%} of {limit / 1e9:.0f} {case.unit}"
    for target, group in case.peers:
        cells = [name, *comparison(times, group, target), share, f"{case.error:.1g}"]
        yield f"| {' | '.join(cells)} |"


def heading(title):
    return [
        f"| {title} | fewbits | Fastest peer | Ratio | Target | Share of limit | Error |",
        "|---|--:|---|--:|--:|--:|--:|",
    ]
