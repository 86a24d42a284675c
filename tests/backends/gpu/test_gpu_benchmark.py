"""The benchmark's contenders, shrunk. Its stopwatch needs a GPU, so it is not tested here."""

import re

import interpreter
import simulated

from benchmarks import gpu


def test_the_contenders_compute_the_same_thing(monkeypatch):
    monkeypatch.setattr(gpu, "COLD_BYTES", 1)
    wanted = "bf16 to e4m3fn|quantize bf16 to nvfp4|rms_norm"
    wanted += "|fp8-tensor, bias|3 fp8$|1 row x fp8 64x|causal"
    with simulated.machine_with("sm_90", run=interpreter.run):
        cases = [make() for name, make in gpu.cases(unit=16) if re.search(wanted, name)]
        assert [case.kernel[4:] for case in cases] == [
            "cast",
            "quantize",
            "evaluate",
            "fp8",
            "fp8",
            "rows",
            "attention_half",
        ]
        assert cases[0].error == 0 < cases[1].error < 0.11
        assert cases[2].error < 0.01
        for case in cases[3:]:
            for calls in case.peers.values():
                ours, theirs = case.ours[0]().float(), calls[0]().float()
                assert max(case.error, gpu._error(ours, theirs)) < 0.05


def test_the_other_candidates_are_timed_too():
    with simulated.machine_with("sm_90", run=lambda *_: None) as machine:
        case = gpu.candidates("fp8", 512)
        assert case.kernel == "gpu.vendor_fp8"
        assert list(case.peers) == ["gpu.descriptors", "gpu.fp8", "gpu.half"]
        case.peers["gpu.descriptors"][0]()
        assert machine.launches[-1][0].scratch
