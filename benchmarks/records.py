"""Benchmark results as plain data, and the JSON files that hold them.

A record is a dict of one row's figures. Its "section" and "name" identify it, and its "machine"
holds the processor, thread count and package versions. The other fields depend on the section:

- Times are in seconds, sizes in bytes, and the speed of a model in tokens per second.
- A spread is half the interquartile range, as a fraction of the median.
- A ratio is our speed over the peer's. A target is the ratio that we aim for, or None.

Ratios are stored, not derived, because some published records hold only rounded figures.
"""

import json
from pathlib import Path

PUBLISHED = Path(__file__).with_name("results.json")


def key(record):
    return record["section"], record["name"]


def by_machine(records):
    """(machine, its records) pairs, in the order in which the machines first appear."""
    groups = {}
    for record in records:
        groups.setdefault(json.dumps(record["machine"], sort_keys=True), []).append(record)
    return [(group[0]["machine"], group) for group in groups.values()]


def merge(old, fresh):
    """`old` updated with `fresh`. A row that is new to its machine goes after the others."""
    merged = {key(record): record for record in old}
    for record in fresh:
        if key(record) in merged and merged[key(record)]["machine"] != record["machine"]:
            del merged[key(record)]
        merged[key(record)] = record
    return list(merged.values())


def load(path):
    """The records in a file that `save` wrote."""
    try:
        groups = json.loads(path.read_text(encoding="utf-8"))
        return [
            {"machine": group["machine"], **row} for group in groups for row in group["records"]
        ]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SystemExit(f"Cannot read benchmark results from {path}: {error}") from error


def save(records, path):
    """Write each machine once, and a record per line, so that a diff shows which rows changed."""
    groups = []
    for machine, group in by_machine(records):
        rows = ({field: x for field, x in record.items() if field != "machine"} for record in group)
        lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
        groups.append(f'{{"machine": {json.dumps(machine)}, "records": [\n{lines}\n]}}')
    path.write_text("[\n" + ",\n".join(groups) + "\n]\n", encoding="utf-8")
