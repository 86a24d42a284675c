"""Training with linear layers whose three products all take quantized operands.

    output            y  = x @ w.T        summed over the inputs
    input's gradient  dx = dy @ w         summed over the outputs
    weight's gradient dw = dy.T @ x       summed over the tokens

Hardware scales blocks along the summed axis, so each product quantizes its operands afresh.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fewbits.arrays.quantized import Quantized
from fewbits.checkpoints import models
from fewbits.formats.dtypes import is_integer
from fewbits.formats.schemes import Scheme, resolve_scheme
from fewbits.ops.convert.quantize import quantize
from fewbits.ops.gradients import require_first_order
from fewbits.ops.matmul.products import linear, matmul
from fewbits.torch.layers import is_conv1d
from fewbits.torch.products import autocast
from fewbits.torch.survey import Choice, Use, uses_of


@dataclass(frozen=True)
class Recipe:
    """How `train_in_` rounds the operands of a linear layer's products.

    Args:
        inputs, weights, gradients: a scheme for each, or None to leave it as it is. Its blocks lie
            along the axis that a product sums over.
        stochastic: whether gradients are rounded stochastically, by torch's generator.
        hadamard: a power of two. The operands of the weight's gradient are mixed by a random
            Hadamard transform of that many tokens, which spreads outliers. 1 mixes nothing.

    >>> Recipe("mxfp4", "mxfp4", "mxfp4", stochastic=True).gradients.name
    'mxfp4'
    >>> Recipe.named("fp8").gradients.element.name
    'float8_e5m2'
    """

    inputs: Scheme | str | None
    weights: Scheme | str | None
    gradients: Scheme | str | None
    stochastic: bool = False
    hadamard: int = 1

    def __post_init__(self) -> None:
        for name in ("inputs", "weights", "gradients"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, resolve_scheme("Recipe", given))
        size = self.hadamard
        if not is_integer(size) or size not in (1 << i for i in range(9)):
            raise ValueError(f"Recipe: hadamard is {size!r}, but must be a power of two up to 256.")

    @staticmethod
    def named(name: str) -> Recipe:
        """The recipe called "fp8", "fp8-block", "mxfp8" or "nvfp4", in any letter case."""
        if not isinstance(name, str) or name.lower() not in _RECIPES:
            raise (ValueError if isinstance(name, str) else TypeError)(
                f"unknown recipe {name!r}. Use one of {', '.join(_RECIPES)}, or a Recipe."
            )
        return _RECIPES[name.lower()]


_TILES = Scheme("e4m3fn", (1, 128))
_RECIPES = {
    # Micikevicius et al., "FP8 Formats for Deep Learning", 2022, with each tensor's current scale.
    "fp8": Recipe("fp8-tensor", "fp8-tensor", Scheme("e5m2", None)),
    # "DeepSeek-V3 Technical Report", 2024.
    "fp8-block": Recipe(_TILES, "fp8-block", _TILES),
    # Mishra et al., "Recipes for Pre-training LLMs with MXFP8", 2025. Scales round up.
    "mxfp8": Recipe("mxfp8", "mxfp8", "mxfp8"),
    # NVIDIA, "Pretraining Large Language Models with NVFP4", 2025. With square blocks, a weight
    # has the same values in both passes.
    "nvfp4": Recipe("nvfp4", Scheme("e2m1", (16, 16), "e4m3fn"), "nvfp4", True, 16),
}


def _rounded(
    x: Tensor, scheme: Scheme | str | None, stochastic: bool = False
) -> Quantized | Tensor:
    if scheme is None or not x.numel():
        return x
    return quantize(x, scheme, rounding="stochastic" if stochastic else "nearest")


def _mixed(rows: Tensor, size: int) -> Tensor:
    """Each `size` rows times one orthogonal matrix. Its columns have fixed, random signs."""
    if size == 1:
        return rows
    signs = [
        [(-1) ** ((i & j).bit_count() + (j**3 * 0x9E3779B1 >> 31)) for j in range(size)]
        for i in range(size)
    ]
    groups = nn.functional.pad(rows, (0, 0, 0, -len(rows) % size)).reshape(-1, size, rows.shape[1])
    mixed: Tensor = matmul(rows.new_tensor(signs), groups, scale=size**-0.5, out_dtype="float32")
    return mixed.flatten(0, 1)


class _NarrowProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe
    ) -> Any:
        context.recipe, context.bias_dtype = recipe, None if bias is None else bias.dtype
        context.save_for_backward(x, weight)
        operands = _rounded(x, recipe.inputs), _rounded(weight, recipe.weights)
        return linear(*operands, bias, out_dtype=x.dtype)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Any:
        require_first_order()
        (dy,), (x, weight), recipe = upstream, context.saved_tensors, context.recipe
        dx = dw = db = None
        if context.needs_input_grad[0]:
            left = _rounded(dy, recipe.gradients, recipe.stochastic)
            dx = linear(left, _rounded(weight.T, recipe.weights), out_dtype=x.dtype)
        if context.needs_input_grad[1]:
            left = _rounded(_mixed(dy, recipe.hadamard).T, recipe.gradients, recipe.stochastic)
            right = _rounded(_mixed(x, recipe.hadamard).T, recipe.inputs)
            dw = linear(left, right, out_dtype=weight.dtype)
        if context.needs_input_grad[2]:
            db = dy.sum(0, dtype=torch.float32).to(context.bias_dtype)
        return dx, dw, db, None


class NarrowForward:
    """A layer's `forward`, which is set on the layer itself. Pickles name this class."""

    def __init__(self, layer: nn.Module, recipe: Recipe) -> None:
        self.layer, self.recipe, self.is_flipped = layer, recipe, is_conv1d(layer)

    def __call__(self, input: Tensor) -> Tensor:
        layer: Any = self.layer
        weight = layer.weight.T if self.is_flipped else layer.weight
        rows = autocast(input).reshape(math.prod(input.shape[:-1]), input.shape[-1])
        y: Tensor = _NarrowProduct.apply(rows, weight, layer.bias, self.recipe)  # type: ignore[no-untyped-call]
        return y.view(*input.shape[:-1], y.shape[-1])


