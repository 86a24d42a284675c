"""A model's generating speed while other processes compete for the cores."""

import statistics
import subprocess
import sys
from contextlib import contextmanager

import torch

import fewbits as fb
from benchmarks import models

_TARGET = 0.7  # for the speed on all threads, over that on one
_NEW_TOKENS = 24

# A busy loop that stops by itself if the benchmark is killed.
_BUSY = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"


@contextmanager
def _busy_processes(count):
    busy = [subprocess.Popen([sys.executable, "-c", _BUSY]) for _ in range(count)]
    try:
        yield
    finally:
        for process in busy:
            process.kill()
            process.wait()


def _speed(model, threads):
    torch.set_num_threads(threads)
    fb.set_num_threads(threads)
    _, first, *_, last = models.token_times(model, 16, _NEW_TOKENS + 1)
    return _NEW_TOKENS / (last - first)


def measure(rounds):
    """Tokens per second on all threads and on one, beside more and more busy processes."""
    model, threads = models.load(models.SMOL, "fp8"), fb.get_num_threads()
    _speed(model, threads)  # to warm up
    for count in sorted({0, threads // 2, threads, 2 * threads}):
        with _busy_processes(count):
            samples = [(_speed(model, 1), _speed(model, threads)) for _ in range(rounds)]
        one_thread, all_threads = map(statistics.median, zip(*samples, strict=True))
        yield {
            "name": f"SmolLM2-135M, fp8, beside {count} busy process{'' if count == 1 else 'es'}",
            "all_threads": all_threads,
            "one_thread": one_thread,
            "ratio": all_threads / one_thread,
            "target": _TARGET if count else None,
        }
