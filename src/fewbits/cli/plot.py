"""The charts of `fewbits compare` and `fewbits evaluate`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from fewbits.checkpoints import atomic

_KINDS = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Refuse a chart that cannot be written, before any time is spent on measuring."""
    if path.suffix.lower() not in _KINDS:
        raise ValueError(f"--plot: {path} must end in {', '.join(_KINDS)}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise OSError(f"--plot: cannot write {path}. It must be a file in a writable folder.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ImportError("--plot needs matplotlib. Install fewbits[plot].") from None


def write(path: Path, title: str, report: dict[str, Any], names: list[str]) -> None:
    from matplotlib.figure import Figure

    formats = report["formats"]
    panels = [
        ("size, MB", "{:.3g}", [entry["bytes"] / 1e6 for entry in formats]),
        ("output error, %", "{:.2f}", [entry["output_error"] * 100 for entry in formats]),
    ]
    for i, speed in enumerate(formats[0]["speed"]):
        ratios = [entry["speed"][i]["speedup"] for entry in formats]
        panels.append((f"speed over bf16, batch of {speed['rows']}", "{:.2f}x", ratios))
    figure = Figure(
        figsize=(1 + 2.8 * len(panels), 1.6 + 0.25 * len(formats)), layout="constrained"
    )
    figure.suptitle(title, parse_math=False)
    colours = ["#9aa0a6"] + ["#1a73e8"] * (len(formats) - 1)
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (label, style, values) in zip(all_axes, panels, strict=True):
        axes.bar_label(axes.barh(names, values, color=colours), fmt=style, padding=3)
        axes.set(xlabel=label, xticks=[], xmargin=0.25, ylim=(len(names) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    _save(figure, path)


def write_quality(path: Path, report: dict[str, Any]) -> None:
    """KL divergence against size or, with no original, perplexity."""
    from matplotlib.figure import Figure

    key = "kl_divergence" if report["original"] else "perplexity"
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, rows = figure.subplots(), report["models"]
    for row in rows:
        label = row["model"].replace("$", r"\$")
        axes.errorbar(
            row["bytes"] / 1e6, row[key], row[f"{key}_error"], fmt="o", capsize=3, label=f" {label}"
        )
    name = "KL divergence from the original" if report["original"] else key
    axes.set(
        xlabel="size, MB",
        ylabel=name,
        yscale="log" if all(row[key] > 0 for row in rows) else "linear",
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize="small")
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    with atomic.new_file(path) as staged:
        figure.savefig(staged, format=path.suffix[1:].lower(), dpi=150)
