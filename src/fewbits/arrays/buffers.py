"""Foreign arrays as buffers: an address and a description, taken without a copy.

Kernels trust a `Spec` completely. Each one is read from the array that owns the memory, or derived
from such a one by broadcasting and permuting axes.
"""

from __future__ import annotations

import ctypes
import importlib
import math
import mmap
import operator
import sys
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays.gpu_libraries import Site, device_name, is_gpu, site
from fewbits.arrays.libraries import Library, imported, library_of
from fewbits.caching import cached_property
from fewbits.formats.dtypes import BFLOAT16, FLOAT32, UINT8, DType, in_numpy, numpy_dtype, resolve
from fewbits.formats.layout import Shape

Array: TypeAlias = Any  # a NumPy array, a torch tensor, a CuPy array or a JAX array

_MMAP_THRESHOLD = 32 << 20  # bytes: glibc maps fresh pages for every allocation this large
ALIGNMENT = 16  # bytes, of the widest load on a GPU


@dataclass(frozen=True, eq=False)
class Spec:
    """An array's description, less its address. Specs are cached, so identity is a fast key."""

    dtype: DType
    shape: Shape
    strides: Shape  # in bytes
    library: Library = "numpy"
    device: str = "cpu"
    aligned: bool = True  # on a GPU, whether the address is a multiple of ALIGNMENT

    @cached_property
    def on_gpu(self) -> bool:
        return is_gpu(self.device)

    @property
    def site(self) -> Site:
        assert self.library in ("torch", "cupy")
        return site(self.library, self.device)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def span(self) -> tuple[int, int]:
        """The range of bytes that the elements occupy, relative to the first one."""
        if not self.size:
            return 0, 0
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return low, high + self.dtype.itemsize

    @cached_property
    def native_dtype(self) -> Any:
        """The library's own dtype object, or None if it has none."""
        if self.library == "torch":
            return getattr(imported("torch"), self.dtype.name, None)
        if not in_numpy(self.dtype):
            return None
        dtype = numpy_dtype(self.dtype)
        if self.library == "cupy" and not hasattr(np, self.dtype.name):
            version = int(imported("cupy").__version__.partition(".")[0])
            return dtype if self.dtype == BFLOAT16 and version >= 14 else None
        if self.library == "jax":
            jax = imported("jax")
            if self.dtype.bits == 6 or not hasattr(jax.numpy, self.dtype.name):
                return None
            return dtype if jax.dtypes.canonicalize_dtype(dtype) == dtype else None
        return dtype

    def can_broadcast_to(self, shape: Shape) -> bool:
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        return len(self.shape) <= len(shape) and all(n in (1, wanted) for n, wanted in pairs)

    def broadcast_to(self, shape: Shape) -> Spec:
        """A view with stride 0 along new axes and axes of length 1."""
        kept = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(kept)) + tuple(kept))

    def transposed(self) -> Spec:
        """A view with the last two axes swapped."""
        shape, strides = ((*t[:-2], t[-1], t[-2]) for t in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)


def contiguous(dtype: DType, shape: Shape, library: Library = "numpy", device: str = "cpu") -> Spec:
    strides = tuple(dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return Spec(dtype, shape, strides, library, device)


def checked_shape(operation: str, shape: Any) -> Shape:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"{operation}: shape is {shape!r}, but must be integers.") from None
    if any(length < 0 for length in lengths):
        raise ValueError(f"{operation}: shape is {lengths}, but no length may be negative.")
    return lengths


class Buffer(NamedTuple):
    spec: Spec
    address: int
    owner: Array  # keeps the memory alive

    def numpy(self, spec: Spec | None = None) -> NDArray[Any]:
        """A NumPy view of the memory, as `spec` if given. It is valid only during the call."""
        assert self.spec.device == "cpu"
        spec = spec or self.spec
        if not spec.size:
            return np.empty(spec.shape, numpy_dtype(spec.dtype))
        return np.asarray(_ArrayInterface(self, spec)).view(numpy_dtype(spec.dtype))

    def overlaps(self, other: Buffer) -> bool:
        (low, high), (other_low, other_high) = self.spec.span, other.spec.span
        distance = other.address - self.address
        return max(low, distance + other_low) < min(high, distance + other_high)


