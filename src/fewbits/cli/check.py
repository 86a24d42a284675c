"""`fewbits check`: every kernel that this hardware admits, against the reference."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Annotated, Any, NamedTuple

import typer

import fewbits as fb
from fewbits.arrays.libraries import Library
from fewbits.cli import terminal
from fewbits.cli.machine import gpu_sites, processor_name
from fewbits.cli.options import AsJson
from fewbits.cli.samples import Sample, mismatch, samples, values_of
from fewbits.ops.control import KERNEL_NAMES
from fewbits.plan.dispatch import REFERENCE


class Place(NamedTuple):
    library: Library
    device: str
    target: str
    product: str


def _places(only: str | None) -> list[Place]:
    places = [Place("numpy", "cpu", "cpu", processor_name())]
    if only != "cpu":
        places += [Place(s.library, s.device, s.gpu.name, s.gpu.product) for s in gpu_sites()]
    chosen = [p for p in places if only in (None, p.device, "cpu" if p.device == "cpu" else "gpu")]
    if not chosen:
        seen = ", ".join(dict.fromkeys(place.device for place in places))
        raise ValueError(
            f"check: there is no device {only!r}, only {seen}. A GPU is found through torch, "
            "built for CUDA or ROCm, or through CuPy."
        )
    return chosen


def admitted(call: Callable[[], object], on_gpu: bool) -> Iterator[str]:
    """The device's own kernels that accept a call, and whichever it would get unforced."""
    try:
        default = fb.explain(call).kernel
    except TypeError:  # the library lacks the result's dtype
        return
    for name in KERNEL_NAMES:
        own = name.startswith("gpu." if on_gpu else "cpu.")
        with fb.use(name):
            accepts = own and fb.explain(call).kernel == name
        if accepts or name == default != REFERENCE:
            yield name


def verdicts(sample: Sample, library: Library, device: str) -> Iterator[tuple[str, str | None]]:
    """Each kernel that was run, and what is wrong with its result, if anything."""
    if (call := sample.on(library, device)) is None:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # fp4 and fp6 lose the samples' NaN
        with fb.use(REFERENCE):
            wanted = values_of(sample.function(*sample.arguments))
        for kernel in list(admitted(call, device != "cpu")):
            try:
                with fb.use(kernel):
                    result = call()
                problem = mismatch(sample, kernel, values_of(result), wanted)
            except ImportError:
                raise
            except Exception as error:  # a compiler's or a driver's: report it, and go on
                problem = f"{type(error).__name__}: {error}"
            yield kernel, problem


def _check(place: Place, calls: list[Sample]) -> dict[str, Any]:
    kernels: dict[str, dict[str, Any]] = {}
    with terminal.progress() as progress:
        for sample in progress.track(calls, description=f"{place.device} in {place.library}"):
            for kernel, problem in verdicts(sample, place.library, place.device):
                tally = kernels.setdefault(kernel, {"passed": 0, "failed": []})
                if problem is None:
                    tally["passed"] += 1
                else:
                    tally["failed"].append(f"{sample.operation}, {sample.label}: {problem}")
    return {**place._asdict(), "kernels": kernels}


def _versions() -> dict[str, str]:
    wanted = ("numpy", "llvmlite", "torch", "triton", "cupy")
    found = {package.name: package.version for package in metadata.distributions()}
    names = [name for name in found if name in wanted or name.startswith(("cupy-", "triton-"))]
    return {"fewbits": fb.__version__} | {name: found[name] for name in sorted(names)}


def check(
    device: Annotated[
        str | None, typer.Option(help="Only cpu, every gpu, or one such as cuda:0.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run every kernel that this hardware admits, and compare it with the reference."""
    places, calls = _places(device and device.lower()), samples()
    results = [_check(place, calls) for place in places]
    table = terminal.table("device", "arrays", "kernel", "passed", "failed", numeric_from=3)
    failures = []
    for result in results:
        where = f"{result['device']}: {result['product']}"
        for kernel, tally in result["kernels"].items():
            counts = str(tally["passed"]), str(len(tally["failed"]))
            table.add_row(where, result["library"], kernel, *counts)
            failures += [terminal.printable(f"{kernel}, {text}") for text in tally["failed"]]
    if as_json:
        print(json.dumps({"versions": _versions(), "devices": results}, indent=2))
    else:
        lines = failures or ["Every kernel matches the reference."]
        if len(places) == 1 and not device:
            lines = [*lines, "No GPU was found through torch or CuPy."]
        terminal.show(table, *lines)
    raise typer.Exit(int(bool(failures)))
