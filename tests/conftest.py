import contextlib
import gc
import os
import tempfile

import hypothesis
import machines
import numpy as np
import pytest
import sweeps

import fewbits as fb
from fewbits.cli import main
from fewbits.ops.control import OPERATIONS

if "FEWBITS_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="fewbits-tests-")
    os.environ["FEWBITS_CACHE_DIR"] = _cache.name
os.environ.pop("FEWBITS_ISA", None)
# Other tests are running on the same cores, so no thread should spin. Workers inherit these.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(os.environ["FEWBITS_CACHE_DIR"], "triton"))

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")
machines.install()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the GPU tests on this machine's GPUs")
    parser.addoption("--amx", action="store_true", help="dispatch as a Xeon with AMX would")


def pytest_configure(config):
    config.pluginmanager.import_plugin("places")
    sweeps.register(config)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported lives until exit, so the garbage collector is spared searching it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report leaks at exit


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """No CPU has the dot instruction without VBMI but Intel's, which never gets that kernel."""
    for item in items:
        if "avx512-bf16" in map(
            str, getattr(getattr(item, "callspec", None), "params", {}).values()
        ):
            item.add_marker("slow")
    sweeps.mark_the_slow(items)


def pytest_report_header():
    modelled = [name for name in machines.EVERY if not machines.is_native(name)]
    return f"tiers that this CPU lacks, and that are modelled: {', '.join(modelled) or 'none'}"


@contextlib.contextmanager
def pretending(device):
    """Dispatch as if `device` were this machine."""
    with pytest.MonkeyPatch.context() as patch:
        for operation in OPERATIONS:
            patch.setattr(operation, "host", lambda: device)
        try:
            for operation in OPERATIONS:
                operation.forget_plans()
            yield
        finally:
            for operation in OPERATIONS:
                operation.forget_plans()


@pytest.fixture(scope="session", autouse=True)
def _default_machine(request):
    """With --amx, a test that names no tier gets the kernels that it would get on such a host."""
    is_asked = request.config.getoption("--amx")
    with pretending(machines.with_amx()) if is_asked else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def running_on(name):
    if name == "reference":
        with fb.use("reference"):
            yield
        return
    if not machines.can_run(name):
        pytest.skip(f"this CPU can neither run nor model {name}")
    with pretending(machines.device(name)), fb.use("cpu"):
        yield


def _backends(*names):
    @pytest.fixture(params=names)
    def fixture(request):
        with running_on(request.param):
            yield request.param

    return fixture


# Casts do not depend on the vendor or on the optional AVX-512 extensions.
backend = _backends("reference", "generic", *(["neon"] if machines.IS_ARM else ["avx2", "avx512"]))
matmul_backend = _backends("reference", *machines.MACHINES)
tier = _backends(*machines.MACHINES)
# Integer dot products depend on neither the vendor nor bfloat16.
dot_tier = _backends(*(name for name in machines.EVERY if "amd" not in name and "bf16" not in name))


@pytest.fixture
def without_gradients():
    import torch

    with torch.no_grad():
        yield


@pytest.fixture
def run(capsys):
    """A command's output, or its one line of error."""

    def run(*arguments, status=0):
        capsys.readouterr()
        result, (out, error) = main(list(map(str, arguments))), capsys.readouterr()
        run.error = error
        assert result == status, error
        assert not status or (not out and error.count("\n") == 1)
        return error if status else out

    return run


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def threads():
    """`fb.set_num_threads`, undone afterwards."""
    before = fb.get_num_threads()
    yield fb.set_num_threads
    fb.set_num_threads(before)
