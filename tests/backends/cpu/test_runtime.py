"""The compiler's cache and the thread pool."""

import ctypes
import os
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from harness import run_python

import fewbits as fb
from fewbits.backends.cpu.jit import contention, openmp, pool
from fewbits.plan import threads as cores

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

COUNTING = """
    import numpy as np, fewbits as fb
    from fewbits.backends.cpu.jit import llvm
    compiled, compile = [], llvm.object_code
    llvm.object_code = lambda *arguments: compiled.append(1) or compile(*arguments)
"""


def compilations(folder):
    script = f"""{COUNTING}
    assert fb.cast(np.array([1.0625 + 2**-13]), "e4m3fn") == 1.125
    print(len(compiled))
    """
    return int(run_python(script, {"FEWBITS_CACHE_DIR": str(folder)}))


def test_importing_loads_nothing_heavy():
    modules = run_python("import sys, fewbits; print(*sys.modules)", fork=False).split()
    assert not {"torch", "jax", "llvmlite", "triton", "typer", "huggingface_hub"} & set(modules)


def test_the_cache_saves_compiling_and_survives_damage(tmp_path):
    folder = tmp_path / "cache"
    first = compilations(folder)
    assert first > 0 == compilations(folder)
    assert sys.platform == "win32" or folder.stat().st_mode & 0o077 == 0
    for i, file in enumerate(folder.iterdir()):
        content = file.read_bytes()
        file.write_bytes(content[:99] if i % 2 else content[:200] + b"\xcc" * 9 + content[209:])
    assert compilations(folder) == first


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert compilations(tmp_path / "file" / "cache") > 0


