"""Rendering records into docs/performance.md and the README's chart."""

from pathlib import Path

from benchmarks import tables

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
CHART = PAGE.with_name("generation.svg")
_MARKER = "<!-- generated from benchmarks/results.json by `python -m benchmarks --render` -->"


def text(records):
    """The page, with the tables of `records` between its two markers and its prose unchanged."""
    before, _, after = PAGE.read_text(encoding="utf-8").split(_MARKER)
    return f"{before}{_MARKER}\n{tables.report(records)}\n\n{_MARKER}{after}"


def draw_chart(records, path):
    """Save a bar chart of each model's generating speed, with a bar for each scheme."""
    import matplotlib
    from matplotlib.figure import Figure

    models = {}
    for record in records:
        if record["section"] == "model speed":
            models.setdefault(record["model"], {})[record["scheme"]] = record["generating"]
    figure = Figure(figsize=(8, 2.1), layout="constrained")
    panels = figure.subplots(1, len(models), squeeze=False)[0]
    for axes, (title, speeds) in zip(panels, models.items(), strict=True):
        labels = [f"{'transformers' if s == 'bf16' else 'fewbits'}, {s}" for s in speeds]
        colors = ["#999999" if scheme == "bf16" else "#1f77b4" for scheme in speeds]
        axes.bar_label(axes.barh(labels, speeds.values(), color=colors), fmt="%.1f", padding=3)
        right = 1.15 * max(speeds.values())
        axes.set(title=title, xlabel="tokens per second", xticks=[], xlim=(0, right))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    # With fixed ids and no date, the same records give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fewbits"}):
        figure.savefig(path, metadata={"Date": None})


def write(records):
    PAGE.write_text(text(records), encoding="utf-8")
    draw_chart(records, CHART)
