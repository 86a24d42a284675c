"""Compare two files of benchmark results row by row, and exit with 1 if a row got worse.

A gain above 1 is an improvement. A shared machine's speed drifts, so where another library was
timed in the same rounds, a row counts as worse only if it also lost ground to that library.
"""

import argparse
from pathlib import Path

from benchmarks import records, tables

_LOWER_IS_BETTER = (
    *("seconds", "cold_seconds", "warm_seconds", "time_factor"),
    *("forward_bytes", "peak_bytes", "perplexity", "kl", "errors"),
)
_HIGHER_IS_BETTER = ("worst_ratio", "generating", "prompt", "all_threads", "one_thread", "fewbits")
WORSE = "**worse**"


def _figures(record):
    """(label, value, whether higher is better) for each figure that is compared."""
    for field, value in record.items():
        if field in _LOWER_IS_BETTER + _HIGHER_IS_BETTER:
            parts = value if isinstance(value, dict) else {"": value}
            for part, number in parts.items():
                yield f"{field} {part}".strip(), number, field in _HIGHER_IS_BETTER


def _peer_ratio(record, field):
    """The figure's ratio to another library's. None if there is none, or the peer is fewbits."""
    if field == "fewbits":
        return record["ratio"]
    if field != "seconds":
        return record.get(f"{field}_ratio")
    if "peers" in record:
        peer = next(iter(record["peers"]), None)
        return None if not peer or peer["name"].startswith("fewbits") else peer["ratio"]
    return record.get("median_ratio")


def _gain(old, new, higher_is_better):
    numerator, denominator = (new, old) if higher_is_better else (old, new)
    if not denominator:
        return float("inf") if numerator else 1
    return numerator / denominator


def rows(before, after, tolerance):
    """The cells of a row for each figure that both lists of records have. The last is a verdict."""
    earlier = {records.key(record): record for record in before}
    for new in after:
        old = earlier.get(records.key(new), {})
        old_values = {label: value for label, value, _ in _figures(old)}
        for label, value, higher_is_better in _figures(new):
            if label not in old_values:
                continue
            gain = _gain(old_values[label], value, higher_is_better)
            ratios = _peer_ratio(old, label), _peer_ratio(new, label)
            on_peer = ratios[1] / ratios[0] if all(ratios) else None
            verdict = ""
            if gain < 1 - tolerance:
                verdict = "peer slower too" if on_peer and on_peer >= 1 - tolerance else WORSE
            values = f"{old_values[label]:.4g}", f"{value:.4g}"
            gains = f"{gain:.2f}x", f"{on_peer:.2f}x" if on_peer else ""
            yield *records.key(new), label, *values, *gains, verdict


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("before", type=Path, help="a file from `python -m benchmarks --output`")
    parser.add_argument("after", type=Path)
    parser.add_argument(
        "--tolerance", type=float, default=0.1, help="the loss that counts as noise (default: 0.1)"
    )
    options = parser.parse_args(arguments)
    before, after = records.load(options.before), records.load(options.after)
    found = list(rows(before, after, options.tolerance))
    if not found:
        parser.error("the files have no row in common")
    titles = "Section", "Row", "Figure", "Before", "After", "Gain", "Gain on peer", "Verdict"
    print(tables.markdown(titles, "lllrrrrl", *found), end="\n\n")
    for path, own, other in ((options.before, before, after), (options.after, after, before)):
        for machine, _ in records.by_machine(own):
            print(f"{path}: {tables.describe(machine)}")
        if unmatched := set(map(records.key, own)) - set(map(records.key, other)):
            print(f"Rows that only {path} has: {len(unmatched)}.")
    worse = sum(row[-1] == WORSE for row in found)
    print(f"Figures that are more than {options.tolerance:.0%} worse: {worse} of {len(found)}.")
    return 1 if worse else 0


if __name__ == "__main__":
    raise SystemExit(main())
