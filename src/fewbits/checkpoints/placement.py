"""Which convention each value is written in, and under which names."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from fewbits.arrays.quantized import Quantized, global_factor
from fewbits.checkpoints import container, models
from fewbits.checkpoints.conventions import compressed_tensors, gpt_oss, own, pack_quantized
from fewbits.checkpoints.models import ModelConfig
from fewbits.checkpoints.settings import brief
from fewbits.checkpoints.source import Parts, StoredValue
from fewbits.formats.layout import Shape
from fewbits.formats.schemes import Scheme
from fewbits.ops.convert.blocked import Blocked


class Placed(NamedTuple):
    """How one value will be stored.

    A guard is an empty tensor that is there to stop other loaders. One stands under the name of
    each value that only we can read. A loader then fails on its shape, where it would otherwise
    find the weight missing and carry on with a random one.
    """

    name: str
    shape: Shape
    scheme: Scheme | None
    global_scale: float | None
    convention: str | None  # None for an ordinary tensor
    outlines: dict[str, tuple[str, Shape]]  # the dtype and shape of each of its tensors
    guards: tuple[str, ...]
    entry: dict[str, Any] | None  # for the header
    nbytes: int


def parts_of(
    name: str, value: StoredValue, config: ModelConfig, is_public: bool = True
) -> tuple[str | None, Parts]:
    """The convention that `value` is written in, and the tensors that it has in that convention."""
    if not isinstance(value, Quantized):
        if not isinstance(value, Blocked) and value.dtype.name in container.WRITABLE:
            return None, {"data": (name, value)}
    elif is_public and models.is_linear(name, value.shape, config):
        if parts := compressed_tensors.parts_of(name, value):
            return compressed_tensors.NAME, parts
    elif is_public and models.is_gpt_oss_experts(name, value.shape, config):
        parts = gpt_oss.parts_of(name, value)
        if parts:
            return gpt_oss.NAME, parts
    return own.NAME, own.parts_of(name, value)


def _as_written(q: Quantized, convention: str | None) -> Scheme:
    is_theirs = convention == compressed_tensors.NAME
    return pack_quantized.as_written(q.scheme, q.shape[-1]) if is_theirs else q.scheme


def place(
    outlines: Iterable[tuple[str, StoredValue]], config: ModelConfig, is_public: bool
) -> list[Placed]:
    """Plan how each value is stored. Only its dtypes, shapes and global factors are read."""
    placed, taken = [], {"__metadata__"}
    for name, value in outlines:
        convention, parts = parts_of(name, value, config, is_public)
        tensors = {tensor: (array.dtype.name, array.shape) for tensor, array in parts.values()}
        guards = (name,) if convention == own.NAME else ()
        if clashes := taken & {*tensors, *guards}:
            raise ValueError(
                f"save: tensor {brief(name)} needs the name {brief(min(clashes))}, which is taken."
            )
        taken |= {*tensors, *guards}
        placed.append(
            Placed(
                name=name,
                shape=value.shape,
                scheme=_as_written(value, convention) if isinstance(value, Quantized) else None,
                global_scale=global_factor(value) if isinstance(value, Quantized) else None,
                convention=convention,
                outlines=tensors,
                guards=guards,
                entry=own.entry_of(value, parts) if convention else None,
                nbytes=sum(array.nbytes for _, array in parts.values()),
            )
        )
    return placed
