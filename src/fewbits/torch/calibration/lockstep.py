"""Running a model on every batch at once, and stopping before each layer that is to be quantized.

Each run is a coroutine, so the model's own code carries the activations from layer to layer, and we
need to know nothing of its blocks. Every batch has two runs. The *exact* one passes a layer
while that is still dense, and the *rounded* one once it has been quantized.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fewbits.ops.matmul.products import linear
from fewbits.torch.calibration.batches import Batch


class Arrival(NamedTuple):
    """The arguments with which one batch's runs reach a layer."""

    rounded: Sequence[Any]
    exact: Sequence[Any] | None  # None if that run took another way
    mask: Tensor | None


class _OurProducts(TorchFunctionMode):
    """Without bfloat16 instructions, torch's own dense product is some ten times slower."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (nn.functional.linear, torch.addmm) and not kwargs:
            is_flipped = function is torch.addmm  # as in GPT-2
            x, weight, *bias = (*args[1:], args[0]) if is_flipped else args
            is_plain = type(x) is Tensor and type(weight) is nn.Parameter and weight.ndim == 2
            if is_plain and x.is_cpu and x.dtype == weight.dtype and x.ndim:
                return linear(x, weight.mT if is_flipped else weight, *bias)
        return function(*args, **kwargs or {})


class _Modes(NamedTuple):
    """What a model may switch on for a part of itself. torch keeps it by thread, not by run."""

    has_gradients: bool
    autocasts: dict[str, tuple[bool, torch.dtype]]

    @staticmethod
    def now() -> _Modes:
        autocasts = {
            x: (torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")
        }
        return _Modes(torch.is_grad_enabled(), autocasts)

    def restore(self) -> None:
        torch.set_grad_enabled(self.has_gradients)
        for device, (is_enabled, dtype) in self.autocasts.items():
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)


class _Run:
    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self.layer: nn.Module | None = None  # before which it waits
        self.arguments: Sequence[Any] = ()
        self.mask, self.coroutine = batch.mask, greenlet(lambda: (batch.through(model), None)[1])

    def advance(self) -> None:
        self.layer, self.arguments = None, ()
        outside = _Modes.now()
        try:
            self.layer, self.arguments = self.coroutine.switch() or (None, ())
        finally:
            outside.restore()


def _restore(layer: nn.Module, forward: Any) -> None:
    del vars(layer)["forward"]
    if forward:
        vars(layer)["forward"] = forward


def in_lockstep(
    model: nn.Module,
    batches: Sequence[Batch],
    layers: Sequence[nn.Module],
    summarize: Callable[[nn.Module, list[Arrival]], Any],
) -> Generator[tuple[nn.Module, Any]]:
    """Each layer as it is reached, with the summary of its inputs. The caller quantizes it then.

    A layer that is called twice is known by its first call. Those never called are left out.
    """
    pending, scheduler = dict.fromkeys(layers), getcurrent()
    pairs = [(_Run(model, batch), _Run(model, batch)) for batch in batches]
    runs = [run for pair in pairs for run in pair]

    def wait(layer: nn.Module, own: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `forward`. A hook would go on to that of the layer's old class."""
        if layer in pending and getcurrent().parent is scheduler:
            inside = _Modes.now()
            scheduler.switch((layer, (*args, *kwargs.values())))
            inside.restore()
        return (own or partial(type(layer).forward, layer))(*args, **kwargs)

    def advance(some: Sequence[_Run], past: nn.Module | None) -> None:
        with _OurProducts():
            for run in some:
                if run.layer is past and pending and not run.coroutine.dead:
                    run.advance()

    with ExitStack() as stack:
        for layer in layers:
            own = vars(layer).get("forward")
            vars(layer)["forward"] = partial(wait, layer, own)
            stack.callback(_restore, layer, own)
        stack.callback(_Modes.now().restore)
        for run in runs:
            stack.callback(run.coroutine.throw)
        advance(runs, None)
        while waiting := {run.layer for run in runs} & pending.keys():
            layer = next(x for x in pending if x in waiting)
            summary = summarize(
                layer,
                [
                    Arrival(
                        rounded.arguments,
                        exact.arguments if exact.layer is layer else None,
                        rounded.mask,
                    )
                    for rounded, exact in pairs
                    if rounded.layer is layer
                ],
            )
            del pending[layer]
            advance(runs[1::2], layer)
            yield layer, summary
            del summary
            advance(runs[::2], layer)
