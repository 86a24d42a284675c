"""Loading and starting machine code through the CUDA or HIP driver.

Triton's own launcher needs a C compiler, and before 3.9 torch; and it takes the device from a
process-wide setting. Four driver calls need none of that, and serve torch and CuPy alike.
"""

from __future__ import annotations

import ctypes
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

# Takes the number of blocks, the stream, and an array of pointers to the arguments.
StartKernel: TypeAlias = Callable[[int, int, Any], None]

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_SHARED_WITHOUT_ASKING = 48 << 10


class Driver(ABC):
    """One GPU. The calling thread's current device is left as it was."""

    prefix: str
    launcher: str

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self.library, self.index = library, index

    @abstractmethod
    def explain(self, status: int) -> bytes | None: ...

    @abstractmethod
    def enter(self) -> int: ...

    @abstractmethod
    def leave(self, earlier: int) -> None: ...

    def allow_shared(self, function: c_void_p, size: int) -> None:  # noqa: B027  (HIP needs nothing)
        pass

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, self.prefix + name)(*arguments):
            reason = (self.explain(status) or b"unknown error").decode()
            raise RuntimeError(f"{self.prefix}{name} failed on GPU {self.index}: {reason}.")

    def load(self, binary: bytes, name: str, threads: int, shared: int) -> StartKernel:
        module, function, earlier = c_void_p(), c_void_p(), self.enter()
        try:
            self.call("ModuleLoadData", byref(module), binary)
            self.call("ModuleGetFunction", byref(function), module, name.encode())
            self.allow_shared(function, shared)
        finally:
            self.leave(earlier)

        def start(blocks: int, stream: int, arguments: Any) -> None:
            sizes, earlier = (c_uint(blocks), 1, 1, threads, 1, 1, shared), self.enter()
            try:
                self.call(self.launcher, function, *sizes, c_void_p(stream), arguments, None)
            finally:
                self.leave(earlier)

        return start


class Cuda(Driver):
    """Works in the primary context, which torch and CuPy share."""

    prefix, launcher = "cu", "LaunchKernel"

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        super().__init__(library, index)
        device, self.context = c_int(), c_void_p()
        self.call("Init", 0)
        self.call("DeviceGet", byref(device), index)
        self.call("DevicePrimaryCtxRetain", byref(self.context), device)

    def explain(self, status: int) -> bytes | None:
        text = c_char_p()
        self.library.cuGetErrorString(status, byref(text))
        return text.value

    def enter(self) -> int:
        self.call("CtxPushCurrent_v2", self.context)
        return 0

    def leave(self, earlier: int) -> None:
        self.call("CtxPopCurrent_v2", byref(c_void_p()))

    def allow_shared(self, function: c_void_p, size: int) -> None:
        if size > _SHARED_WITHOUT_ASKING:
            self.call("FuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, size)


class Hip(Driver):
    prefix, launcher = "hip", "ModuleLaunchKernel"

    def explain(self, status: int) -> bytes | None:
        self.library.hipGetErrorString.restype = c_char_p
        text: bytes | None = self.library.hipGetErrorString(status)
        return text

    def enter(self) -> int:
        earlier = c_int()
        self.call("GetDevice", byref(earlier))
        if earlier.value != self.index:
            self.call("SetDevice", self.index)
        return earlier.value

    def leave(self, earlier: int) -> None:
        if earlier != self.index:
            self.call("SetDevice", earlier)


def _library_path(runtime: str) -> str:
    if runtime == "cuda":
        return "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    # torch brings a HIP runtime of its own, and its streams mean nothing to any other.
    loaded = re.search(r"/.*/libamdhip64[^/\n]*", Path("/proc/self/maps").read_text())
    return loaded[0] if loaded else "libamdhip64.so"


@cache
def driver(runtime: str, index: int) -> Driver:
    return (Cuda if runtime == "cuda" else Hip)(ctypes.CDLL(_library_path(runtime)), index)
