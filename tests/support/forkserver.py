"""Runs scripts in forks of a process that has imported NumPy and ml_dtypes, and nothing of ours.

Those two imports take most of a short script's time. Unlike multiprocessing's children, a script
is `__main__` and exits as the interpreter does, which some tests are about.
"""

import atexit
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import types
from functools import cache
from pathlib import Path


@cache
def _server():
    server = subprocess.Popen(
        [sys.executable, __file__],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # no thread survives a fork
        cwd=Path(__file__).parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    )
    atexit.register(server.communicate)
    return server


def run(code, env, timeout):
    """As `subprocess.run` of `python -c code`. It is killed if it outlasts `timeout`."""
    server = _server()
    with tempfile.TemporaryDirectory() as folder:
        outputs = [os.path.join(folder, name) for name in ("stdout", "stderr")]
        server.stdin.write(json.dumps([code, env, outputs]).encode() + b"\n")
        child = int(server.stdout.readline())
        ended = False
        try:
            ended = bool(select.select([server.stdout], [], [], timeout)[0])
        finally:
            if not ended:
                os.kill(child, signal.SIGKILL)
            status = int(server.stdout.readline())
        if not ended:
            raise subprocess.TimeoutExpired(code, timeout)
        return subprocess.CompletedProcess(code, status, *(Path(x).read_text() for x in outputs))


def _serve():
    """Answer each request with a child's id and then its status, until the input ends."""
    import ml_dtypes  # noqa: F401

    for line in sys.stdin:
        if not (child := os.fork()):
            return _become(*json.loads(line))
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _become(code, env, outputs):
    for number, (path, mode) in enumerate(zip([os.devnull, *outputs], "rww", strict=True)):
        with open(path, mode) as file:
            os.dup2(file.fileno(), number)
    os.environ.clear()
    os.environ.update(env)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(code, vars(main))


if __name__ == "__main__":
    _serve()
