"""`fewbits evaluate`: what has a model lost?"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fewbits.checkpoints import files
from fewbits.cli import plot, running, terminal
from fewbits.cli.options import Activations, AsJson
from fewbits.formats.dtypes import resolve

if TYPE_CHECKING:
    from fewbits.checkpoints.opened import Opened

_COLUMNS = {
    "perplexity": ("perplexity", "{:.3f} ± {:.3f}"),
    "perplexity_ratio": ("over the original's", "{:.4f} ± {:.4f}"),
    "kl_divergence": ("KL divergence", "{:.5f} ± {:.5f}"),
    "top1_agreement": ("top-1 agreement", "{:.1%} ± {:.1%}"),
}


def _opened(name: str) -> Opened:
    from fewbits.torch import pretrained, settings

    source = pretrained.open_model(files.locate(name, files.TOKENIZER))
    settings.architecture(name, source.folder, None)
    return source


def _loaded(
    name: str, source: Opened, recipe: Any, dtype: Any, activations: str | None, plan: Any
) -> Any:
    from fewbits.torch import fuse_, pretrained
    from fewbits.torch.calibration.batches import can_sample
    from fewbits.torch.survey import Choice

    model = pretrained.load(
        name, source, recipe, Choice(None, ()), dtype, None, activations, True, plan
    )
    if not can_sample(model):
        raise ValueError(
            f"evaluate: {name} is a {type(model).__name__}, not a causal language model."
        )
    fuse_(model)
    return model


def _size(model: Any, source: Opened) -> dict[str, Any]:
    """Dense weights are counted at their size in the file, whatever type they are run in."""
    from fewbits.torch import generation

    stored = [w for w in source.weights if isinstance(w.kind, str)]
    width = sum(w.nbytes for w in stored) / max(sum(math.prod(w.shape) for w in stored), 1)
    dense = sum(p.numel() for p in model.parameters())
    packed = generation.weight_bytes(model) - sum(p.nbytes for p in model.parameters())
    size = packed + round(dense * width)
    return {
        "schemes": generation.schemes(model),
        "bytes": size,
        "bits_per_weight": 8 * size / model.num_parameters(),
    }


def _cells(row: dict[str, Any]) -> Iterator[str]:
    yield from (
        terminal.printable(row["model"]),
        terminal.size(row["bytes"]),
        f"{row['bits_per_weight']:.2f}",
    )
    for key, (_, style) in _COLUMNS.items():
        yield style.format(row[key], row[f"{key}_error"]) if key in row else ""


def _show(report: dict[str, Any]) -> None:
    shown = 1 + 3 * bool(report["original"])
    headings = [heading for heading, _ in _COLUMNS.values()][:shown]
    table = terminal.table("model", "size", "bits each", *headings, numeric_from=1)
    for row in filter(None, [report["original"], *report["models"]]):
        table.add_row(*list(_cells(row))[: 3 + shown])
    text = terminal.printable(report["text"])
    where = f"On {report['tokens']:,} tokens of {text}, in {report['dtype']}."
    terminal.show(table, f"{where} After ± comes the standard error.")


def evaluate(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Folders, GGUF files or hub names.")
    ],
    against: Annotated[
        str | None,
        typer.Option(metavar="ORIGINAL", help="By default the first MODEL, if --scheme is given."),
    ] = None,
    scheme: Annotated[
        list[str] | None, typer.Option(help="Quantize each MODEL to this first. May be repeated.")
    ] = None,
    calibration: running.CalibrationOption = None,
    bits: running.Bits = None,
    seed: running.CalibrationSeed = 0,
    activations: Activations = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, Python's language reference.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=16, max=2**24, help="The most to predict.")] = 8176,
    context: Annotated[int, typer.Option(min=2, help="Tokens in each window.")] = 512,
    dtype: Annotated[
        str, typer.Option(help="Of the activations: float32, bf16 or fp16.")
    ] = "float32",
    as_json: AsJson = False,
    chart: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Draw quality against size.")
    ] = None,
) -> None:
    """Measure a language model's perplexity, and how far it is from the original."""
    if chart:
        plot.check(chart)
    if (kind := resolve("evaluate", dtype).name) not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"evaluate: --dtype is {kind}, but must be float32, bf16 or fp16.")
    if (calibration or bits) and not scheme:
        raise ValueError("evaluate: --calibration and --bits need a --scheme to quantize to.")
    given = running.text_of("evaluate", text) if text else None
    running.require_torch("evaluate")
    from fewbits.formats.activations import checked_activations
    from fewbits.torch import evaluation, generation, pretrained
    from fewbits.torch.converting import Schemes

    rounding, wide = checked_activations("evaluate", activations), generation.dtype_named(kind)
    recipes = [Schemes.of("evaluate", x, None, None, rounding) for x in scheme or ()]
    plan = running.calibration("evaluate", calibration, bits, seed)
    against = against or (models[0] if recipes else None)
    first = against or models[0]
    sources = {name: _opened(name) for name in dict.fromkeys([first, *models])}
    tokenizer = pretrained.tokenizer(first, sources[first])
    original = _loaded(against, sources[against], None, wide, None, None) if against else None
    report: dict[str, Any] = {"text": str(text or "Python's language reference"), "dtype": kind}
    report |= {
        "original": against and {"model": against, **_size(original, sources[against])},
        "models": [],
    }
    for name, recipe in product(models, [*recipes] if recipes else [None]):
        model = _loaded(name, sources[name], recipe, wide, rounding, plan)
        rows = evaluation.windows(
            original or model, tokenizer, given or evaluation.built_in_text(), context, tokens
        )
        with terminal.progress() as bar:
            task = bar.add_task("evaluating", total=len(rows))
            found = evaluation.measure(model, original, rows, partial(bar.advance, task))
        row = {
            "model": f"{name} in {recipe.scheme}" if recipe else name,
            **_size(model, sources[name]),
        }
        for key, (value, error) in found.items():
            own = report["original"] if key.startswith("original_") else row
            own |= {(key := key.removeprefix("original_")): value, f"{key}_error": error}
        report["models"].append(row)
        report["tokens"] = sum(len(ids) - 1 for ids in rows)
        del model
    if chart:
        plot.write_quality(chart, report)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
