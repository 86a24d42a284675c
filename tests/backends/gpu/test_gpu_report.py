"""`make gpu-report`, and what it needs. Its real parts need a GPU, so others stand in."""

import json
import sys
import time

import interpreter
import pytest
import simulated
from harness import ROOT, run_python

from benchmarks import gpu_checks, gpu_report
from benchmarks.gpu_report import Part
from fewbits.ops import probes


def printing(text, then=""):
    return [sys.executable, "-Suc", f"import os, time; print({text!r}); {then}"]


def test_the_file_holds_every_part_however_it_ended(tmp_path, monkeypatch, capsys):
    few = {kind: probes.PROBES[kind] for kind in ("gpu.fp8", "gpu.fill")}
    monkeypatch.setattr(probes, "PROBES", few)
    outputs = []
    for run in (interpreter.run, lambda *_: None):
        with simulated.machine_with("sm_80", "sm_80", run=run):
            gpu_checks.main("trials", 0, 1)
        outputs.append(capsys.readouterr().out)
    parts = [
        Part("checks", [printing(text) for text in outputs], 100),
        Part("crashes", [printing(f"in {ROOT}/x", "os._exit(3)")], 100),
        Part("hangs", [printing("one row", "time.sleep(99)")], 2),
        Part("last", [printing("still runs")], 100),
    ]
    start = time.monotonic()
    path = tmp_path / "report.json"
    assert not gpu_report.report(path, parts, seconds=1)
    assert time.monotonic() - start < 30
    report = json.loads(path.read_text())
    assert [(each["status"], each["output"][0]) for each in report["parts"].values()] == [
        ("finished", ""),
        ("failed with status 3", "in ./x"),
        ("out of time", "one row"),
        ("finished", "still runs"),
    ]
    assert [(d["library"], d["device"]) for d in report["devices"]] == [
        ("torch", "cuda:0"),
        ("cupy", "cuda:0"),
    ]
    ((kernel, tally),) = report["devices"][0]["kernels"].items()
    assert (kernel, tally["passed"]) == ("gpu.fill", 1)
    assert "4500 of 4500 values differ" in tally["failed"][0]
    assert gpu_report.report(path, [Part("checks", [printing(outputs[0])], 1)], seconds=60)


def test_the_samples_are_shared_out(monkeypatch, capsys):
    few = [s for s in gpu_checks.samples() if s.operation in ("full", "pack", "from_layout")]
    monkeypatch.setattr(gpu_checks, "samples", lambda: few)
    with simulated.machine_with("sm_80", run=interpreter.run):
        for index in (0, 1):
            gpu_checks.main("samples", index, 2)
    found = [json.loads(line[8:]) for line in capsys.readouterr().out.splitlines()]
    assert sorted((each[4], each[6]) for each in found if each[0] == "torch") == [
        ("gpu.fill", None),
        ("gpu.gather", None),
        ("gpu.pack", None),
    ]


@pytest.mark.slow
def test_the_gpu_tests_need_few_packages():
    """A machine with a GPU often has torch, but no network. These are what it may lack."""
    lacking = "gguf greenlet gfloat transformers huggingface_hub jax safetensors starlette"
    chosen = "packed_model or pickles_and_files or random_calls and sm_90-0 or shared_out"
    script = f"""
        import os, sys, pytest

        class Absent:
            @pytest.hookimpl(tryfirst=True)
            def pytest_load_initial_conftests(self):  # once other packages' plugins have loaded
                sys.modules.update(dict.fromkeys({lacking.split()}))

        os.chdir({str(ROOT)!r})
        sys.exit(pytest.main(["tests/backends/gpu", "-q", "-k", {chosen!r}], [Absent()]))
    """
    assert " passed" in run_python(script, fork=False)
