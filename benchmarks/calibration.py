"""What calibration saves, beside llama.cpp's files, and the time and memory that it takes."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

import fewbits.torch as fbt
from benchmarks import llama_cpp, models
from fewbits.torch import evaluation, generation
from fewbits.torch.calibration import batches

_TOKENS = 8 * 511
_PLAIN, _THEIRS, _WEIGHTED = "fewbits, to nearest", "llama.cpp", "llama.cpp, with an imatrix"
_HALVED = {_THEIRS: 2, _WEIGHTED: 1 / 0.7}
_TARGETS = {"q4_0": _HALVED, "iq4_nl": _HALVED, "nvfp4": {_PLAIN: 3}, "mxfp4": {_PLAIN: 2}}


def _divergence(rows, wanted, logits_of):
    with torch.inference_mode():
        found = (logits_of(ids[:-1]).log_softmax(-1) for ids in rows)
        each = [(b.exp() * (b - a)).sum(-1) for a, b in zip(found, wanted, strict=True)]
    return evaluation.Estimate.of(torch.cat(each))


def _logits(model, ids):
    return model(ids[None], use_cache=False).logits[0]


def _importance_matrix(dense, text):
    source, matrix = dense.with_suffix(".txt"), dense.with_name("imatrix.gguf")
    source.write_text(text, encoding="utf-8")
    program = llama_cpp.built("llama-imatrix") / "llama-imatrix"
    options = "-m", dense, "-f", source, "-o", matrix, "-c", "256", "--parse-special", "--no-ppl"
    subprocess.run([program, *options], check=True, capture_output=True)
    return matrix


def _rows(title, name, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    rows = evaluation.windows(original, tokenizer, evaluation.built_in_text(), 512, _TOKENS)
    with torch.inference_mode():
        wanted = [_logits(original, ids[:-1]).log_softmax(-1) for ids in rows]
    for part in (original, tokenizer):  # the converter takes GPT-2 only as it is saved today
        part.save_pretrained(folder)
    llama_cpp.convert(folder, dense := folder / "dense.gguf")
    # The text that calibration="self" would sample, which both sides are given.
    draft = fbt.from_pretrained(name, "iq4_nl", activations="int8", kv_cache="q8_0")
    sampled = [batch.kwargs for batch in batches.sampled(draft, tokenizer, 0, lambda _: None)]
    text = "".join(tokenizer.decode(ids) for batch in sampled for ids in batch["input_ids"])
    matrix = _importance_matrix(dense, text)

    def ours(scheme, calibration=None):
        rounding = "int8" if scheme[-3:] != "fp4" else None
        model = fbt.from_pretrained(name, scheme, activations=rounding, calibration=calibration)
        size = generation.weight_bytes(model)
        kl, error = _divergence(rows, wanted, partial(_logits, model.float()))
        return {"kl": kl, "kl_error": error, "bytes": size}

    def theirs(scheme, *options):
        llama_cpp.quantize(dense, file := folder / "quantized.gguf", scheme, *options)
        kl, error = _divergence(
            rows, wanted, lambda ids: torch.from_numpy(llama_cpp.logits(file, ids.tolist()))
        )
        return {"kl": kl, "kl_error": error, "bytes": file.stat().st_size}

    peers = {
        _PLAIN: ours,
        _THEIRS: theirs,
        _WEIGHTED: lambda scheme: theirs(scheme, "--imatrix", matrix),
    }
    for scheme, targets in (_TARGETS | {"q8_0": {_THEIRS: 1}}).items():
        own = ours(scheme, None if scheme == "q8_0" else sampled)
        others = [
            {"name": x, **peers[x](scheme), "target": target} for x, target in targets.items()
        ]
        label = f"{title} in {scheme}, {'to nearest' if scheme == 'q8_0' else 'calibrated'}"
        print(label, own, others, file=sys.stderr)
        yield {"name": label, **own, "others": others}


def measure_quality():
    for title, name in (("GPT-2", models.GPT2), ("SmolLM2-135M", models.SMOL)):
        with tempfile.TemporaryDirectory() as folder:
            yield from _rows(title, name, Path(folder))


_COST = """
import sys, time
from transformers import LlamaForCausalLM
import fewbits.torch as fbt
from fewbits.cli.machine import memory
before, start = memory("VmRSS"), time.perf_counter()
model = fbt.from_pretrained(sys.argv[1], "q4_0", calibration="self")
print(time.perf_counter() - start, memory("VmHWM") - before, model.get_memory_footprint())
"""


def cost(title, name, target):
    seconds, peak, size = subprocess.check_output([sys.executable, "-c", _COST, name]).split()
    sizes = {"peak_bytes": int(peak), "weight_bytes": int(size)}
    return {"name": title, "seconds": float(seconds), "target_seconds": target, **sizes}


def measure_cost():
    yield cost("SmolLM2-135M", models.SMOL, 180)
    with tempfile.TemporaryDirectory() as folder:
        yield cost("Llama, 1B", models.save_random(models.LLAMA, folder), 2400)
