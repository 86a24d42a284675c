"""What names and a configuration tell of a model's layers, since a file records no classes."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

Config: TypeAlias = Mapping[str, Any] | None

_EMBEDDING = re.compile(
    r"(^|\.)(\w*embed(dings?|_tokens\w*|_in|_positions)?|\w*_emb|wte|wpe|shared"
    r"|relative_attention_bias)(\.\d+)?\.weight$"
)
_HEADS = (
    *("lm_head", "lm_head.decoder", "cls.predictions.decoder", "predictions.decoder", "decoder"),
    *("embed_out", "vocab_projector", "proj_out", "output_projection", "generator_lm_head"),
    *("language_model.lm_head", "output", "head"),
)
_ROUTER = re.compile(r"\.(gate|router(\.\w+)?|shared_expert_gate)\.weight$")
# Layers that vLLM joins into one matrix, which can have only one global scale.
_JOINED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv"),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "qkv_a"),
}
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def delicate_part(name: str, shape: tuple[int, ...], config: Config) -> str | None:
    """What a matrix is, if it is one that is usually left wide."""
    if name.removesuffix(".weight") in _HEADS or name.endswith(".lm_head.weight"):
        return "output head"
    by_size = shape[0] == (config or {}).get("vocab_size") and not re.search(r"\.\d+\.", name)
    if by_size or _EMBEDDING.search(name):
        return "embedding"
    return "router" if _ROUTER.search(name) else None


def is_linear(name: str, shape: tuple[int, ...], config: Config) -> bool:
    """Whether transformers would load the tensor into an nn.Linear."""
    if len(shape) != 2 or not name.endswith(".weight"):
        return False
    part = delicate_part(name, shape, config)
    conv1d = (config or {}).get("model_type") in _CONV1D_MODELS
    return part == "output head" or not (conv1d or part == "embedding")


def tied_heads(modules: Collection[str]) -> Collection[str]:
    """Linear layers that a model may have although its file does not, since they are tied."""
    return _HEADS[:1] if "model.embed_tokens" in modules else _HEADS


def joined_with(name: str) -> str:
    """A key that is the same for matrices that must share their global scale."""
    *path, layer, parameter = ["", *name.split(".")]
    return ".".join([*path, f"<{_JOINED[layer]}>", parameter]) if layer in _JOINED else name


def is_gpt_oss_experts(name: str, shape: tuple[int, ...], config: Config) -> bool:
    """Their dense tensor is (experts, inputs, outputs), unlike their quantized one."""
    experts = len(shape) == 3 and name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    return experts and (config or {}).get("model_type") == "gpt_oss"


def unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that says nothing of quantization."""
    copy = {key: value for key, value in config.items() if key not in _QUANTIZATION_KEYS}
    if isinstance(copy.get("text_config"), dict):
        copy["text_config"] = unquantized(copy["text_config"])
    return copy
