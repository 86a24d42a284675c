"""The course of a calibration: find the inputs, spend any budget, and quantize layer by layer."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from fewbits.formats.dtypes import is_integer
from fewbits.formats.schemes import SCHEMES
from fewbits.torch.calibration import batches, budget, statistics
from fewbits.torch.calibration.batches import SELF, Batch
from fewbits.torch.calibration.lockstep import Arrival, in_lockstep
from fewbits.torch.converting import Conversion, Schemes, trim_memory
from fewbits.torch.fusion.classes import STEPS, unfused
from fewbits.torch.fusion.model import fuse_
from fewbits.torch.survey import Choice, Use, packed_uses
from fewbits.torch.weight import PackedWeight, dense_values


class Calibration(NamedTuple):
    source: str | list[Any]
    bits: float | None
    seed: int

    @staticmethod
    def of(operation: str, calibration: object, bits: object, seed: Any) -> Calibration | None:
        if not is_integer(seed) or not 0 <= seed < 2**63:
            raise (ValueError if is_integer(seed) else TypeError)(
                f"{operation}: seed is {seed!r}, but must be an integer from 0 to 2**63 - 1."
            )
        is_number = isinstance(bits, Real) and not isinstance(bits, bool)
        mean = float(bits) if is_number else None  # type: ignore[arg-type]
        if bits is not None and not (mean and 0 < mean <= 32):
            raise (ValueError if is_number else TypeError)(
                f"{operation}: bits is {bits!r}, but must be a mean number of bits, such as 4.5."
            )
        source = batches.checked(operation, calibration) or (SELF if mean else None)
        return Calibration(source, mean, int(seed)) if source else None

    def run(self, tokenizer: Callable[[], Any], conversion: Conversion) -> None:
        model, console = conversion.model, Console(stderr=True)
        if self.source == SELF and not batches.can_sample(model):
            raise ValueError(
                f"{conversion.operation}: {type(model).__name__} cannot sample text for itself, as "
                "a causal language model can. Give calibration texts, or batches of its inputs."
            )
        spendable = self._budget(conversion)
        conversion.adopt()
        bar = Progress(console=console, transient=True, disable=not console.is_terminal)
        # A budget takes a backward pass, which inference mode's tensors cannot be part of.
        with bar, torch.inference_mode(False), _plainly(model):
            draft = _draft(conversion) if self.source == SELF or self.bits else None
            inputs = self._batches(conversion, draft, tokenizer, bar)
            if draft is not None and spendable:
                _spend(conversion, draft, inputs, spendable, self.seed)
            del draft
            conversion.release()
            trim_memory()
            task = bar.add_task(
                "calibrating", total=sum(x[0].weight.numel() for x in conversion.pending.values())
            )
            _calibrate(conversion, inputs, partial(bar.advance, task))

    def _budget(self, conversion: Conversion) -> float | None:
        """The bits for all the layers together."""
        layers = _layers(conversion)
        if not (self.bits and layers):
            return None
        count = sum(uses[0].weight.numel() for uses in layers)
        least = sum(
            budget.bits_of(_oriented(x[0]).shape, conversion.recipe.scheme_of(x)) for x in layers
        )
        if self.bits * count < least:
            raise ValueError(
                f"{conversion.operation}: bits is {self.bits}, but {conversion.recipe.scheme} "
                f"alone takes {math.ceil(100 * least / count) / 100} here. "
                "Start from a narrower scheme."
            )
        return self.bits * count

    def _batches(
        self, conversion: Conversion, draft: Any, tokenizer: Callable[[], Any], bar: Progress
    ) -> list[Batch]:
        if isinstance(self.source, str):
            task = bar.add_task("sampling", total=1)
            fuse_(draft, kv_cache="q8_0")
            found = None
            with suppress(ValueError, OSError):  # a model need not have one to sample
                found = tokenizer()
            return batches.sampled(draft, found, self.seed, partial(bar.advance, task))
        if isinstance(self.source[0], str):
            return batches.of_texts(
                conversion.operation, conversion.model, tokenizer(), self.source, self.seed
            )
        device = next(iter(conversion.pending.values()))[0].weight.device
        return [batches.of_item(conversion.model, item, device) for item in self.source]


@contextmanager
def _plainly(model: nn.Module) -> Iterator[None]:
    """Within the block, a model runs with no gradients, dropout or fusion."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            stack.enter_context(unfused(module))
        model.eval()
        with torch.no_grad():
            yield


def _is_looked_up(uses: list[Use]) -> bool:
    return any(isinstance(use.module, nn.Embedding) for use in uses)


def _layers(conversion: Conversion) -> list[list[Use]]:
    """The pending weights that a budget is spent on."""
    return [uses for uses in conversion.pending.values() if not _is_looked_up(uses)]


def _oriented(use: Use) -> Tensor:
    return use.weight.mT if use.is_flipped else use.weight


