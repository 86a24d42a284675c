"""Packed layers as custom operators, for `torch.compile` and `torch.export`.

A graph can hold only tensors, so it reaches a packed weight through a number. The number is random,
and is drawn again when the weight changes. A graph that was saved therefore finds the very values
that it was made with, or raises an error.
"""

from __future__ import annotations

import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

from fewbits.torch.products import Matrix, combine, look_up, project


class Handle:
    """A weight's matrices, and the `number` by which compiled graphs find them."""

    def __init__(self, matrices: list[Matrix]) -> None:
        self.matrices = matrices
        with torch.inference_mode(False):
            self.number = torch.zeros((), dtype=torch.int64, device="cpu")
        self.renumber()

    def renumber(self) -> None:
        _by_number.pop(int(self.number), None)
        number = secrets.randbits(63)
        self.number.fill_(number)
        _by_number[number] = self


_by_number = weakref.WeakValueDictionary[int, Handle]()
_by_matrices = weakref.WeakValueDictionary[int, Handle]()  # by the list's id, which the handle pins


def handle_of(matrices: list[Matrix]) -> Handle:
    """The handle of these matrices, which tied layers share."""
    handle = _by_matrices.get(id(matrices)) or Handle(matrices)
    _by_matrices[id(matrices)] = handle
    return handle


def overwrite(matrices: list[Matrix], new: list[Matrix]) -> None:
    """Give a weight other values, in every layer that shares it."""
    matrices[:] = new
    if handle := _by_matrices.get(id(matrices)):
        handle.renumber()


def matrix_of(number: Tensor) -> Matrix:
    handle = _by_number.get(int(number))
    if handle is None:
        raise RuntimeError(
            "This graph was made from a packed model that is not in this process, or whose weights "
            "have changed since. A graph does not hold packed weights. Save the model itself, or "
            "export it with dense weights."
        )
    return handle.matrices[0]


@torch.library.custom_op("fewbits::linear", mutates_args=())
def linear(x: Tensor, layer: Tensor, bias: Tensor | None, outputs: int, backward: bool) -> Tensor:
    if backward:
        return combine(x.detach(), matrix_of(layer))
    return project(x.detach(), matrix_of(layer), bias if bias is None else bias.detach())


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.inputs, ctx.is_backward = inputs[0].shape[-1], inputs[4]


def _linear_gradient(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    of_x = linear(upstream, *context.saved_tensors, None, context.inputs, not context.is_backward)
    of_bias = None
    if context.needs_input_grad[2]:
        of_bias = upstream.reshape(-1, upstream.shape[-1]).sum(0)
    return of_x, None, of_bias, None, None


@torch.library.custom_op("fewbits::embedding", mutates_args=())
def embedding(indices: Tensor, layer: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return look_up(indices, matrix_of(layer)[0], dtype).clone()


linear.register_fake(lambda x, _, __, outputs, ___: x.new_empty((*x.shape[:-1], outputs)))
linear.register_autograd(_linear_gradient, setup_context=_keep)
embedding.register_fake(lambda x, _, width, dtype: x.new_empty((*x.shape, width), dtype=dtype))


def parts_of(function: Any, args: Any) -> tuple[Tensor, Tensor, Any] | None:
    """Of a forward call of one of these operators: the number, the input, and the bias or type."""
    ours: Any = torch.ops.fewbits
    if function in (ours.linear, ours.linear.default) and not args[4]:
        return args[1], args[0], args[2]
    return (
        (args[1], args[0], args[3])
        if function in (ours.embedding, ours.embedding.default)
        else None
    )
