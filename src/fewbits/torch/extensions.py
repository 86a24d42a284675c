"""What fewbits adds to transformers' registries: a quantizer, and attention with its mask."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fewbits.ops.attention import attention
from fewbits.torch import saving
from fewbits.torch.weight import autocast

NAME = "fewbits"


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Given the masks that torch's gets, which takes over on a GPU, or when compiling."""
    is_special = dropout or any(
        options.get(x) is not None for x in ("position_bias", "cache", "softcap")
    )
    is_learnt = attention_mask is not None and attention_mask.requires_grad
    if (
        torch.compiler.is_compiling()
        or not query.is_cpu
        or query.itemsize > 4
        or is_special
        or is_learnt
    ):
        given = query, key, value, attention_mask, dropout, scaling, is_causal
        return sdpa_attention_forward(module, *given, **options)[0], None
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_causal = is_causal and attention_mask is None and query.shape[2] > 1
    q, k, v = map(autocast, (query, key, value))
    result = attention(
        q, k, v, mask=attention_mask, causal="top_left" if is_causal else False, scale=scaling
    )
    return result.transpose(1, 2).contiguous(), None


class Config(QuantizationConfigMixin):
    """Says only that the weights are packed. Pickles name this class and `Quantizer`."""

    def __init__(self, **described: Any) -> None:
        self.__dict__.update({"quant_method": NAME} | described)


class _Converting(ConversionOps):
    def __init__(self, conversions: dict[str, Callable[[Tensor], Tensor]]) -> None:
        self.conversions = conversions

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        tensors = {name: x[0] if isinstance(x, list) else x for name, x in input_dict.items()}
        return {name: self.conversions.get(name, lambda x: x)(x) for name, x in tensors.items()}


class Loading(Config):
    """`plan(empty model)` gives what to do with each tensor as it arrives, by its name."""

    def __init__(self, plan: Callable[[nn.Module], dict[str, Callable[[Tensor], Tensor]]]) -> None:
        super().__init__()
        self.plan = plan

    def __deepcopy__(self, memo: object) -> Loading:
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": NAME}


class Quantizer(HfQuantizer):
    _conversions: dict[str, Callable[[Tensor], Tensor]]

    def validate_environment(self, *_: Any, **__: Any) -> None:
        if not isinstance(self.quantization_config, Loading):
            raise ValueError(
                "Load a packed model with fewbits.torch.from_pretrained(name, scheme)."
            )

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        assert isinstance(self.quantization_config, Loading)
        self._conversions = self.quantization_config.plan(model)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._conversions

    def get_quantize_ops(self) -> ConversionOps:
        return _Converting(self._conversions)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        tensors, metadata, described = saving.checkpoint_of(model)
        vars(model.config).pop("quantization_config", None)
        if described:
            model.config.quantization_config = Config(**described)
        return tensors, metadata

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def adopt(model: nn.Module) -> None:
    """Set up each transformers model within for the packed weights that it now has."""
    if not isinstance(model, PreTrainedModel):
        for child in model.children():
            adopt(child)
        return
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        copies: dict[int, Any] = {}  # its configuration is about to change, and may be shared
        copy.deepcopy(model.config, copies)
        for module in model.modules():
            if id(config := vars(module).get("config")) in copies:
                vars(module)["config"] = copies[id(config)]
    if any(hasattr(module, "is_transposed") for module in model.modules()):
        model.set_experts_implementation("eager")  # which indexes one expert at a time
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if all(
        x.config._attn_implementation == "sdpa" and x._supports_attention_backend for x in parts
    ):
        model.set_attn_implementation(NAME)
    for part in parts:  # `tie_weights` looks among the parameters, and packed ties need no renewing
        own = {name for name, _ in part.named_parameters(remove_duplicate=False)}
        ties = getattr(part, "all_tied_weights_keys", {})
        if not ties.keys() <= own:
            part._tied_weights_keys = {name: ties[name] for name in ties.keys() & own}
        vars(part).update(hf_quantizer=Quantizer(Config()), is_quantized=False)
    vars(model).pop("quantization_method", None)
    vars(model.config).pop("quantization_config", None)


register_quantization_config(NAME)(Config)
register_quantizer(NAME)(Quantizer)
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