def _ordinary(x: Tensor) -> Tensor:
    """`x`, or a copy if it was made in inference mode."""
    if isinstance(x, PackedWeight) or not x.is_inference():
        return x
    return nn.Parameter(x.clone(), False) if isinstance(x, nn.Parameter) else x.clone()


def _draft(conversion: Conversion) -> nn.Module:
    """A plainly rounded copy, about as small as the result. It shares all other weights."""
    model, names = conversion.model, set(conversion.pending)
    shared = chain(
        model.parameters(), model.buffers(), (weight for weight, _ in packed_uses(model))
    )
    memo: dict[int, Any] = {id(x): _ordinary(x) for x in shared}
    memo |= {id(vars(x)[STEPS]): None for x in model.modules() if STEPS in vars(x)}
    draft = copy.deepcopy(model, memo)
    for module in draft.modules():
        vars(module).pop(STEPS, None)
    scheme = SCHEMES["iq4_nl" if conversion.recipe.scheme.element.bits <= 4 else "q8_0"]
    recipe = Schemes(scheme, None, None, "int8")
    rounding = Conversion(
        conversion.operation, draft, recipe, Choice(lambda *_: True, ()), conversion.release
    )
    rounding.pending = {name: uses for name, uses in rounding.pending.items() if name in names}
    rounding.run()
    return draft


def _spend(
    conversion: Conversion, draft: nn.Module, inputs: list[Batch], bits: float, seed: int
) -> None:
    recipe, layers = conversion.recipe, [uses[0] for uses in _layers(conversion)]
    with _plainly(draft):
        found = budget.sensitivities(
            draft, list(dict.fromkeys(x.path for x in layers)), inputs, seed
        )
    choices = []
    for use in layers:
        ladder = budget.ladder(recipe.scheme, bool(recipe.activations))
        schemes = list(dict.fromkeys(recipe.fitted(scheme, use.inputs) for scheme in ladder))
        choices.append(
            budget.options(
                dense_values(_oriented(use)), schemes, found[use.path], use.weight.ndim > 2
            )
        )
        conversion.release()
    chosen = zip(layers, choices, budget.spend(choices, bits), strict=True)
    conversion.recipe = recipe._replace(own={use.name: own[i].scheme for use, own, i in chosen})


class _Summaries:
    """Layers that are given the very same inputs, as q, k and v are, share their statistics."""

    def __init__(self, uses: dict[nn.Module, list[Use]]) -> None:
        self._uses = uses
        self._inputs: list[tuple[weakref.ref[Tensor], float]] = []
        self._last: statistics.Statistics | None = None

    def __call__(self, layer: nn.Module, arrivals: list[Arrival]) -> Callable[[Use, int], Any]:
        """A function from one of the layer's weights, and a matrix of it, to its statistics."""
        first = self._uses[layer][0]
        if first.weight.ndim > 2:
            if not statistics.has_common_form(layer):
                return lambda *_: None
            experts = statistics.Experts(layer, arrivals)
            return lambda use, i: statistics.summed(use.name, [experts.rows(use.attribute, i)])
        inputs = [arrival.rounded[0] for arrival in arrivals]
        if wrong := [x for x in inputs if x.shape[-1:] != (first.inputs,)]:
            raise ValueError(
                f"calibration: {first.name} takes rows of {first.inputs}, but a batch gives it an "
                f"input of shape {tuple(wrong[0].shape)}."
            )
        marks = [(id(x), float(x.sum())) for x in inputs]  # one may have been changed in place
        if marks != [(id(x()), total) for x, total in self._inputs]:
            self._last = None
            self._last = statistics.summed(first.name, map(statistics.rows_of, arrivals))
            self._inputs = [
                (weakref.ref(x), mark[1]) for x, mark in zip(inputs, marks, strict=True)
            ]
        found = self._last
        return lambda *_: found


def _calibrate(conversion: Conversion, inputs: list[Batch], advance: Callable[[int], None]) -> None:
    by_layer: dict[nn.Module, list[Use]] = {}
    names: dict[str, str] = {}  # under which the weight of each use is pending
    for name, uses in conversion.pending.items():
        if use := next((x for x in uses if not isinstance(x.module, nn.Embedding)), None):
            names[use.name] = name
            by_layer.setdefault(use.module, []).append(use)

    def convert(name: str, find: Callable[[int], statistics.Statistics | None]) -> None:
        uses = conversion.pending[name]
        method = statistics.quantized_table if _is_looked_up(uses) else statistics.quantized
        advance(uses[0].weight.numel())
        conversion.convert(name, lambda i, x, scheme, **given: method(x, find(i), scheme, **given))

    steps = in_lockstep(conversion.model, inputs, list(by_layer), _Summaries(by_layer))
    with closing(steps):
        for layer, find in steps:
            # An expert's second layer comes after its first.
            for use in sorted(by_layer[layer], key=lambda use: use.attribute == "down_proj"):
                convert(names[use.name], partial(find, use))
    for name in list(conversion.pending):
        convert(name, lambda _: None)