def keep_calling(*_: object) -> None:
    """A hook, without which `nn.TransformerEncoderLayer` infers with its own kernel."""


def _hook_encoder_layers(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, nn.TransformerEncoderLayer):
            hooks = block._forward_pre_hooks
            for key in [key for key, hook in hooks.items() if hook is keep_calling]:
                del hooks[key]
            if any(isinstance(x.forward, NarrowForward) for x in block.modules()):
                block.register_forward_pre_hook(keep_calling)


def _is_plain(use: Use) -> bool:
    """Whether a layer does nothing but its product, with a weight that can be trained."""
    layer, own = use.module, vars(use.module).get("forward")
    is_linear = type(layer).forward is nn.Linear.forward or is_conv1d(layer)
    return is_linear and type(use.weight) is nn.Parameter and isinstance(own, NarrowForward | None)


def train_in_(
    model: nn.Module,
    recipe: str | Recipe | None,
    *,
    filter: Callable[[str, nn.Module], bool] | None = None,
    exclude: str | Sequence[str] = (),
) -> list[str]:
    """Make the linear layers compute their output and both gradients from quantized operands.

    The parameters, the state dict and the optimizer stay as they are, and sums are float32. As the
    papers have it, an output head, a router and an adapter are left alone, unless a `filter`
    chooses them. Returns the names of the layers.

    Args:
        recipe: "fp8", "fp8-block", "mxfp8", "nvfp4", or a `Recipe`. None makes them plain again.
        filter, exclude: as for `quantize_`.

    >>> model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 2))
    >>> train_in_(model, "nvfp4", exclude="1")
    ['0']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"train_in_: got {type(model).__name__}, but needs a torch.nn.Module.")
    record = recipe if recipe is None or isinstance(recipe, Recipe) else Recipe.named(recipe)
    choice, weights = Choice.of("train_in_", filter, exclude), uses_of(model)
    choice.warn_of_typos("train_in_", weights)

    def is_chosen(use: Use) -> bool:
        is_head = models.delicate_part(use.name, tuple(use.weight.shape), None) is not None
        return not choice.reason_to_keep([use]) and (record is None or bool(filter) or not is_head)

    layers = {x.path: x.module for uses in weights for x in uses if _is_plain(x) and is_chosen(x)}
    if record and not layers:
        raise ValueError("train_in_: the model has no plain linear layer that is left to choose.")
    for layer in layers.values():
        vars(layer).pop("forward", None)
        if record:
            vars(layer)["forward"] = NarrowForward(layer, record)
    _hook_encoder_layers(model)
    return list(layers)
