"""Models in GGUF files: ours read back, and beside transformers' reader, without llama.cpp."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf_cases import MODELS, TEXT, distance, logits, save
from harness import snapshot

import fewbits as fb
import fewbits.torch as fbt
from fewbits.checkpoints import files
from fewbits.checkpoints.ggml import families, hyperparameters, vocabulary
from fewbits.checkpoints.settings import Settings
from fewbits.torch import pretrained
from fewbits.torch.embedding import Embedder

Auto = transformers.AutoModelForCausalLM


@pytest.mark.parametrize("case", MODELS)
def test_a_dense_model_comes_back_whole(case, tmp_path, run):
    model, words = save(tmp_path / "model", *MODELS[case])
    run("dequantize", tmp_path / "model", file := tmp_path / "model.gguf")
    run("dequantize", file, again := tmp_path / "again")
    assert (
        distance(logits(Auto.from_pretrained(again, attn_implementation="eager")), logits(model))
        < 1e-5
    )
    read = pretrained.tokenizer(file, pretrained.open_model(files.locate(file)))
    assert read(TEXT).input_ids == words(TEXT).input_ids
    assert read.decode(read(TEXT, add_special_tokens=False).input_ids) == TEXT
    assert (read.chat_template, read.eos_token) == (words.chat_template, words.eos_token)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save(folder := tmp_path_factory.mktemp("llama"), "llama", {"tie_word_embeddings": True})
    return folder


def test_a_quantized_file_is_the_model_that_transformers_reads(llama, tmp_path, run):
    run("quantize", llama, file := tmp_path / "m.gguf", "--scheme", "Q4_K")
    assert "2 layers whose rows do not divide into those of q4_k are in q5_0" in run.error
    kinds = {x.name: x.tensor_type.name for x in gguf.GGUFReader(file).tensors}
    names = ("token_embd", "blk.1.attn_q", "blk.1.ffn_down", "output_norm")
    assert [kinds[f"{x}.weight"] for x in names] == ["Q8_0", "Q4_K", "Q5_0", "F32"]
    ours, theirs = fbt.from_pretrained(file), Auto.from_pretrained(tmp_path, gguf_file=file.name)
    for name, weight in theirs.state_dict().items():
        own = ours.get_submodule(name.removesuffix(".weight")).weight
        assert torch.equal(own.dequantize() if own.ndim > 1 else own, weight)
    assert distance(logits(ours), logits(theirs)) < 1e-5
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    facts = json.loads(run("generate", f"{tmp_path}:m", "hello", "--max-tokens", 3, "--json"))
    assert (facts["activations"], facts["unfused_steps"]) == ("int8", {})
    run("quantize", file, other := tmp_path / "other.gguf", "--scheme", "q4_k")
    assert distance(logits(fbt.from_pretrained(other)), logits(ours)) == 0


def test_stacked_experts_stay_packed(tmp_path, run):
    save(tmp_path / "model", *MODELS["qwen2_moe"])
    run("quantize", tmp_path / "model", file := tmp_path / "m.gguf", "--scheme", "q4_0")
    assert fb.load(file)["blk.0.ffn_up_exps.weight"].shape == (4, 64, 256)
    model = fbt.from_pretrained(file)
    assert isinstance(model.model.layers[0].mlp.experts.gate_up_proj, fbt.PackedWeight)
    wanted = fbt.from_pretrained(
        tmp_path / "model", "q4_0", filter=lambda name, _: name[-4:] != "gate" and "layers" in name
    )
    assert distance(logits(model), logits(wanted)) < 0.05


def _with(file, path, keys=(), tensors=()):
    """A copy of a file, with other keys and further tensors."""
    reader, keys = gguf.GGUFReader(file), dict(keys)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", "llama"))
    for name, field in reader.fields.items():
        if name not in keys and not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), field.types[0])
    for name, value in keys.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for x in reader.tensors:
        writer.add_tensor(x.name, x.data, raw_dtype=x.tensor_type)
    for name, x in dict(tensors).items():
        writer.add_tensor(name, x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"llama.attention.clamp_kqv": 8.0}, {}, "llama.attention.clamp_kqv"),
        ({"llama.block_count": 2**30}, {}, "block_count"),
        ({"llama.block_count": 3}, {}, "states 3 layers"),
        ({"llama.embedding_length": 2**30}, {}, "token_embd.weight of shape"),
        ({"llama.feed_forward_length": 2**30}, {}, "shape"),
        ({"llama.attention.head_count": "four"}, {}, "head_count"),
        ({"llama.rope.scaling.type": "other"}, {}, "rope.scaling.type"),
        ({"llama.rope.scaling.factor": -2.0}, {}, "rope.scaling.factor"),
        ({"llama.rope.freq_base": float("nan")}, {}, "rope.freq_base"),
        ({"llama.attention.layer_norm_rms_epsilon": -1.0}, {}, "epsilon"),
        ({"tokenizer.ggml.tokens": ["a"] * 500}, {}, "500 tokens"),
        ({"tokenizer.ggml.model": "none"}, {}, "has no tokenizer.\n"),
        ({"tokenizer.chat_template": "{{ 'a' + 1 }}"}, {}, "chat template"),
        ({"general.architecture": "newer"}, {}, "'newer'"),
        ({"tokenizer.ggml.pre": "newer"}, {}, "splits text as 'newer'"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, "f4")}, "attn_sinks"),
        ({}, {"blk.0.attn_q.bias": np.ones(256, "f4")}, "q_proj.bias"),
    ],
)
def test_what_is_not_understood_is_refused(keys, tensors, words, llama, tmp_path, run):
    run("quantize", llama, file := tmp_path / "a.gguf", "--scheme", "q8_0")
    assert words in run("generate", _with(file, tmp_path / "b.gguf", keys, tensors), "hi", status=1)


@pytest.mark.parametrize(
    ("changes", "scheme", "words"),
    [
        ({}, "nf4", "cannot hold nf4"),
        ({"model_type": "olmo"}, "q4_0", "'olmo'"),
        ({"hidden_act": "relu"}, "q4_0", "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "q4_0", "rope_type"),
        ({"num_hidden_layers": 3}, "q4_0", "blk.2"),
        ({"num_hidden_layers": 1}, "q4_0", "layers.1"),
        ({"num_key_value_heads": 4}, "q4_0", "k_proj"),
        ({"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}}, "q4_0", "rope_type"),
        ({"tie_word_embeddings": False}, "q4_0", "output.weight"),
    ],
)
def test_what_llama_cpp_would_misread_is_not_written(changes, scheme, words, llama, tmp_path, run):
    fb.save(tmp_path / "model", model := fb.load(llama), config=model.config | changes)
    before = snapshot(tmp_path)
    assert words in run(
        "quantize", tmp_path / "model", tmp_path / "m.gguf", "--scheme", scheme, status=1
    )
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("key", "value"), [("expert_used_count", 9), ("attention.sliding_window", -3)]
)
def test_a_setting_that_would_fail_later_is_refused(key, value, tmp_path, run):
    save(tmp_path / "model", *MODELS["mixtral"])
    run("quantize", tmp_path / "model", file := tmp_path / "a.gguf", "--scheme", "q8_0")
    lying = _with(file, tmp_path / "b.gguf", {f"llama.{key}": value})
    assert key in run("generate", lying, "hi", status=1)


@pytest.mark.parametrize(
    ("changes", "of_model", "words"),
    [
        ({"normalizer": {"type": "Lowercase"}}, {}, "Lowercase"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, {"byte_fallback": True}, "Whitespace"),
        ({}, {"end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
        ({}, {"merges": [1]}, "merges"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(
    changes, of_model, words, llama, tmp_path, run
):
    file = shutil.copytree(llama, tmp_path / "model") / "tokenizer.json"
    old = json.loads(file.read_bytes())
    file.write_text(json.dumps(old | changes | {"model": old["model"] | of_model}))
    assert words in run("quantize", file.parent, tmp_path / "m.gguf", "--scheme", "q8_0", status=1)


@pytest.mark.parametrize("kind", ["Llama", "Gemma", "Qwen2"])
def test_the_families_own_tokenizers_are_taken(kind, tmp_path):
    getattr(transformers, f"{kind}Tokenizer")().save_pretrained(tmp_path)
    assert vocabulary.from_files(tmp_path, 8, [])


@pytest.mark.parametrize("kind", ["mistral", "mixtral"])
def test_a_setting_that_is_left_out_has_transformers_default(kind):
    (family,) = (x for x in families.FAMILIES if x.name == kind)
    whole = transformers.AutoConfig.for_model(kind).to_dict()
    absent = ("rms_norm_eps", "num_key_value_heads", "sliding_window", "rope_parameters")
    brief = {key: x for key, x in whole.items() if key not in absent}
    first, second = (hyperparameters.from_config(family, Settings(x, "")) for x in (whole, brief))
    assert first == second


def test_the_name_of_a_part_is_not_written(llama, tmp_path, run):
    file = tmp_path / "m-00001-of-00002.gguf"
    assert "split" in run("quantize", llama, file, "--scheme", "q8_0", status=1)


def test_embeddings_are_pooled_as_the_file_says(llama, tmp_path, run):
    run("quantize", llama, file := tmp_path / "a.gguf", "--scheme", "q8_0")
    file = _with(file, tmp_path / "b.gguf", {"llama.pooling_type": 1})
    model, source = fbt.from_pretrained(file), pretrained.open_model(files.locate(file))
    embedder = Embedder("serve", model, pretrained.tokenizer(file, source), source)
    with torch.no_grad():
        mean = model.model(torch.tensor([[7, 8, 9]]))[0][0].mean(0)
    assert distance(embedder.embed([[7, 8, 9]])[0], mean / mean.norm()) < 1e-5
