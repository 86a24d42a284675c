"""Check and measure this machine's GPU within a time limit, and write one file about it.

Each part runs in processes of its own, and the file is rewritten after each. This module needs only
Python's own library, so a missing package is reported like any other failure.
"""

import argparse
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SECONDS = 450
_PACKAGES = ("numpy", "ml_dtypes", "llvmlite", "torch", "triton", "pytorch-triton", "cupy")
_MOST_CHARACTERS = 200_000  # of one process's output


class Part(NamedTuple):
    name: str
    commands: list[list[str]]  # which run side by side
    until: float  # the share of the time by which it must end, so that what it leaves is passed on


def parts():
    # Compiling takes most of the time, and each process holds about 2 GB.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers, python = min(max(cores // 2, 1), 8), [sys.executable, "-u", "-m"]

    def checks(what):
        shares = ([what, str(i), str(workers)] for i in range(workers))
        return [[*python, "benchmarks.gpu_checks", *share] for share in shares]

    # With `--verbose`, a run that is cut short still names each test that has passed or failed.
    tests = ["pytest", "tests/backends/gpu", "--gpu", f"-n{workers}", "--verbose", "--tb=short"]
    return [
        Part("machine", [[*python, "fewbits", "info"]], 0.08),
        Part("trials", checks("trials"), 0.2),
        Part("samples", checks("samples"), 0.45),
        Part("benchmarks", [[*python, "benchmarks.gpu"]], 0.75),
        Part("tests", [[*python, *tests]], 1),
    ]


def _end(process):
    """End a process and its workers. An interrupt comes first, on which pytest prints failures."""
    for number, patience in ((signal.SIGINT, 4), (signal.SIGKILL, 1)):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(patience)


def run(part, deadline):
    """The part's status, and the lines that each of its processes printed."""
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in part.commands]
        options = {"cwd": ROOT, "stderr": subprocess.STDOUT, "start_new_session": True}
        processes = [
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, **options)
            for command, log in zip(part.commands, logs, strict=True)
        ]
        try:
            codes = [each.wait(max(deadline - time.monotonic(), 0)) for each in processes]
            status = f"failed with status {max(codes, key=abs)}" if any(codes) else "finished"
        except subprocess.TimeoutExpired:
            status = "out of time"
        except KeyboardInterrupt:
            status = "interrupted"
        finally:
            with ThreadPoolExecutor(len(processes)) as pool:
                pool.map(_end, [each for each in processes if each.poll() is None])
        for log in logs:
            log.seek(0)
        return status, [log.read().decode(errors="replace") for log in logs]


def _tally(devices, line):
    """Add a verdict to `devices`, which has the form that `fewbits check --json` gives it."""
    *where, kernel, label, problem = json.loads(line.removeprefix("verdict "))
    place = dict(zip(("library", "device", "target", "product"), where, strict=True))
    if not (found := [each for each in devices if place.items() <= each.items()]):
        devices += (found := [place | {"kernels": {}}])
    tally = found[0]["kernels"].setdefault(kernel, {"passed": 0, "failed": []})
    if problem is None:
        tally["passed"] += 1
    else:
        tally["failed"].append(f"{label}: {problem}")


def _other_lines(devices, output):
    """Tally a process's verdicts, and return the rest of what it printed."""
    rest = []
    for line in output.splitlines(keepends=True):
        if line.startswith("verdict [") and line.endswith("]\n"):
            _tally(devices, line)
        else:
            rest.append(line)
    text = "".join(rest)[-_MOST_CHARACTERS:].replace(str(ROOT), ".")
    text = text.replace(f"{Path.home()}/", "~/")  # which would give the user's name away
    return [line.rstrip() for line in text.splitlines()]


def _versions():
    found = {package.name or "": package.version for package in metadata.distributions()}
    names = sorted(name for name in found if name.startswith(_PACKAGES))
    versions = {"system": platform.platform(), "python": platform.python_version()}
    driver = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    for name, command in {"commit": ["git", "rev-parse", "HEAD"], "driver": driver}.items():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=5, check=True)
            versions[name] = done.stdout.decode().partition("\n")[0]
    return versions | {name: found[name] for name in names}


def report(path, parts, seconds):
    """Run the parts and write the file. Returns whether none failed. Running late is no fault."""
    start = time.monotonic()
    results = {part.name: {"status": "not run"} for part in parts}
    contents = {"versions": _versions(), "devices": (devices := []), "parts": results}
    path.write_text(json.dumps(contents, indent=1))
    for part in parts:
        began = time.monotonic()
        status, outputs = run(part, start + part.until * seconds)
        lines = [line for output in outputs for line in _other_lines(devices, output)]
        took = round(time.monotonic() - began)
        results[part.name] = {"status": status, "seconds": took, "output": lines}
        path.write_text(json.dumps(contents, indent=1))
        print(f"{part.name}: {status}, after {took} s", flush=True)
        if status == "interrupted":
            break
    tallies = [tally for device in devices for tally in device["kernels"].values()]
    passed, failed = sum(t["passed"] for t in tallies), sum(len(t["failed"]) for t in tallies)
    print(f"{passed} checks passed and {failed} failed. The report is {path}.")
    ended = all(each["status"] in ("finished", "out of time") for each in results.values())
    lines = (line for each in results.values() for line in each.get("output", ()))
    return bool(ended and passed and not failed and not any("FAILED" in line for line in lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time limit")
    arguments = parser.parse_args()
    # Being terminated is like Ctrl-C: the workers are ended, and the file is kept.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(not report(arguments.path, parts(), arguments.seconds))
    except OSError as error:
        return f"gpu-report: {error}"


if __name__ == "__main__":
    sys.exit(main())
