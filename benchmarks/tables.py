"""Records as Markdown tables.

Each section has a function here, which takes its records and yields the table's column titles,
then their alignments ("l" or "r" for each), and then the cells of each row.
"""

from functools import partial

from benchmarks.records import by_machine
from fewbits.cli.terminal import duration


def line(cells):
    return f"| {' | '.join(map(str, cells))} |"


def markdown(titles, alignments, *rows):
    rule = "".join({"l": "---|", "r": "--:|"}[side] for side in alignments)
    return "\n".join([line(titles), f"|{rule}", *map(line, rows)])


def _verdict(ratio, target):
    if not target:
        return ""
    return f"{target:g}x" if ratio >= target else f"{target:g}x, **missed**"


def _megabytes(size, decimals=0):
    return f"{size / 1e6:.{decimals}f} MB"


def _time(record):
    return f"{duration(record['seconds'])} ±{record['spread']:.0%}"


def comparison(ours, peer):
    """Four cells: our time, the peer's, the ratio and the target."""
    ratio, other = peer["ratio"], f"{peer['name']}: {_time(peer)}"
    return _time(ours), other, f"{ratio:.2f}x", _verdict(ratio, peer["target"])


def _kernels(title, records):
    yield title, "fewbits", "Fastest peer", "Ratio", "Target", "Share of limit", "Error"
    yield "lrlrrrr"
    for r in records:
        share = "{share:.0%} of {rate:.0f} {unit}".format(**r["limit"]) if r["limit"] else ""
        for cells in [comparison(r, peer) for peer in r["peers"]] or [(_time(r), "", "", "")]:
            yield r["name"], *cells, share, f"{r['error']:.1g}"


def _sweep(records):
    yield "Sweep, beside torch in bf16", "Shapes", "Median ratio", "Worst", "Under 0.7x"
    yield "lrrlr"
    for r in records:
        worst = f"{r['worst_ratio']:.2f}x at {r['worst_shape']}"
        yield r["name"], r["shapes"], f"{r['median_ratio']:.2f}x", worst, r["missed"]


def _growth(records):
    yield "Ten times the work", "Time", "Memory beyond the result"
    yield "lrr"
    for r in records:
        yield r["name"], f"{r['time_factor']:.1f}x", _megabytes(r["extra_bytes"])


def _first_call(records):
    yield "First call in a process", "Empty cache", "Warm cache"
    yield "lrr"
    for r in records:
        cold, warm = (f"{r[field] * 1e3:.0f} ms" for field in ("cold_seconds", "warm_seconds"))
        yield r["name"], cold, warm


def _rules(records):
    rules = list(records[0]["errors"])
    yield "Error by scale rule", "Data", *rules
    yield "ll" + "r" * len(rules)
    for r in records:
        yield r["scheme"], r["data"], *(f"{r['errors'][rule]:.3%}" for rule in rules)


def _conversion(records):
    size, tensor = records[0]["checkpoint_bytes"] / 1e9, _megabytes(records[0]["tensor_bytes"])
    yield f"A checkpoint of {size:.1f} GB, in tensors of {tensor}", "Time", "Peak resident memory"
    yield "lrr"
    for r in records:
        yield f"`{r['name']}`", f"{r['seconds']:.1f} s", _megabytes(r["peak_bytes"])


def _attention_memory(records):
    yield "Attention's memory, one causal head of 64 in bf16", "Forward", "And backward"
    yield "lrr"
    for r in records:
        yield r["name"], _megabytes(r["forward_bytes"], 1), _megabytes(r["peak_bytes"], 1)


def _model_speed(records):
    sizes = {"Weights": "weight_bytes", "Resident": "resident_bytes", "Peak": "peak_bytes"}
    yield "Tokens per second", "Generating", "Ratio", "Prompt", "Ratio", *sizes
    yield "lrrrrrrr"
    for r in records:
        cells = []
        for phase in ("generating", "prompt"):
            ratio, target = r[f"{phase}_ratio"], r[f"{phase}_target"]
            note = f" (target {_verdict(ratio, target)})" if target else ""
            cells += f"{r[phase]:.1f} ±{r[f'{phase}_spread']:.0%}", f"{ratio:.2f}x{note}"
        yield r["name"], *cells, *(_megabytes(r[field]) for field in sizes.values())


