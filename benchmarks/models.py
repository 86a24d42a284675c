"""The speed, memory and quality of whole transformers models, beside the same models in bf16."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import torch
import transformers

import fewbits.torch as fbt
from benchmarks.timing import median_and_spread
from fewbits.formats.schemes import SCHEMES
from fewbits.torch.evaluation import built_in_text
from fewbits.torch.generation import token_times

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
LLAMA = transformers.LlamaConfig(
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=32000,
    max_position_embeddings=4096,
    tie_word_embeddings=True,
)
_TINY = transformers.LlamaConfig(
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=1,
    vocab_size=600,
    tie_word_embeddings=True,
)
_ROUNDING = ", with int8 activations"
_TIMED = ("bf16", "fp8", "nvfp4", "mxfp4", f"q8_0{_ROUNDING}", f"q4_0{_ROUNDING}")
_TARGETS = {("generating", "fp8"): 2.5, ("generating", "nvfp4"): 3.5, ("prompt", "fp8"): 1}
_PROMPT, _NEW = 512, 32


def load(name, scheme, **options):
    if scheme == "bf16":
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    if scheme.endswith(_ROUNDING):
        return load(name, scheme.removesuffix(_ROUNDING), activations="int8", **options)
    return fbt.from_pretrained(name, scheme, dtype=torch.bfloat16, **options)


def _speeds(model):
    _, first, *_, last = token_times(model, 16, _NEW + 1)
    start, stop = token_times(model, _PROMPT, 1)
    return {"generating": _NEW / (last - first), "prompt": _PROMPT / (stop - start)}


_MEMORY = """
import sys
from benchmarks import models
from fewbits.cli.machine import memory
from fewbits.torch.generation import weight_bytes
tiny, name, scheme = sys.argv[1:]
models.token_times(models.load(tiny, scheme), 16, 4)
framework, model = memory("VmRSS"), models.load(name, scheme)
models.token_times(model, 16, 32)
print(weight_bytes(model), memory("VmRSS") - framework, memory("VmHWM") - framework)
"""


def _memory(tiny, name, scheme):
    """A model's memory in a new process, above what remains after running the `tiny` model."""
    output = subprocess.check_output([sys.executable, "-c", _MEMORY, tiny, name, scheme])
    weights, resident, peak = map(int, output.split())
    return {"weight_bytes": weights, "resident_bytes": resident, "peak_bytes": peak}


def save_random(config, path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(path)
    return path


def _summarize(samples, scheme, targets):
    """A scheme's speed in each phase, from `samples[round][scheme][phase]`."""
    figures = {}
    for phase in ("generating", "prompt"):
        own, baseline = ([sample[name][phase] for sample in samples] for name in (scheme, "bf16"))
        speed, spread = median_and_spread(own)
        figures |= {
            phase: speed,
            f"{phase}_spread": spread,
            f"{phase}_ratio": speed / statistics.median(baseline),
            f"{phase}_target": targets.get((phase, scheme)),
        }
    return figures


def measure_speed(rounds):
    """Tokens per second when generating and when reading a prompt, and memory, in each scheme."""
    with tempfile.TemporaryDirectory() as folder:
        tiny, llama = save_random(_TINY, f"{folder}/tiny"), save_random(LLAMA, f"{folder}/llama")
        for title, name, targets in (("Llama, 1B", llama, _TARGETS), ("SmolLM2-135M", SMOL, {})):
            models = {scheme: load(name, scheme) for scheme in _TIMED}
            samples = [{key: _speeds(x) for key, x in models.items()} for _ in range(rounds + 1)]
            for scheme in _TIMED:
                row = {"name": f"{title}, {scheme}", "model": title, "scheme": scheme}
                speeds = _summarize(samples[1:], scheme, targets)  # the first round warms up
                yield row | speeds | _memory(tiny, name, scheme)


_FIRST_STEPS = """
import sys
from benchmarks import models
model = models.load(*sys.argv[1:])
calls = [models.token_times(model, length, 2) for length in (16, 16, 17)]
(prompt, token), (known, later), (new, _) = ((b - a, c - b) for a, b, c in calls)
print(prompt - known, token - later, new - known)
"""


def measure_first_steps(rounds):
    """How much longer the first step of each kind takes than the next, in a new process."""

    def delays(cache):
        command = [sys.executable, "-c", _FIRST_STEPS, SMOL, f"q8_0{_ROUNDING}"]
        output = subprocess.check_output(command, env=os.environ | {"FEWBITS_CACHE_DIR": cache})
        return list(map(float, output.split()))

    with tempfile.TemporaryDirectory() as folder:
        cold, warm = ([delays(f"{folder}/{i}") for i in range(rounds)] for _ in range(2))
    for i, name in enumerate(("a prompt", "the next token", "a prompt of a new length")):
        medians = (statistics.median(sample[i] for sample in samples) for samples in (cold, warm))
        yield {"name": name, **dict(zip(("cold_seconds", "warm_seconds"), medians, strict=True))}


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


def measure_quality():
    """Each scheme's perplexity on Python's language reference, and its divergence from bf16."""
    text = built_in_text()
    for title, name in (("SmolLM2-135M", SMOL), ("GPT-2", GPT2)):
        ids = transformers.AutoTokenizer.from_pretrained(name)(
            text, return_tensors="pt", verbose=False
        ).input_ids[0]
        windows = ids.unfold(0, 513, (len(ids) - 513) // 15)
        baseline = list(_logits(load(name, "bf16"), windows))
        rounding = (f"{scheme}{_ROUNDING}" for scheme in ("q8_0", "q4_0", "q4_k"))
        models = {s: partial(load, name, s) for s in ("bf16", *SCHEMES, *rounding)}
        for scheme in ("fp8", "nvfp4"):
            models[f"{scheme}, with a dense head"] = partial(load, name, scheme, exclude="lm_head")
            models[f"{scheme}, in the head too"] = partial(load, name, scheme, tied_scheme=scheme)
        figures = {key: _quality(make(), baseline, windows) for key, make in models.items()}
        for key, (perplexity, divergence) in figures.items():
            yield {
                "name": f"{title}, {key}",
                "model": title,
                "weights": key,
                "perplexity": perplexity,
                "perplexity_change": perplexity / figures["bf16"][0] - 1,
                "kl": divergence,
            }
