"""transformers models with packed weights, beside the same models with those weights dense."""

import copy
import json
import pickle
import re
import sys

import pytest
import tokenizers
import torch
import transformers
from harness import run_python
from safetensors.torch import load_file, save_file

import fewbits as fb
import fewbits.torch as fbt

pytestmark = pytest.mark.filterwarnings(
    "ignore:save_pretrained. (only fewbits|transformers 5|vLLM)"
)

SMALL = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = SMALL | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "llama": GATED | {"tie_word_embeddings": True},
    "gpt2": SMALL | {"bos_token_id": 0, "eos_token_id": 0},
    "mixtral": GATED | {"num_local_experts": 3, "sliding_window": 4},
    "gpt_oss": GATED | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
IDS = torch.tensor([[5, 9, 95, 3, 1, 40, 7], [0, 0, 0, 64, 8, 2, 11]])
SEEN = IDS > 0


def dense(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def twin(model, kind):
    """An ordinary model with the same values."""
    other = dense(kind)
    for name, param in other.named_parameters():
        path, _, attribute = name.rpartition(".")
        weight = getattr(model.get_submodule(path), attribute)
        param.data = weight.dequantize() if isinstance(weight, fbt.PackedWeight) else weight.data
    return other


def logits(model):
    with torch.no_grad():
        return model(IDS, attention_mask=SEEN.long()).logits[SEEN]


def is_packed(model):
    wide = [name for name, p in model.named_parameters() if p.ndim > 1 and "bias" not in name]
    return all(name.split(".")[-2] in ("embed_tokens", "wpe", "gate", "router") for name in wide)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_quantizing_saving_and_loading(kind, scheme, tmp_path):
    model, exact = dense(kind), logits(dense(kind))
    model.save_pretrained(tmp_path / "dense")
    fbt.quantize_(model, scheme)
    wanted = logits(model)
    torch.testing.assert_close(wanted, logits(twin(model, kind)), rtol=1e-4, atol=1e-5)
    assert 0 < (wanted - exact).norm() < (0.08 if scheme == "fp8" else 0.3) * exact.norm()
    for source, asked in (("dense", scheme), ("narrow", None), ("narrow", None)):
        model.save_pretrained(
            tmp_path / "narrow", max_shard_size="40KB" if scheme == "fp8" else "1GB"
        )
        model = fbt.from_pretrained(tmp_path / source, asked)
        assert is_packed(model)
        torch.testing.assert_close(logits(model), wanted, rtol=1e-4, atol=1e-5)
    assert fb.load(tmp_path / "narrow").keys() == fb.load(tmp_path / "dense").keys()


@pytest.mark.parametrize(
    ("kind", "options"),
    [("mixtral", ()), ("gpt2", ()), ("gpt_oss", ("--include", "experts.*_proj"))],
)
def test_a_converted_checkpoint_stays_as_it_is(kind, options, tmp_path, run):
    dense(kind).save_pretrained(tmp_path / "dense")
    run("quantize", tmp_path / "dense", tmp_path / "narrow", "--scheme", "mxfp4", *options)
    run("dequantize", tmp_path / "narrow", tmp_path / "wide")
    model = fbt.from_pretrained(tmp_path / "narrow")
    wanted = logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "wide"))
    torch.testing.assert_close(logits(model), wanted, rtol=1e-4, atol=1e-5)
    assert any(isinstance(x, fbt.PackedWeight) for m in model.modules() for x in vars(m).values())
    assert is_packed(fbt.from_pretrained(tmp_path / "narrow", "mxfp4"))


def test_transformers_alone_reads_what_is_saved(tmp_path):
    model = dense("llama")
    fbt.quantize_(model, "fp8", exclude="lm_head")
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(logits(theirs), logits(model), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_padded_batch_generates_the_same_tokens(cache):
    fbt.quantize_(model := dense("llama"), "mxfp6")
    assert model.config._attn_implementation == "fewbits"
    options = {
        "max_new_tokens": 5,
        "do_sample": False,
        "cache_implementation": cache,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    for ids in (IDS, IDS[:1]):
        ours, theirs = (
            x.generate(ids, attention_mask=(ids > 0).long(), **options)
            for x in (model, twin(model, "llama"))
        )
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-5)


def test_a_tied_bias_is_tied_again():
    model = transformers.BertForMaskedLM(
        transformers.BertConfig(**SMALL, intermediate_size=32)
    ).eval()
    fbt.quantize_(model, "fp8")
    wanted = logits(model)
    model.tie_weights()
    assert torch.equal(logits(model), wanted)


def test_an_inner_model_saves_and_a_shared_configuration_is_left_alone(tmp_path):
    config = (model := dense("llama")).config
    fbt.quantize_(model, "fp8")
    model.model.save_pretrained(tmp_path)
    assert torch.equal(fbt.from_pretrained(tmp_path)(IDS)[0], model.model(IDS)[0])
    assert (config._attn_implementation, hasattr(config, "quantization_config")) == ("sdpa", False)
    path = tmp_path / "config.json"
    for layers, kind, message in [
        (1, None, "unused"),
        (3, transformers.AutoModelForCausalLM, "lacks"),
    ]:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": layers}))
        with pytest.raises(ValueError, match=message):
            fbt.from_pretrained(tmp_path, model_class=kind)


def test_the_model_behaves():
    fbt.quantize_(model := dense("llama"), "fp8")
    wanted = logits(model)
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        torch.testing.assert_close(logits(other), wanted, rtol=1e-4, atol=1e-5)
    norms = [(x.model.layers[0].input_layernorm.weight, x) for x in (model, twin(model, "llama"))]
    torch.testing.assert_close(*(torch.autograd.grad(x(IDS, labels=IDS).loss, w) for w, x in norms))
    assert logits(model.half()).dtype == torch.half


@pytest.mark.parametrize(
    ("change", "scheme", "message"),
    [
        (
            {"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}},
            "fp8",
            "model_type 'mine'",
        ),
        ({"num_hidden_layers": 3}, "fp8", "lacks model.layers.2"),
        ({"intermediate_size": 32}, "fp8", "but the model needs"),
        ({"hidden_size": "wide"}, "fp8", "not valid"),
        ({}, None, "is not quantized"),
        ({}, "fp7", "unknown scheme"),
    ],
)
def test_bad_input_is_one_line(change, scheme, message, tmp_path):
    dense("llama").save_pretrained(tmp_path)
    (tmp_path / "code.py").write_text("raise SystemExit('this must never run')")
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=f"^from_pretrained: .*{message}.*$"):
        fbt.from_pretrained(tmp_path, scheme)


def test_an_unused_scale_and_an_empty_choice_are_errors(tmp_path):
    dense("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no layer can be converted"):
        fbt.from_pretrained(tmp_path, "fp8", exclude="*")
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"model.norm.weight_scale_inv": torch.ones(1)}, file)
    with pytest.raises(ValueError, match="weight_scale_inv"):
        fbt.from_pretrained(tmp_path, "fp8")


