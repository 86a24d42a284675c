"""`fewbits compare`: which format should I use on this machine?"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from fewbits.cli import measure, plot, terminal
from fewbits.cli.machine import describe_machine
from fewbits.cli.options import SCHEME_HELP, Activations, AsJson
from fewbits.formats.activations import (
    checked_activations,
    require_integer_dots,
    why_no_integer_dots,
)
from fewbits.formats.schemes import SCHEMES, Scheme, in_words, resolve_scheme


def _run(
    source: str | None, batches: list[int], schemes: list[Scheme], activations: str | None
) -> dict[str, Any]:
    weights, others = [measure.generated_layer()], 0
    if source is not None:
        weights, others = measure.checkpoint_weights(source)
    comparison = measure.Comparison(weights, schemes, activations)
    with terminal.progress() as progress:
        for weight in progress.track(weights, description="quantizing"):
            comparison.add(weight)
        for rows in progress.track(batches * measure.ROUNDS, description="timing"):
            comparison.time(rows)
    if source is None:
        source = f"a built-in generated layer, {terminal.shape(weights[0].shape)}"
    context = {"source": source, "machine": describe_machine(), "other_parameters": others}
    return {**context, **comparison.report()}


def _label(entry: dict[str, Any]) -> str:
    """A format's name or, if that is too long for a table, its description."""
    name: str = entry["name"]
    if len(name) <= 48:
        return name
    scheme = Scheme.named(name)
    return f"{in_words(scheme)} by {scheme.scale.name.rpartition('_')[2]}"


def _most_accurate(formats: list[dict[str, Any]]) -> dict[str, Any]:
    """The first format whose weight error is within 5% of the least."""
    least = min(entry["weight_error"] for entry in formats)
    return next(entry for entry in formats if entry["weight_error"] <= 1.05 * least)


def _advice(formats: list[dict[str, Any]]) -> list[str]:
    """Recommend the most accurate narrow format, and the most accurate of 4 bits or fewer.

    Formats of one size differ in speed by about as much as two runs do. So the choice rests on size
    and error, which are the same in every run, and the speed is only quoted.
    """
    baseline, *narrow = formats

    def gain(entry: dict[str, Any]) -> str:
        speed = entry["speed"][0]
        return (
            f"{_label(entry)}: {entry['bytes'] / baseline['bytes']:.0%} of the memory of "
            f"{measure.BASELINE}, and {speed['speedup']:.1f}x its speed for a batch of "
            f"{speed['rows']} on this machine."
        )

    best, small = _most_accurate(narrow), [x for x in narrow if x["code_bits"] <= 4]
    lines = [f"For the least error in a narrow format, use {gain(best)}"]
    if small and (other := _most_accurate(small)) is not best:
        lines.append(f"If {other['output_error']:.0%} error will do, use {gain(other)}")
    return lines if narrow[1:] else []


def _show(report: dict[str, Any]) -> None:
    formats, count = report["formats"], report["matrices"]
    matrices = f"{count} {'matrix' if count == 1 else 'matrices'}"
    kernels = ", ".join(dict.fromkeys(entry["kernel"] for entry in formats))
    batches = [f"batch of {speed['rows']}" for speed in formats[0]["speed"]]
    headings = "format", "size", "weight\nerror", "output\nerror", *batches
    table = terminal.table(*headings, numeric_from=1)
    for entry in formats:
        times = [f"{terminal.duration(s['seconds'])}  {s['speedup']:.2f}x" for s in entry["speed"]]
        errors = (f"{entry[kind]:.2%}" for kind in ("weight_error", "output_error"))
        table.add_row(_label(entry), terminal.size(entry["bytes"]), *errors, *times)
    share = report["timed_parameters"] / report["parameters"]
    sample = "every matrix" if share == 1 else f"an even sample, {share:.0%} of the weights"
    notes = [
        f"Errors are relative RMS. Times are one pass over {sample}.",
        "Activations are bf16, and the bf16 row is fewbits' own kernel.",
    ]
    if rounded := [_label(entry) for entry in formats if entry["activations"] == "int8"]:
        notes.append(f"They are then rounded to int8 for {'; '.join(rounded)}.")
    if report["other_parameters"] > 0.01 * report["parameters"]:
        others = terminal.count(report["other_parameters"])
        notes.append(f"Left out: {others} values in other tensors.")
    if report["skipped"]:
        names = terminal.printable(", ".join(report["skipped"]))
        notes.append(f"Skipped, as not finite or too large: {names}")
    terminal.show(
        f"{terminal.printable(report['source'])}: {matrices}, "
        f"{terminal.count(report['parameters'])} weights",
        f"{report['machine']}; kernel {kernels}",
        table,
        *notes,
        *_advice(formats),
    )


def compare(
    source: Annotated[
        str | None,
        typer.Argument(
            help="A safetensors file, a folder or a hub name. By default, a generated layer.",
            show_default=False,
        ),
    ] = None,
    batch: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=1 << 16, help="Rows to time at once. May be repeated.", show_default="1, 64"
        ),
    ] = None,
    scheme: Annotated[
        list[str] | None,
        typer.Option(help=f"{SCHEME_HELP} May be repeated.", show_default="all that have names"),
    ] = None,
    activations: Activations = None,
    as_json: AsJson = False,
    chart: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Draw a .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Quantize a checkpoint in each scheme, and show size, error and speed beside bf16."""
    if chart:
        plot.check(chart)
    schemes = [resolve_scheme("compare", name) for name in scheme or SCHEMES]
    rounding = checked_activations("compare", activations)
    if rounding and all(map(why_no_integer_dots, schemes)):
        require_integer_dots("compare", schemes[0])
    report = _run(source, list(dict.fromkeys(batch or [1, 64])), schemes, rounding)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    if chart:
        title = f"{terminal.printable(report['source'])}\n{report['machine']}"
        plot.write(chart, title, report, list(map(_label, report["formats"])))
