"""`fewbits compare`: which format should I use on this machine?"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import Progress

from fewbits.cli import measure, plot, terminal
from fewbits.cli.machine import describe_machine


def _run(source: str | None, batches: list[int]) -> dict[str, Any]:
    machine, console = describe_machine(), terminal.console(stderr=True)
    weights = [measure.generated_layer()] if source is None else measure.checkpoint_weights(source)
    comparison = measure.Comparison(weights)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for weight in progress.track(weights, description="quantizing"):
            comparison.add(weight)
        for rows in progress.track(batches * measure.ROUNDS, description="timing"):
            comparison.time(rows)
    if source is None:
        source = f"a built-in generated layer, {'x'.join(map(str, weights[0].shape))}"
    return {"source": source, "machine": machine, **comparison.report()}


def _amount(number: float, units: list[str]) -> str:
    """Three figures, in the unit that suits. Each unit is a thousand of the one before."""
    while number >= 999.5 and len(units) > 1:
        number, units = number / 1000, units[1:]
    return f"{number:.3g}{units[0]}"


def _verdict(formats: list[dict[str, Any]]) -> str:
    """The first of the formats that are about as fast as the fastest, and then as accurate."""
    speedups = {entry["name"]: entry["speed"][0]["speedup"] for entry in formats}
    quick = [entry for entry in formats if speedups[entry["name"]] >= 0.85 * max(speedups.values())]
    least = min(entry["output_error"] for entry in quick)
    best = next(entry for entry in quick if entry["output_error"] <= 1.05 * least)
    start = f"For a batch of {best['speed'][0]['rows']} on this machine, use {best['name']}"
    if best["name"] == measure.BASELINE:
        return f"{start} unless memory is short: no narrower format is clearly faster."
    return (
        f"{start}: {speedups[best['name']]:.1f}x the speed of {measure.BASELINE} in "
        f"{best['bytes'] / formats[0]['bytes']:.0%} of the memory."
    )


def _show(report: dict[str, Any]) -> None:
    console, formats = terminal.console(), report["formats"]
    count, parameters = report["matrices"], _amount(report["parameters"], ["", "k", "M", "B"])
    matrices = f"{count} {'matrix' if count == 1 else 'matrices'}, {parameters} weights"
    console.print(f"{terminal.printable(report['source'])}: {matrices}", soft_wrap=True)
    kernels = ", ".join(dict.fromkeys(entry["kernel"] for entry in formats))
    console.print(f"{report['machine']}; kernel {kernels}", soft_wrap=True)
    batches = [f"batch of {speed['rows']}" for speed in formats[0]["speed"]]
    table = terminal.table(
        "format", "size", "weight\nerror", "output\nerror", *batches, numeric_from=1
    )
    for entry in formats:
        times = [
            f"{_amount(speed['seconds'] * 1e6, [' us', ' ms', ' s'])}  {speed['speedup']:.2f}x"
            for speed in entry["speed"]
        ]
        errors = (f"{entry[kind]:.2%}" for kind in ("weight_error", "output_error"))
        table.add_row(
            entry["name"], _amount(entry["bytes"], [" B", " kB", " MB", " GB"]), *errors, *times
        )
    console.print(table)
    share = report["timed_parameters"] / report["parameters"]
    sample = "every matrix" if share == 1 else f"an even sample, {share:.0%} of the weights"
    console.print(
        f"Errors are relative RMS. Times are one pass over {sample}, with bf16 activations; "
        "the bf16 row is fewbits' own kernel."
    )
    if report["skipped"]:
        names = terminal.printable(", ".join(report["skipped"]))
        console.print(f"Skipped for holding NaN or infinity: {names}")
    console.print(_verdict(formats), style="bold")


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
        typer.Option(min=1, help="Rows to time at once. May be repeated.", show_default="1, 64"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    chart: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Draw a .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Quantize a checkpoint in each scheme, and show size, error and speed beside bf16."""
    if chart:
        plot.check(chart)
    report = _run(source, list(dict.fromkeys(batch or [1, 64])))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    if chart:
        plot.write(chart, f"{terminal.printable(report['source'])}\n{report['machine']}", report)
