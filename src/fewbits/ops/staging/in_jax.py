"""A call as a callback from JAX, with a gradient of its own. `vmap` makes one for each example."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fewbits.arrays.buffers import as_buffer, require_storable
from fewbits.arrays.libraries import imported
from fewbits.arrays.quantized import Quantized, taken_apart
from fewbits.ops.staging import Entry
from fewbits.ops.staging.calls import Call, Form, lacks_seed
from fewbits.plan import dispatch

jax = imported("jax")


def _on_host(x: Any) -> Any:
    """A NumPy array of its own. A global factor is float32."""
    return np.asarray(x, np.float32 if isinstance(x, float) else None).view()


def _placeholder(x: Any) -> Any:
    return np.broadcast_to(np.ones((), x.dtype), x.shape)


def _callback(function: Any, results: Sequence[Any], *arguments: Any) -> Any:
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    return jax.pure_callback(function, shapes, *arguments, vmap_method="sequential")


def _form_of(x: Any) -> tuple[list[Any], Form]:
    if isinstance(x, Quantized) and isinstance(x.data, jax.core.Tracer):
        parts, outline = taken_apart(x)
        return list(map(jax.numpy.asarray, parts)), Form("quantized", x.scheme, outline)
    if not isinstance(x, jax.Array):  # the callbacks come later, when an array may have changed
        return [], Form("constant", x.copy() if isinstance(x, np.ndarray) else x)
    return [x], Form("number" if x.weak_type and not x.ndim else "array")


def call(entry: Entry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(like := kwargs.get("like"), jax.Array):
        kwargs = kwargs | {"like": jax.lax.stop_gradient(like)}
    parts, forms = zip(*map(_form_of, (*args, *kwargs.values())), strict=True)
    if not any(getattr(x, "shape", None) for x in (*args, *kwargs.values())):  # no array has a say
        forms = tuple(Form("array") if form.kind == "number" else form for form in forms)
    staged = Call(entry, (*(None for _ in args), *kwargs), forms)
    name = staged.name
    if kwargs.get("out") is not None:
        raise TypeError(f"{name}: out= cannot be used under a JAX transformation. Leave it out.")
    if lacks_seed(kwargs):
        raise ValueError(f"{name}: JAX takes a call to be pure, so random bits need a seed=.")
    leaves = [leaf for part in parts for leaf in part]
    with dispatch.rehearsing():
        outlines, form = staged.results(list(map(_placeholder, leaves)), _on_host)
    for x in outlines if form.kind != "quantized" else ():
        require_storable(name, replace(as_buffer(name, x).spec, library="jax"))
    if form.kind == "quantized":  # as the eager call does, for codes that JAX has no type for
        outlines = [x if _is_held(x) else x.view(np.uint8) for x in outlines]

    def run(*given: Any) -> list[Any]:
        found = staged.results(list(map(_on_host, given)), _on_host)[0]
        return [x.view(like.dtype) for x, like in zip(found, outlines, strict=True)]

    @jax.custom_vjp  # type: ignore[untyped-decorator]
    def results(*leaves: Any) -> Any:
        return _callback(run, outlines, *leaves)

    def forward(*primals: Any) -> Any:
        values = [jax.numpy.asarray(x.value) for x in primals]
        marks = [
            () if x.perturbed and _is_float(value) else None
            for x, value in zip(primals, values, strict=True)
        ]
        return results(*values), (values, marks)

    def backward(kept: Any, upstreams: Any) -> Any:
        values, needed = kept[0], [mark is not None for mark in kept[1]]
        wanted = [x for x, need in zip(values, needed, strict=True) if need]
        flowing = [
            None
            if isinstance(g, jax.custom_derivatives.SymbolicZero) or g.dtype == jax.float0
            else g
            for g in upstreams
        ]

        def differentiate(given: Any, upstreams: Any, convert: Any = _on_host) -> Any:
            arrays = [g if g is None else convert(g) for g in upstreams]
            return staged.gradients(list(map(convert, given)), needed, arrays)

        with dispatch.rehearsing():  # so that a call which has no gradient says so now
            differentiate(values, flowing, _placeholder)
        found = iter(_callback(differentiate, wanted, values, flowing))
        return tuple(next(found) if need else None for need in needed)

    if not any(map(_is_float, outlines)):
        leaves = jax.lax.stop_gradient(leaves)
    results.defvjp(forward, backward, symbolic_zeros=True)
    return form.made_of(iter(results(*leaves)))


def _is_float(x: Any) -> bool:
    return bool(jax.numpy.issubdtype(x.dtype, jax.numpy.floating))


def _is_held(x: Any) -> bool:
    return replace(as_buffer("quantize", x).spec, library="jax").native_dtype is not None
