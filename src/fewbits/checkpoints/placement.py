"""Which convention each value is written in, and what the model's configuration then says."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fewbits.arrays import Shape
from fewbits.checkpoints import container, models
from fewbits.checkpoints.conventions import compressed_tensors, gpt_oss, own
from fewbits.checkpoints.leftovers import is_part_name
from fewbits.checkpoints.models import Config
from fewbits.checkpoints.settings import brief
from fewbits.checkpoints.source import Parts, Value
from fewbits.ops.blocked import Blocked
from fewbits.quantized import Quantized
from fewbits.schemes import SCHEMES, Scheme


class Placed(NamedTuple):
    """How one value will be stored."""

    name: str
    shape: Shape
    scheme: Scheme | None
    convention: str | None  # None for an ordinary tensor
    outlines: dict[str, tuple[str, Shape]]  # the dtype and shape of each of its tensors
    entry: dict[str, Any] | None  # for the header
    nbytes: int


def parts_of(name: str, value: Value, config: Config) -> tuple[str | None, Parts]:
    """The convention that a value takes, and its parts in that one."""
    if not isinstance(value, Quantized):
        if not isinstance(value, Blocked) and value.dtype.name in container.WRITABLE:
            return None, {"data": (name, value)}
    elif models.is_linear(name, value.shape, config):
        if parts := compressed_tensors.parts_of(name, value):
            return compressed_tensors.NAME, parts
    elif models.is_gpt_oss_experts(name, value.shape, config) and (
        parts := gpt_oss.parts_of(name, value)
    ):
        return gpt_oss.NAME, parts
    return own.NAME, own.parts_of(name, value)


def place(outlines: Iterable[tuple[str, Value]], config: Config) -> list[Placed]:
    """An outline has a value's types, shapes and global factors. Its contents are not read."""
    placed, taken = [], {"__metadata__"}
    for name, value in outlines:
        convention, parts = parts_of(name, value, config)
        tensors = {tensor: (array.dtype.name, array.shape) for tensor, array in parts.values()}
        if clashes := taken & tensors.keys():
            raise ValueError(
                f"save: tensor {brief(name)} needs the name {brief(min(clashes))}, which is taken."
            )
        taken |= tensors.keys()
        scheme = value.scheme if isinstance(value, Quantized) else None
        entry = own.entry_of(value, parts) if convention else None
        nbytes = sum(array.nbytes for _, array in parts.values())
        placed.append(Placed(name, value.shape, scheme, convention, tensors, entry, nbytes))
    return placed


def configured(config: Config, placed: Sequence[Placed]) -> dict[str, Any]:
    """The configuration, with a `quantization_config` that is true of these tensors."""
    conventions = {item.convention for item in placed}
    if conventions <= {None} and any(is_part_name(item.name) for item in placed):
        return dict(config or {})  # the caller has laid out a convention, and described it
    result = models.unquantized(config or {})
    matrices = {
        item.name.removesuffix(".weight"): item
        for item in placed
        if len(item.shape) == 2 and item.name.endswith(".weight")
    }
    if compressed_tensors.NAME in conventions:
        schemes = {
            module: item.scheme
            for module, item in matrices.items()
            if item.scheme and item.convention == compressed_tensors.NAME
        }
        ignored = {*matrices, *models.tied_heads(matrices)} - schemes.keys()
        result["quantization_config"] = compressed_tensors.configuration(schemes, ignored)
        if "lm_head" in schemes:
            result["tie_word_embeddings"] = False
    elif gpt_oss.NAME in conventions:
        result["quantization_config"] = gpt_oss.configuration(matrices)
    return result


def caveats(config: Config, placed: Sequence[Placed]) -> list[str]:
    """What other libraries will get wrong about a model."""
    hidden = {own.NAME}
    if any(item.convention == compressed_tensors.NAME for item in placed):
        hidden.add(gpt_oss.NAME)  # a model has only one quant_method
    notes = []
    if private := [item.name for item in placed if item.convention in hidden]:
        notes.append(
            f"only fewbits can read {len(private)} of the tensors, such as {brief(private[0])}. "
            "Other libraries will find them missing."
        )
    experts = [i.name for i in placed if i.scheme == SCHEMES["nvfp4"] and ".experts." in i.name]
    if experts:
        notes.append(
            f"transformers 5.27 drops the global scale of NVFP4 experts, such as "
            f"{brief(experts[0])}, and gives wrong results. For it, use mxfp4 or fp8."
        )
    return notes if config and "model_type" in config else []
