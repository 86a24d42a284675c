"""GPUs that are not there: torch tensors and CuPy arrays whose memory is really the host's.

The stand-ins refuse what the real ones do, such as reading device memory or mixing devices, and
count each time that a real one would make the host wait.
"""

import contextlib
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from fewbits.arrays import gpu_libraries
from fewbits.backends.gpu import launch
from fewbits.ops import probes, trials
from fewbits.ops.control import OPERATIONS


class Machine:
    """`run(source, programs, pointers, allocations)` takes the place of the compiler and driver."""

    def __init__(self, names, run):
        self.names, self.run = names, run
        self.waits, self.launches, self.current = 0, [], 0
        self.streams = {(library, i): 0 for library in ("torch", "cupy") for i in range(len(names))}
        self.vendor_calls = []
        self.works, self.capturing = True, False
        self.storages = weakref.WeakKeyDictionary()

    def allocate(self, shape, dtype, index):
        with torch._C.DisableTorchFunction():
            tensor = torch.empty(shape, dtype=dtype)
            if tensor.nbytes < 1 << 28:  # more would be touched for nothing
                tensor.untyped_storage().fill_(0xA5)
        self.storages[tensor.untyped_storage()] = index
        return tensor

    def load(self, source, index):
        def start(blocks, stream, pointers):
            self.launches.append((source, index, stream))
            mine = [s for s, where in self.storages.items() if where == index and s.nbytes()]
            self.run(
                source,
                range(blocks),
                pointers,
                [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in mine],
            )

        return start

    def facts(self, index):
        name = self.names[index or 0]
        major, minor = divmod(int(name[3:]), 10) if name.startswith("sm_") else (0, 0)
        return {
            "name": "simulated",
            "major": major,
            "minor": minor,
            "gcnArchName": f"{name}:xnack-",
        }


def _product(*arrays, out):
    """`mm` or `addmm`. Where torch allows it, cuBLAS may round the two halves of K separately."""
    *bias, a, b = (x.float() for x in arrays)
    assert {x.dtype for x in arrays} == {out.dtype}
    name = f"allow_{'fp16' if out.dtype == torch.half else 'bf16'}_reduced_precision_reduction"
    partial = out.dtype if getattr(torch.backends.cuda.matmul, name) else torch.float32
    halves = zip(a.chunk(2, 1), b.chunk(2, 0), strict=True)
    return out.copy_(sum((x @ y).to(partial).float() for x, y in halves) + sum(bias))


