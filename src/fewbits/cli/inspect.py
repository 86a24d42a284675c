"""`fewbits inspect`: what is in a checkpoint?"""

from __future__ import annotations

import json
import math
import re
from typing import Annotated, Any

import typer

from fewbits.checkpoints import files
from fewbits.checkpoints.load import Checkpoint, weights_of
from fewbits.cli import terminal
from fewbits.cli.options import AsJson, Source


def _gather(source: str) -> dict[str, Any]:
    found = files.locate(source)
    checkpoint = Checkpoint(found)
    tensors: list[dict[str, Any]] = [
        {"name": w.name, "shape": w.shape, "format": str(w.kind), "bytes": w.nbytes}
        | ({"layout": w.layout} if w.layout else {})
        for w in weights_of(checkpoint)
    ]
    formats: dict[str, dict[str, int]] = {}
    for tensor in tensors:
        totals = formats.setdefault(tensor["format"], {"tensors": 0, "values": 0, "bytes": 0})
        totals["tensors"] += 1
        totals["values"] += math.prod(tensor["shape"])
        totals["bytes"] += tensor["bytes"]
    return {
        "source": source,
        "files": len(found.shards),
        "convention": checkpoint.convention,
        "bytes": sum(tensor["bytes"] for tensor in tensors),
        "formats": formats,
        "tensors": tensors,
    }


def _show(report: dict[str, Any], every: bool) -> None:
    groups: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for tensor in report["tensors"]:
        name = tensor["name"] if every else re.sub(r"(?<=\.)\d+(?=\.)", "*", tensor["name"])
        kind = terminal.printable(
            " in ".join(filter(None, (tensor["format"], tensor.get("layout"))))
        )
        groups.setdefault((name, terminal.shape(tensor["shape"]), kind), []).append(tensor)
    tensors = terminal.table("tensor", "shape", "format", "count", "size", numeric_from=3)
    for (name, *rest), alike in groups.items():
        name = terminal.printable(name if len(alike) > 1 else alike[0]["name"])
        tensors.add_row(name, *rest, str(len(alike)), terminal.size(sum(t["bytes"] for t in alike)))
    formats = terminal.table("format", "tensors", "values", "size", "bits each", numeric_from=1)
    for name, totals in report["formats"].items():
        count, values, size = totals.values()
        bits = f"{8 * size / values:.2f}" if values else ""
        formats.add_row(name, str(count), terminal.count(values), terminal.size(size), bits)
    convention = f"convention {report['convention']}" if report["convention"] else "not quantized"
    terminal.show(
        tensors,
        formats,
        f"{terminal.printable(report['source'])}: {terminal.size(report['bytes'])} in "
        f"{report['files']} file{'s' * (report['files'] != 1)}, {convention}",
    )


def inspect(
    source: Source,
    every: Annotated[
        bool, typer.Option("--all", help="List each numbered layer by itself.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a checkpoint's tensors, formats, sizes and convention, from its headers alone."""
    report = _gather(source)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report, every)
