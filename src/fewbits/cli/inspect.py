"""`fewbits inspect`: what is in a checkpoint?"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

from fewbits.checkpoints import files
from fewbits.checkpoints.load import Checkpoint, weights_of
from fewbits.cli import terminal
from fewbits.cli.options import AsJson, Every, SourceArgument
from fewbits.formats.schemes import Scheme, in_words


def _gather(source: str, name_of: Callable[[Scheme], str]) -> dict[str, Any]:
    found = files.locate(source)
    checkpoint = Checkpoint(found)
    tensors: list[dict[str, Any]] = [
        {
            "name": w.name,
            "shape": w.shape,
            "format": name_of(w.kind) if isinstance(w.kind, Scheme) else w.kind,
            "bytes": w.nbytes,
            **({"layout": w.layout} if w.layout else {}),
        }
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


def _columns(tensor: dict[str, Any]) -> tuple[str, str]:
    kind = " in ".join(filter(None, (tensor["format"], tensor.get("layout"))))
    return terminal.shape(tensor["shape"]), terminal.printable(kind)


def _show(report: dict[str, Any], every: bool) -> None:
    tensors = terminal.table("tensor", "shape", "format", "count", "size", numeric_from=3)
    groups = terminal.grouped(report["tensors"], lambda t: (t["name"], _columns(t)), every)
    for name, alike in groups:
        size = terminal.size(sum(t["bytes"] for t in alike))
        tensors.add_row(name, *_columns(alike[0]), str(len(alike)), size)
    formats = terminal.table("format", "tensors", "values", "size", "bits each", numeric_from=1)
    for name, totals in report["formats"].items():
        count, values, size = totals.values()
        bits = f"{8 * size / values:.2f}" if values else ""
        formats.add_row(name, str(count), terminal.count(values), terminal.size(size), bits)
    convention = f"convention {report['convention']}" if report["convention"] else "not quantized"
    shards = f"{report['files']} {'file' if report['files'] == 1 else 'files'}"
    summary = f"{terminal.size(report['bytes'])} in {shards}, {convention}"
    terminal.show(tensors, formats, f"{terminal.printable(report['source'])}: {summary}")


def inspect(source: SourceArgument, every: Every = False, as_json: AsJson = False) -> None:
    """Show a checkpoint's tensors, formats, sizes and convention, from its headers alone."""
    report = _gather(source, str if as_json else in_words)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report, every)