def _scaled_mm(a, b, scale_a, scale_b, bias=None, *, out_dtype, use_fast_accum, out=None):
    """With the demands that torch makes on CUDA, and not on the CPU."""
    assert (a.stride(1), b.stride(0), b.shape[0] % 16, b.shape[1] % 16) == (1, 1, 0, 0)
    assert (scale_a.dtype, scale_b.dtype, use_fast_accum) == (torch.float32, torch.float32, False)
    if (scale_a.numel(), scale_b.numel()) != (1, 1):
        assert (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
        assert scale_a.is_contiguous()
        assert scale_b.is_contiguous()
        assert out_dtype == torch.bfloat16
    result = a.float() @ b.float() * scale_a * scale_b + (0 if bias is None else bias)
    return result.to(out_dtype) if out is None else out.copy_(result)


class _Tensors(torch.overrides.TorchFunctionMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def _index(self, x):
        dense = isinstance(x, torch.Tensor) and x.layout is torch.strided
        return self.machine.storages.get(x.untyped_storage()) if dense else None

    def _moved(self, x, index):
        self.machine.waits += 1
        return (
            x.clone() if index is None else self.machine.allocate(x.shape, x.dtype, index).copy_(x)
        )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        if function is torch.empty and str(kwargs.get("device")).startswith("cuda"):
            return self.machine.allocate(*args, kwargs["dtype"], int(str(kwargs["device"])[5:]))
        places = [
            self._index(x) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)
        ]
        index = next((place for place in places if place is not None), None)
        if index is None:
            return function(*args, **kwargs)
        if name in ("device", "is_cpu", "is_cuda"):
            return {"device": torch.device("cuda", index), "is_cpu": False, "is_cuda": True}[name]
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        if name == "cpu":
            return self._moved(args[0], None)
        assert name == "copy_" or set(places) == {index}, f"{name} mixes devices"
        self.machine.waits += name in ("item", "__float__", "__bool__", "tolist") or None in places
        self.machine.waits += any(isinstance(x, np.ndarray) for x in tree_leaves(args))
        if name in ("mm", "addmm", "_scaled_mm", "scaled_dot_product_attention"):
            self.machine.vendor_calls.append(name)
        function = _scaled_mm if name == "_scaled_mm" else function
        if name in ("mm", "addmm") and "out_dtype" not in kwargs:
            return _product(*args, **kwargs)
        if name == "mm":
            assert args[0].dtype == args[1].dtype in (torch.half, torch.bfloat16)
            assert kwargs["out_dtype"] == torch.float32
            return torch.mm(args[0].float(), args[1].float(), out=kwargs["out"])
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and name != "copy_":
            self.machine.storages[result.untyped_storage()] = index
        return result


def _cupy(machine):
    """The part of CuPy's interface that is used, checked against CuPy 14's own signatures."""

    class Device(contextlib.AbstractContextManager):
        def __init__(self, id):
            self.id = id

        def __enter__(self):
            self.earlier, machine.current = machine.current, self.id

        def __exit__(self, *_):
            machine.current = self.earlier

    class Memory:
        def __init__(self, owner, ptr):
            self.owner, self.ptr = owner, ptr

        def __add__(self, offset):
            return Memory(self.owner, self.ptr + offset)

    class ndarray:
        def __init__(self, shape, dtype=float, memptr=None, strides=None):
            assert "float8" not in np.dtype(dtype).name
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            self._owner = (
                memptr.owner if memptr else machine.allocate((size,), torch.uint8, machine.current)
            )
            with torch._C.DisableTorchFunction():
                offset = memptr.ptr - self._owner.data_ptr() if memptr else 0
                self._host = np.ndarray(shape, dtype, self._owner.numpy(), offset, strides)

        def _like(self, host):
            if host.size and not np.may_share_memory(host, self._host):
                with self.device:
                    (copy := ndarray(host.shape, host.dtype))._host[...] = host
                return copy
            view = object.__new__(ndarray)
            view._owner, view._host = self._owner, host
            return view

        def __getattr__(self, name):
            if name in ("view", "reshape", "swapaxes"):
                return lambda *arguments: self._like(getattr(self._host, name)(*arguments))
            if name in ("shape", "strides", "dtype", "ndim", "itemsize", "nbytes", "size"):
                return getattr(self._host, name)
            raise AttributeError(name)

        def __array__(self, *_, **__):
            raise TypeError("Implicit conversion to a NumPy array is not allowed")

        def __len__(self):
            return len(self._host)

        def __getitem__(self, key):
            return self._like(self._host[key])

        def __setitem__(self, key, value):
            assert machine.current == self.device.id
            self._host[key] = value if isinstance(value, int) else value._host

        @property
        def device(self):
            return Device(machine.storages[self._owner.untyped_storage()])

        @property
        def data(self):
            return Memory(self._owner, self._host.ctypes.data)

        def get(self):
            machine.waits += 1
            return self._host.copy()

        def item(self):
            return self.get().item()

        def set(self, array):
            assert (array.shape, array.dtype, machine.current) == (
                self.shape,
                self.dtype,
                self.device.id,
            )
            self._host[...] = array

    def sgemmEx(
        handle, flip_a, flip_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc
    ):
        def matrix(address, kind, rows, columns, pitch):  # column-major
            size = {2: 2, 0: 4}[kind]
            interface = {
                "version": 3,
                "data": (address, False),
                "shape": (rows, columns),
                "typestr": f"<f{size}",
                "strides": (size, pitch * size),
            }
            return np.asarray(types.SimpleNamespace(__array_interface__=interface))

        left = matrix(a, a_type, k, m, lda).T if flip_a else matrix(a, a_type, m, k, lda)
        right = matrix(b, b_type, n, k, ldb).T if flip_b else matrix(b, b_type, k, n, ldb)
        assert (matrix(alpha, 0, 1, 1, 1), matrix(beta, 0, 1, 1, 1)) == (1, 0)
        with np.errstate(all="ignore"):
            matrix(c, c_type, m, n, ldc)[...] = left.astype("f4") @ right.astype("f4")

    def wait():
        machine.waits += 1

    def stream(index=-1):
        handle = machine.streams["cupy", machine.current if index < 0 else index]
        return types.SimpleNamespace(
            ptr=handle, synchronize=wait, is_capturing=lambda: machine.capturing
        )

    runtime = types.SimpleNamespace(
        is_hip=machine.names[0].startswith("gfx"),
        runtimeGetVersion=lambda: 12090,
        getDeviceCount=lambda: len(machine.names),
        getDeviceProperties=lambda i: {
            k: v.encode() if isinstance(v, str) else v for k, v in machine.facts(i).items()
        },
        CUDA_R_16F=2,
        CUDA_R_32F=0,
    )
    cuda = types.SimpleNamespace(
        Device=Device,
        runtime=runtime,
        get_current_stream=stream,
        get_cublas_handle=lambda: 1,
        cublas=types.SimpleNamespace(sgemmEx=sgemmEx, CUBLAS_OP_N=0, CUBLAS_OP_T=1),
    )
    module = types.ModuleType("cupy")
    module.__dict__.update(__version__="14.0.0", ndarray=ndarray, empty=ndarray, cuda=cuda)
    return module


def _forget():
    gpu_libraries.site.cache_clear()
    for operation in OPERATIONS:
        operation.forget_plans()


@contextlib.contextmanager
def machine_with(*names, run, tried=True):
    """One GPU for each name. Without `run`, the real compiler and driver are used.

    With `tried`, every kernel counts as having passed its trial.
    """
    machine = Machine(names, run)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", _cupy(machine))
        patch.setattr(torch.version, "hip", "7.0" if names[0].startswith("gfx") else None)
        patch.setattr(torch.version, "cuda", "12.8")
        patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        for name, function in {
            "device_count": lambda: len(names),
            "is_available": lambda: machine.works,
            "is_current_stream_capturing": lambda: machine.capturing,
            "current_device": lambda: 0,
            "is_bf16_supported": lambda **_: True,
            "get_device_properties": lambda i: types.SimpleNamespace(**machine.facts(i)),
            "current_stream": lambda i: types.SimpleNamespace(
                cuda_stream=machine.streams["torch", i]
            ),
        }.items():
            patch.setattr(torch.cuda, name, function)
        passed = (
            (kind, name, f"cuda:{i}") for kind in probes.PROBES for name, i in machine.streams
        )
        patch.setattr(trials, "VERDICTS", {key: [] for key in passed} if tried else {})
        if run:
            patch.setattr(launch, "load", machine.load)
        _forget()
        try:
            with _Tensors(machine):
                yield machine
        finally:
            _forget()
