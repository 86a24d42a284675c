"""The cells that the CPU's table and the GPU's share."""

import statistics

from fewbits.cli.terminal import duration


def spread(samples):
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
    return f"{duration(middle)} ±{(high - low) / 2 / middle:.0%}"


def comparison(times, rivals, target):
    """Our time, the fastest rival's, the ratio, and the verdict on it."""
    median = {key: statistics.median(samples) for key, samples in times.items()}
    rival = min((peer for peer in rivals if peer in median), key=median.get)
    ratio = median[rival] / median["ours"]
    verdict = f"{target}x{'' if ratio >= target else ', **missed**'}" if target else ""
    return [spread(times["ours"]), f"{rival}: {spread(times[rival])}", f"{ratio:.2f}x", verdict]
