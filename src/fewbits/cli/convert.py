"""`fewbits quantize` and `fewbits dequantize`."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fewbits.checkpoints.convert import CheckpointConversion, Layer
from fewbits.checkpoints.ggml.choosing import is_named
from fewbits.checkpoints.selection import Selection, matches
from fewbits.cli import running, terminal
from fewbits.cli.options import SCHEME_HELP, AsJson, Destination, Every, SourceArgument
from fewbits.formats.dtypes import Format, resolve
from fewbits.formats.schemes import SCALE_RULES, Scheme, in_words, resolve_rule, resolve_scheme


@contextmanager
def _progress(
    conversion: CheckpointConversion, description: str
) -> Iterator[Callable[[int], None]]:
    with terminal.progress() as bar:
        task = bar.add_task(description, total=sum(w.nbytes for w in conversion.weights.values()))
        yield lambda size: bar.advance(task, size)


def _summary(layers: list[Layer], destination: Path, verb: str) -> str:
    count = sum(not layer.kept for layer in layers)
    before = sum(layer.bytes_before for layer in layers)
    after = sum(layer.bytes_after for layer in layers)
    return (
        f"{verb} {count} of {len(layers)} tensors, from {terminal.size(before)} to "
        f"{terminal.size(after)}, into {terminal.printable(str(destination))}"
    )


def _show(layers: list[Layer], destination: Path, every: bool) -> None:
    headings = "tensor", "shape", "count", "before", "after", "worst error"
    converted = [layer for layer in layers if layer.error is not None]
    is_mixed = len({layer.scheme for layer in converted}) > 1
    table = terminal.table(*headings, *["scheme"] * is_mixed, numeric_from=2)
    for name, alike in terminal.grouped(converted, lambda x: (x.name, (x.shape, x.scheme)), every):
        sizes = sum(x.bytes_before for x in alike), sum(x.bytes_after for x in alike)
        errors = [x.error or 0.0 for x in alike]
        worst = "not finite" if any(map(math.isnan, errors)) else f"{max(errors):.2%}"
        shape, scheme = (
            terminal.shape(alike[0].shape),
            in_words(Scheme.named(alike[0].scheme or "")),
        )
        table.add_row(
            name, shape, str(len(alike)), *map(terminal.size, sizes), worst, *[scheme] * is_mixed
        )
    kept = Counter(layer.kept for layer in layers if layer.kept)
    note = f"Kept as they were: {', '.join(f'{n} ({why})' for why, n in kept.items()) or 'none'}."
    if kept.keys() & {"embedding", "output head"}:
        note += " The head stays dense in a file; `generate --scheme` packs it too."
    summary = _summary(layers, destination, "Quantized")
    terminal.show(table, "Errors are relative RMS.", note, summary)


def _as_data(layer: Layer) -> dict[str, object]:
    """A layer's report for JSON, which has no NaN: such an error becomes null."""
    return layer._replace(error=None if math.isnan(layer.error or 0) else layer.error)._asdict()


def quantize(
    source: SourceArgument,
    destination: Destination,
    scheme: Annotated[str, typer.Option(help=SCHEME_HELP, show_default=False)],
    include: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Quantize only what matches, such as mlp or 'layers.1?.*proj'. May be repeated.",
            show_default="linear layers, but not the head or routers",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Keep what matches as it is. May be repeated."),
    ] = None,
    scale_rule: Annotated[
        str | None,
        typer.Option(help=f"search, in any scheme; or for MX schemes {', '.join(SCALE_RULES)}."),
    ] = None,
    calibration: running.CalibrationOption = None,
    bits: running.Bits = None,
    seed: running.CalibrationSeed = 0,
    activations: Annotated[
        str | None,
        typer.Option(
            metavar="fp8",
            help="Declare dynamic FP8 activations in config.json, as vLLM needs for FP8 experts.",
        ),
    ] = None,
    every: Every = False,
    as_json: AsJson = False,
) -> None:
    """Quantize a checkpoint, one tensor at a time, and report each layer's error."""
    record = resolve_scheme("quantize", scheme)
    rule = resolve_rule("quantize", record, scale_rule)
    plan = running.calibration("quantize", calibration, bits, seed)
    conversion = CheckpointConversion(source, destination, activations, is_whole=plan is not None)
    conversion.split_experts()
    selection = Selection(record, include or [], exclude or [])
    for pattern in (*selection.include, *selection.exclude):
        unused = not any(matches(name, pattern) for name in conversion.weights)
        if unused and pattern in selection.include:
            raise ValueError(f"--include {pattern!r} matches no tensor. See `fewbits inspect`.")
        if unused:  # such as a head that is tied, and so absent
            terminal.warn(f"--exclude {pattern!r} matches no tensor.")
    ready = {}
    if plan:
        from fewbits.torch.calibration.checkpoints import calibrated

        conversion.check(selection)
        ready = calibrated(source, conversion, selection, rule, plan)
    with _progress(conversion, "quantizing") as progress:
        layers = conversion.quantize(selection, rule, progress, ready)
    if as_json:
        report = {"scheme": record.name, "tensors": list(map(_as_data, layers))}
        print(json.dumps(report, indent=2))
    else:
        _show(layers, destination, every)
        if record.name in ("mxfp8", "mxfp4") and not (activations or is_named(destination)):
            terminal.show(
                "On Blackwell, vLLM rounds the activations of MX weights too, unless it is given "
                "--linear-backend marlin."
            )
    stand_ins = {x.name: conversion.fitted(record, x.shape[-1]) for x in layers if x.scheme}
    if others := Counter(x for name, x in stand_ins.items() if x != record and "layers" in name):
        terminal.warn(
            f"GGUF has no short blocks, so {others.total()} layers whose rows do not divide into "
            f"those of {record} are in {' or '.join(map(str, others))}."
        )
    for warning in conversion.warnings:
        terminal.warn(warning)


def dequantize(
    source: SourceArgument,
    destination: Destination,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="bf16, fp16, float32 (which is exact) or float64.",
            show_default="the model's own, or bf16",
        ),
    ] = None,
) -> None:
    """Expand a checkpoint's quantized weights, one at a time, into a plain checkpoint."""
    wide = None if dtype is None else resolve("dequantize", dtype)
    if not isinstance(wide, Format | None) or (wide and wide.bits < 16):
        raise ValueError(f"dequantize: --dtype is {wide}, but must be a float of 16 bits or more.")
    conversion = CheckpointConversion(source, destination)
    with _progress(conversion, "dequantizing") as progress:
        layers = conversion.dequantize(wide, progress)
    terminal.show(_summary(layers, destination, "Dequantized"))
    for warning in conversion.warnings:
        terminal.warn(warning)
