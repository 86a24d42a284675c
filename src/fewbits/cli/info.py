"""`fewbits info`: the devices, and the kernel for each operation and format."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer
from rich.table import Table

import fewbits as fb
from fewbits.arrays.devices import AMX, DEVICE_NAMES, DEVICES, Device, Gpu, resolve_device
from fewbits.arrays.quantized import blank
from fewbits.backends.cpu.jit import cache
from fewbits.backends.cpu.jit.compiler import host
from fewbits.cli import terminal
from fewbits.cli.machine import gpu_sites, processor_name
from fewbits.cli.options import AsJson
from fewbits.formats.activations import why_no_integer_dots
from fewbits.formats.dtypes import FLOATS, in_numpy, resolve
from fewbits.formats.schemes import SCHEMES
from fewbits.plan.dispatch import dry_run

_SHAPE, _MANY = (4, 128), (64, 256)
_FORMATS = [fmt for fmt in FLOATS.values() if in_numpy(fmt)]


def _short_name(fmt: fb.Format) -> str:
    return fmt.name.partition("_")[2] or fmt.name


def _weights(shape: tuple[int, int]) -> dict[str, Any]:
    plain = {_short_name(fmt): np.zeros(shape, fmt.name) for fmt in _FORMATS}
    return plain | {name: blank(shape, scheme) for name, scheme in SCHEMES.items()}


def _with_int8_activations(x: Any, weight: fb.Quantized) -> Callable[[], object]:
    with fb.use("reference"):  # which compiles nothing
        return partial(fb.linear, x, fb.pack(weight, activations="int8"))


def _calls(device: Device | Gpu) -> Iterator[tuple[str, str, Callable[[], object]]]:
    """A sample call of each operation on each format that it takes."""
    single, half = np.zeros(_SHAPE, np.float32), np.zeros(_SHAPE, "bfloat16")
    weights, for_gpu = _weights(_SHAPE), isinstance(device, Gpu)
    for fmt in _FORMATS:
        short = _short_name(fmt)
        yield "cast", short, partial(fb.cast, single, fmt)
        yield "round_to", short, partial(fb.round_to, single, fmt)
        yield "to_layout", short, partial(fb.to_layout, single, "FRACTAL_NZ", dtype=fmt)
        yield "zeros, ones, full", short, partial(fb.ones, _SHAPE, fmt)
    for name, scheme in SCHEMES.items():
        yield "quantize", name, partial(fb.quantize, single, scheme)
        yield "dequantize", name, partial(fb.dequantize, weights[name])
    for name, weight in weights.items():
        yield "pack", name, partial(fb.pack, weight)
        yield "matmul with bf16", name, partial(fb.linear, half, weight)
        yield "matmul with float32", name, partial(fb.linear, single, weight)
    for name, scheme in SCHEMES.items():
        if not for_gpu and not why_no_integer_dots(scheme):
            yield "matmul with int8 activations", name, _with_int8_activations(half, weights[name])
    for name in ("float32", "float16", "bfloat16"):
        yield "attention", name, partial(fb.attention, *[weights[name]] * 3)
        copies = (weights[name].copy() for _ in range(2))
        yield "optimizer steps", name, partial(fb.sgd_step, *copies, lr=0.1)
    if for_gpu:  # where many rows get other kernels, and so do fp16 and fp8
        for short in ("fp16", "bf16", "float32", "e4m3fn"):
            many = np.zeros(_MANY, resolve("info", short).name)
            for name, weight in _weights(_MANY).items():
                yield f"matmul with many rows of {short}", name, partial(fb.linear, many, weight)
    elif device.features >= AMX:  # which takes only many rows
        many = np.zeros(_MANY, "bfloat16")
        for name, weight in _weights(_MANY).items():
            yield "matmul with many rows of bf16", name, partial(fb.linear, many, weight)
            if name in SCHEMES and not why_no_integer_dots(weight.scheme):
                call = _with_int8_activations(many, weight)
                yield "matmul with many rows of int8 activations", name, call


def _survey(device: Device | Gpu) -> dict[str, Any]:
    kernels: dict[str, dict[str, str | None]] = {}
    refusals = []
    for operation, format, call in _calls(device):
        explanation = dry_run(call, device)
        assert explanation
        kernels.setdefault(operation, {})[format] = explanation.kernel
        refusals.append(explanation.refused)
    # A kernel that some call got is available. For the others, keep the reasons common to all.
    used = {kernel for formats in kernels.values() for kernel in formats.values()}
    unavailable: dict[str, list[str]] = {}
    for refused in refusals:
        for kernel in (kernel for kernel in refused if kernel not in used):
            earlier = unavailable.get(kernel, refused[kernel])
            unavailable[kernel] = [reason for reason in earlier if reason in refused[kernel]]
    return {"kernels": kernels, "unavailable": unavailable}


def _described(name: str, processor: str, device: Device | Gpu) -> dict[str, Any]:
    threads = fb.get_num_threads() if name == "cpu" else None
    features = sorted(device.features)
    return {"name": name, "processor": processor, "features": features, "threads": threads}


def _gather(name: str | None) -> dict[str, Any]:
    """The kernels of the first device, and under "gpus" those of each other kind that is here."""
    device = host() if name is None else resolve_device("info", name)
    design = device.runtime.upper() if isinstance(device, Gpu) else device.cpu
    gpus = {} if name else {site.device: site.gpu for site in gpu_sites()}
    devices = [_described(device.name, design if name else processor_name(), device)]
    devices += [_described(key, f"{gpu.product} ({gpu.name})", gpu) for key, gpu in gpus.items()]
    return {
        "version": fb.__version__,
        "cache": str(cache.directory()),
        "devices": devices,
        **_survey(device),
        "gpus": {gpu.name: _survey(gpu) for gpu in dict.fromkeys(gpus.values())},
    }


def _tables(survey: dict[str, Any], for_gpu: bool) -> list[Table]:
    served = terminal.table("operation", "kernel", "formats")
    rows: dict[tuple[str, str], list[str]] = {}
    for operation, formats in survey["kernels"].items():
        for kernel in dict.fromkeys(formats.values()):
            names = " ".join(name for name in formats if formats[name] == kernel)
            rows.setdefault((kernel, names), []).append(operation)
    for (kernel, names), operations in rows.items():
        note = ", on copies in host memory" if for_gpu and not kernel.startswith("gpu.") else ""
        served.add_row("\n".join(operations), kernel + note, names)
    unavailable = terminal.table("not used", "why")
    for kernel, reasons in survey["unavailable"].items():
        unavailable.add_row(kernel, "; ".join(reasons))
    return [served, unavailable] if unavailable.rows else [served]


def _show(report: dict[str, Any], for_gpu: bool) -> None:
    title = f"fewbits {report['version']}, kernels cached in {report['cache']}"
    devices = terminal.table("device", "processor", "threads", "features")
    for device in report["devices"]:
        features = " ".join(device["features"]) or "baseline"
        devices.add_row(device["name"], device["processor"], str(device["threads"] or ""), features)
    terminal.show(title, devices, *_tables(report, for_gpu))
    for name, survey in report["gpus"].items():
        terminal.show(f"On {name}:", *_tables(survey, True))


def info(
    device: Annotated[
        str | None, typer.Option(help=f"Describe another machine: {DEVICE_NAMES}.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the devices, their features, and which kernel serves each operation and format."""
    report = _gather(device)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report, device is not None and device not in DEVICES)
