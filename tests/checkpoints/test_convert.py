"""The commands on checkpoints, and what transformers makes of their results."""

import json
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from fixtures import CASES, write
from harness import run_python, snapshot
from oracles import assert_same, wide
from safetensors.numpy import load_file

import fewbits as fb

DOWN = "model.layers.0.mlp.down_proj.weight"
TOKENS = torch.arange(8)[None]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 96}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=4, tie_word_embeddings=True
    )
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("an old copy")
    return folder


def logits(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        return model(TOKENS).logits.float()


def distance(a, b):
    return float((a - b).norm() / b.norm())


def quantized_names(folder):
    return {name for name, value in fb.load(folder).items() if isinstance(value, fb.Quantized)}


@pytest.mark.quick("fp8", "fp8-block", "mxfp4", "nvfp4")
@pytest.mark.parametrize(
    "scheme", ["fp8", "fp8-tensor", "fp8-block", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]
)
def test_transformers_and_compressed_tensors_read_the_result(run, llama, tmp_path, scheme):
    narrow, dense = tmp_path / "narrow", tmp_path / "dense"
    run("quantize", llama, narrow, "--scheme", scheme)
    run("dequantize", narrow, dense)
    theirs, ours = logits(narrow), logits(dense)
    assert distance(theirs, ours) < 0.01 < distance(ours, logits(llama)) < 0.3
    assert "quantization_config" not in fb.load(dense).config
    # Without our entry in the header, the file is read by the public convention alone.
    content = (file := narrow / "model.safetensors").read_bytes()
    expected = fb.dequantize(fb.load(narrow)[DOWN])
    file.unlink()
    file.write_bytes(content.replace(b'"fewbits"', b'"ignored"'))
    assert fb.dequantize(fb.load(narrow)[DOWN]) == pytest.approx(expected, rel=3e-7)


def test_mixed_schemes_and_a_quantized_head(llama, tmp_path):
    source = fb.load(llama)
    tensors = {**source, "lm_head.weight": source["model.embed_tokens.weight"]}
    for name in tensors:
        if name.endswith(("proj.weight", "head.weight")) and "o_proj" not in name:
            tensors[name] = fb.quantize(tensors[name], "mxfp4" if "mlp" in name else "fp8")
    fb.save(tmp_path / "mixed", tensors, config=source.config)
    dense = {
        n: fb.dequantize(x, "bf16") if isinstance(x, fb.Quantized) else x
        for n, x in tensors.items()
    }
    fb.save(tmp_path / "dense", dense, config={**source.config, "tie_word_embeddings": False})
    assert distance(logits(tmp_path / "mixed"), logits(tmp_path / "dense")) < 0.01


SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def test_a_tied_head_of_another_name(run, tmp_path):
    kind = transformers.BertForMaskedLM
    kind(transformers.BertConfig(**SMALL)).save_pretrained(tmp_path / "wide")
    run("quantize", tmp_path / "wide", tmp_path / "narrow", "--scheme", "fp8")
    assert distance(logits(tmp_path / "narrow", kind), logits(tmp_path / "wide", kind)) < 0.1


def test_a_mixture_of_experts(run, tmp_path):
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=2)
    transformers.MixtralForCausalLM(config).save_pretrained(source := tmp_path / "wide")
    options = "--scheme", "fp8", "--include", "layers"
    run("quantize", source, tmp_path / "a", *options)
    assert "vLLM will refuse the model: it takes FP8 experts only with FP8 activations" in run.error
    run("quantize", source, tmp_path / "a", *options, "--activations", "fp8")
    assert not run.error
    assert not any(name.endswith("gate.weight") for name in quantized_names(tmp_path / "a"))
    assert distance(logits(tmp_path / "a"), logits(source)) < 0.1
    for scheme in ("nvfp4", "mxfp8"):
        run("quantize", source, tmp_path / "b", "--scheme", scheme)
        assert "transformers alone will refuse" in run.error
        with pytest.raises(ValueError, match=f"misreads the scales of {scheme} experts"):
            logits(tmp_path / "b")


