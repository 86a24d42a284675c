"""What fewbits adds to transformers' registries: a quantizer, and attention with its mask."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.core_model_loading import ConversionOps
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fewbits.checkpoints.files import WEIGHTS_KEY
from fewbits.errors import warn
from fewbits.torch import saving
from fewbits.torch.products import attend, autocast

NAME = "fewbits"
_StateAndMetadata: TypeAlias = tuple[dict[str, Tensor] | None, dict[str, str]]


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
    """Our attention for transformers. It takes sdpa's masks, and leaves other cases to sdpa."""
    has_extras = any(options.get(x) is not None for x in ("position_bias", "cache", "softcap"))
    is_learnt = attention_mask is not None and attention_mask.requires_grad
    is_supported = query.is_cpu and query.itemsize <= 4 and not (dropout or has_extras or is_learnt)
    if torch.compiler.is_compiling() or not is_supported:
        given = query, key, value, attention_mask, dropout, scaling, is_causal
        return sdpa_attention_forward(module, *given, **options)[0], None
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_causal = is_causal and attention_mask is None and query.shape[2] > 1
    q, k, v = map(autocast, (query, key, value))
    result = attend(q, k, v, attention_mask, bool(is_causal), scaling)
    return result.transpose(1, 2).contiguous(), None


class Config(QuantizationConfigMixin):
    """The quantization config of a packed model. Pickles name this class and `Quantizer`."""

    def __init__(self, **described: Any) -> None:
        self.__dict__.update({"quant_method": NAME} | described)


class _Converting(ConversionOps):
    def __init__(self, conversions: dict[str, Callable[[Tensor], Tensor]]) -> None:
        self.conversions = conversions

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        tensors = {name: x[0] if isinstance(x, list) else x for name, x in input_dict.items()}
        return {name: self.conversions.get(name, lambda x: x)(x) for name, x in tensors.items()}


class Loading(Config):
    """The config during loading. `plan(empty model)` gives each tensor's conversion, by name.

    `renaming`, if there is any, takes the place of the model's own conversions of a checkpoint.
    """

    def __init__(
        self,
        plan: Callable[[nn.Module], dict[str, Callable[[Tensor], Tensor]]],
        renaming: list[Any] | None = None,
    ) -> None:
        super().__init__()
        self.plan, self.renaming = plan, renaming

    def __deepcopy__(self, memo: object) -> Loading:
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": NAME}


def describe(config: Any, settings: dict[str, Any]) -> None:
    """Make a model's configuration match its saved files, since it may be saved over theirs.

    transformers leaves out the entry that stops it from misreading some files. In its place comes
    a `quant_method` of None, which stops it too.
    """
    vars(config).pop("quantization_config", None)
    if described := settings.get("quantization_config"):
        is_refused = WEIGHTS_KEY in settings
        config.quantization_config = {"quant_method": None} if is_refused else described


def _of_an_old_pickle(model: Any) -> _StateAndMetadata:
    """The tensors to save for a model pickled without `PackedModel`, by transformers' own method.

    That method renames whatever it is given, so its renaming is switched off: ours has done it.
    """
    own = vars(model)
    own.setdefault("_fewbits_conversions", own.get("_weight_conversions"))
    own["_weight_conversions"] = own["_fewbits_conversions"]
    saved = saving.prepare(model)
    own["_weight_conversions"] = []
    describe(model.config, saved.settings)
    for warning in saved.warnings:
        warn(f"save_pretrained: {warning}", UserWarning)
    return saved.tensors, saved.metadata


class Quantizer(HfQuantizer):
    _conversions: dict[str, Callable[[Tensor], Tensor]]
    _given: _StateAndMetadata | None = None

    def validate_environment(self, *_: Any, **__: Any) -> None:
        if not isinstance(self.quantization_config, Loading):
            raise ValueError(
                "Load a packed model with fewbits.torch.from_pretrained(name, scheme)."
            )

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        assert isinstance(self.quantization_config, Loading)
        self._conversions = self.quantization_config.plan(model)

    def update_weight_conversions(self, *args: Any, **kwargs: Any) -> Any:
        renaming = getattr(self.quantization_config, "renaming", None)
        return renaming or super().update_weight_conversions(*args, **kwargs)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._conversions

    def get_quantize_ops(self) -> ConversionOps:
        return _Converting(self._conversions)

    @contextmanager
    def giving(self, tensors: dict[str, Tensor] | None, metadata: dict[str, str]) -> Iterator[None]:
        """Within the block, transformers saves these."""
        self._given = tensors, metadata
        try:
            yield
        finally:
            self._given = None

    def get_state_dict_and_metadata(self, model: Any) -> _StateAndMetadata:
        return self._given or _of_an_old_pickle(model)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


register_quantization_config(NAME)(Config)
register_quantizer(NAME)(Quantizer)
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
