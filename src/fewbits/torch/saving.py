"""A packed model's tensors, for `save_pretrained` to write as `fewbits.save` would."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from fewbits.arrays import rearranging, transfers
from fewbits.arrays.quantized import Quantized
from fewbits.checkpoints import llama4, models, placement, readers
from fewbits.checkpoints.contents import Contents
from fewbits.checkpoints.conventions import compressed_tensors, own
from fewbits.checkpoints.source import StoredValue
from fewbits.errors import warn
from fewbits.formats.dtypes import FLOAT32, resolve
from fewbits.ops.convert.interop import to_torch
from fewbits.ops.convert.quantize import dequantize, quantize
from fewbits.torch.layers import dense_state_dict
from fewbits.torch.weight import PackedWeight, dense_values, identity, oriented, portable, scheme_of

_STRIP = 4096  # rows that are compared at a time


class Saved(NamedTuple):
    """What `save_pretrained` is to write for a packed model."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]  # of every file's header
    settings: dict[str, Any]  # those of the configuration that must change
    warnings: list[str]


def _under_published_names(model: Any) -> dict[str, Tensor]:
    """The state dict as transformers stores it: with each tied weight once, and experts apart."""
    state, repeats = dense_state_dict(model), model.all_tied_weights_keys
    for name, source in repeats.items():
        if name in state and source in state and identity(state[name]) == identity(state[source]):
            del state[name]
    renamed: dict[str, Tensor] = revert_weight_conversion(model, state)
    return renamed


def _with_llama4_layers(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Split Llama 4's experts into linear layers, if compressed-tensors will store the model."""
    packed = (x for x in state.values() if isinstance(x, PackedWeight))
    if any(compressed_tensors.has(scheme_of(x)) for x in packed):
        for name in filter(llama4.is_stack, list(state)):
            stack = state.pop(name)
            for part in llama4.parts(name, tuple(stack.shape)):
                state[part.name] = stack[part.expert].mT[part.outputs]
    return state


def _dense(x: Tensor) -> StoredValue:
    return transfers.fetch("save_pretrained", dense_values(x))


def _value(name: str, x: Tensor, config: models.ModelConfig) -> StoredValue:
    if isinstance(x, PackedWeight):
        weight = oriented(x, models.is_gpt_oss_experts(name, tuple(x.shape), config))
        matrices = weight._matrices if weight is not None else []
        joined = (rearranging.concatenated(list(map(portable, matrix))) for matrix in matrices)
        whole = [q for q in joined if q is not None]
        is_joined = whole and len(whole) == len(matrices)
        if is_joined and (q := rearranging.stacked(whole) if x._is_stack else whole[0]):
            return q
        warn(f"save_pretrained: {name} is made of unlike parts, so it is saved dense.", UserWarning)
    return _dense(x)


def _restorable(q: Quantized, dtype: torch.dtype) -> StoredValue | None:
    """The values in this dtype, or else in float32, if quantizing them gives the same ones back.

    For a table that was plainly rounded they do: each block's largest value decides its scale.
    """
    for wide in dict.fromkeys((resolve("save_pretrained", dtype), FLOAT32)):
        values = dequantize(q, wide)
        again = quantize(values, q.scheme)
        strips = (slice(i, i + _STRIP) for i in range(0, q.shape[0], _STRIP))
        if all(np.array_equal(dequantize(q[rows]), dequantize(again[rows])) for rows in strips):
            return values  # type: ignore[no-any-return]
    return None


def _tables(
    state: dict[str, Tensor], values: dict[str, StoredValue], config: dict[str, Any]
) -> dict[str, StoredValue]:
    """The packed embeddings as plain values, if then other libraries can read the whole model.

    Neither transformers nor vLLM reads a packed table beside layers in another scheme.
    """
    placed = placement.place(values.items(), config, is_public=True)
    private = readers.only_ours(placed)
    if len(private) == sum(item.scheme is not None for item in placed):
        return {}
    found = {}
    for name, shape, *_ in private:
        q, is_table = values[name], models.delicate_part(name, shape, config) == "embedding"
        dense = _restorable(q, state[name].dtype) if is_table and isinstance(q, Quantized) else None
        if dense is None:
            return {}
        found[name] = dense
    return found


def quantized_values(model: Any) -> dict[str, Quantized]:
    """The packed weights, under the names that a checkpoint has for them."""
    config, state = models.unquantized(model.config.to_dict()), _under_published_names(model)
    state = _with_llama4_layers(state) if llama4.applies(config) else state
    values = (
        (name, _value(name, x, config)) for name, x in state.items() if isinstance(x, PackedWeight)
    )
    return {name: q for name, q in values if isinstance(q, Quantized)}


def prepare(model: Any, is_portable: bool | None = False, activations: str | None = None) -> Saved:
    """Plan a model's files. `is_portable` is the `portable` of `save_pretrained`."""
    config, state = models.unquantized(model.config.to_dict()), _under_published_names(model)
    state = _with_llama4_layers(state) if llama4.applies(config) else state
    values = {name: _value(name, x, config) for name, x in state.items()}
    tables = _tables(state, values, config) if is_portable is None else {}
    entries = {name: own.entry_of_values(name, values[name]) for name in tables}
    values |= tables
    if is_portable:
        private = readers.only_ours(placement.place(values.items(), config, is_public=True))
        values |= {item.name: _dense(state[item.name]) for item in private}
    contents = Contents(values.items(), config, activations=activations)
    contents.placed = [x._replace(entry=entries.get(x.name, x.entry)) for x in contents.placed]
    tensors = {
        name: to_torch(np.require(array, requirements=["C", "W"]))
        for item in contents.placed
        for name, array in contents.tensors(item, values[item.name])
    }
    settings = {key: x for key, x in contents.config.items() if x != config.get(key)}
    warnings = contents.warnings
    if readers.only_ours(contents.placed):
        warnings = [f"{x} With portable=True such weights are saved dense." for x in warnings]
    return Saved(tensors, contents.metadata(contents.placed), settings, warnings)
