"""`quantize_`, which quantizes and packs the weights of a torch model in place."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fewbits.arrays.libraries import imported
from fewbits.checkpoints import accuracy, global_scales, models
from fewbits.formats import schemes
from fewbits.formats.activations import (
    checked_activations,
    require_integer_dots,
    why_no_integer_dots,
)
from fewbits.formats.dtypes import Format
from fewbits.formats.schemes import ScaleRule, Scheme
from fewbits.ops.control import explain
from fewbits.ops.convert.quantize import quantize
from fewbits.torch.products import project
from fewbits.torch.report import TIED, LayerReport, Report
from fewbits.torch.survey import Choice, Use, install_all, uses_of
from fewbits.torch.weight import (
    PackedWeight,
    activations_of,
    dense_values,
    overwrite,
    pieces,
    repack,
    scheme_of,
    standing_for,
)


class Schemes(NamedTuple):
    """The schemes to quantize to: one for ordinary weights, and one for a tied embedding."""

    scheme: Scheme
    rule: ScaleRule | None
    tied: Scheme | None
    activations: str | None = None

    @staticmethod
    def of(
        operation: str,
        scheme: object,
        rule: ScaleRule | None,
        tied: object,
        activations: object = None,
    ) -> Schemes:
        record = schemes.resolve_scheme(operation, scheme)
        schemes.resolve_rule(operation, record, rule)
        for_tied = None if tied is None else schemes.resolve_scheme(operation, tied)
        if rounding := checked_activations(operation, activations):
            require_integer_dots(operation, record)
        return Schemes(record, rule, for_tied, rounding)

    def scheme_of(self, uses: Sequence[Use]) -> Scheme:
        if {isinstance(use.module, nn.Embedding) for use in uses} != {True, False}:
            return self.scheme
        is_float = isinstance(self.scheme.element, Format) and not self.activations
        return self.tied or (TIED if is_float else schemes.SCHEMES["q8_0"])

    def already(self, weight: Tensor, uses: Sequence[Use]) -> str | None:
        """Why a weight is in a good scheme already, if it is. A tied table may have either."""
        good = (self.scheme_of(uses),) if self.tied else (self.scheme_of(uses), self.scheme)
        if isinstance(weight, PackedWeight) and all(p.scheme in good for p in pieces(weight)):
            return f"it is already {pieces(weight)[0].scheme}"
        return None

    def joined(self, weights: Iterable[Sequence[Use]]) -> list[list[str]]:
        """The names of each set of these weights that must share a global scale."""
        names = (uses[0].name for uses in weights if self.scheme_of(uses) == self.scheme)
        return models.joined(names) if schemes.has_global_scale(self.scheme) else []

    def shared_scale(self, weights: Iterable[Tensor]) -> float:
        return global_scales.shared(map(dense_values, weights), self.scheme)

    def apply(
        self, weight: Tensor, uses: Sequence[Use], global_scale: float | None, measure: bool = False
    ) -> tuple[PackedWeight, float | None]:
        """The packed weight, in blocks along its inputs, and with `measure` its error."""
        scheme, is_flipped = self.scheme_of(uses), uses[0].is_flipped
        dense = dense_values(weight).mT if is_flipped else dense_values(weight)
        rule = self.rule if scheme == self.scheme else None
        q = quantize(dense, scheme, scale_rule=rule, global_scale=global_scale)
        result = standing_for(q, is_flipped, weight.dtype)
        repack(result, activations=self.activations)
        return result, accuracy.relative(accuracy.squares(q, dense)) if measure else None


def trim_memory() -> None:
    """Return freed memory to the system. glibc would keep the pages between the new weights."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


def nothing_to_do(operation: str, reasons: Sequence[str | None]) -> ValueError:
    listed = "; ".join(list(dict.fromkeys(map(str, reasons)))[:4]) or "the model has no matrix"
    return ValueError(f"{operation}: no layer can be converted ({listed}).")


