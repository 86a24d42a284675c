"""Signals, exits, other processes, and hosts that are short of something."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import run_python

import fewbits as fb
from fewbits.backends.cpu.jit import cache, compiler, pool
from fewbits.ops.matmul.products import LINEAR

linux = pytest.mark.skipif(sys.platform != "linux", reason="signals, fork, file modes or /proc")

CAST = """
    import numpy as np, fewbits as fb
    assert fb.cast(np.array([1.0625 + 2**-13]), "e4m3fn") == 1.125
"""


def test_many_threads_plan_compile_and_run_at_once(threads):
    def work(seed):
        rng = np.random.default_rng(seed)
        x, dtype = (
            rng.integers(-3, 4, rng.integers(1, 300, 2)),
            ("e3m4", "e4m3fnuz", "fp16")[seed % 3],
        )
        threads(1 + seed % 4)
        with fb.use("reference" if seed % 7 == 0 else "cpu"):
            y = fb.from_layout(fb.to_layout(x, "FRACTAL_NZ", dtype=dtype))
            return fb.sum(fb.linear(y, y, out_dtype="float32"), dtype="float64") == (x @ x.T).sum()

    with ThreadPoolExecutor(16) as executor:
        assert all(executor.map(work, range(200)))


@pytest.mark.slow
@linux
def test_children_by_fork_and_by_spawn_beside_torch(tmp_path):
    (script := tmp_path / "main.py").write_text("""
import multiprocessing, threading, torch, fewbits as fb
def work(weight):
    return fb.linear(torch.ones(64, 512), weight).sum().item()
if __name__ == "__main__":
    torch.set_num_threads(2), fb.set_num_threads(2)
    weight = fb.pack(fb.quantize(torch.ones(512, 512), "mxfp4"))
    results = [work(weight)]
    threading.Thread(target=lambda: [work(weight) for _ in range(300)]).start()
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as children:
            results += children.map_async(work, [weight] * 2).get(100)
    print(*set(results))
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=240)
    assert done.stdout.strip() == str(64 * 512.0**2), done.stderr


@linux
def test_a_child_forked_during_a_compilation_can_compile(tmp_path):
    script = """
    import os, signal, threading, time, numpy as np, fewbits as fb
    from fewbits.backends.cpu.jit import llvm
    started, compile = threading.Event(), llvm.object_code
    def slowly(*arguments):
        llvm.object_code = compile
        started.set(), time.sleep(1)
        return compile(*arguments)
    llvm.object_code = slowly
    threading.Thread(target=fb.cast, args=(np.ones(3), "e5m2")).start()
    started.wait()
    if not os.fork():
        signal.alarm(60)
        os._exit(int(fb.cast(np.array(7.0), "e3m4")))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(script, {"FEWBITS_CACHE_DIR": str(tmp_path)}) == "7"


LONG = """
    import os, signal, threading, time, numpy as np, fewbits as fb
    fb.set_num_threads(2)
    ones = lambda *shape: np.broadcast_to(np.float32(1), shape)
    fb.linear(ones(64, 64), ones(64, 64))
    endless = lambda: fb.linear(ones(20000, 20000), ones(20000, 20000), out_dtype="e4m3fn")
"""


def test_the_interpreter_exits_during_work():
    assert (
        run_python(
            LONG
            + """
    (worker := threading.Thread(target=endless, daemon=True)).start()
    time.sleep(1)
    print(worker.is_alive())
    """
        )
        == "True"
    )


def test_ctrl_c_ends_a_long_call_and_the_next_one_works():
    assert (
        run_python(
            LONG
            + """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, signal.raise_signal, (signal.SIGINT,)).start()
    start = time.monotonic()
    try:
        endless()
    except KeyboardInterrupt:
        print(time.monotonic() - start < 15, end=' ')
        print((fb.linear(ones(300, 300), ones(300, 300)) == 300).all())
    """
        )
        == "True True"
    )


@linux
def test_ctrl_c_ends_a_single_long_task():
    """Each of these has tasks that take many seconds."""
    script = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for call, size in [
        (lambda n: fb.linear(ones(1024, n), ones(1024, n)), 10**7),
        (lambda n: fb.attention(ones(64, 128), ones(n, 128), ones(n, 128)), 10**9),
        (lambda n: fb.attention(ones(16, 1024), ones(n, 1024), ones(n, 1024)), 10**9),
        (lambda n: fb.sum(ones(n)), 10**14),
        (lambda n: fb.var(ones(n, 64), axis=0), 10**12),
    ]:
        right = call(5000)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        signal.alarm(10)  # which kills the process if the call goes on
        try:
            call(size)
        except KeyboardInterrupt:
            print(np.array_equal(call(5000), right), end=" ")
    """
    assert run_python(LONG + script).split() == ["True"] * 5


