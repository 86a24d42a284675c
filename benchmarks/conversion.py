"""The time and peak memory of converting a checkpoint of several GB. Linux only."""

import subprocess
import sys
import tempfile
import time

import numpy as np

import fewbits as fb

_SCRIPT = """
import sys
from fewbits.cli import main
from fewbits.cli.machine import memory
status = main(sys.argv[1:])
print(memory("VmHWM"))
sys.exit(status)
"""


def _run(folder, command):
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _SCRIPT, *command.split()], cwd=folder)
    seconds, peak = time.perf_counter() - start, int(output.split()[-1])
    return {"name": f"fewbits {command}", "seconds": seconds, "peak_bytes": peak}


def measure(layers=48):
    x = fb.cast(np.random.default_rng(0).standard_normal((14336, 4096), np.float32), "bf16")
    sizes = {"checkpoint_bytes": layers * x.nbytes, "tensor_bytes": x.nbytes}
    commands = [
        "inspect wide",
        "quantize wide narrow --scheme fp8",
        "quantize wide narrow --scheme nvfp4",
        "dequantize narrow wide",
    ]
    with tempfile.TemporaryDirectory() as folder:
        fb.save(f"{folder}/wide", {f"layers.{i}.weight": x for i in range(layers)})
        return [_run(folder, command) | sizes for command in commands]
