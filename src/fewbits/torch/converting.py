"""Quantizing and packing the weights of a torch model in place, one at a time."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from fewbits.arrays.libraries import imported
from fewbits.arrays.quantized import Quantized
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
)

# As `quantize`, after the number of the matrix in its stack.
Quantizer: TypeAlias = Callable[..., Quantized]


class Schemes(NamedTuple):
    """The schemes to quantize to: one for ordinary weights, and one for a tied embedding."""

    scheme: Scheme
    rule: ScaleRule | None
    tied: Scheme | None
    activations: str | None = None
    # The scheme that stands in for another in rows of some length, as a file's format may demand.
    fitted: Callable[[Scheme, int], Scheme] = lambda scheme, _: scheme
    own: Mapping[str, Scheme] = MappingProxyType({})  # for single weights, by name
    apart: frozenset[str] = frozenset()  # weights that were trained with global scales of their own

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
        if _is_tied_table(uses):
            is_float = isinstance(self.scheme.element, Format) and not self.activations
            return self.tied or (TIED if is_float else schemes.SCHEMES["q8_0"])
        return self.own.get(uses[0].name) or self.fitted(self.scheme, uses[0].inputs)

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
        self,
        weight: Tensor,
        uses: Sequence[Use],
        global_scale: float | None,
        measure: bool = False,
        quantizer: Quantizer | None = None,
    ) -> tuple[PackedWeight, float | None]:
        """The packed weight, in blocks along its inputs, and with `measure` its error."""
        scheme, is_flipped = self.scheme_of(uses), uses[0].is_flipped
        dense = dense_values(weight).mT if is_flipped else dense_values(weight)
        rule = self.rule if scheme == self.scheme or self.rule == "search" else None
        if _is_tied_table(uses) and not self.tied:
            rule = None  # which lets `save_pretrained` write it as its values
        if quantizer and dense.ndim > 2 and schemes.has_global_scale(scheme):
            global_scale = global_scale or global_scales.shared([dense], scheme)
        options: dict[str, Any] = {"scale_rule": rule, "global_scale": global_scale}
        matrices = list(dense) if dense.ndim > 2 else [dense]
        if quantizer:
            made = [quantizer(i, x, scheme, **options) for i, x in enumerate(matrices)]
        else:
            q = quantize(dense, scheme, **options)
            made = list(q) if dense.ndim > 2 else [q]
        result = PackedWeight([(q,) for q in made], dense.ndim > 2, is_flipped, weight.dtype)
        repack(result, activations=self.activations)
        sums = sum(map(accuracy.squares, made, matrices), np.zeros(2)) if measure else None
        return result, None if sums is None else accuracy.relative(sums)


def _is_tied_table(uses: Sequence[Use]) -> bool:
    return {isinstance(use.module, nn.Embedding) for use in uses} == {True, False}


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


class Conversion:
    """The work on one model. `pending` has the weights that are still to be converted, by name.

    Args:
        release: is called after each, to drop the pages of a file that it brought in.
    """

    def __init__(
        self,
        operation: str,
        model: nn.Module,
        recipe: Schemes,
        choice: Choice,
        release: Callable[[], None] = lambda: None,
    ) -> None:
        self.operation, self.model, self.recipe, self.release = operation, model, recipe, release
        weights = uses_of(model)
        reasons = [_reason_to_skip(uses, recipe, choice) for uses in weights]
        if all(reasons):
            raise nothing_to_do(operation, reasons)
        pairs = list(zip(weights, reasons, strict=True))
        self.pending = {uses[0].name: uses for uses, why in pairs if not why}
        self._reports = {uses[0].name: _report(uses, why) for uses, why in pairs}
        self._scales: dict[str, float] = {}

    def _global_scale(self, name: str) -> float | None:
        """That of the layers which vLLM joins. It is found when the first of them is converted."""
        for names in (
            ()
            if name in self._scales
            else self.recipe.joined(
                x for key, x in self.pending.items() if key not in self.recipe.apart
            )
        ):
            if name in names:
                scale = self.recipe.shared_scale(self.pending[x][0].weight for x in names)
                self._scales |= dict.fromkeys(names, scale)
        return self._scales.get(name)

    def convert(self, name: str, quantizer: Quantizer | None = None) -> None:
        uses, recipe, error = self.pending[name], self.recipe, None
        weight = uses[0].weight
        if isinstance(weight, PackedWeight) and recipe.already(weight, uses):
            repack(weight, activations=recipe.activations)
            overwrite(weight, weight)  # which compiled graphs must not miss
        else:
            weight, error = recipe.apply(weight, uses, self._global_scale(name), True, quantizer)
        row = torch.empty(pieces(weight)[0].shape[1], dtype=weight.dtype, device=weight.device)
        kernel = explain(project, row, weight._matrices[0]).kernel
        install_all(self.pending.pop(name), weight)
        done: dict[str, Any] = {"error": error, "kernel": kernel, "scheme": scheme_of(weight).name}
        self._reports[name] = replace(self._reports[name], bytes_after=weight.nbytes, **done)
        self.release()

    def adopt(self) -> None:
        """Set up a transformers model for packed weights."""
        if imported("transformers"):
            from fewbits.torch.model import adopt

            adopt(self.model)

    def run(self, first: Callable[[Conversion], None] = lambda _: None) -> Report:
        """Convert whatever `first` leaves pending."""
        try:
            first(self)
            for name in list(self.pending):
                self.convert(name)
        finally:
            self.adopt()
        trim_memory()
        layers, parameters = tuple(self._reports.values()), self.model.parameters()
        rest = sum(p.nbytes for p in parameters if not nn.parameter.is_lazy(p) and p.ndim < 2)
        sizes = sum(x.bytes_before for x in layers), sum(x.bytes_after for x in layers)
        return Report(self.recipe.scheme.name, rest + sizes[0], rest + sizes[1], layers)


def _report(uses: list[Use], skipped: str | None) -> LayerReport:
    weight, tied = uses[0].weight, tuple(use.name for use in uses[1:])
    sizes = weight.nbytes, weight.nbytes
    return LayerReport(uses[0].name, tuple(weight.shape), *sizes, skipped=skipped, tied=tied)
