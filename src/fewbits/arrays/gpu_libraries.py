"""One interface to torch's and CuPy's GPU arrays, for the few calls in which the two differ."""

from __future__ import annotations

import importlib
import re
from abc import ABC, abstractmethod
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays import devices
from fewbits.arrays.devices import Gpu
from fewbits.arrays.libraries import imported
from fewbits.caching import cached_property

GpuLibrary: TypeAlias = Literal["torch", "cupy"]

_PREFIX = "cuda:"  # torch's name, on ROCm too


def is_gpu(device: str) -> bool:
    return device.startswith(_PREFIX)


def device_name(index: int) -> str:
    return f"{_PREFIX}{index}"


class Site(ABC):
    """One GPU, reached through one library. Work goes to that library's current stream on it."""

    def __init__(self, library: GpuLibrary, device: str) -> None:
        self.library = library
        self.module: Any = importlib.import_module(library)
        self.device, self.index = device, int(device.removeprefix(_PREFIX))

    @property
    @abstractmethod
    def gpu(self) -> Gpu: ...

    @abstractmethod
    def stream(self) -> int: ...

    @abstractmethod
    def is_capturing(self) -> bool: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any: ...

    @abstractmethod
    def address(self, x: Any) -> int: ...

    @abstractmethod
    def raw(self, x: Any, start: int, size: int) -> Any:
        """A uint8 view of the memory from `start` bytes after the first element."""

    @abstractmethod
    def assign(self, target: Any, source: Any) -> None:
        """Copy `source`, an array on this GPU, into `target`; or fill `target` with an integer."""

    @abstractmethod
    def upload(self, target: Any, data: NDArray[np.uint8]) -> None: ...

    @abstractmethod
    def download(self, x: Any) -> NDArray[np.uint8]: ...

    @abstractmethod
    def half_product(self, a: Any, b: Any, out: Any) -> None:
        """`out = a @ b.T` by the vendor's library, for contiguous float16 and a float32 `out`."""


class _Torch(Site):
    @cached_property
    def gpu(self) -> Gpu:
        found, version = self.module.cuda.get_device_properties(self.index), self.module.version
        if version.hip:
            return devices.amd(found.gcnArchName, found.name)
        major, minor, *_ = map(int, version.cuda.split("."))
        return devices.nvidia(10 * found.major + found.minor, (major, minor), found.name)

    def stream(self) -> int:
        return int(self.module.cuda.current_stream(self.index).cuda_stream)

    def is_capturing(self) -> bool:
        return bool(self.module.cuda.is_current_stream_capturing())

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self.module.empty(shape, dtype=dtype, device=self.device)

    def address(self, x: Any) -> int:
        return int(x.data_ptr())

    def raw(self, x: Any, start: int, size: int) -> Any:
        assert start == 0, "torch has no negative strides"
        return x.detach().as_strided((size // x.itemsize,), (1,)).view(self.module.uint8)

    def assign(self, target: Any, source: Any) -> None:
        (target.fill_ if isinstance(source, int) else target.copy_)(source)

    def upload(self, target: Any, data: NDArray[np.uint8]) -> None:
        target.copy_(self.module.from_numpy(data if data.flags.writeable else data.copy()))

    def download(self, x: Any) -> NDArray[np.uint8]:
        return np.asarray(x.cpu().numpy())

    def half_product(self, a: Any, b: Any, out: Any) -> None:
        self.module.mm(a, b.T, out_dtype=out.dtype, out=out)


class _Cupy(Site):
    """A GPU through CuPy, which works on its current device: each call switches to this one."""

    def _current(self) -> Any:
        return self.module.cuda.Device(self.index)

    @cached_property
    def gpu(self) -> Gpu:
        runtime = self.module.cuda.runtime
        found = runtime.getDeviceProperties(self.index)
        if runtime.is_hip:
            return devices.amd(found["gcnArchName"].decode(), found["name"].decode())
        toolkit = divmod(runtime.runtimeGetVersion() // 10, 100)
        return devices.nvidia(10 * found["major"] + found["minor"], toolkit, found["name"].decode())

    def stream(self) -> int:
        return int(self.module.cuda.get_current_stream(self.index).ptr)

    def is_capturing(self) -> bool:
        cuda = self.module.cuda  # on ROCm, CuPy can neither capture a stream nor be asked about it
        return not cuda.runtime.is_hip and bool(cuda.get_current_stream(self.index).is_capturing())

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        with self._current():
            return self.module.empty(shape, dtype)

    def address(self, x: Any) -> int:
        return int(x.data.ptr)

    def raw(self, x: Any, start: int, size: int) -> Any:
        return self.module.ndarray((size,), np.uint8, x.data + start)

    def assign(self, target: Any, source: Any) -> None:
        with self._current():
            target[...] = source

    def upload(self, target: Any, data: NDArray[np.uint8]) -> None:
        with self._current():
            target.set(data)
            self.module.cuda.get_current_stream().synchronize()  # `data` is about to be freed

    def download(self, x: Any) -> NDArray[np.uint8]:
        with self._current():
            return np.asarray(x.get())

    def half_product(self, a: Any, b: Any, out: Any) -> None:
        cuda, (m, k), n = self.module.cuda, a.shape, len(b)
        blas, half, single = cuda.cublas, cuda.runtime.CUDA_R_16F, cuda.runtime.CUDA_R_32F
        one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)
        with self._current():  # cuBLAS is column-major, so it computes the transpose
            blas.sgemmEx(
                *(cuda.get_cublas_handle(), blas.CUBLAS_OP_T, blas.CUBLAS_OP_N, n, m, k),
                *(one.ctypes.data, b.data.ptr, half, k, a.data.ptr, half, k),
                *(zero.ctypes.data, out.data.ptr, single, n),
            )


@cache
def site(library: GpuLibrary, device: str) -> Site:
    return {"torch": _Torch, "cupy": _Cupy}[library](library, device)


def present(library: str) -> list[str]:
    """The names of the GPUs that `library` can see. This imports the library."""
    try:
        cuda = importlib.import_module(library).cuda
        if library == "cupy":
            count = cuda.runtime.getDeviceCount()
        else:  # torch's count includes GPUs that its driver is too old for
            count = cuda.device_count() if cuda.is_available() else 0
    except (ImportError, OSError, RuntimeError):  # not installed, or no driver
        return []
    return [device_name(index) for index in range(count)]


def resolve_place(operation: str, device: object) -> tuple[GpuLibrary | None, str]:
    """The library and name of the GPU that `device` means, or (None, "cpu"). It must exist."""
    if (cupy := imported("cupy")) and isinstance(device, cupy.cuda.Device):
        return "cupy", device_name(device.id)
    if (name := str(device)) == "cpu":
        return None, name
    if not re.fullmatch(r"cuda(:\d+)?", name):
        raise ValueError(
            f"{operation}: unknown device {device!r}. Use 'cpu', 'cuda', 'cuda:1', a torch.device "
            "or a cupy.cuda.Device."
        )
    if (found := present("torch")) and name == "cuda":
        name = device_name(imported("torch").cuda.current_device())
    if name not in found:
        raise ValueError(
            f"{operation}: torch sees {', '.join(found) or 'no GPU'}, so there is no {name}. "
            "Check the driver, and that torch is built for CUDA or ROCm."
        )
    return "torch", name