def _reason_to_skip(uses: list[Use], recipe: Schemes, choice: Choice) -> str | None:
    weight = uses[0].weight
    already = recipe.already(weight, uses)
    if already and isinstance(weight, PackedWeight):
        can_round = not activations_of(weight) and not why_no_integer_dots(scheme_of(weight))
        if not (recipe.activations and can_round):
            return already
    return "it is on the meta device" if weight.is_meta else choice.reason_to_keep(uses)


def _convert(
    uses: list[Use], recipe: Schemes, skipped: str | None, global_scale: float | None
) -> LayerReport:
    first, error, kernel, scheme = uses[0], None, None, None
    shape, before = tuple(first.weight.shape), first.weight.nbytes
    if not skipped:
        weight = first.weight
        if isinstance(weight, PackedWeight) and recipe.already(weight, uses):
            repack(weight, activations=recipe.activations)
            overwrite(weight, weight)  # which compiled graphs must not miss
        else:
            weight, error = recipe.apply(weight, uses, global_scale, measure=True)
        row = torch.empty(pieces(weight)[0].shape[1], dtype=weight.dtype, device=weight.device)
        kernel = explain(project, row, weight._matrices[0]).kernel
        install_all(uses, weight)
        scheme = scheme_of(weight).name
    tied = tuple(use.name for use in uses[1:])
    after = first.weight.nbytes
    return LayerReport(first.name, shape, before, after, error, kernel, skipped, tied, scheme)


def quantize_(
    model: nn.Module,
    scheme: str | Scheme,
    *,
    filter: Callable[[str, nn.Module], bool] | None = None,
    exclude: str | Sequence[str] = (),
    scale_rule: ScaleRule | None = None,
    tied_scheme: str | Scheme | None = None,
    activations: str | None = None,
) -> Report:
    """Quantize and pack a model's weights in place, one at a time, so a failure leaves it usable.

    It converts `nn.Linear`, transformers' `Conv1D` and stacked experts, and the output head along
    with any embedding that is tied to it. Activations keep their dtype. The weights are frozen, but
    gradients reach the inputs and biases. Layers that vLLM joins, such as q, k and v, share any
    global scale.

    Args:
        scheme, scale_rule: as for `fewbits.quantize`.
        filter: given a layer's name and the layer, whether to convert it. It can also choose
            routers and untied embeddings, which are otherwise left as they are.
        exclude: globs, such as "lm_head" or "layers.0", for any run of a name's dotted parts.
        tied_scheme: for a table that an embedding and the head share, which rounding hurts most.
            By default it takes a byte per value: "q8_0" beside integers, codebooks or int8
            activations, and otherwise `Scheme("e3m4", (1, None), "e8m0")`. `scale_rule` applies to
            it only if it is the same as `scheme`.
        activations: "int8" lets the products round their input, as for `fewbits.pack`. Weights
            that are in the scheme already keep their codes.

    Raises:
        ValueError: no layer is left to convert.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_: got {type(model).__name__}, but needs a torch.nn.Module.")
    recipe = Schemes.of("quantize_", scheme, scale_rule, tied_scheme, activations)
    choice = Choice.of("quantize_", filter, exclude)
    weights = uses_of(model)
    choice.warn_of_typos("quantize_", weights)
    reasons = [_reason_to_skip(uses, recipe, choice) for uses in weights]
    if all(reasons):
        raise nothing_to_do("quantize_", reasons)
    pairs = list(zip(weights, reasons, strict=True))
    chosen = {uses[0].name: uses for uses, why in pairs if not why}
    scales: dict[str, float] = {}
    for names in recipe.joined(chosen.values()):
        scales |= dict.fromkeys(names, recipe.shared_scale(chosen[x][0].weight for x in names))
    try:
        layers = tuple(_convert(uses, recipe, why, scales.get(uses[0].name)) for uses, why in pairs)
    finally:
        if imported("transformers"):
            from fewbits.torch.model import adopt

            adopt(model)
    trim_memory()
    rest = sum(p.nbytes for p in model.parameters() if not nn.parameter.is_lazy(p) and p.ndim < 2)
    sizes = sum(x.bytes_before for x in layers), sum(x.bytes_after for x in layers)
    return Report(recipe.scheme.name, rest + sizes[0], rest + sizes[1], layers)