def test_a_destination_keeps_its_configuration_if_the_source_has_none(run, tmp_path):
    fb.save(tmp_path / "w.safetensors", {"a.weight": np.ones((2, 2))})
    fb.save(tmp_path / "model", {}, config={"n": 1})
    run("dequantize", tmp_path / "w.safetensors", tmp_path / "model")
    assert fb.load(tmp_path / "model").config == {"n": 1}


def test_the_report_and_the_companions(run, llama, tmp_path):
    report = json.loads(run("quantize", llama, tmp_path, "--scheme", "mxfp4", "--json"))
    layers = {layer["name"]: layer for layer in report["tensors"]}
    original, q = wide(fb.load(llama)[DOWN]), fb.load(tmp_path)[DOWN]
    error = np.linalg.norm(fb.dequantize(q) - original) / np.linalg.norm(original)
    assert (layers[DOWN]["error"], layers[DOWN]["bytes_after"]) == (pytest.approx(error), q.nbytes)
    assert layers["model.embed_tokens.weight"]["kept"] == "embedding"
    assert_same(q.data, fb.quantize(original, "mxfp4").data)
    expected = {"config.json", "generation_config.json", "tokenizer.json", "model.safetensors"}
    assert {path.name for path in tmp_path.iterdir()} == {*expected, "1_Pooling"}
    text = run("quantize", llama, tmp_path, "--scheme", "MXFP6", "--scale-rule", "Floor")
    assert re.search(r"model.layers.\*.mlp.down_proj.weight +128x256 +2 ", text)
    assert text.count("_proj") == 7
    assert run("quantize", llama, tmp_path, "--scheme", "fp8", "--all").count("_proj") == 14
    assert (tmp_path / "1_Pooling" / "config.json").read_text() == "{}"


def test_layers_that_vllm_joins_share_a_global_scale(run, llama, tmp_path):
    run("quantize", llama, tmp_path, "--scheme", "nvfp4")
    source, result = fb.load(llama), fb.load(tmp_path)
    for group in (
        ("self_attn.q", "self_attn.k", "self_attn.v"),
        ("mlp.gate", "mlp.up"),
        ("mlp.down",),
    ):
        names = [f"model.layers.1.{layer}_proj.weight" for layer in group]
        needed = max(fb.quantize(source[name], "nvfp4").global_scale for name in names)
        assert {result[name].global_scale for name in names} == {needed}


def test_patterns(run, llama, tmp_path):
    patterns = ("--include", "mlp", "--include", "*embed*", "--exclude", "layers.1")
    run("quantize", llama, tmp_path, "--scheme", "fp8", *patterns, "--exclude", "[gu]*_proj")
    assert quantized_names(tmp_path) == {DOWN, "model.embed_tokens.weight"}


def test_another_convention_is_converted(run, tmp_path):
    tensors, config, _, expected = CASES["ComfyUI"]["nvfp4"]
    source = write(tmp_path, tensors, config) / "model.safetensors"
    run("dequantize", source, tmp_path / "wide.safetensors", "--dtype", "float32")
    assert_same(fb.load(tmp_path / "wide.safetensors")["m.weight"], expected["m.weight"])
    run("quantize", source, tmp_path / "same", "--scheme", "nvfp4")
    assert_same(fb.dequantize(fb.load(tmp_path / "same")["m.weight"]), expected["m.weight"])
    run("quantize", source, tmp_path / "other", "--scheme", "fp8")
    assert_same(
        fb.load(tmp_path / "other")["m.weight"].data, fb.quantize(expected["m.weight"], "fp8").data
    )


def test_gpt_oss_experts_are_transposed_for_transformers(run, tmp_path):
    tensors, config, _, expected = CASES["gpt-oss"]["hub"]
    ((name, values),) = expected.items()
    settings = {"model_type": "gpt_oss", "quantization_config": config}
    (write(tmp_path, tensors) / "config.json").write_text(json.dumps(settings))
    run("dequantize", tmp_path, tmp_path / "dense")
    assert_same(fb.load(tmp_path / "dense")[name], values.swapaxes(1, 2))
    run(
        "quantize",
        tmp_path / "dense",
        tmp_path / "again",
        "--scheme",
        "mxfp4",
        "--include",
        "experts",
    )
    assert_same(fb.dequantize(fb.load(tmp_path / "again")[name]), values)
    assert set(load_file(tmp_path / "again" / "model.safetensors")) == set(tensors)
    assert fb.load(tmp_path / "again").convention == "gpt-oss"


