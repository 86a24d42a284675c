"""Triton's interpreter, in place of the compiler and the driver.

It gets the very bytes that the driver would. Every access must fall inside an allocation, and every
hint that the compiler would be given must be true. The interpreter's own conversions are wrong in
places, so they are replaced with ml_dtypes', as the hardware's are documented.
"""

import contextlib
import ctypes
import dataclasses
import types

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from triton.runtime import interpreter as inner

from fewbits.backends.gpu.compiler import function_of

FLOATS = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}
SCALARS = {"i32": np.int32, "i64": np.int64, "u64": np.uint64, "fp64": np.float64}
Builder = inner.InterpreterBuilder
_dot, _patch_tensor = Builder.create_dot, inner._patch_lang_tensor
# Looking for overflow takes half the time, and none is reported unless debugging is on.
_OPTIONS = dataclasses.replace(
    inner.interpreter_builder.options, sanitize_overflow=False, supported_fp8_dtypes=tuple(FLOATS)
)
_find_dtype, _dtypes = inner._get_np_dtype, {}
_new_block_type, _block_types = tl.block_type.__init__, {}


def _numpy_dtype(kind):
    if (name := kind.scalar.name) not in _dtypes:
        _dtypes[name] = _find_dtype(kind)
    return _dtypes[name]


def _block_type(self, element, shape):
    """Triton builds and checks a type for every operand, which takes a third of its time."""
    key = element.name, *(getattr(size, "value", size) for size in shape)
    if key not in _block_types:
        _new_block_type(self, element, shape)
        _block_types[key] = dict(vars(self))
    vars(self).update(_block_types[key])


def _convert(x, source, target, rounding):
    values = np.ascontiguousarray(x).view(FLOATS[source.name]).astype(np.float32)
    if target.is_fp8():
        top = float(ml_dtypes.finfo(FLOATS[target.name]).max)
        values = values.clip(-top, top)
    return values.astype(FLOATS[target.name]).view(f"u{target.primitive_bitwidth // 8}")


def _widening_dot(self, a, b, *rest):
    return _dot(
        self, *(self.cast_impl(x, tl.float32) if x.dtype.is_bf16() else x for x in (a, b)), *rest
    )


def _fma(self, a, b, c):
    return inner.TensorHandle(
        (a.data.astype(float) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar
    )


def _indexable(tensor, scope):
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _dense(x):
    """Triton 3.6's atomics ignore NumPy's strides."""
    if not isinstance(x, inner.TensorHandle):
        return x
    return inner.TensorHandle(np.ascontiguousarray(x.data), x.dtype)


def _checked(method, at, allocations):
    """`method` takes the addresses at position `at[0]`, and their mask at `at[1]`."""
    starts, stops = np.array([(0, 0), *sorted(allocations)], np.uint64).T

    def checked(self, *arguments, **options):
        addresses, mask = np.broadcast_arrays(*(arguments[i].data for i in at))
        addresses = addresses[mask.astype(bool)]
        size = arguments[at[0]].get_element_ty().primitive_bitwidth // 8
        assert not (addresses % size).any(), "a misaligned access"
        ends = stops[np.searchsorted(starts, addresses, "right") - 1]
        assert (addresses + size <= ends).all(), "an access outside the GPU's allocations"
        return method(self, *map(_dense, arguments), **options)

    return checked


@contextlib.contextmanager
def _interpreting(allocations):
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(inner, "_convert_float", _convert)
        patch.setattr(inner, "_patch_lang_tensor", _indexable)
        patch.setattr(Builder, "create_dot", _widening_dot)
        patch.setattr(Builder, "create_fma", _fma)
        patch.setattr(inner.interpreter_builder, "options", _OPTIONS)
        patch.setattr(inner, "_get_np_dtype", _numpy_dtype)
        patch.setattr(tl.block_type, "__init__", _block_type)
        for name, at in {
            "masked_load": (0, 1),
            "masked_store": (0, 2),
            "atomic_rmw": (1, 3),
        }.items():
            method = getattr(Builder, f"create_{name}")
            patch.setattr(Builder, f"create_{name}", _checked(method, at, allocations))
        patch.setattr(
            triton.JITFunction,
            "__call__",
            lambda self, *args, **kwargs: inner.InterpretedFunction(self.fn).rewrite()(
                *args, **kwargs
            ),
        )
        scope = inner._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        scope.set_attr(tl.dtype, "to_ir", lambda self, _: self)  # 3.6 forgets the fnuz types
        try:
            yield
        finally:
            scope.restore()


def _argument(parameter, address):
    value = np.frombuffer(ctypes.string_at(address, 8), SCALARS.get(parameter.type, np.uint64), 1)
    assert not (parameter.divisible and value % 16), f"{parameter.name} is not a multiple of 16"
    kind = tl.str_to_ty(parameter.type, None)
    return tl.tensor(inner.TensorHandle(value.copy(), kind), kind)


def run(source, programs, pointers, allocations):
    """Run the programs with these numbers."""
    function = function_of(source)
    arguments = [_argument(*pair) for pair in zip(source.parameters, pointers, strict=False)]
    if source.scratch:  # which the interpreter does not use, but the machine code would
        start = ctypes.c_uint64.from_address(pointers[len(arguments)]).value
        assert (start, start + source.scratch * len(programs)) in allocations
    with _interpreting(allocations):
        inner.interpreter_builder.set_grid_dim(len(programs), 1, 1)
        for number in programs:
            inner.interpreter_builder.set_grid_idx(number, 0, 0)
            function(*arguments)