def test_a_cancellable_launch_gives_the_same_bits_and_warnings(monkeypatch, rng):
    x = rng.standard_normal((301, 703)).astype(np.float32)
    wanted, started, run = fb.linear(x, x), [], pool.interruptibly
    monkeypatch.setattr(pool, "_LONG_TASK", 0)
    monkeypatch.setattr(pool, "interruptibly", lambda *a, **k: started.append(1) or run(*a, **k))
    LINEAR.forget_plans()
    try:
        assert np.array_equal(fb.linear(x, x), wanted)
        with pytest.warns(RuntimeWarning, match="no NaN"):
            fb.linear(x * np.nan, x, out_dtype="e2m1")
    finally:
        LINEAR.forget_plans()
    assert started == [1, 1]


def test_a_job_that_pauses_runs_every_task_once(monkeypatch, threads):
    """With a clock that ticks whenever it is read."""
    ticks, system = iter(range(1, 1 << 30)), pool._pool().system
    clock = pool.ctypes.CFUNCTYPE(pool._I, pool._I)(lambda _: next(ticks))
    monkeypatch.setattr(pool._pool(), "system", system[:-8] + bytes(clock))
    threads(3)
    x = np.zeros(1 << 21, np.float32)
    fb.add(x, 1, out=x)
    assert (x == 1).all()
    assert next(ticks) > 40
    x[0] = np.nan
    with pytest.warns(RuntimeWarning, match="no NaN"):
        fb.cast(x, "e2m1")


@pytest.mark.parametrize("side", [1 << 24, 1 << 30])
@pytest.mark.parametrize("library", [np, torch])
def test_too_large_a_result_is_a_memory_error(library, side):
    x = library.broadcast_to(library.ones((), dtype=library.float32), (side, side))
    for call in (
        lambda: fb.cast(x, "float64"),
        lambda: fb.ones((side, side), "float32", like=x),
        lambda: fb.quantize(x, "nvfp4"),
        lambda: fb.pack(x),
        lambda: fb.linear(x, x),
        lambda: fb.exp(x),
        lambda: fb.softmax(x),
        lambda: fb.attention(x, x[:1], x[:1]),
        lambda: fb.to_layout(x, "FRACTAL_NZ"),
    ):
        with pytest.raises(MemoryError):
            call()


def test_a_caller_that_flushes_to_zero_keeps_its_mode_and_our_bits(backend):
    def results():
        q, p = fb.quantize(tiny, "mxfp8"), tiny.copy()
        fb.sgd_step(p, tiny, lr=0.5)
        arrays = fb.cast(tiny, "bf16"), q.data, q.scale, fb.dequantize(q), fb.add(tiny, tiny), p
        ones, number, moved = np.ones((2, 2), np.float32), tiny[5], np.zeros((2, 2), np.float32)
        fb.sgd_step(moved, ones, lr=number)
        arrays += fb.multiply(ones, number), fb.linear(ones, ones, scale=number), moved
        return [
            x.tobytes()
            for x in (*arrays, fb.round_to(tiny, fb.Format(8, 5)), fb.multiply(tiny, 0.75))
        ]

    tiny = np.arange(1, 1 << 23, 99991, dtype=np.uint32).view(np.float32)
    torch.set_flush_denormal(True)
    try:
        flushed, still = results(), not (tiny * 1).view(np.uint32).any()
    finally:
        torch.set_flush_denormal(False)
    assert still
    assert flushed == results()


def test_processes_race_to_fill_one_cache(tmp_path):
    settings = {"FEWBITS_CACHE_DIR": str(tmp_path)}
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda _: run_python(CAST, settings, fork=False), range(4)))
    assert {file.suffix for file in tmp_path.iterdir()} == {".o"}
    assert sys.platform == "win32" or not any(x.stat().st_mode & 0o077 for x in tmp_path.iterdir())


def test_another_cpu_or_version_shares_no_kernel(tmp_path):
    def kernels(script, **settings):
        run_python(script, {"FEWBITS_CACHE_DIR": str(tmp_path), **settings})
        return len(list(tmp_path.glob("cast_*")))

    older = '\n    from fewbits.backends.cpu.jit import llvm; llvm.VERSION = "older"'
    assert [kernels(CAST), kernels(CAST, FEWBITS_ISA="generic"), kernels(older + CAST)] == [1, 2, 3]


@linux
def test_a_full_disk_leaves_nothing_behind(tmp_path):
    limit = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    settings = {"FEWBITS_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    run_python(limit + CAST, settings, fork=False)
    assert not list(tmp_path.iterdir())


@linux
def test_the_cache_is_bounded_and_private(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "LIMIT", 50_000)
    (tmp_path / "theirs.o").write_bytes(bytes(99_000))
    keys = [f"kernel_{i:032x}" for i in range(400)]
    for key in keys:
        cache.write(key, bytes(1000))
        os.utime(tmp_path / f"{key}.o", (0, int(key[7:], 16)))
        assert cache.read(keys[0])
    assert len(list(tmp_path.glob("kernel_*"))) < 150
    assert (tmp_path / "theirs.o").exists()
    (tmp_path / f"{keys[0]}.o").chmod(0o666)
    assert cache.read(keys[0]) is None
    assert cache.read(keys[-1])
    if os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: -1)
    else:
        os.chown(tmp_path / f"{keys[-1]}.o", 1, 1)
    assert cache.read(keys[-1]) is None


