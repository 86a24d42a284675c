"""Quantized layers. Each stays an instance of its own class, with one of these mixed in."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fewbits.errors import require_version
from fewbits.ops.pack import Packed
from fewbits.quantized import Quantized, moved
from fewbits.schemes import has_global_scale
from fewbits.torch.weight import (
    PackedWeight,
    autocast,
    changed,
    combine,
    look_up,
    pieces,
    portable,
    project,
    repack,
    requantized,
)

_VERSION_KEY, _VERSION = "fewbits_version", 1
_SCHEMES_KEY = "fewbits_schemes"
_PARTS = {
    "codes": "data",
    "scales": "scale",
    "global_scale": "global_scale",
    "global_divisor": "global_divisor",
}
_SAME_SCHEMES = "Quantize the model with the same scheme and tied_scheme."
# A compiled graph reaches a layer through a number, which is an input of the graph.
_layers = weakref.WeakValueDictionary[int, Any]()
_numbers = itertools.count()


def is_conv1d(module: nn.Module) -> bool:
    """transformers' linear layer whose weight is (inputs, outputs)."""
    kind = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return kind is not None and isinstance(module, kind)


@torch.library.custom_op("fewbits::linear", mutates_args=())
def _linear(x: Tensor, layer: Tensor, bias: Tensor | None, outputs: int, backward: bool) -> Tensor:
    (matrix,) = _layers[int(layer)].weight._matrices
    return (
        combine(x.detach(), matrix)
        if backward
        else project(x.detach(), matrix, bias if bias is None else bias.detach())
    )


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.inputs, ctx.is_backward = inputs[0].shape[-1], inputs[4]


def _linear_gradient(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    of_x = _linear(upstream, *context.saved_tensors, None, context.inputs, not context.is_backward)
    of_bias = (
        upstream.reshape(-1, upstream.shape[-1]).sum(0) if context.needs_input_grad[2] else None
    )
    return of_x, None, of_bias, None, None


@torch.library.custom_op("fewbits::embedding", mutates_args=())
def _embedding(indices: Tensor, layer: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return look_up(indices, pieces(_layers[int(layer)].weight)[0], dtype).clone()


_linear.register_fake(lambda x, _, __, outputs, ___: x.new_empty((*x.shape[:-1], outputs)))
_linear.register_autograd(_linear_gradient, setup_context=_keep)
_embedding.register_fake(lambda x, _, width, dtype: x.new_empty((*x.shape, width), dtype=dtype))


class _Whole(dict[str, Any]):
    """A state dict that takes packed weights whole."""


class PackedLayer(nn.Module):
    """Its packed weights are attributes, but not parameters, which torch would convert and copy."""

    _original: type[nn.Module]

    def _packed(self) -> dict[str, PackedWeight]:
        return {name: x for name, x in vars(self).items() if isinstance(x, PackedWeight)}

    def _hold(self, name: str, weight: PackedWeight) -> None:
        number = next(_numbers)
        with torch.inference_mode(False):
            own = {"_number": torch.tensor(number, device="cpu"), "_dtype": weight.dtype}
        vars(self).update({name: weight}, **own)
        self._parameters.pop(name, None)
        _layers[number] = self

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, PackedWeight):  # as when transformers ties the weights again
            self._hold(name, value)
            return
        super().__setattr__(name, value)
        if isinstance(self, PackedLayer) and not self._packed():
            self.__class__ = self._original  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _revived, (self._original, _VERSION), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name, weight in self._packed().items():
            self._hold(name, weight)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """Asked of this very layer, it makes the layer dense, since only so can it be trained."""
        for name, weight in self._packed().items() if requires_grad else ():
            setattr(self, name, nn.Parameter(weight.dequantize().contiguous()))
        return nn.Module.requires_grad_(self, requires_grad)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), *self._schemes())))

    def _schemes(self) -> list[str]:
        """State dicts hold these names, so a scheme must keep the one it has."""
        return sorted({str(p.scheme) for weight in self._packed().values() for p in pieces(weight)})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for name, weight in self._packed().items():
            probe = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
            if probe.device != changed(weight).device:  # unless a tied layer has moved it
                repack(weight, probe.device)
            self._hold(name, changed(weight, dtype=probe.dtype))
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, weight in self._packed().items():
            is_whole = isinstance(destination, _Whole)
            destination.update(
                {prefix + name: weight} if is_whole else _entries(prefix + name, weight)
            )
        if hasattr(destination, "_metadata"):
            notes = {_VERSION_KEY: _VERSION, _SCHEMES_KEY: self._schemes()}
            destination._metadata.setdefault(prefix[:-1], {}).update(notes)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        rest = dict(state)
        for name, weight in self._packed().items():
            try:
                require_version("it", metadata.get(_VERSION_KEY, _VERSION), _VERSION)
                theirs = metadata.get(_SCHEMES_KEY, self._schemes())
                if theirs != self._schemes() and prefix + name not in rest:
                    raise ValueError(f"it is in {', '.join(theirs)}. {_SAME_SCHEMES}")
                loaded = _loaded(weight, prefix + name, rest)
                repack(loaded, weight.device)
            except KeyError as error:
                missing.append(error.args[0])
            except (TypeError, ValueError) as error:
                errors.append(f"{prefix}{name} does not fit {weight}: {error}")
            else:
                weight._matrices[:] = loaded._matrices
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)

    def _project(self, x: Tensor, outputs: int) -> Tensor:
        layer: Any = self
        if torch.compiler.is_compiling():
            result: Tensor = _linear(autocast(x), layer._number, layer.bias, outputs, False)
            return result
        return project(autocast(x), layer.weight._matrices[0], layer.bias)


