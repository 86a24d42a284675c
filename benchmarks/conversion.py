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
    peak = int(output.split()[-1])
    return f"| `fewbits {command}` | {time.perf_counter() - start:.1f} s | {peak / 1e6:.0f} MB |"


def table(layers=48):
    x = fb.cast(np.random.default_rng(0).standard_normal((14336, 4096), np.float32), "bf16")
    title = (
        f"A checkpoint of {layers * x.nbytes / 1e9:.1f} GB, in tensors of {x.nbytes / 1e6:.0f} MB"
    )
    commands = [
        "inspect wide",
        "quantize wide narrow --scheme fp8",
        "quantize wide narrow --scheme nvfp4",
        "dequantize narrow wide",
    ]
    with tempfile.TemporaryDirectory() as folder:
        fb.save(f"{folder}/wide", {f"layers.{i}.weight": x for i in range(layers)})
        rows = [_run(folder, command) for command in commands]
    return "\n".join([f"| {title} | Time | Peak resident memory |", "|---|--:|--:|", *rows])
