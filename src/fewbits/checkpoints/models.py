"""What names and a configuration tell of a model's layers, since a file records no classes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

Config: TypeAlias = Mapping[str, Any] | None

_EMBEDDING = re.compile(
    r"(^|\.)(\w*embed(dings?|_tokens|_in|_positions)?|\w*_emb|wte|wpe|shared"
    r"|relative_attention_bias)\.weight$"
)
_HEAD = re.compile(r"(^|\.)lm_head\.|^(output|embed_out|head)\.weight$|predictions\.decoder\.")
_ROUTER = re.compile(r"\.(gate|router(\.\w+)?|shared_expert_gate)\.weight$")
# Layers that vLLM joins into one matrix, which can have only one global scale.
_JOINED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv"),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "qkv_a"),
}
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def delicate_part(name: str) -> str | None:
    """What a matrix is, if it is one that is usually left wide."""
    parts = {"embedding": _EMBEDDING, "output head": _HEAD, "router": _ROUTER}
    return next((part for part, pattern in parts.items() if pattern.search(name)), None)


def is_linear(name: str, shape: tuple[int, ...], config: Config) -> bool:
    """Whether transformers would load the tensor into an nn.Linear."""
    conv1d = (config or {}).get("model_type") in _CONV1D_MODELS and not _HEAD.search(name)
    return len(shape) == 2 and name.endswith(".weight") and not (conv1d or _EMBEDDING.search(name))


def joined_with(name: str) -> str:
    """A key that is the same for matrices that must share their global scale."""
    *path, layer, parameter = ["", *name.split(".")]
    return ".".join([*path, f"<{_JOINED[layer]}>", parameter]) if layer in _JOINED else name


def is_stored_transposed(name: str, shape: tuple[int, ...], config: Config) -> bool:
    """Whether the dense tensor is (experts, inputs, outputs), unlike the quantized one."""
    experts = len(shape) == 3 and name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    return experts and (config or {}).get("model_type") == "gpt_oss"


def unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that says nothing of quantization."""
    copy = {key: value for key, value in config.items() if key not in _QUANTIZATION_KEYS}
    if isinstance(copy.get("text_config"), dict):
        copy["text_config"] = unquantized(copy["text_config"])
    return copy
