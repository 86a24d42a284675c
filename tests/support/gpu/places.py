"""The `gpu` fixture: simulated GPUs that a test names, or with --gpu those that are really here."""

import contextlib
import warnings
from dataclasses import dataclass

import numpy as np
import pytest

import fewbits as fb
from fewbits.arrays import transfers
from fewbits.arrays.buffers import device_of
from fewbits.arrays.gpu_libraries import site
from fewbits.arrays.libraries import library_of
from fewbits.arrays.quantized import grids_in
from fewbits.cli import samples
from fewbits.cli.machine import gpu_sites


@dataclass
class Place:
    library: str
    device: str
    machine: object = None  # the simulation, if it is one

    @property
    def description(self):
        return site(self.library, self.device).gpu

    def put(self, x):
        return samples.place(x, self.library, self.device)

    def get(self, x):
        assert (library_of(x), device_of(x)) == (self.library, self.device)
        return transfers.fetch("test", x)

    @contextlib.contextmanager
    def using(self, kernel):
        """Real hardware may refuse a kernel, but the simulated one was chosen to accept it."""
        try:
            with fb.use(kernel):
                yield
        except fb.NoKernelError as error:
            if self.machine:
                raise
            pytest.skip(str(error))


def on(*names):
    """Names are such as "sm_90", for torch, and "cupy sm_75"."""
    return pytest.mark.on(*names)


def pytest_configure(config):
    config.addinivalue_line("markers", "on(*names): the simulated GPUs for the gpu fixture")
    if config.getoption("--gpu") and not gpu_sites():
        raise pytest.UsageError("--gpu: neither torch nor CuPy sees a GPU.")


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames:
        names = metafunc.definition.get_closest_marker("on").args
        if metafunc.config.getoption("--gpu"):
            names = [f"{found.library} {found.device}" for found in gpu_sites()]
        metafunc.parametrize("gpu", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        items[:] = [item for item in items if "gpu" in item.fixturenames]


@contextlib.contextmanager
def simulating(name):
    import interpreter
    import simulated

    library, _, target = name.rpartition(" ")
    with simulated.machine_with(target, run=interpreter.run) as machine:
        yield Place(library or "torch", "cuda:0", machine)


@pytest.fixture
def gpu(request):
    real = request.config.getoption("--gpu")
    with (
        contextlib.nullcontext(Place(*request.param.split()))
        if real
        else simulating(request.param) as place,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "(?s).*has no (NaN|support in Triton)")
        yield place


def assert_same(got, wanted):
    """The same shape and bits, apart from those of a NaN."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert got.shape == wanted.shape
    with np.errstate(invalid="ignore"):
        got = got.view(wanted.dtype) if got.dtype == np.uint8 else got
        assert got.dtype == wanted.dtype
        nan = np.isnan(got.astype(float)) & np.isnan(wanted.astype(float))
    got, wanted = (x.view(f"u{x.itemsize}")[~nan] for x in (got, wanted))
    np.testing.assert_array_equal(got, wanted)


def assert_same_quantized(place, got, wanted):
    assert (got.shape, got.scheme) == (wanted.shape, wanted.scheme)
    for ours, theirs in zip(
        (got.data, *grids_in(got).values()), (wanted.data, *grids_in(wanted).values()), strict=True
    ):
        assert_same(place.get(ours), theirs)
    for name in ("global_scale", "global_divisor"):
        ours, theirs = getattr(got, name), getattr(wanted, name)
        assert (ours is None and theirs is None) or ours.item() == theirs.item()