def test_inspect(run, tmp_path):
    tensors, config, _, _ = CASES["compressed-tensors"]["mxfp4"]
    write(tmp_path, {**tensors, "[bold]a\x1b[2J:smile:": np.ones(3)}, config)
    report = json.loads(run("inspect", tmp_path, "--json"))
    assert report["formats"]["mxfp4"] == {"tensors": 1, "values": 160 * 224, "bytes": 160 * 119}
    text = run("inspect", tmp_path)
    assert all(word in text for word in ("compressed-tensors", "4.25", "[bold]a?[2J:smile:"))


def test_bad_input_changes_nothing(run, llama, tmp_path):
    shutil.copytree(llama, source := tmp_path / "source")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "loop").symlink_to("loop")
    (link := tmp_path / "link").mkdir()
    (link / "model.safetensors").symlink_to(source / "model.safetensors")
    before, fp8 = snapshot(tmp_path), ("--scheme", "fp8")
    for arguments, word in [
        (("quantize", source, source, *fp8), "holds the source"),
        (("dequantize", source, source / "model.safetensors"), "holds the source"),
        (("quantize", source, tmp_path / "file", *fp8), "is a file"),
        (("quantize", source, tmp_path / "file" / "x", *fp8), "not a folder"),
        (("quantize", source, tmp_path / "x", "--scheme", "q9_z"), "unknown scheme"),
        (("quantize", source, tmp_path / "x", *fp8, "--scale-rule", "even"), "only e8m0"),
        (("quantize", source, tmp_path / "x", *fp8, "--include", "nothing"), "no tensor"),
        (("dequantize", source, tmp_path / "x", "--dtype", "int8"), "must be a float"),
        (("quantize", link, source, *fp8), "holds the source"),
        (("quantize", source, tmp_path / "loop", *fp8), "cannot write"),
        (("inspect", "~nobody-at-all/x"), "does not exist"),
        (("inspect", tmp_path / "file"), "file"),
    ]:
        assert word in run(*arguments, status=1)
        assert snapshot(tmp_path) == before


@pytest.mark.quick("SIGINT")
@pytest.mark.skipif(sys.platform == "win32", reason="os.kill sends no signal there")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_an_interruption_leaves_the_destination(llama, tmp_path, name):
    fb.save(destination := tmp_path / "old", {"w": np.ones(3)}, config={"n": 1})
    before = snapshot(destination)
    script = f"""if True:
        import os, signal
        from fewbits import cli
        from fewbits.checkpoints import accuracy
        signal.signal(signal.SIGINT, signal.default_int_handler)
        accuracy.relative = lambda _: os.kill(os.getpid(), signal.{name})
        cli.run()
    """
    command = [sys.executable, "-c", script, "quantize", llama, destination, "--scheme", "fp8"]
    done = subprocess.run(command, capture_output=True, timeout=240)
    assert (abs(done.returncode) % 128, done.stderr.strip()) == (getattr(signal, name), b"")
    assert snapshot(destination) == before
    assert name == "SIGKILL" or list(tmp_path.iterdir()) == [destination]


@pytest.mark.slow
def test_conversion_holds_about_two_tensors(tmp_path):
    x = np.ones((2048, 4096), "bfloat16")
    fb.save(tmp_path / "small", {"0.weight": x[:512]})
    fb.save(tmp_path / "large", {f"{i}.weight": x for i in range(12)})
    script = f"""
        import contextlib, io, os, sys, harness
        sys.modules["torch"] = None
        from fewbits.cli import main
        os.chdir({str(tmp_path)!r})
        for source in ("small", "large"):
            before = harness.peak_memory()
            with contextlib.redirect_stdout(io.StringIO()):
                assert main(["quantize", source, "narrow", "--scheme", "nvfp4"]) == 0
                assert main(["dequantize", "narrow", "wide"]) == 0
        print(harness.peak_memory() - before)
    """
    assert int(run_python(script)) < 2.5 * x.nbytes