class Resident(NamedTuple):
    """A float32 scalar that stays on its GPU, because reading it would make the host wait."""

    address: int
    owner: Array

    def __float__(self) -> float:
        return float(self.owner.item())


Number: TypeAlias = float | Resident


class _ArrayInterface:
    def __init__(self, buffer: Buffer, spec: Spec) -> None:
        self.buffer = buffer
        self.__array_interface__ = {
            "version": 3,
            "data": (buffer.address, False),
            "shape": spec.shape,
            "strides": spec.strides,
            "typestr": np.dtype(f"u{spec.dtype.itemsize}").str,
        }


_pointer_at = ctypes.c_size_t.from_address
_DATA_OFFSET = object.__basicsize__


def _address(array: NDArray[Any]) -> int:
    """PyArray_DATA, which NumPy's ABI fixes as the first field. `.ctypes.data` takes 1.5 us."""
    return _pointer_at(id(array) + _DATA_OFFSET).value


@lru_cache(maxsize=4096)
def _numpy_spec(
    operation: str, dtype: np.dtype[Any], shape: Shape, strides: Shape, library: Library
) -> Spec | None:
    return Spec(resolve(operation, dtype), shape, strides, library) if dtype.isnative else None


@lru_cache(maxsize=4096)
def _torch_spec(
    operation: str, dtype: object, shape: Shape, strides: Shape, device: str, aligned: bool
) -> Spec:
    record = resolve(operation, dtype)
    strides = tuple(s * record.itemsize for s in strides)
    return Spec(record, tuple(shape), strides, "torch", device, aligned)


@lru_cache(maxsize=4096)
def _cupy_spec(
    operation: str, dtype: object, shape: Shape, strides: Shape, index: int, offset: int
) -> Spec:
    spec = Spec(resolve(operation, dtype), shape, strides, "cupy", device_name(index), not offset)
    if any(n % spec.dtype.itemsize for n in (offset, *spec.broadcast_to(shape).strides)):
        raise ValueError(
            f"{operation}: got a CuPy array of {spec.dtype} whose elements are misaligned, which a "
            "GPU cannot read. Copy its bytes first."
        )
    return spec


def device_of(x: Array) -> str:
    library = library_of(x)
    if library == "cupy":
        return device_name(x.device.id)
    return str(x.device) if library == "torch" and not x.is_cpu else "cpu"


def as_buffer(operation: str, x: Array) -> Buffer:
    """An input's spec and address. Only lists, scalars and byte-swapped arrays are copied."""
    library: Library = "numpy"
    if type(x) is not np.ndarray:
        library = library_of(x)
        if library == "torch":
            return _torch_buffer(operation, x)
        if library == "cupy":
            where = x.device.id, x.data.ptr % ALIGNMENT
            return Buffer(_cupy_spec(operation, x.dtype, x.shape, x.strides, *where), x.data.ptr, x)
        x = _from_jax(operation, x) if library == "jax" else _from_python(operation, x)
    spec = _numpy_spec(operation, x.dtype, x.shape, x.strides, library)
    if spec is None:
        return as_buffer(operation, x.astype(x.dtype.newbyteorder("=")))
    return Buffer(spec, _address(x), x)


def as_numpy(operation: str, x: Array) -> NDArray[Any]:
    """A NumPy view that may outlive the call, since it pins a tensor's storage in place."""
    buffer = as_buffer(operation, x)
    if buffer.spec.device != "cpu":
        raise ValueError(f"{operation}: an array is on {buffer.spec.device}. Move it to the CPU.")
    array: NDArray[Any] = buffer.owner
    if buffer.spec.library == "torch":
        array = as_integers(array).numpy().view(numpy_dtype(buffer.spec.dtype))
    return array


def as_integers(x: Array) -> Array:
    """A torch or CuPy array viewed as integers, which its library can copy, fill and index."""
    name = f"int{8 * x.itemsize}"
    if library_of(x) == "torch":
        return x.detach().view(getattr(imported("torch"), name))
    return x.view(name)