def _keys(name: str, weight: PackedWeight) -> list[str]:
    count = len(pieces(weight))
    return [name] if count == 1 else [f"{name}.{i}" for i in range(count)]


def _entries(name: str, weight: PackedWeight) -> Iterator[tuple[str, Tensor]]:
    for key, piece in zip(_keys(name, weight), pieces(weight), strict=True):
        q = moved(portable(piece), "torch", "cpu") if weight.is_cpu else portable(piece)
        for part, attribute in _PARTS.items():
            if (x := getattr(q, attribute)) is not None:
                yield f"{key}.{part}", torch.as_tensor(x)


def _loaded(like: PackedWeight, name: str, state: dict[str, Any]) -> PackedWeight:
    """Take a weight's entries out of `state`. A dense one is quantized."""
    if (dense := state.pop(name, None)) is not None:
        if dense.shape != like.shape:
            raise ValueError(f"it has the shape {tuple(dense.shape)}.")
        return requantized(like, dense)
    keys = iter(_keys(name, like))

    def read(old: Any) -> Quantized:
        key = next(keys)
        codes, scales = state.pop(f"{key}.codes"), state.pop(f"{key}.scales")
        element = old.scheme.element  # bytes would pass for the codes of any format
        if element.bits == 8 and codes.dtype != getattr(torch, element.name, torch.uint8):
            raise TypeError(f"its codes are {codes.dtype}, not {element}. {_SAME_SCHEMES}")
        factors = {
            part: state.pop(f"{key}.{part}", None) for part in ("global_scale", "global_divisor")
        }
        if has_global_scale(old.scheme) and all(x is None for x in factors.values()):
            before = old[:0] if isinstance(old, Packed) else old
            if (before.global_scale, before.global_divisor) != (None, None):
                raise KeyError(f"{key}.global_scale")
        return Quantized(codes, scales, old.scheme, old.shape, **factors)

    return changed(like, [tuple(map(read, matrix)) for matrix in like._matrices])


class _Linear(PackedLayer, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return self._project(input, self.out_features)


class _Conv1D(PackedLayer):
    nf: int

    def forward(self, x: Tensor) -> Tensor:
        return self._project(x, self.nf)


class _Embedding(PackedLayer, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        layer: Any = self
        if torch.compiler.is_compiling():
            result: Tensor = _embedding(input, layer._number, self.embedding_dim, layer._dtype)
            return result
        return look_up(input, layer.weight._matrices[0][0], layer._dtype)


@cache
def _packed_class(original: Any) -> type[PackedLayer]:
    """A subclass's own `forward` stays, and reaches ours if it calls its parent's."""
    bases: tuple[type, ...] = (PackedLayer, original)
    if is_conv1d(object.__new__(original)):
        bases = (_Conv1D, original)
    for theirs, ours in ((nn.Linear, _Linear), (nn.Embedding, _Embedding)):
        if issubclass(original, theirs):
            bases = (ours,) if original is theirs else (original, ours)
    return type(f"Packed{original.__name__}", bases, {"_original": original})


def _revived(original: Any, version: int) -> PackedLayer:
    """Pickles call this by name."""
    require_version("a pickled layer", version, _VERSION)
    return object.__new__(_packed_class(original))


def install(module: Any, name: str, weight: PackedWeight) -> None:
    """Put a weight that is already packed in place of a parameter."""
    if not isinstance(module, PackedLayer):
        module.__class__ = _packed_class(module.__class__)
    module._hold(name, weight)


def dense_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The state dict that the dense model would have, with each `PackedWeight` as it is."""
    state: dict[str, Tensor] = model.state_dict(destination=_Whole(), keep_vars=True)
    return state


def packed_weights(module: nn.Module) -> dict[str, PackedWeight]:
    return module._packed() if isinstance(module, PackedLayer) else {}
