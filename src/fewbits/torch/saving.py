"""A packed model's tensors, for `save_pretrained` to write as `fewbits.save` would."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from fewbits import rearranging, transfers
from fewbits.checkpoints import models, placement
from fewbits.checkpoints.conventions import own
from fewbits.checkpoints.source import Value
from fewbits.errors import warn
from fewbits.ops.interop import to_torch
from fewbits.quantized import moved
from fewbits.torch.layers import dense_state_dict
from fewbits.torch.weight import PackedWeight, oriented, pieces, portable


def _under_published_names(model: Any) -> dict[str, Tensor]:
    """With each tied weight once. Experts, for one, are stored apart."""
    state, repeats = dense_state_dict(model), model.all_tied_weights_keys

    def identity(x: Tensor) -> int:
        return id(x._matrices if isinstance(x, PackedWeight) else x)

    for name, source in repeats.items():
        if name in state and source in state and identity(state[name]) == identity(state[source]):
            del state[name]
    # transformers renames whatever it is given, which must not happen a second time.
    known = vars(model).setdefault(
        "_fewbits_conversions", getattr(model, "_weight_conversions", None)
    )
    try:
        model._weight_conversions = known
        renamed: dict[str, Tensor] = revert_weight_conversion(model, state)
    finally:
        model._weight_conversions = []
    return renamed


def _value(name: str, x: Tensor, config: models.Config) -> Value:
    if isinstance(x, PackedWeight):
        weight = oriented(x, models.is_gpt_oss_experts(name, tuple(x.shape), config))
        if weight is not None and len(pieces(weight)) == len(weight._matrices):
            matrices = list(map(portable, pieces(weight)))
            q = rearranging.stacked(matrices) if x._is_stack else moved(matrices[0], "numpy", "cpu")
            if q is not None:
                return q
        warn(f"save_pretrained: {name} is made of unlike parts, so it is saved dense.", UserWarning)
        x = x.dequantize()
    return transfers.fetch("save_pretrained", x.detach())


def checkpoint_of(model: Any) -> tuple[dict[str, Tensor], dict[str, str], dict[str, Any]]:
    """The tensors, the header's metadata, and the configuration's `quantization_config`."""
    config = models.unquantized(model.config.to_dict())
    values = {name: _value(name, x, config) for name, x in _under_published_names(model).items()}
    placed = placement.place(values.items(), config)
    for caveat in placement.caveats(config, placed):
        warn(f"save_pretrained: {caveat}", UserWarning)
    parts = (
        part
        for name, x in values.items()
        for part in placement.parts_of(name, x, config)[1].values()
    )
    tensors = {name: to_torch(np.require(array, requirements=["C", "W"])) for name, array in parts}
    metadata = own.metadata_of({item.name: item.entry for item in placed if item.entry})
    ours = {"quant_method": own.NAME} if any(item.scheme for item in placed) else {}
    return tensors, metadata, placement.configured(config, placed).get("quantization_config", ours)