def _from_python(operation: str, x: object) -> NDArray[Any]:
    if imported("numpy.ma") and isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{operation}: a masked array would lose its mask. Pass x.filled(...).")
    if not isinstance(x, np.ndarray | np.generic | int | float | list | tuple):
        advice = " Call from_layout first." if type(x).__name__ == "Blocked" else ""
        raise TypeError(
            f"{operation}: got {type(x).__name__}, but needs a NumPy, torch, CuPy or JAX "
            f"array, a number, or a list of numbers.{advice}"
        )
    if not isinstance(x, list | tuple | int):
        return np.asarray(x)
    try:
        array = np.asarray(x)
    except ValueError:
        raise ValueError(f"{operation}: got a ragged list, but needs rows of one length.") from None
    # NumPy rounds a list's large integers to float64, which would be one rounding too many.
    if array.dtype == object or (array.dtype == float and (abs(array) >= 2**53).any()):
        for item, number in zip(np.array(x, object).flat, array.ravel().tolist(), strict=True):
            if isinstance(item, int) and (item != number or not -(2**63) <= item < 2**64):
                raise ValueError(
                    f"{operation}: got the integer {item}, but no NumPy dtype holds all of the "
                    "input exactly. Convert it with float()."
                )
    return array


def _from_jax(operation: str, x: Array) -> NDArray[Any]:
    if isinstance(x, imported("jax").core.Tracer):
        raise TypeError(
            f"{operation}: got a JAX tracer, but needs a concrete array. "
            "Call it outside jit, grad and vmap."
        )
    if any(device.platform != "cpu" for device in x.devices()):
        raise ValueError(
            f"{operation}: got a JAX array on {x.devices()}, but needs one on the CPU. "
            "Move it with jax.device_put."
        )
    return np.asarray(x)


def _torch_buffer(operation: str, x: Array) -> Buffer:
    torch = imported("torch")
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{operation}: got a tensor that requires a gradient, which this call does not "
            "compute. To train through it, leave out out=, or use round_to or fake_quantize. "
            "For inference or an optimizer's step, call it under torch.no_grad()."
        )
    if torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
        raise ValueError(
            f"{operation}: got a dual tensor, which requires a gradient in forward mode, but "
            "fewbits computes none. Use torch's own operation."
        )
    if torch.jit.is_tracing():
        raise TypeError(
            f"{operation}: torch.jit.trace cannot record it. Call it outside the trace."
        )
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{operation}: got a sparse or nested tensor, but needs a dense one.")
    if x.is_neg():
        x = x.resolve_neg()
    device = "cpu" if x.is_cpu else str(x.device)
    try:  # unlike NumPy, torch lets a tensor outlive or outgrow its storage
        room = x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize
        address = x.data_ptr()
    except RuntimeError:
        room = address = 0
    aligned = device == "cpu" or not address % ALIGNMENT
    spec = _torch_spec(operation, x.dtype, x.shape, x.stride(), device, aligned)
    if not (spec.size and (device == "cpu" or spec.on_gpu)):
        return Buffer(spec, 0, x)
    if not address or room < spec.span[1]:
        raise ValueError(
            f"{operation}: got a {type(x).__name__} of shape {spec.shape} whose memory is freed, "
            "traced or held elsewhere. Pass an ordinary tensor."
        )
    return Buffer(spec, address, x)


def require_storable(operation: str, spec: Spec) -> Spec:
    if spec.native_dtype is None:
        advice = (
            "Enable jax_enable_x64, or ask for a narrower type."
            if spec.library == "jax" and spec.dtype.bits == 64
            else "Use round_to for its values in a wider dtype or, if it has 8 bits or fewer, "
            "quantize(x, Scheme(format, None), scale=1) for its codes."
        )
        raise TypeError(f"{operation}: {spec.library} has no dtype for {spec.dtype}. {advice}")
    return spec