@pytest.mark.quick("nvfp4")
@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_a_new_shape_compiles_nothing(tmp_path, scheme):
    script = f"""{COUNTING}
    def run(m, n, k):
        q = fb.quantize(fb.cast(np.ones((n, k), np.float32), "bf16"), {scheme!r})
        for w in (q, fb.pack(q)):
            fb.linear(fb.ones((m, k), "bf16"), w)
    fb.set_num_threads(2)
    run(3, 1000, 1000)
    compiled.clear()
    for shape in [(1, 7, 5), (2, 300, 64), (9, 64, 1), (33, 1, 900), (500, 129, 300)]:
        run(*shape)
    print(len(compiled))
    """
    # AMX would take the larger shapes, with routines of its own.
    assert run_python(script, {"FEWBITS_CACHE_DIR": str(tmp_path), "FEWBITS_ISA": "avx512"}) == "0"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 64),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "1000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            4,
        ),
        ({}, 64),
    ],
)
def test_container_quotas(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.available(tmp_path) == expected


@linux
def test_affinity_and_the_environment_set_the_thread_count():
    script = """
        import os, fewbits as fb
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(fb.get_num_threads())
    """
    assert run_python(script, {"FEWBITS_NUM_THREADS": "", "OMP_NUM_THREADS": ""}) == "1"
    assert run_python(script, {"FEWBITS_NUM_THREADS": "5"}) == "5"


@linux
def test_workers_keep_their_affinity():
    script = """
        import os, time, numpy as np, fewbits as fb
        fb.set_num_threads(4)
        for _ in range(100):
            time.sleep(0.002)
            fb.cast(np.ones(1 << 20, np.float32), "bf16")
        masks = [os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")]
        print(len(masks) >= 4, all(mask == masks[0] for mask in masks))
    """
    assert run_python(script) == "True True"


def test_the_gil_is_released():
    """Python can only see a half-written output if it runs while the kernel does."""
    x, out = np.broadcast_to(np.float64(1), 1 << 25), np.zeros(1 << 25, np.uint8)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(20):
            out.fill(0)
            call, seen = pool.submit(fb.cast, x, "uint8", out=out), set()
            while not call.done():
                seen.add((int(out[0]), int(out[-1]), int(out[0]), int(out[-1])))
            if (1, 0, 1, 0) in seen:
                return
    pytest.fail("Python never ran during a cast")


def test_many_callers_at_once(rng, threads):
    threads(3)
    weight = rng.integers(-3, 4, (500, 700)).astype("float8_e4m3fn")
    packed = fb.pack(weight)
    inputs = [rng.integers(-3, 4, (1 + i % 20, 700)).astype(np.float32) for i in range(100)]
    with ThreadPoolExecutor(6) as pool:
        for x, y in zip(inputs, pool.map(lambda x: fb.linear(x, packed), inputs), strict=True):
            assert np.array_equal(y, x @ weight.astype(np.float32).T)


@linux
@pytest.mark.parametrize("first", ["", "import torch; torch.set_num_threads(2)"])
def test_a_forked_child_can_work(first):
    script = f"""
        import os, signal, numpy as np, fewbits as fb
        {first}
        fb.set_num_threads(2)
        work = lambda: (fb.cast(np.ones(1 << 22, np.float32), "fp16") == 1).all()
        work()
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(0 if work() else 1)
        print(os.waitpid(child, 0)[1], work())
    """
    assert run_python(script) == "0 True"


@linux
def test_beside_torch_no_thread_is_added_and_flushing_is_ignored():
    script = """
        import os, torch, fewbits as fb
        torch.set_num_threads(2), fb.set_num_threads(2)
        tiny = torch.full((1 << 22,), 2.0**-130) * 1
        before = os.listdir("/proc/self/task")
        torch.set_flush_denormal(True)
        kept = fb.cast(tiny, "float64") == 2.0**-130
        print(os.listdir("/proc/self/task") == before, bool(kept.all()), float(tiny[0] * 2))
    """
    assert run_python(script) == "True True 0.0"


def _cpus(siblings, capacities=(), performance=""):
    """The files of /sys for CPUs with these lists of hyperthreads."""
    facts = {"topology/thread_siblings_list": siblings, "cpu_capacity": capacities}
    return {"cpu_core/cpus": performance} | {
        f"system/cpu/cpu{i}/{name}": str(value)
        for name, values in facts.items()
        for i, value in enumerate(values)
    }


ALDER_LAKE = _cpus(["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7], performance="0-3")


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (_cpus(["0,2", "1,3", "0,2", "1,3"]), range(4), 2),
        (_cpus(["0,2", "1,3", "0,2", "1,3"]), [0, 2], 1),
        (_cpus(["0,2", "1,3", "0,2", "1,3"]), [0, 1], 2),
        (ALDER_LAKE, range(8), 2),
        (ALDER_LAKE, [5, 6, 7], 3),
        (_cpus(range(8), [280] * 3 + [855] * 4 + [1024]), range(8), 5),
        (_cpus(range(8), [414] * 4 + [1024] * 4), range(3), 3),
        (_cpus(range(4), [1024, 1005, 980, 1024]), range(4), 4),
    ],
)
def test_only_physical_performance_cores_count(tmp_path, monkeypatch, files, allowed, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    for name, text in files.items():
        (path := tmp_path / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert cores.available(tmp_path) == expected


@pytest.mark.parametrize(("first", "expected"), [({b"hw.perflevel0.physicalcpu": 6}, 6), ({}, 10)])
def test_the_cores_of_a_simulated_mac(tmp_path, monkeypatch, first, expected):
    def sysctlbyname(name, value, *_):
        value[0] = (first | {b"hw.physicalcpu": 10}).get(name, 0)
        return 0 if value[0] else -1

    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(cores.ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert cores.available(tmp_path) == expected


@pytest.mark.parametrize(("classes", "expected"), [([0] * 4, 4), ([1] * 6 + [0] * 8, 6)])
def test_the_cores_of_a_simulated_windows(tmp_path, monkeypatch, classes, expected):
    def ask(_, records, size):
        records.raw = b"".join(struct.pack("<IIBB38x", 0, 48, 1, each) for each in classes)
        size[0] = 48 * len(classes)
        return 1

    kernel32 = SimpleNamespace(GetLogicalProcessorInformationEx=ask)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(cores.ctypes, "CDLL", lambda _: kernel32)
    assert cores.available(tmp_path) == expected


@pytest.mark.skipif(sys.platform != "win32", reason="asks Windows")
def test_windows_lists_its_cores():
    assert 1 <= cores._windows_cores() <= os.cpu_count()


@pytest.fixture
def unset(monkeypatch):
    """No thread count has been chosen, and the environment has yet to be read."""
    monkeypatch.setattr(cores, "_chosen", None)
    monkeypatch.setattr(cores, "_defaults", cores._defaults.__wrapped__)
    monkeypatch.delenv("FEWBITS_NUM_THREADS", raising=False)


@pytest.mark.usefixtures("unset")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[("1", 1), (" 7 ", 7), ("+7", 7), ("7,2", 7), ("7, 2", 7), ("99999", 1024)],
        *((text, 33) for text in ("", "0", "-1", "auto", "2.5", "²")),
    ],
)
def test_openmps_variable_as_people_type_it(monkeypatch, text, expected):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(cores, "available", lambda: 33)
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert fb.get_num_threads() == expected


@pytest.mark.usefixtures("unset")
def test_which_setting_wins(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(get_num_threads=lambda: 32))
    monkeypatch.setattr(cores, "_quotas", lambda _: [])
    counts = [fb.get_num_threads()]
    monkeypatch.setattr(cores, "_quotas", lambda _: [2.5])
    counts.append(fb.get_num_threads())
    monkeypatch.setenv("FEWBITS_NUM_THREADS", "5")
    counts.append(fb.get_num_threads())
    fb.set_num_threads(9)
    assert [*counts, fb.get_num_threads()] == [32, 3, 5, 9]


@linux
def test_cached_plans_and_data_loaders_follow_torch():
    script = """
        import numpy as np, fewbits as fb
        from fewbits.backends.cpu.jit import pool; from fewbits.plan import threads as cores
        cores._quotas = lambda _: []
        def threads_used(_=None):
            used, launch = [], pool._pool().launch
            pool._pool().launch = lambda *arguments: used.append(arguments[4]) or launch(*arguments)
            fb.cast(np.ones(1 << 22, np.float32), "bf16")
            return used[0]
        print(threads_used())
        import torch
        for count in (3, 1, 2):
            torch.set_num_threads(count)
            print(threads_used())
        print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=threads_used))
    """
    settings = {"OMP_NUM_THREADS": "1", "FEWBITS_NUM_THREADS": ""}
    assert run_python(script, settings).split() == ["1", "3", "1", "2", "1"]


@pytest.fixture
def clock(monkeypatch):
    """The time that `contention` sees, on a machine with 8 threads."""
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(contention, "monotonic", lambda: clock.now)
    monkeypatch.setattr(contention, "thread_count", lambda: 8)
    return clock


def stall(backoff, clock, count, on_team, seconds=0.004, every=0.005):
    for _ in range(count):
        clock.now += every
        backoff.note_stall(seconds, on_team)
    return backoff.limit()


def test_stalls_give_up_the_team_and_then_the_workers_for_a_while(clock):
    backoff = contention.Backoff(on_start=(periods := []).append)
    assert stall(backoff, clock, 6, on_team=True) >= 8
    assert [stall(backoff, clock, 6, on_team=False) for _ in range(4)] == [4, 2, 1, 1]
    for idle in (0.5, 1, 2, 4, 60):
        clock.now += idle
        assert backoff.limit() is None
        stall(backoff, clock, 6, on_team=True)
    assert periods == [0.5, 1, 2, 4, 4, 0.5]


def test_rare_stalls_change_nothing(clock):
    backoff = contention.Backoff(on_start=pytest.fail)
    assert stall(backoff, clock, 1000, True, every=0.05) is None
    assert stall(backoff, clock, 1, True, seconds=5, every=5) is None


two_cpus = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs 2 of Linux's CPUs"
)


@two_cpus
def test_a_team_that_is_kept_off_its_cores_is_left_and_stops_spinning():
    """The team is squeezed onto one CPU, unknown to OpenMP, so every barrier stalls."""
    script = """
        import os, time, torch, fewbits as fb
        from fewbits.backends.cpu.jit import contention, pool
        def states():
            stats = (open(f"/proc/self/task/{task}/stat").read() for task in team)
            return {stat.rpartition(")")[2].split()[0] for stat in stats}
        contention._SHORTEST_PERIOD = 60
        torch.set_num_threads(2), fb.set_num_threads(2)
        others = set(os.listdir("/proc/self/task"))
        x = torch.ones(1 << 18) * 2
        team = set(os.listdir("/proc/self/task")) - others
        for task in (0, *map(int, team)):
            os.sched_setaffinity(task, [min(os.sched_getaffinity(0))])
        teams, launch = [], pool._pool().launch
        pool._pool().launch = lambda *given: teams.append(bool(given[5])) or launch(*given)
        while all(teams) and len(teams) < 500:
            assert (fb.cast(x, "bf16") == 2).all()
        for _ in range(200):
            x * 2, time.sleep(0.05)
            if states() == {"S"}:
                break
        print(teams[0], teams[-1], *states())
    """
    first_two = sorted(os.sched_getaffinity(0))[:2]
    script = f"\n        import os; os.sched_setaffinity(0, {first_two}){script}"
    assert run_python(script, {"OMP_WAIT_POLICY": "active"}) == "True False S"


def test_a_caller_that_a_larger_team_leaves_without_work_reports_no_stall(monkeypatch):
    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    def team_of_three(function, run, *_):
        drain = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)
        with ThreadPoolExecutor(2) as helpers:  # which take both places before the caller comes
            list(helpers.map(drain, [run, run]))
        drain(run)

    stalls, address = [], ctypes.cast(team_of_three, ctypes.c_void_p).value
    monkeypatch.setattr(cores, "_chosen", 2)
    monkeypatch.setattr(openmp, "fork_team", lambda _: address)
    calm = SimpleNamespace(is_active=False, note_stall=lambda *a, **_: stalls.append(a))
    monkeypatch.setattr(pool._pool(), "backoff", calm)
    assert fb.cast(np.ones(1 << 23, np.float32), "e4m3fn").all()
    assert not stalls
