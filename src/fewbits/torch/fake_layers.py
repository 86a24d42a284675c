"""Layers that were trained with `fake_quantize`, and must convert with no change in their outputs.

One is known by what it computes, whether a parametrization or its own `forward` does the rounding.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from fewbits.checkpoints.selection import matches
from fewbits.errors import warn
from fewbits.formats.schemes import Scheme, has_global_scale
from fewbits.ops.convert.fake import fake_quantize
from fewbits.torch.converting import Conversion
from fewbits.torch.survey import Choice


@torch.no_grad()
def _is_rounded_by_parametrization(layer: Any, scheme: Scheme) -> bool:
    if not parametrize.is_parametrized(layer, "weight"):
        return False
    original = getattr(layer.parametrizations["weight"], "original", None)
    return original is not None and torch.equal(layer.weight, fake_quantize(original, scheme))


@torch.no_grad()
def _is_rounded_by_forward(layer: Any, scheme: Scheme) -> bool:
    """Whether a subclass's product is far nearer that of the rounded weight than of the dense."""
    forward, weight = type(layer).forward, layer.weight
    if forward is nn.Linear.forward or type(weight) is not nn.Parameter or weight.is_meta:
        return False
    x = torch.arange(weight.shape[1], device=weight.device) % 3 - 1
    x = x[None].to(weight.dtype)  # which any rounding of the inputs leaves as it is
    rounded, dense = (
        nn.functional.linear(x, w, layer.bias) for w in (fake_quantize(weight, scheme), weight)
    )
    try:
        miss = (forward(layer, x) - rounded).float().norm()
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):  # of another kind
        return False
    return bool(miss < 0.5 * (dense - rounded).float().norm())


@contextmanager
def made_plain(model: nn.Module, scheme: Scheme, choice: Choice) -> Iterator[frozenset[str]]:
    """Remove each parametrization that only rounds to the scheme. A failure puts them back.

    Gives the names of the weights that were trained in it, and so keep their own global scales.
    """
    names, removed = set[str](), list[tuple[Any, list[nn.Module]]]()
    for path, layer in list(model.named_modules()):
        name = f"{path}.weight".lstrip(".")
        if not isinstance(layer, nn.Linear) or any(matches(name, x) for x in choice.exclude):
            continue
        is_trained = _is_rounded_by_parametrization(layer, scheme)
        if is_trained and (not choice.filter or choice.filter(path, layer)):
            removed.append((layer, list(layer.parametrizations["weight"])))  # type: ignore[index]
            parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
            names.add(name)
        elif has_global_scale(scheme) and _is_rounded_by_forward(layer, scheme):
            names.add(name)
    try:
        yield frozenset(names)
    except BaseException:
        for layer, own in removed:
            for parametrization in own if type(layer.weight) is nn.Parameter else ():
                parametrize.register_parametrization(layer, "weight", parametrization)
        raise


def warn_of_ties(conversion: Conversion) -> None:
    """A head's rounded weight and its embedding's dense one cannot be one packed table."""
    for uses in conversion.pending.values():
        trained = [use.name for use in uses if use.name in conversion.recipe.apart]
        if 0 < len(trained) < len(uses):
            warn(
                f"quantize_: {trained[0]} was trained with fake_quantize, but is tied to a weight "
                "that was not, so the outputs will change. Exclude it, or untie them.",
                UserWarning,
            )