def test_a_warm_cache_on_a_read_only_disk_is_used(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path))
    cache.write("old", b"code")
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(cache.tempfile, "mkstemp", refuse)
    cache.write("new", b"code")
    assert (cache.read("old"), cache.read("new")) == (b"code", None)


@linux
def test_a_host_that_forbids_executable_memory_warns_once():
    assert (
        run_python("""
    import ctypes, warnings, llvmlite.binding as llvm, numpy as np, fewbits as fb
    def forbidden():
        raise PermissionError
    if ctypes.CDLL(None).prctl(*map(ctypes.c_long, (65, 1, 0, 0, 0))):  # PR_SET_MDWE, if it exists
        llvm.check_jit_execution, llvm.create_mcjit_compiler = forbidden, None
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        x = fb.ones((4, 32), "bf16")
        print(fb.sum(fb.linear(x, fb.pack(fb.quantize(x, "mxfp4")))), *(w.message for w in seen))
    """)
        == "512 fewbits: this system forbids executable memory, so every call gets the slow "
        "reference kernel."
    )


@pytest.mark.slow
@pytest.mark.parametrize("calls", [12_000, 1_000_000])
def test_changing_shapes_and_numbers_leak_nothing(calls):
    grown = run_python(
        f"""
    import harness, numpy as np, fewbits as fb
    from fewbits.backends.cpu.jit import compiler
    x, scaled = np.ones((1000, 1000), "bfloat16"), fb.fuse(lambda a, k: (a * k).sum(-1))
    def work(first, count):
        for i in range(first, first + count):
            a = x[: 2 + i % 97, : 2 + i // 97 % 997]
            fb.cast(a, "e4m3fn", rounding="stochastic", seed=i), scaled(a, i / 7)
            fb.linear(a[:2], a, scale=i / 3, activation=lambda z: z * (i + 0.5)), fb.add(a, i)
    work(0, 4500)
    before, kernels = harness.peak_memory(), len(compiler._loaded)
    work(4500, {calls // 4})
    print(harness.peak_memory() - before, len(compiler._loaded) - kernels)
    """,
        timeout=3000,
    ).split()
    assert int(grown[0]) < 4e6
    assert int(grown[1]) < 4


@linux
@pytest.mark.parametrize("count", [40, pytest.param(2000, marks=pytest.mark.slow)])
def test_the_code_of_dead_functions_is_unloaded_and_that_of_live_ones_is_not(tmp_path, count):
    script = f"""
    import functools, numpy as np, fewbits as fb
    from fewbits.backends.cpu.evaluate import elementwise
    from fewbits.backends.cpu.matmul import parameters
    # Few are kept for being recent, so that the test need not compile hundreds.
    assert elementwise.elementwise.cache_info().maxsize and parameters.epilogue.cache_info().maxsize
    elementwise.elementwise = functools.lru_cache(4)(elementwise.elementwise.__wrapped__)
    parameters.epilogue = functools.lru_cache(4)(parameters.epilogue.__wrapped__)
    def spelled(i):
        "A function with a structure of its own: a step for each bit of i."
        steps = [np.negative if bit == "1" else np.abs for bit in f"{{i:b}}"]
        return lambda x: functools.reduce(lambda y, step: step(y) + 1, steps, x)
    def maps():
        return len(open("/proc/self/maps").readlines())
    x, eye, kept = np.float32([[3, -5]]), np.eye(2, dtype="f4"), fb.fuse(spelled(1))
    def work(numbers):
        for i in numbers:
            assert (fb.fuse(spelled(i))(x) == spelled(i)(x)).all()
            assert (kept(x) == 1 - x).all()
    for i in range(1, 9):
        fb.linear(x, eye, activation=spelled(i))
    work(range(2, 12))
    before = maps()
    work(range(12, 12 + {count}))
    print(maps() - before, (fb.linear(x, eye, activation=spelled(1)) == 1 - x).all())
    """
    grown, is_right = run_python(script, {"FEWBITS_CACHE_DIR": str(tmp_path)}, 3000).split()
    assert int(grown) < 20
    assert is_right == "True"


def test_too_many_live_kernels_is_an_error_and_not_an_abort(monkeypatch):
    function, x = fb.fuse(lambda x: abs(abs(-x) - x) * x * x - x), np.float32([1])
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_MOST_LOADED", 0)
        with pytest.raises(MemoryError, match="kernels are in use"):
            function(x)
    assert function(x) == -1
