"""Tokens per second through `model.generate`, beside `llama-bench` on the same weights.

`python -m benchmarks.beside_llama_cpp ROUNDS [PATTERN]` prints the rows whose names match.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gguf
import transformers

import fewbits as fb
from benchmarks import avx2, llama_cpp, models, tables
from benchmarks.timing import median_and_spread
from fewbits.torch.generation import token_times

_PROMPT, _NEW, _CONTEXT = 512, 64, 2048
_IS_HELD = os.environ.get("FEWBITS_ISA", "").lower() == "avx2"
_GENERATING, _LATER, _READING = "generating", f"generating after {_CONTEXT}", f"prompt of {_PROMPT}"
_TARGETS = {
    **{
        ("Llama, 1B", scheme): {_GENERATING: 1.05, _LATER: 1.05, _READING: prompt}
        for scheme, prompt in (("q8_0", 4.5), ("q4_0", 2), ("q4_k", 2.5))
    },
    ("SmolLM2-135M", "q8_0"): {_GENERATING: 0.9, _READING: 4},
}


def _write_gguf(name, path):
    """The model in float16, with no vocabulary. The order of rotary pairs is left as it is."""
    config, writer = transformers.AutoConfig.from_pretrained(name), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2 * _CONTEXT)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, x in fb.load(name).items():
        values = fb.cast(x, "float16" if x.ndim > 1 else "float32")
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantized(dense, scheme):
    """Every layer in the scheme and the tied table in q8_0, as fewbits has them."""
    path = dense.with_name(f"{dense.stem}-{scheme}.gguf")
    options = "--pure", "--token-embedding-type", "q8_0"
    if not path.exists():
        llama_cpp.quantize(dense, path, scheme, *options)
    return path


def _theirs(programs, path, work, attention):
    """The faster of its kinds of `attention`, of which only that one is left in the list."""
    sizes = {_GENERATING: (0, _NEW, 0), _LATER: (0, _NEW, _CONTEXT), _READING: (_PROMPT, 0, 0)}[
        work
    ]
    options = dict(zip(("-p", "-n", "-d"), sizes, strict=True))
    options |= {"-m": path, "-t": fb.get_num_threads(), "-r": 1, "-o": "json"}
    options["-fa"] = ",".join(attention)
    command = [programs / "llama-bench", *(str(x) for pair in options.items() for x in pair)]
    runs = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    speed, *attention[:] = max(zip((run["avg_ts"] for run in runs), attention, strict=True))
    return speed


def _ours(model, work):
    time.sleep(0.1)
    if work == _READING:
        start, stop = token_times(model, _PROMPT, 1)
        return _PROMPT / (stop - start)
    _, first, *_, last = token_times(model, _CONTEXT if work == _LATER else 2, _NEW + 1)
    return _NEW / (last - first)


def _row(name, target, contenders, rounds):
    contenders["fewbits"]()  # which records the steps
    samples = [{key: run() for key, run in contenders.items()} for _ in range(rounds)]
    print(name, samples, file=sys.stderr)
    record = {"name": name, "target": target}
    for key in contenders:
        record[key], record[f"{key}_spread"] = median_and_spread([x[key] for x in samples])
    return record | {"ratio": statistics.median(x["fewbits"] / x["llama.cpp"] for x in samples)}


def _rows(rounds, pattern, folder):
    programs, llama = llama_cpp.built("llama-bench"), folder / "llama"
    for (title, scheme), targets in _TARGETS.items():
        names = {work: f"{title} in {scheme}, {work}" for work in targets}
        if not (names := {work: x for work, x in names.items() if re.search(pattern, x)}):
            continue
        source = models.SMOL if title.startswith("Smol") else llama
        if source == llama and not llama.exists():
            models.save_random(models.LLAMA, llama)
        if not (dense := folder / f"{Path(source).name}.gguf").exists():
            _write_gguf(source, dense)
        model, path = (
            models.load(source, scheme, activations="int8"),
            _quantized(dense, scheme),
        )
        for work, name in names.items():
            contenders = {
                "fewbits": partial(_ours, model, work),
                "llama.cpp": partial(_theirs, programs, path, work, ["off", "on"]),
            }
            target = 1.4 if _IS_HELD and work == _READING else targets[work]
            yield _row(f"{name}, held to AVX2" if _IS_HELD else name, target, contenders, rounds)


def measure_here(rounds, pattern="", folder=None):
    """A `folder` keeps the models' files for another run."""
    with tempfile.TemporaryDirectory() as temporary:
        return list(_rows(rounds, pattern, Path(folder or temporary)))


_CHILD = """
import json, sys
from benchmarks import beside_llama_cpp
print(json.dumps(beside_llama_cpp.measure_here(int(sys.argv[1]), "", sys.argv[2])))
"""


def measure(rounds):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", _CHILD, str(rounds), folder]
        settings = (os.environ, os.environ | avx2.SETTINGS)
        return [
            row for x in settings for row in json.loads(subprocess.check_output(command, env=x))
        ]


if __name__ == "__main__":
    found = measure_here(int(sys.argv[1]), *sys.argv[2:])
    print(tables.markdown(*tables.TABLES["beside llama.cpp"](found)))
