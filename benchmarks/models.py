"""Whole models through transformers, beside the same models in bf16."""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers

import fewbits.torch as fbt
from fewbits.formats.schemes import SCHEMES

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
LLAMA = transformers.LlamaConfig(
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=32000,
    tie_word_embeddings=True,
)
_TIMED = ("bf16", "fp8", "nvfp4", "mxfp4")
_TARGETS = {("generating", "fp8"): 2.5, ("generating", "nvfp4"): 3.5, ("prompt", "fp8"): 1}
_PROMPT, _NEW = 512, 32


def load(name, scheme, **options):
    if scheme == "bf16":
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    return fbt.from_pretrained(name, scheme, dtype=torch.bfloat16, **options)


class _Clock(list):
    def put(self, _):
        self.append(time.perf_counter())

    def end(self):
        pass


def moments(model, prompt, new):
    """When `generate` took the prompt, and gave each token."""
    clock, ids = _Clock(), torch.arange(3, 3 + prompt)[None]
    options = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
    with torch.inference_mode():
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    return clock


def _speeds(model):
    (_, first, *_, last), (start, stop) = moments(model, 16, _NEW + 1), moments(model, _PROMPT, 1)
    return {"generating": _NEW / (last - first), "prompt": _PROMPT / (stop - start)}


_MEMORY = """
import sys
from benchmarks import models
from fewbits.cli.machine import memory
from fewbits.torch.generation import weight_bytes
tiny, name, scheme = sys.argv[1:]
models.moments(models.load(tiny, scheme), 16, 4)
framework, model = memory("VmRSS"), models.load(name, scheme)
models.moments(model, 16, 32)
print(weight_bytes(model), memory("VmRSS") - framework, memory("VmHWM") - framework)
"""


def _memory(*arguments):
    done = subprocess.run(
        [sys.executable, "-c", _MEMORY, *arguments], capture_output=True, text=True, check=True
    )
    return [f"{int(size) / 1e6:.0f} MB" for size in done.stdout.split()]


def _save(config, path):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        path
    )
    return path


def _cell(turns, kind, scheme, has_target):
    own, base = ([turn[name][kind] for turn in turns] for name in (scheme, "bf16"))
    low, middle, high = statistics.quantiles(own, n=4, method="inclusive")
    ratio, target = middle / statistics.median(base), has_target and _TARGETS.get((kind, scheme))
    verdict = f" (target {target:g}x{', **missed**' * (ratio < target)})" if target else ""
    return middle, f"{middle:.1f} ±{(high - low) / 2 / middle:.0%} | {ratio:.2f}x{verdict}"


def speed_table(rounds, chart=None):
    lines = [
        "| Tokens per second | Generating | Ratio | Prompt | Ratio | Weights | Resident | Peak |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    bars, small = (
        {},
        {
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        },
    )
    with tempfile.TemporaryDirectory() as folder:
        tiny = _save(
            transformers.LlamaConfig(**small, vocab_size=600, tie_word_embeddings=True),
            f"{folder}/tiny",
        )
        for title, name in {
            "Llama, 1B": _save(LLAMA, f"{folder}/llama"),
            "SmolLM2-135M": SMOL,
        }.items():
            models = {scheme: load(name, scheme) for scheme in _TIMED}
            _, *turns = [{key: _speeds(x) for key, x in models.items()} for _ in range(rounds + 1)]
            for scheme in _TIMED:
                (speed, first), (_, second) = (
                    _cell(turns, kind, scheme, name != SMOL) for kind in ("generating", "prompt")
                )
                sizes = " | ".join(_memory(tiny, name, scheme))
                bars.setdefault(title, {})[scheme] = speed
                lines.append(f"| {title}, {scheme} | {first} | {second} | {sizes} |")
    if chart:
        _draw(bars, chart)
    return "\n".join(lines)


def _draw(bars, path):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.1), layout="constrained")
    for axes, (title, speeds) in zip(figure.subplots(1, len(bars)), bars.items(), strict=True):
        names = ["transformers, bf16", *(f"fewbits, {scheme}" for scheme in _TIMED[1:])]
        drawn = axes.barh(names, speeds.values(), color=["#999999", *["#1f77b4"] * 3])
        axes.bar_label(drawn, fmt="%.1f", padding=3)
        axes.set(
            title=title,
            xlabel="tokens per second",
            xticks=[],
            xlim=(0, 1.15 * max(speeds.values())),
        )
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fewbits"}):
        figure.savefig(path, metadata={"Date": None})


@torch.inference_mode()
def _logits(model, windows):
    for ids in windows:
        yield model(ids[None, :-1]).logits[0]


def _quality(model, baseline, windows):
    """The perplexity, and the mean KL divergence from the baseline's logits."""
    loss = divergence = 0
    for ids, *logits in zip(windows, _logits(model, windows), baseline, strict=True):
        ours, theirs = (x.float().log_softmax(-1) for x in logits)
        loss += torch.nn.functional.nll_loss(ours, ids[1:])
        divergence += (theirs.exp() * (theirs - ours)).sum(-1).mean()
    return (loss / len(windows)).exp().item(), divergence.item() / len(windows)


def quality_table():
    text, cells = " ".join(" ".join(topics.values()).split()), {}
    for name in (SMOL, GPT2):
        ids = transformers.AutoTokenizer.from_pretrained(name)(
            text, return_tensors="pt", verbose=False
        ).input_ids[0]
        windows = ids.unfold(0, 513, (len(ids) - 513) // 15)
        baseline = list(_logits(load(name, "bf16"), windows))
        models = {s: partial(load, name, s) for s in ("bf16", *SCHEMES)}
        for scheme in ("fp8", "nvfp4"):
            models[f"{scheme}, with a dense head"] = partial(load, name, scheme, exclude="lm_head")
            models[f"{scheme}, in the head too"] = partial(load, name, scheme, tied_scheme=scheme)
        figures = {key: _quality(make(), baseline, windows) for key, make in models.items()}
        for key, (perplexity, divergence) in figures.items():
            change = perplexity / figures["bf16"][0] - 1
            cells.setdefault(key, []).append(f"{perplexity:.2f} ({change:+.1%}) | {divergence:.4f}")
    lines = [
        "| Weights | SmolLM2-135M: perplexity | KL | GPT-2: perplexity | KL |",
        "|---|--:|--:|--:|--:|",
    ]
    return "\n".join([*lines, *(f"| {key} | {' | '.join(each)} |" for key, each in cells.items())])
