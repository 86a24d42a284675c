"""`fewbits info`: the devices, and the kernel for each operation and format."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

import fewbits as fb
from fewbits.cli import terminal
from fewbits.cli.machine import processor_name
from fewbits.cli.options import AsJson
from fewbits.devices import DEVICES, resolve_device
from fewbits.formats import FLOATS, in_numpy
from fewbits.jit import cache
from fewbits.jit.compiler import host
from fewbits.quantized import blank
from fewbits.schemes import SCHEMES

_SHAPE = (4, 128)


def _calls() -> Iterator[tuple[str, str, Callable[[], object]]]:
    """A sample call of each operation on each format that it takes."""
    single, half = np.zeros(_SHAPE, np.float32), np.zeros(_SHAPE, "bfloat16")
    weights: dict[str, Any] = {}
    for name, fmt in FLOATS.items():
        if in_numpy(fmt):
            short = name.partition("_")[2] or name
            weights[short] = np.zeros(_SHAPE, name)
            yield "cast", short, partial(fb.cast, single, fmt)
            yield "round_to", short, partial(fb.round_to, single, fmt)
            yield "zeros, ones, full", short, partial(fb.ones, _SHAPE, fmt)
    for name, scheme in SCHEMES.items():
        weights[name] = blank(_SHAPE, scheme)
        yield "quantize", name, partial(fb.quantize, single, scheme)
        yield "dequantize", name, partial(fb.dequantize, weights[name])
    for name, weight in weights.items():
        yield "pack", name, partial(fb.pack, weight)
        yield "matmul with bf16", name, partial(fb.linear, half, weight)
        yield "matmul with float32", name, partial(fb.linear, single, weight)


def _gather(name: str | None) -> dict[str, Any]:
    device = host() if name is None else resolve_device("info", name)
    kernels: dict[str, dict[str, str | None]] = {}
    refusals = []
    for operation, format, call in _calls():
        explanation = fb.explain(call, device=name)
        kernels.setdefault(operation, {})[format] = explanation.kernel
        refusals.append(explanation.refused)
    # A kernel that some call got is available. For the others, keep the reasons common to all.
    used = {kernel for formats in kernels.values() for kernel in formats.values()}
    unavailable: dict[str, list[str]] = {}
    for refused in refusals:
        for kernel in (kernel for kernel in refused if kernel not in used):
            earlier = unavailable.get(kernel, refused[kernel])
            unavailable[kernel] = [reason for reason in earlier if reason in refused[kernel]]
    description = {
        "name": device.name,
        "processor": device.cpu if name else processor_name(),
        "features": sorted(device.features),
        "threads": None if name else fb.get_num_threads(),
    }
    return {
        "version": fb.__version__,
        "cache": str(cache.directory()),
        "devices": [description],
        "kernels": kernels,
        "unavailable": unavailable,
    }


def _show(report: dict[str, Any]) -> None:
    title = f"fewbits {report['version']}, kernels cached in {report['cache']}"
    devices = terminal.table("device", "processor", "threads", "features")
    for device in report["devices"]:
        features = " ".join(device["features"]) or "baseline"
        devices.add_row(device["name"], device["processor"], str(device["threads"] or ""), features)
    served = terminal.table("operation", "kernel", "formats")
    rows: dict[tuple[str, str], list[str]] = {}
    for operation, formats in report["kernels"].items():
        for kernel in dict.fromkeys(formats.values()):
            names = " ".join(name for name in formats if formats[name] == kernel)
            rows.setdefault((kernel, names), []).append(operation)
    for (kernel, names), operations in rows.items():
        served.add_row("\n".join(operations), kernel, names)
    unavailable = terminal.table("not used", "why")
    for kernel, reasons in report["unavailable"].items():
        unavailable.add_row(kernel, "; ".join(reasons))
    terminal.show(title, devices, served, *[unavailable] * bool(unavailable.rows))


def info(
    device: Annotated[
        str | None, typer.Option(help=f"Describe another machine: {', '.join(DEVICES)}.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the devices, their features, and which kernel serves each operation and format."""
    report = _gather(device)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
