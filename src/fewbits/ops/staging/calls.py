"""A call of a public function with its arrays taken out, as a compiler holds it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from types import MethodType
from typing import Any, Literal, NamedTuple, TypeAlias

from fewbits.arrays.buffers import Array
from fewbits.arrays.libraries import library_of
from fewbits.arrays.quantized import Quantized, put_together, taken_apart
from fewbits.ops import gradients
from fewbits.ops.convert.cast import cast
from fewbits.ops.functions import fill, reductions
from fewbits.ops.staging import Entry
from fewbits.plan import dispatch

Kind: TypeAlias = Literal["array", "number", "quantized", "constant", "method", "tuple"]


class Form(NamedTuple):
    """How to make an argument or a result from the *leaves*, the arrays that a compiler sees."""

    kind: Kind
    value: Any = None  # a constant, a Quantized's scheme, or a method's object
    outline: Any = None  # a Quantized's, or a method's function

    def made_of(self, leaves: Iterator[Array]) -> Any:
        if self.kind == "quantized":
            count = 1 + len(self.outline[0]) + sum(self.outline[2])
            return put_together([next(leaves) for _ in range(count)], self.value, self.outline)
        if self.kind == "tuple":
            return tuple(leaves)
        if self.kind == "method":
            return MethodType(self.outline, self.value)
        if self.kind == "constant":
            return self.value
        leaf = next(leaves)
        return leaf.item() if self.kind == "number" and not gradients.wanted(leaf) else leaf


def lacks_seed(options: dict[str, Any]) -> bool:
    """Whether a call would draw random bits of its own."""
    is_random = options.get("dropout") or str(options.get("rounding")).lower() == "stochastic"
    return bool(is_random) and options.get("seed") is None


def _taken_apart(result: Any) -> tuple[list[Any], Form]:
    if isinstance(result, Quantized):
        parts, outline = taken_apart(result)
        return parts, Form("quantized", result.scheme, outline)
    return (list(result), Form("tuple")) if isinstance(result, tuple) else ([result], Form("array"))


def _summed_to(gradient: Array, like: Array) -> Array:
    """As autograd finishes a gradient: summed over the axes that were broadcast, and cast."""
    if library_of(gradient) == "torch":
        gradient = gradient.sum_to_size(like.shape)
    elif gradient.shape != like.shape:
        shape = (1,) * (gradient.ndim - like.ndim) + like.shape
        axes = tuple(i for i, n in enumerate(gradient.shape) if n != shape[i])
        gradient = reductions.sum(gradient, axes, dtype=like.dtype).reshape(like.shape)
    return gradient if gradient.dtype == like.dtype else cast(gradient, like.dtype)


class Call(NamedTuple):
    entry: Entry
    names: tuple[str | None, ...]  # of the arguments, or None for those given by position
    forms: tuple[Form, ...]
    is_trained: bool = False  # whether gradients may follow, for which attention splits no keys

    @property
    def name(self) -> str:
        name: str = self.entry.function.__name__
        return self.forms[0].value.__name__ if name == "__call__" else name

    def _result(self, leaves: Sequence[Array]) -> Any:
        rest = iter(leaves)
        pairs = [
            (name, form.made_of(rest)) for name, form in zip(self.names, self.forms, strict=True)
        ]
        named = {name: x for name, x in pairs if name}
        return self.entry.function(*(x for name, x in pairs if not name), **named)

    def results(
        self, leaves: Sequence[Array], as_array: Callable[[Any], Array]
    ) -> tuple[list[Array], Form]:
        is_kept = self.is_trained and self.entry.keeps_results
        with gradients.taping(gradients.Tape(leaves[:1]) if is_kept else None):
            parts, form = _taken_apart(self._result(leaves))
        return list(map(as_array, parts)), form

    def gradients(
        self, leaves: Sequence[Array], needed: Sequence[bool], upstreams: Sequence[Array | None]
    ) -> list[Array]:
        """Those of the leaves that are `needed`. Each leaf must be an object of its own."""
        tape = gradients.Tape([x for x, need in zip(leaves, needed, strict=True) if need])
        with (
            gradients.taping(tape),
            nullcontext() if self.entry.keeps_results else dispatch.rehearsing(),
        ):
            result = self._result(leaves)
        places = {id(x): i for i, x in enumerate(tape.inputs)}
        if tape.backward is None or any(id(x) not in places for x in tape.wanted):
            raise ValueError(
                f"{self.name}: a gradient is wanted, which this call does not "
                "compute. To train through rounding, use round_to or fake_quantize."
            )
        flags = [any(x is y for y in tape.wanted) for x in tape.inputs]
        upstream = tuple(upstreams) if isinstance(result, tuple) else upstreams[0]
        found = tape.backward(flags, upstream, *tape.kept)
        pairs = ((found[places[id(x)]], x) for x in tape.wanted)
        return [
            fill.zeros(x.shape, x.dtype, like=x) if g is None else _summed_to(g, x)
            for g, x in pairs
        ]
