"""Which of a model's weights to quantize, and why not the others."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fewbits.checkpoints import models
from fewbits.checkpoints.selection import matches
from fewbits.errors import warn
from fewbits.torch.layers import install, is_conv1d, packed_weights
from fewbits.torch.weight import PackedWeight, identity

_EXPERTS = ("gate_up_proj", "up_proj", "down_proj")
# The layers whose weights RWKV rescales in place.
_RESCALED = re.compile(r"blocks\.\d+\.(attention\.output|feed_forward\.value)$")


def _is_llama4_experts(module: nn.Module) -> bool:
    """Whether a module is Llama 4's experts, which use `bmm` and have no `is_transposed`."""
    return any(kind.__name__ == "Llama4TextExperts" for kind in type(module).__mro__)


class Use(NamedTuple):
    """One place where a model holds a weight."""

    path: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}".lstrip(".")

    @property
    def weight(self) -> Tensor:
        weight: Tensor = getattr(self.module, self.attribute)
        return weight

    @property
    def is_flipped(self) -> bool:
        """Whether the weight is (inputs, outputs), the transpose of nn.Linear's."""
        is_llama4 = _is_llama4_experts(self.module)
        return is_conv1d(self.module) or bool(getattr(self.module, "is_transposed", is_llama4))

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1 - self.is_flipped]

    def obstacle(self) -> str | None:
        """Why this place cannot hold a packed weight, or None if it can."""
        module, weight = self.module, self.weight
        is_experts = hasattr(module, "is_transposed") or _is_llama4_experts(module)
        if is_experts and self.attribute in _EXPERTS and weight.ndim == 3:
            return None
        is_layer = isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)
        if not is_layer or (self.attribute, weight.ndim) != ("weight", 2):
            return f"{type(module).__name__} is not a linear layer"
        if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
            return "its parent reads the weight itself"
        if getattr(module, "max_norm", None) or nn.utils.parametrize.is_parametrized(module):
            return "the layer rewrites its weight"
        if _RESCALED.search(self.path):
            return "the model rewrites the weight"
        return None


def uses_of(model: nn.Module) -> list[list[Use]]:
    """The uses of each weight of two axes or more. A tied weight has several."""
    found: dict[int, list[Use]] = {}
    for path, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        for name, weight in (own | packed_weights(module)).items():
            if not nn.parameter.is_lazy(weight) and weight.ndim > 1:
                found.setdefault(identity(weight), []).append(Use(path, module, name))
    return list(found.values())


def packed_uses(model: nn.Module) -> list[tuple[PackedWeight, list[Use]]]:
    """Each packed weight once, with its uses."""
    found = ((uses[0].weight, uses) for uses in uses_of(model))
    return [(weight, uses) for weight, uses in found if isinstance(weight, PackedWeight)]


def install_all(uses: Sequence[Use], weight: PackedWeight) -> None:
    for use in uses:
        install(use.module, use.attribute, weight)


class Choice(NamedTuple):
    filter: Callable[[str, nn.Module], bool] | None
    exclude: Sequence[str]

    @staticmethod
    def of(operation: str, filter: object, exclude: str | Sequence[str]) -> Choice:
        patterns = [exclude] if isinstance(exclude, str) else list(exclude)
        are_patterns = all(isinstance(x, str) for x in patterns)
        if not (filter is None or callable(filter)) or not are_patterns:
            raise TypeError(
                f"{operation}: filter must be a function of a layer's name and the layer, and "
                "exclude must be patterns such as 'lm_head' or '*.mlp'."
            )
        return Choice(filter, patterns)

    def warn_of_typos(self, operation: str, weights: Sequence[Sequence[Use]]) -> None:
        for pattern in self.exclude:
            if not any(matches(use.name, pattern) for uses in weights for use in uses):
                warn(f"{operation}: exclude has {pattern!r}, which matches no weight.", UserWarning)

    def _own_reason(self, use: Use) -> str | None:
        if any(matches(use.name, pattern) for pattern in self.exclude):
            return "excluded"
        if reason := use.obstacle():
            return reason
        if self.filter and not self.filter(use.path, use.module):
            return "left out by the filter"
        return None

    def reason_to_keep(self, uses: Sequence[Use]) -> str | None:
        first, weight = uses[0], uses[0].weight
        if type(weight) not in (nn.Parameter, PackedWeight):
            return f"it is a {type(weight).__name__}"
        if weight.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            return f"it is {weight.dtype}"
        for use in uses:
            if reason := self._own_reason(use):
                return reason if len(uses) == 1 else f"{use.name}: {reason}"
        if not weight.numel() or len({use.is_flipped for use in uses}) > 1:
            return "it is empty" if not weight.numel() else "it is tied to its own transpose"
        if self.filter:
            return None
        if all(isinstance(use.module, nn.Embedding) for use in uses):
            return "it is only looked up"
        if any(x.startswith("lora_") or x == "modules_to_save" for x in first.path.split(".")):
            return "it is an adapter"
        is_router = models.delicate_part(first.name, tuple(weight.shape), None) == "router"
        return "it routes between experts" if is_router else None
