import importlib
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from harness import run_python
from safetensors.numpy import save_file

import fewbits as fb
from fewbits.cli import measure


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(measure, "ROUNDS", 1)
    few = {name: fb.Scheme.named(name) for name in ("fp8", "nvfp4", "q4_0")}
    monkeypatch.setattr(importlib.import_module("fewbits.cli.compare"), "SCHEMES", few)


@pytest.fixture
def model(tmp_path, rng):
    shards = {
        "one.safetensors": {"a": rng.standard_normal((64, 256)).astype("bfloat16")},
        "two.safetensors": {"b": rng.standard_normal((32, 128), "float32"), "bias": np.ones(3)},
    }
    for name, tensors in shards.items():
        save_file(tensors, tmp_path / name)
    index = {"weight_map": {key: name for name in shards for key in shards[name]}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    return tmp_path


def test_info_agrees_with_explain(run):
    report = json.loads(run("info", "--json"))
    kernel = fb.explain(fb.cast, np.ones(2, np.float32), "e4m3fn").kernel
    assert report["kernels"]["cast"]["e4m3fn"] == kernel
    assert kernel in run("info")
    other = json.loads(run("info", "--device", "avx2", "--json"))
    assert other["kernels"]["matmul with bf16"]["fp8"] == "cpu.avx2"
    assert "lacks" in other["unavailable"]["cpu.avx512"][0]


def test_info_shows_what_amx_takes(run):
    report = json.loads(run("info", "--device", "sapphirerapids", "--json"))
    assert report["kernels"]["matmul with many rows of bf16"]["fp8"] == "cpu.amx_bf16"
    assert not [kernel for kernel in report["unavailable"] if "amx" in kernel]


def test_compare_reports_size_error_and_speed(run, model):
    report = json.loads(run("compare", model, "--json", "--batch", 2))
    formats = {entry["name"]: entry for entry in report["formats"]}
    assert (report["matrices"], report["parameters"]) == (2, 20480)
    assert (formats["bf16"]["bytes"], formats["fp8"]["bytes"]) == (40960, 20480 + 4 * 96)
    assert formats["fp8"]["weight_error"] == pytest.approx(0.026, rel=0.1)
    assert formats["fp8"]["output_error"] == pytest.approx(0.026, rel=0.2)
    assert [speed["rows"] for speed in formats["fp8"]["speed"]] == [2]


def test_compare_takes_schemes_of_one_s_own_and_int8_activations(run, model):
    own = "Scheme(Format(2, 5), (1, 32))", "scheme(int3, (1, 64), fp16)"
    options = *(f"--scheme={x}" for x in ("Q8_0", *own)), "--activations", "int8", "--batch", 1
    _, q8_0, e2m5, int3 = json.loads(run("compare", model, "--json", *options))["formats"]
    assert [x["activations"] for x in (q8_0, e2m5, int3)] == ["int8", "bf16", "int8"]
    assert (q8_0["bytes"], int3["bytes"]) == (20480 * 34 // 32, 20480 * 26 // 64)
    assert fb.Scheme.named(e2m5["name"]) == fb.Scheme(fb.Format(2, 5), (1, 32))
    assert q8_0["output_error"] > 1.2 * q8_0["weight_error"]
    assert "rounded to int8 for q8_0; Scheme('int3'" in " ".join(
        run("compare", model, *options).split()
    )
    assert "is no scheme" in run("compare", model, "--scheme", "Scheme(int3", status=1)
    assert "do not fit in int8" in run("compare", "--scheme=fp8", "--activations=int8", status=1)


def test_compare_takes_stacks_of_experts_and_says_what_it_leaves_out(run, tmp_path):
    tensors = {
        "experts": np.ones((3, 32, 32)),
        "conv": np.ones((9, 9, 3)),
        "logit_scale": np.ones(1),
    }
    fb.save(tmp_path, {**tensors, "position_ids": np.ones((1, 4), np.int32)})
    report = json.loads(run("compare", tmp_path, "--json", "--batch", 1))
    assert (report["matrices"], report["other_parameters"]) == (3, 248)
    fb.save(tmp_path, {"a.weight": fb.quantize(np.ones((2, 2)), "fp8")})
    with pytest.warns(UserWarning, match="already quantized"):
        (weight,), _ = measure.checkpoint_weights(str(tmp_path))
    assert np.array_equal(weight.read(), np.ones((2, 2)))


def test_compare_says_when_its_layer_is_generated(run, monkeypatch, tmp_path):
    monkeypatch.setattr(measure.generated_layer, "__defaults__", ((64, 128),))
    assert "built-in generated layer" in run("compare", "--plot", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_compare_needs_no_torch(model):
    script = f"""
        import sys
        sys.modules["torch"] = None
        from fewbits.cli import main
        sys.exit(main(["compare", {str(model)!r}, "--batch", "1", "--scheme", "fp8-block"]))
    """
    assert "fp8-block" in run_python(script)


def test_names_are_never_markup(run, tmp_path):
    tensors = {"[red]x\x1b[2J": np.full((2, 2), np.nan), "w": np.ones((2, 2))}
    save_file(tensors, tmp_path / "m.safetensors")
    assert "[red]x?[2J" in run("compare", tmp_path, "--batch", 1)


def test_bad_input_is_one_line(run, model):
    assert "does not exist" in run("compare", model / "absent.safetensors", status=1)
    assert "must end in" in run("compare", model, "--plot", "chart.txt", status=1)
    assert "unknown device" in run("info", "--device", "z80", status=1)
    assert "--batch" in run("compare", "--batch", 0, status=2)
    assert "No such command" in run("frobnicate", status=2)
    (model / "two.safetensors").write_bytes((model / "two.safetensors").read_bytes()[:-9])
    assert "two.safetensors" in run("compare", model, status=1)
    (model / "one.safetensors").unlink()
    assert "missing" in run("compare", model, status=1)


def test_the_advice_does_not_follow_the_clock(run, model, monkeypatch):
    advised, some = set(), [f"--scheme={x}" for x in ("fp8", "q8_0", "nvfp4", "q4_k")]
    for seed in range(4):
        moments = iter(np.random.default_rng(seed).uniform(0.03, 0.3, 999).cumsum())
        monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=moments.__next__))
        advised.add(tuple(re.findall(r"use ([\w-]+):", run("compare", model, "--batch", 1, *some))))
    assert advised == {("q8_0", "q4_k")}


@pytest.mark.parametrize(
    "command", ["", "generate", "compare", "info", "check", "inspect", "quantize"]
)
def test_a_flag_is_shown_with_no_value(run, command):
    assert re.search(r"--help +Show", run(*command.split(), "--help"))


def test_a_missing_configuration_is_called_missing(run, tmp_path):
    codes = np.ones((2, 2), "float8_e4m3fn")
    save_file({"a.weight": codes, "a.weight_scale": np.ones(1)}, tmp_path / "model.safetensors")
    assert "no config.json lies beside it" in run("inspect", tmp_path, status=1)
