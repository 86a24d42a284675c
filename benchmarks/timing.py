"""Timing fewbits and its peers in alternation, so that a drift in machine speed affects all."""

import statistics
import sys
import time


def median_and_spread(samples):
    """The median, and half the interquartile range as a fraction of it."""
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return median, (high - low) / 2 / median


def summarize(times, groups):
    """Our time beside that of the fastest peer in each (target, peers) of `groups`.

    `times` maps "ours", and the name of each peer that was timed, to its samples.
    """
    seconds, spread = median_and_spread(times["ours"])
    fastest = []
    for target, peers in groups:
        timed = {name: median_and_spread(times[name]) for name in peers if name in times}
        name = min(timed, key=timed.get)
        peer = {"name": name, "seconds": timed[name][0], "spread": timed[name][1]}
        fastest.append(peer | {"ratio": peer["seconds"] / seconds, "target": target})
    return {"seconds": seconds, "spread": spread, "peers": fastest}


def _burst(function):
    """The median time of a call, over a quarter of a second of calls."""
    time.sleep(0.12)  # for the previous library's threads to stop spinning
    times, stop = [], time.perf_counter() + 0.25
    while len(times) < 2 or time.perf_counter() < stop:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
        if times[-1] > 2:
            break
    return statistics.median(times[1:] or times)


def _sample(case, rounds):
    """A time per round for "ours", for each peer by name, and for each limit by index.

    A peer that takes four times as long as the best of its group in a trial is left out.
    """
    times = {}
    functions = {"ours": case.ours, **{i: function for i, (function, _) in enumerate(case.limits)}}
    for _, group in case.peers:
        trial = {name: _burst(function) for name, function in group.items()}
        functions |= {name: group[name] for name in group if trial[name] < 4 * min(trial.values())}
    for _ in range(rounds):
        for name, function in functions.items():
            times.setdefault(name, []).append(_burst(function))
    return times


def measure(name, case, rounds):
    """The record of a `Case`. Its limit is the machine's best rate, and our share of that."""
    times = _sample(case, rounds)
    median = {key: statistics.median(samples) for key, samples in times.items()}
    print(name, {key: f"{value:.3g}" for key, value in median.items()}, file=sys.stderr)
    limit = None
    if case.limits:
        best = max(amount / median[i] for i, (_, amount) in enumerate(case.limits))
        share = case.amount / median["ours"] / best
        limit = {"rate": best / 1e9, "unit": case.unit, "share": share}
    figures = summarize(times, case.peers)
    return {"name": name, **figures, "limit": limit, "error": float(case.error)}