def save_tokenizer(folder, **options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options).save_pretrained(folder)


def test_the_command_on_files_as_people_save_them(tmp_path, run):
    dense("llama").save_pretrained(tmp_path)
    save_tokenizer(tmp_path, chat_template="w7 {{ messages[0].content }}")
    command = "generate", tmp_path, "w5", "--max-tokens", 3
    wanted, files = run(*command), [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]
    for file in files:
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert (run(*command), "2 tokens in" in run.error) == (wanted, True)
    for file in files[:-1]:
        whole = file.read_bytes()
        file.write_bytes(whole[:-9])
        assert f"{file} is not valid JSON" in run(*command, status=1)
        file.write_bytes(whole)
    (tmp_path / "config.json").unlink()
    assert "has no config.json" in run(*command, status=1)
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "a/b"}')
    assert "is an adapter for 'a/b'" in run(*command, status=1)


@pytest.mark.parametrize(
    ("kind", "scheme"), [("llama", "fp8"), ("gpt2", "nvfp4"), ("mixtral", "nvfp4")]
)
def test_one_name_is_one_model_or_the_command_says_what_differs(kind, scheme, tmp_path, run):
    dense(kind).save_pretrained(wide := tmp_path / "wide")
    save_tokenizer(wide)
    run("quantize", wide, narrow := tmp_path / "narrow", "--scheme", scheme)
    run("generate", narrow, "w5", "--max-tokens", 1)
    assert re.search(r"(embed_tokens|wte|lm_head).weight, of .* stayed dense.*--scheme", run.error)
    run("generate", narrow, "w5", "--max-tokens", 1, "--scheme", scheme.upper())
    assert not re.search(r"stayed dense|Scheme\(", run.error)
    assert torch.equal(*(logits(fbt.from_pretrained(x, scheme)) for x in (wide, narrow)))


def test_the_command(tmp_path, run, monkeypatch):
    dense("llama").save_pretrained(tmp_path)
    assert "no tokenizer" in run("generate", tmp_path, "w5", status=1)
    save_tokenizer(tmp_path)
    text = run("generate", tmp_path, "w5 w9", "--scheme", "nvfp4", "--max-tokens", 6)
    wanted = fbt.from_pretrained(tmp_path, "nvfp4").generate(IDS[:1, :2], max_new_tokens=6)[0, 2:]
    assert text.split() == [f"w{i}" for i in wanted]
    assert all(
        x in run.error for x in ("2 tokens in, 6 out", "tokens per second", "of weights in nvfp4")
    )
    assert "no layer" in run("generate", tmp_path, "w5", "--exclude", "*", status=1)
    assert "0 tokens" in run("generate", tmp_path, "", status=1)
    monkeypatch.setitem(sys.modules, "fewbits.torch", None)
    assert "fewbits[torch]" in run("generate", tmp_path, "w5", status=1)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_the_dense_model_is_never_held(tmp_path):
    dense("llama").save_pretrained(tmp_path / "small")
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16}
    large = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIGS["llama"] | sizes))
    large.save_pretrained(tmp_path / "large")
    grown = run_python(f"""
        import fewbits.torch as fbt, harness, torch
        fbt.from_pretrained({str(tmp_path / "small")!r}, "fp8", dtype=torch.bfloat16)
        before = harness.peak_memory()
        fbt.from_pretrained({str(tmp_path / "large")!r}, "fp8", dtype=torch.bfloat16)
        print(harness.peak_memory() - before)
    """)
    assert int(grown) < 1.5 * large.num_parameters()


@pytest.mark.parametrize(("scheme", "activations"), [("q4_k", "int8"), ("mxint8", None)])
def test_an_integer_model_is_saved_resumed_and_resized(tmp_path, scheme, activations):
    config = transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=2,
        vocab_size=50,
        tie_word_embeddings=True,
    )
    model, other = (transformers.LlamaForCausalLM(config) for _ in "ab")
    for each in (model, other):
        fbt.quantize_(each, scheme, activations=activations)
    model.save_pretrained(tmp_path)
    other.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    loaded = fbt.from_pretrained(tmp_path, activations=activations)
    loaded.resize_token_embeddings(60, mean_resizing=False)
    wanted = model(ids := torch.tensor([[1, 2, 49]])).logits
    assert torch.equal(other(ids).logits, wanted)
    assert torch.equal(loaded(ids).logits[..., :50], wanted)