def storable(spec: Spec) -> Spec:
    """`spec`, with uint8 in place of an 8-bit dtype that its library lacks."""
    return replace(spec, dtype=UINT8) if spec.native_dtype is None else spec


def allocate(spec: Spec) -> Buffer:
    """Uninitialized memory for a contiguous `spec`. Once it is filled, `publish` it."""
    if spec.library == "numpy":
        array = np.empty(spec.shape, spec.native_dtype)
        return Buffer(spec, _address(array), array)
    if spec.library == "jax":  # which adopts memory only if it is aligned
        return allocate_aligned(spec)
    if spec.on_gpu:
        array = spec.site.empty(spec.shape, spec.native_dtype)
        return Buffer(spec, spec.site.address(array), array)
    try:
        device = _torch_device(spec.device)
        tensor = imported("torch").empty(spec.shape, dtype=spec.native_dtype, device=device)
    except RuntimeError as error:
        raise MemoryError(f"Unable to allocate {spec.shape} of {spec.dtype}.") from error
    if spec.span[1] >= _MMAP_THRESHOLD and sys.platform == "linux":
        _advise_huge_pages(tensor.data_ptr(), spec.span[1])
    return Buffer(spec, tensor.data_ptr(), tensor)


@cache
def _torch_device(name: str) -> Any:
    """A cached `torch.device`, since torch would otherwise parse the name for every tensor."""
    return imported("torch").device(name)


def clear(buffer: Buffer) -> None:
    """Fill a contiguous array with zero bits, which are not the number 0 in every format."""
    spec = buffer.spec
    if spec.on_gpu:
        spec.site.assign(as_integers(buffer.owner), 0)
    elif spec.size and spec.device == "cpu":
        ctypes.memset(buffer.address, 0, spec.span[1])


def allocate_aligned(spec: Spec) -> Buffer:
    """A NumPy array that starts on a cache line."""
    size = spec.span[1]
    raw = np.empty(size + 64, np.uint8)
    start = -_address(raw) % 64
    array = raw[start : start + size].view(numpy_dtype(spec.dtype)).reshape(spec.shape)
    return Buffer(spec, _address(array), array)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _advise_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages, as NumPy does: faulting in small ones takes longer than any cast."""
    skip = -address % mmap.PAGESIZE
    start, length = ctypes.c_void_p(address + skip), ctypes.c_size_t(size - skip)
    _libc().madvise(start, length, getattr(mmap, "MADV_HUGEPAGE", 0))


def publish(buffer: Buffer) -> Array:
    """A finished result as its library's array."""
    return wrap(buffer.owner, "jax") if buffer.spec.library == "jax" else buffer.owner


def wrap(array: NDArray[Any], library: Library) -> Array:
    """A NumPy array as another library's, which must have its dtype and allow its strides."""
    if library == "numpy":
        return array
    module = importlib.import_module(library)
    if library == "jax":
        return module.device_put(array, module.devices("cpu")[0], may_alias=True)
    dtype = getattr(module, array.dtype.name)
    return module.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def resident(operation: str, name: str, number: Buffer, like: Spec) -> Resident:
    """Check and wrap a scalar argument on a GPU. `like` describes the call's other arrays."""
    common_device(operation, like, number.spec)
    if number.spec.dtype != FLOAT32:
        raise TypeError(
            f"{operation}: {name} is {number.spec.dtype}, but on a GPU it must be float32."
        )
    return Resident(number.address, number.owner)


def common_device(operation: str, *specs: Spec | None) -> str:
    devices = list(dict.fromkeys(spec.device for spec in specs if spec))
    if len(devices) > 1:
        raise ValueError(
            f"{operation}: its arrays are on different devices ({' and '.join(devices)}). "
            "Move them to one; a Quantized has .to(device), and a Packed stays where it was packed."
        )
    if is_gpu(devices[0]) and len({spec.library for spec in specs if spec}) > 1:
        raise TypeError(
            f"{operation}: got both torch and CuPy arrays, whose streams are not ordered with each "
            "other. Use one library; to_torch shares a CuPy array's memory."
        )
    return devices[0]
