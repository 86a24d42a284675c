"""Measure fewbits beside its peers, and print the results as tables."""

import argparse
from pathlib import Path

from benchmarks import page, records, tables


def _options():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"The sections are: {', '.join(tables.TABLES)}.",
    )
    parser.add_argument(
        "pattern",
        nargs="?",
        default="",
        help="a regular expression: measure only the sections, and rows of kernels, that match",
    )
    parser.add_argument("--rounds", type=int, default=3, help="timings per figure (default: 3)")
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--write",
        action="store_true",
        help="update results.json, and the tables and the chart in docs/",
    )
    action.add_argument(
        "--output", type=Path, metavar="FILE", help="update or create this file of results instead"
    )
    action.add_argument(
        "--render", action="store_true", help="measure nothing: redo the page from results.json"
    )
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    if options.render and options.pattern:
        parser.error("--render measures nothing, so it takes no pattern")
    if options.output and not options.output.parent.is_dir():
        parser.error(f"--output: there is no folder {options.output.parent}")
    return options


def _measure(pattern, rounds, path):
    """Print the results, and save them if there is a `path`. A full run replaces all old ones."""
    old = records.load(path) if path and path.exists() else []  # a bad file fails before the run
    from benchmarks import sections  # only now, since it imports every peer

    fresh = sections.measure(pattern, rounds)
    if not fresh:
        raise SystemExit(f"No section or row matches {pattern!r}. See --help.")
    if path:
        records.save(records.merge(old, fresh) if pattern else fresh, path)
    print(tables.report(fresh))


def main():
    options = _options()
    if not options.render:
        path = records.PUBLISHED if options.write else options.output
        _measure(options.pattern, options.rounds, path)
    if options.write or options.render:
        page.write(records.load(records.PUBLISHED))


if __name__ == "__main__":
    main()
