"""GGUF files, both ways, beside llama.cpp itself. The first run builds it, which takes minutes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from gguf_cases import IDS, MODELS, TEXT, distance, logits, save

import fewbits.torch as fbt
from benchmarks import llama_cpp
from fewbits.checkpoints import files
from fewbits.checkpoints.ggml.blocks import WRITABLE
from fewbits.checkpoints.opened import Opened

pytestmark = pytest.mark.slow

# Its converter knows a tokenizer only by the hash of a famous one. And it merges some layers of
# Qwen 3.5, for which transformers' table has no place.
_CONVERT = """
import sys, conversion, convert_hf_to_gguf
def without_tokenizer(self):
    self.gguf_writer.add_tokenizer_model("none")
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])
    self.gguf_writer.add_token_list([str(i) for i in range(self.hparams["vocab_size"])])
kind = conversion.get_model_class(sys.argv.pop(1))
kind.set_vocab, kind._SHARED_INPUT_MERGES = without_tokenizer, ()
convert_hf_to_gguf.main()
"""
_LONG = {"rope_type": "longrope", "short_factor": [1.5] * 24, "long_factor": [4.0] * 24}
_ONLY_READ = {
    "phi3": (
        "phi3",
        {
            "rope_parameters": _LONG,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 64,
        },
    ),
    "gpt2": ("gpt2", {"n_ctx": 1024, "max_position_embeddings": 1024}),
    # It writes no pattern of windows, so this one has the usual pattern.
    "gemma3": ("gemma3_text", MODELS["gemma3"][1] | {"layer_types": None, "num_hidden_layers": 6}),
    "starcoder2": ("starcoder2", {"rope_theta": 50.0, "sliding_window": None}),
    "lfm2": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "qwen3.5": (
        "qwen3_5_text",
        {
            **{
                "num_hidden_layers": 4,
                "head_dim": 256,
                "linear_num_key_heads": 2,
                "linear_num_value_heads": 4,
            },
            **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
        },
    ),
}


def their_logits(file):
    return torch.from_numpy(llama_cpp.logits(file, IDS[0].tolist()))


@pytest.mark.parametrize("case", MODELS)
def test_it_runs_what_we_write(case, tmp_path, run):
    model, words = save(tmp_path / "model", *MODELS[case])
    run("dequantize", tmp_path / "model", file := tmp_path / "model.gguf")
    assert distance(their_logits(file), logits(model)) < 2e-3
    assert llama_cpp.tokens(file, TEXT) == words(TEXT).input_ids
    run("quantize", tmp_path / "model", file, "--scheme", "q8_0")
    assert distance(their_logits(file), logits(fbt.from_pretrained(file))) < 0.08


@pytest.mark.parametrize("scheme", WRITABLE)
def test_it_runs_every_type(scheme, tmp_path, run):
    save(tmp_path / "model", *MODELS["llama"])
    run("quantize", tmp_path / "model", file := tmp_path / "model.gguf", "--scheme", scheme)
    assert (
        distance(their_logits(file), logits(fbt.from_pretrained(file))) < 0.04
    )  # it rounds inputs


@pytest.mark.parametrize("case", MODELS | _ONLY_READ)
def test_we_run_what_it_writes(case, tmp_path):
    model, _ = save(folder := tmp_path / "model", *(MODELS | _ONLY_READ)[case])
    options = folder, "--outfile", (file := tmp_path / "model.gguf"), "--outtype", "q8_0"
    options += ("--no-mtp",) * (case == "qwen3.5")
    command = [sys.executable, "-c", _CONVERT, type(model).__name__, *options]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(llama_cpp.source())})
    ours = fbt.from_pretrained(file)
    ours.set_attn_implementation("eager")
    kept = ours.config.vocab_size  # it drops the rows of Gemma 3 that no token has
    assert distance(logits(ours), logits(model)[:, :kept]) < 0.08
    ours.save_pretrained(tmp_path / "saved")
    again = fbt.from_pretrained(tmp_path / "saved")
    again.set_attn_implementation("eager")
    assert distance(logits(again), logits(ours)) < 1e-5


@pytest.mark.parametrize(
    "name", ["llama-spm", "llama-bpe", "qwen2", "qwen35", "phi-3", "gpt-2", "starcoder"]
)
def test_real_vocabularies_split_text_as_its_own_tests_say(name):
    file = llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"
    source = Opened(files.locate(file))
    words = tokenizers.Tokenizer.from_file(str(source.whole_folder / "tokenizer.json"))
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    wanted = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    assert [words.encode(text, add_special_tokens=False).ids for text in texts] == wanted


@pytest.mark.parametrize("mixture", ["Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS"])
def test_a_real_model_gives_the_logits_that_transformers_does(mixture, tmp_path, run):
    folder = files.locate("HuggingFaceTB/SmolLM2-135M-Instruct", files.TOKENIZER).folder
    dense, file = tmp_path / "dense.gguf", tmp_path / f"{mixture}.gguf"
    llama_cpp.convert(folder, dense)
    llama_cpp.quantize(dense, file, mixture)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name)
    assert distance(logits(fbt.from_pretrained(file)), logits(theirs)) < 1e-4
    assert "Paris" in run("generate", file, "What is the capital of France?", "--max-tokens", 16)
