"""Generating beside busy processes, on all threads and on one."""

import statistics
import subprocess
import sys
from contextlib import contextmanager

import torch

import fewbits as fb
from benchmarks import models

_TARGET, _NEW = 0.7, 24

# It ends with its parent, however that ends.
_BUSY = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"


@contextmanager
def _beside(count):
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
    _, first, *_, last = models.moments(model, 16, _NEW + 1)
    return _NEW / (last - first)


def table(rounds):
    model, threads = models.load(models.SMOL, "fp8"), fb.get_num_threads()
    lines = [
        "| Tokens per second under load | All threads | One thread | Ratio | Target |",
        "|---|--:|--:|--:|--:|",
    ]
    _speed(model, threads)
    for count in sorted({0, threads // 2, threads, 2 * threads}):
        with _beside(count):
            turns = [(_speed(model, 1), _speed(model, threads)) for _ in range(rounds)]
        one, every = map(statistics.median, zip(*turns, strict=True))
        verdict = f"{_TARGET}x{', **missed**' * (every < _TARGET * one)}" if count else ""
        title = f"SmolLM2-135M, fp8, beside {count} busy process{'es' * (count != 1)}"
        lines.append(f"| {title} | {every:.1f} | {one:.1f} | {every / one:.2f}x | {verdict} |")
    return "\n".join(lines)
