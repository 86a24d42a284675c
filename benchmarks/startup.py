"""The time of a first call, in a new process."""

import os
import statistics
import subprocess
import sys
import tempfile

_SCRIPT = """
import time
import numpy as np
import fewbits as fb
x = np.ones((64, 64), "bfloat16")
q = fb.Quantized(np.ones((64, 64), np.uint8), np.ones(64), "fp8")
{before}
start = time.perf_counter()
{call}
print(time.perf_counter() - start)
"""
CALLS = {
    "cast": ("", "fb.cast(x, 'e4m3fn')"),
    "linear, unpacked fp8": ("", "fb.linear(x, q)"),
    "linear, after pack": ("w = fb.pack(q)", "fb.linear(x, w)"),
    "linear, a new shape": ("w = fb.pack(q); fb.linear(x, w)", "fb.linear(x[:3], w)"),
}


def _run(before, call, cache):
    command = [sys.executable, "-c", _SCRIPT.format(before=before, call=call)]
    environment = {**os.environ, "FEWBITS_CACHE_DIR": cache}
    return float(subprocess.check_output(command, env=environment))


def measure(rounds):
    """Each call's time with an empty kernel cache, and then with the cache that it filled."""
    for name, (before, call) in CALLS.items():
        samples = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as cache:
                samples.append([_run(before, call, cache), _run(before, call, cache)])
        cold, warm = map(statistics.median, zip(*samples, strict=True))
        yield {"name": name, "cold_seconds": cold, "warm_seconds": warm}
