"""ggml's quantizers and matrix products, through its C interface."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

import fewbits as fb
from benchmarks import llama_cpp


class _Parameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


# ggml configures AMX's tiles once for each thread, and torch and fewbits release them.
_OWN_THREAD = ThreadPoolExecutor(1)
_P = c_void_p
_SIGNATURES = {  # each function's result, and then its arguments
    "init": (_P, _Parameters),
    "new_tensor_2d": (_P, _P, c_int, c_int64, c_int64),
    "mul_mat": (_P, _P, _P, _P),
    "new_graph": (_P, _P),
    "build_forward_expand": (None, _P, _P),
    "quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "backend_cpu_init": (_P,),
    "backend_cpu_reg": (_P,),
    "backend_cpu_buffer_type": (_P,),
    "backend_cpu_set_n_threads": (None, _P, c_int),
    "backend_get_device": (_P, _P),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_buft_name": (c_char_p, _P),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_get_base": (_P, _P),
    "backend_buffer_free": (None, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _P, _P),
}


@cache
def _library():
    library = ctypes.CDLL(next(llama_cpp.built("ggml").glob("libggml-cpu.*")))
    functions = {name: getattr(library, f"ggml_{name}") for name in _SIGNATURES}
    for name, (result, *arguments) in _SIGNATURES.items():
        functions[name].restype, functions[name].argtypes = result, arguments
    return SimpleNamespace(**functions)


def quantize(x, scheme):
    """The blocks of a float32 matrix, made on all threads as llama-quantize makes them."""
    kind, (rows, columns) = GGMLQuantizationType[scheme.upper()], x.shape
    values, size = GGML_QUANT_SIZES[kind]
    blocks, step = np.empty((rows, columns // values * size), np.uint8), 256

    def part(first):
        extent = first * columns, min(step, rows - first), columns
        _library().quantize_chunk(kind, x.ctypes.data, blocks.ctypes.data, *extent, None)

    _library()
    with ThreadPoolExecutor(fb.get_num_threads()) as pool:
        list(pool.map(part, range(0, rows, step)))
    return blocks


class _Product:
    """`x @ weight.T`, with the weight in one of ggml's kinds of buffer."""

    def __init__(self, backend, buffer_type, x, blocks, kind):
        g, self.backend, self.shape = _library(), backend, (len(x), len(blocks))
        self.uses_tiles = g.backend_buft_name(buffer_type) == b"AMX" and len(x) > 1
        own, others = (g.init(_Parameters(1 << 20, None, True)) for _ in range(2))
        weight = g.new_tensor_2d(own, kind, x.shape[1], len(blocks))
        rows = g.new_tensor_2d(others, GGMLQuantizationType.F32, x.shape[1], len(x))
        self.out, self.graph = g.mul_mat(others, weight, rows), g.new_graph(others)
        g.build_forward_expand(self.graph, self.out)
        places = (own, buffer_type), (others, g.backend_cpu_buffer_type())
        self.buffers = [g.backend_alloc_ctx_tensors_from_buft(*place) for place in places]
        self.is_supported = g.backend_dev_supports_op(g.backend_get_device(backend), self.out)
        if self.is_supported:
            if hasattr(mmap, "MADV_HUGEPAGE"):  # which NumPy gives our weights
                start = g.backend_buffer_get_base(self.buffers[0]) & -mmap.PAGESIZE
                ctypes.CDLL(None).madvise(_P(start), c_size_t(blocks.nbytes), mmap.MADV_HUGEPAGE)
            g.backend_tensor_set(weight, blocks.ctypes.data, 0, blocks.nbytes)
            g.backend_tensor_set(rows, x.ctypes.data, 0, x.nbytes)

    def __call__(self):
        compute = partial(_library().backend_graph_compute, self.backend, self.graph)
        assert (_OWN_THREAD.submit(compute).result() if self.uses_tiles else compute()) == 0

    def result(self):
        self()
        out = np.empty(self.shape, np.float32)
        _library().backend_tensor_get(self.out, out.ctypes.data, 0, out.nbytes)
        return out

    def __del__(self):
        for buffer in self.buffers:
            _library().backend_buffer_free(buffer)


def products(x, blocks, scheme):
    """The product with each kind of buffer that takes it: the plain one, and any that repacks."""
    g, kind = _library(), GGMLQuantizationType[scheme.upper()]
    backend = g.backend_cpu_init()
    g.backend_cpu_set_n_threads(backend, fb.get_num_threads())
    address = g.backend_reg_get_proc_address(
        g.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
    )
    extra = ctypes.CFUNCTYPE(ctypes.POINTER(_P), _P)(address)(g.backend_get_device(backend))
    types = [g.backend_cpu_buffer_type()]
    while extra[len(types) - 1]:
        types.append(extra[len(types) - 1])
    ways = {g.backend_buft_name(t).decode(): _Product(backend, t, x, blocks, kind) for t in types}
    return {f"ggml, {name} buffer": way for name, way in ways.items() if way.is_supported}
