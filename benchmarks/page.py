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
    """Save a bar chart of each model's speed as a multiple of llama.cpp's."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [r for r in records if r["section"] == "beside llama.cpp"]
    figure = Figure(figsize=(8, 2.1), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, work in zip(panels, ("generating", "prompt of 512"), strict=True):
        shown = [r for r in rows if r["name"].endswith(work)]
        labels = [r["name"].removesuffix(f", {work}") for r in shown]
        ratios = [r["ratio"] for r in shown]
        axes.bar_label(axes.barh(labels, ratios, color="#1f77b4"), fmt="%.2fx", padding=3)
        axes.axvline(1, color="#555555", linestyle="--", linewidth=1)
        axes.set(title=work, xlim=(0, 1.2 * max(ratios, default=1)))
        axes.set_xticks([1], ["llama.cpp"])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    # With fixed ids and no date, the same records give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fewbits"}):
        figure.savefig(path, metadata={"Date": None})


def write(records):
    PAGE.write_text(text(records), encoding="utf-8")
    draw_chart(records, CHART)
