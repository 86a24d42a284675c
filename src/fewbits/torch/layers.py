"""Quantized layers. Each stays an instance of its own class, with one of these mixed in."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fewbits.arrays.libraries import imported
from fewbits.errors import require_version
from fewbits.torch import operators, state
from fewbits.torch.fusion.active import active
from fewbits.torch.fusion.classes import unfused
from fewbits.torch.products import autocast, look_up, project, routed
from fewbits.torch.weight import PackedWeight, activations_of, changed, overwrite, pieces, repack

_PICKLE_VERSION = 1
_DERIVED = ("_handle", "_number", "_dtype")  # attributes that a compiled graph reads
_VERSION_KEY, _SCHEMES_KEY = "fewbits_version", "fewbits_schemes"  # in a state dict's metadata


def is_conv1d(module: nn.Module) -> bool:
    """Whether a module is transformers' linear layer whose weight is (inputs, outputs)."""
    kind = getattr(imported("transformers.pytorch_utils"), "Conv1D", None)
    return kind is not None and isinstance(module, kind)


class _Whole(dict[str, Any]):
    """A state dict that is given each `PackedWeight` itself, rather than its codes and scales."""


class PackedLayer(nn.Module):
    """A layer with packed weights. They are not parameters, which torch would convert and copy."""

    _original: type[nn.Module]

    def _packed(self) -> dict[str, PackedWeight]:
        return {name: x for name, x in vars(self).items() if isinstance(x, PackedWeight)}

    def _hold(self, name: str, weight: PackedWeight) -> None:
        handle = operators.handle_of(weight._matrices)
        own = {"_handle": handle, "_number": handle.number, "_dtype": weight.dtype}
        vars(self).update({name: weight}, **own)
        self._parameters.pop(name, None)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, PackedWeight):  # as when transformers ties the weights again
            self._hold(name, value)
            return
        super().__setattr__(name, value)
        if isinstance(self, PackedLayer) and not self._packed():
            for own in _DERIVED:
                vars(self).pop(own, None)
            with unfused(self):
                self.__class__ = self._original  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        everything = self.__getstate__()  # type: ignore[no-untyped-call]
        attributes = {key: x for key, x in everything.items() if key not in _DERIVED}
        return _revived, (self._original, _PICKLE_VERSION), attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        for name, weight in self._packed().items():
            self._hold(name, weight)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """Called on this layer itself, make it dense, since a packed weight cannot be trained."""
        if requires_grad:
            for name, weight in self._packed().items():
                setattr(self, name, nn.Parameter(weight.dequantize().contiguous()))
        return nn.Module.requires_grad_(self, requires_grad)

    def extra_repr(self) -> str:
        rounding = "activations=int8" if any(map(activations_of, self._packed().values())) else None
        return ", ".join(filter(None, (super().extra_repr(), *self._schemes(), rounding)))

    def _schemes(self) -> list[str]:
        """The names of the layer's schemes. State dicts record them, so they must never change."""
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
            if isinstance(destination, _Whole):
                destination[prefix + name] = weight
            else:
                destination.update(state.entries(prefix + name, weight))
        if hasattr(destination, "_metadata"):
            notes = {_VERSION_KEY: state.VERSION, _SCHEMES_KEY: self._schemes()}
            destination._metadata.setdefault(prefix[:-1], {}).update(notes)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        rest = dict(state_dict)
        for name, weight in self._packed().items():
            try:
                require_version("it", metadata.get(_VERSION_KEY, 1), state.VERSION)
                loaded = state.take_whole(weight, prefix + name, rest)
                if loaded is None:
                    if (theirs := metadata.get(_SCHEMES_KEY, self._schemes())) != self._schemes():
                        raise ValueError(f"it is in {', '.join(theirs)}. {state.SAME_SCHEMES}")
                    loaded = state.take_codes(weight, prefix + name, rest)
                overwrite(weight, loaded)
            except KeyError as error:
                missing.append(error.args[0])
            except (TypeError, ValueError) as error:
                errors.append(f"{prefix}{name} does not fit {weight}: {error}")
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)

    def _project(self, x: Tensor, outputs: int) -> Tensor:
        layer: Any = self
        if torch.compiler.is_compiling():
            x = autocast(x)
            result: Tensor = operators.linear(x, layer._number, layer.bias, outputs, False)
            return result
        return project(autocast(x), layer.weight._matrices[0], layer.bias)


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
            width = self.embedding_dim
            result: Tensor = operators.embedding(input, layer._number, width, layer._dtype)
            return result
        return look_up(input, layer.weight._matrices[0][0], layer._dtype)


class _Experts(PackedLayer):
    """transformers' common form of experts. Its own loop branches on values, so has no record."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self
        if active.recorder is None or kwargs or layer.has_post_expert_norm:
            return super().forward(*args, **kwargs)
        x, choices, weights = args

        def through(name: str, rows: Tensor) -> Tensor:
            stack = getattr(layer, name)
            result = routed(rows, stack.mT if layer.is_transposed else stack, choices)
            if layer.has_bias:
                return result + nn.functional.embedding(choices, getattr(layer, f"{name}_bias"))
            return result

        up = through("gate_up_proj" if layer.has_gate else "up_proj", x[:, None]).flatten(0, 1)
        hidden = layer._apply_gate(up) if layer.has_gate else layer.act_fn(up)
        down = through("down_proj", hidden.unflatten(0, choices.shape))
        return (down * weights[..., None]).sum(1).to(x.dtype)


@cache
def _packed_class(original: Any) -> type[PackedLayer]:
    """`original` with our mixin. A subclass keeps its `forward`, whose `super()` reaches ours."""
    bases: tuple[type, ...] = (PackedLayer, original)
    if is_conv1d(object.__new__(original)):
        bases = (_Conv1D, original)
    if hasattr(original, "_apply_gate") and hasattr(original.forward, "__wrapped__"):
        bases = (_Experts, original)
    for theirs, ours in ((nn.Linear, _Linear), (nn.Embedding, _Embedding)):
        if issubclass(original, theirs):
            bases = (ours,) if original is theirs else (original, ours)
    return type(f"Packed{original.__name__}", bases, {"_original": original})


def _revived(original: Any, version: int) -> PackedLayer:
    """An empty packed layer, for a pickle to fill. Pickles call this by name."""
    require_version("a pickled layer", version, _PICKLE_VERSION)
    return object.__new__(_packed_class(original))


def install(module: Any, name: str, weight: PackedWeight) -> None:
    """Put a weight that is already packed in place of a parameter."""
    if not isinstance(module, PackedLayer):
        with unfused(module):
            module.__class__ = _packed_class(module.__class__)
    if hasattr(vars(module).get("forward"), "recipe"):  # from `train_in_`
        del vars(module)["forward"]
    module._hold(name, weight)


def dense_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The state dict that the dense model would have, with each `PackedWeight` as it is."""
    whole: dict[str, Tensor] = model.state_dict(destination=_Whole(), keep_vars=True)
    return whole


def packed_weights(module: nn.Module) -> dict[str, PackedWeight]:
    return module._packed() if isinstance(module, PackedLayer) else {}
