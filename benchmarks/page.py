"""Rendering records into the chart, the summary in docs/performance.md, and the page of tables."""

from pathlib import Path

from benchmarks import tables
from benchmarks.records import by_machine, key

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
TABLES = PAGE.with_name("measurements.md")
CHART = PAGE.with_name("generation.svg")
_MARKER = "<!-- generated from benchmarks/results.json by `python -m benchmarks --render` -->"
HEADLINES = {
    ("beside llama.cpp", "Llama, 1B in q8_0, generating"): "Generating with a 1B Llama in q8_0",
    ("beside llama.cpp", "Llama, 1B in q4_k, generating"): "Generating with a 1B Llama in q4_k",
    ("beside llama.cpp", "Llama, 1B in q4_k, prompt of 512"): "Reading a prompt of 512 with it",
    ("encoder", "32 x 128 tokens"): "Embedding 32 texts with MiniLM in int8",
    ("kernels", "1 row x packed fp8 65536x4096"): "One row times a large fp8 weight",
    ("kernels", "2048^3 bf16"): "A product of two 2048 x 2048 bf16 matrices",
    ("kernels", "attention, causal bf16 16x2048x64"): "Causal attention over 2048 tokens in bf16",
    ("kernels", "float32 to e4m3fn, 64M"): "Casting float32 to fp8",
    ("kernels", "quantize float32 to q4_k"): "Quantizing float32 to q4_k",
    ("kernels", "step of AdamW, 64M bf16"): "A step of AdamW on 64M bf16 weights",
}


def _summary(records):
    """The rows of `HEADLINES`, each beside its first peer."""
    found, rows = {key(record): record for record in records}, []
    for row, title in HEADLINES.items():
        if r := found.get(row):
            peer = r["peers"][0] if "peers" in r else {"name": "llama.cpp", "ratio": r["ratio"]}
            where = f"{r['machine']['processor']}, {r['machine']['threads']} threads"
            rows.append([title, f"{peer['ratio']:.2f}x", peer["name"], where])
    return tables.markdown(["Work", "Speed", "Beside", "On"], "lrll", *rows)


def _every_table(records):
    """A heading for each section, even an empty one, since other pages link to them."""
    groups, blocks = list(enumerate(by_machine(records), 1)), []
    for section, table in tables.TABLES.items():
        own = []
        for number, (machine, group) in groups:
            if rows := [r for r in group if r["section"] == section]:
                own += f"Machine {number}: {machine['processor']}.", tables.markdown(*table(rows))
        blocks += f"## {section[0].upper()}{section[1:]}", *(own or ["Not measured."])
    machines = (f"{number}. {tables.describe(machine)}" for number, (machine, _) in groups)
    return "\n\n".join([*blocks, "## Machines", "\n".join(machines)])


def texts(records):
    """Each page by its path, with `records` between its two markers and its prose unchanged."""
    found = {}
    for path, render in ((PAGE, _summary), (TABLES, _every_table)):
        before, _, after = path.read_text(encoding="utf-8").split(_MARKER)
        found[path] = f"{before}{_MARKER}\n\n{render(records)}\n\n{_MARKER}{after}"
    return found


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
    for path, text in texts(records).items():
        path.write_text(text, encoding="utf-8")
    draw_chart(records, CHART)