def _beside_llama_cpp(records):
    yield "Tokens per second, with int8 activations", "fewbits", "llama.cpp", "Ratio", "Target"
    yield "lrrrr"
    for r in records:
        speeds = (f"{r[key]:.1f} ±{r[f'{key}_spread']:.0%}" for key in ("fewbits", "llama.cpp"))
        yield r["name"], *speeds, f"{r['ratio']:.2f}x", _verdict(r["ratio"], r["target"])


def _first_steps(records):
    yield "First fused step of SmolLM2-135M", "Empty cache", "Warm cache"
    yield "lrr"
    for r in records:
        yield r["name"], *(f"{r[field]:.2f} s" for field in ("cold_seconds", "warm_seconds"))


def _encoder(records):
    yield "all-MiniLM-L6-v2 in int8", "fewbits", "Peer", "Ratio", "Target", "Error", "Peer's error"
    yield "lrlrrrr"
    for r in records:
        yield r["name"], *comparison(r, *r["peers"]), f"{r['error']:.3f}", f"{r['peer_error']:.3f}"


def _model_quality(records):
    models = dict.fromkeys(r["model"] for r in records)
    yield "Weights", *(title for model in models for title in (f"{model}: perplexity", "KL"))
    yield "l" + "rr" * len(models)
    rows = {}
    for r in records:
        perplexity = f"{r['perplexity']:.2f} ({r['perplexity_change']:+.1%})"
        rows.setdefault(r["weights"], [r["weights"]]).extend([perplexity, f"{r['kl']:.4f}"])
    yield from rows.values()


def _calibrated(records):
    yield "KL divergence", "fewbits", "Size", "Peer", "Its size", "Peer's over ours", "Target"
    yield "lrrlrrr"
    for r in records:
        for peer in r["others"]:
            ours, theirs = (f"{x['kl']:.4f} ±{x['kl_error']:.4f}" for x in (r, peer))
            ratio, sizes = peer["kl"] / r["kl"], [_megabytes(x["bytes"]) for x in (r, peer)]
            verdict = f"{ratio:.2f}x", _verdict(ratio, round(peer["target"], 2))
            yield r["name"], ours, sizes[0], f"{peer['name']}: {theirs}", sizes[1], *verdict


def _calibrating(records):
    yield "Calibrating to q4_0, sampling included", "Time", "Target", "Peak memory", "The result"
    yield "lrrrr"
    for r in records:
        times = (f"{r[field] / 60:.1f} min" for field in ("seconds", "target_seconds"))
        yield r["name"], *times, _megabytes(r["peak_bytes"]), _megabytes(r["weight_bytes"])


def _lora(records):
    yield "A step of LoRA on SmolLM2-135M, 4 x 256 tokens", "Time", "Peak memory"
    yield "lrr"
    for r in records:
        yield r["name"], f"{r['seconds']:.2f} s ±{r['spread']:.0%}", _megabytes(r["peak_bytes"])


def _under_load(records):
    yield "Tokens per second under load", "All threads", "One thread", "Ratio", "Target"
    yield "lrrrr"
    for r in records:
        speeds = f"{r['all_threads']:.1f}", f"{r['one_thread']:.1f}"
        yield r["name"], *speeds, f"{r['ratio']:.2f}x", _verdict(r["ratio"], r["target"])


TABLES = {
    "beside llama.cpp": _beside_llama_cpp,
    "encoder": _encoder,
    "first steps": _first_steps,
    "kernels": partial(_kernels, "Work"),
    "held to AVX2": partial(_kernels, "Held to AVX2"),
    "with AMX": partial(_kernels, "With AMX"),
    "sweep": _sweep,
    "growth": _growth,
    "first call": _first_call,
    "rules": _rules,
    "conversion": _conversion,
    "attention memory": _attention_memory,
    "model speed": _model_speed,
    "model quality": _model_quality,
    "calibrated quality": _calibrated,
    "calibration cost": _calibrating,
    "LoRA": _lora,
    "under load": _under_load,
}


def describe(machine):
    """A sentence that names the processor, the thread count and the package versions."""
    threads = f"{machine['threads']} thread{'' if machine['threads'] == 1 else 's'}"
    cap = f", capped at {machine['isa_cap']}" if machine["isa_cap"] else ""
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['processor']}, {threads}{cap}; {versions}."


def report(records):
    """Each machine's description, followed by the tables that were measured on it."""
    blocks = []
    for machine, group in by_machine(records):
        blocks.append(describe(machine))
        for section, table in TABLES.items():
            if rows := [r for r in group if r["section"] == section]:
                blocks.append(markdown(*table(rows)))
    return "\n\n".join(blocks)
