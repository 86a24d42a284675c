"""Inferring a model's layers from tensor names and its configuration: files hold no classes."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from fewbits.checkpoints.files import WEIGHTS_KEY

ModelConfig: TypeAlias = Mapping[str, Any] | None

_EMBEDDING = re.compile(
    r"(^|\.)(\w*embed(dings?|_tokens\w*|_in|_positions)?|\w*_emb|wte|wpe|vte|shared"
    r"|relative_attention_bias)(\.\d+)?\.weight$"
)
_HEADS = (
    *("lm_head", "lm_head.decoder", "cls.predictions.decoder", "predictions.decoder", "decoder"),
    *("embed_out", "vocab_projector", "proj_out", "output_projection", "generator_lm_head"),
    *("language_model.lm_head", "output", "head"),
)
_TASK_HEADS = ("score", "classifier", "classifier.dense", "classifier.out_proj", "qa_outputs")
_ROUTER = re.compile(r"\.(gate|router(\.\w+)?|shared_expert_gate)\.weight$")
EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")  # matches an expert's number
# Sibling layers that vLLM 0.36 joins into one matrix, in the order of their rows there.
_JOINED = [
    layers.split()
    for layers in (
        "q_proj k_proj v_proj index_q_proj index_k_proj b_proj f_a_proj g_a_proj g_proj gate_proj"
        " o_gate_proj output_gate_proj",
        "gate_proj up_proj dense_h_to_4h",
        "q_a_proj kv_a_proj_with_mqa g_proj",
        "query key value",
        "query_net key_net value_net",
        "q k v",
        "wq wk wv weights_proj",
        "wq_a wkv wgate",
        "wq_du wk_dv wv_dv wr_du",
        "key_proj value_proj",
        "key_value_projection key_gate_projection",
        "in_proj_qkv in_proj_z",
        "in_proj_b in_proj_a",
        "input_mix_weight_down block_inject_weight",
        "w1 w3",
        "fc1 fc3",
    )
]
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", WEIGHTS_KEY)


def is_model(config: Mapping[str, Any]) -> bool:
    """Whether a config.json is one of transformers' or diffusers'."""
    return "model_type" in config or "_class_name" in config


def types(config: Mapping[str, Any]) -> set[str]:
    """The `model_type` of the model and of each of its parts."""
    parts = (types(value) for value in config.values() if isinstance(value, Mapping))
    return {str(config.get("model_type"))}.union(*parts)


def _is_head(name: str) -> bool:
    return name.removesuffix(".weight") in _HEADS or name.endswith(".lm_head.weight")


def delicate_part(name: str, shape: tuple[int, ...], config: ModelConfig) -> str | None:
    """ "output head", "embedding" or "router" for a matrix that is usually left unquantized."""
    if _is_head(name):
        return "output head"
    by_size = shape[0] == (config or {}).get("vocab_size") and not re.search(r"\.\d+\.", name)
    if by_size or _EMBEDDING.search(name):
        return "embedding"
    return "router" if _ROUTER.search(name) else None


def is_linear(name: str, shape: tuple[int, ...], config: ModelConfig) -> bool:
    """Whether transformers would load the tensor into an nn.Linear."""
    if len(shape) != 2 or not name.endswith(".weight"):
        return False
    part, kind = delicate_part(name, shape, config), (config or {}).get("model_type")
    if part == "output head":
        return kind != "deepseek_v4"  # whose head it renames, but not the head's scale
    return kind not in _CONV1D_MODELS and part != "embedding"


def is_conv1d(name: str, config: ModelConfig) -> bool:
    """Whether the tensor is the weight of GPT-2's linear layer, which is (inputs, outputs)."""
    return (config or {}).get("model_type") in _CONV1D_MODELS and bool(_CONV1D.search(name))


def other_layers(modules: Collection[str], quantized: Collection[str]) -> set[str]:
    """The names of the unquantized linear layers, in every form that a loader may know them by.

    A tied head, or a new one for another task, is a layer although the file has no tensor for it.
    And transformers gives routers other names than the file does.
    """
    heads: tuple[str, ...] = _HEADS[:1] if "model.embed_tokens" in modules else _HEADS
    if any(_is_head(f"{module}.weight") for module in quantized):
        heads = ()
    routers = {module for module in modules if _ROUTER.search(f"{module}.weight")}
    renamed = [r"re:.*\.(gate|router)$"] if routers and routers.isdisjoint(quantized) else []
    return {*modules, *heads, *_TASK_HEADS, *renamed} - set(quantized)


def joined(names: Iterable[str]) -> list[list[str]]:
    """Among these weights, the sets of two or more that vLLM joins into one matrix."""
    siblings: dict[str, dict[str, str]] = {}
    for name in names:
        if name.endswith(".weight"):
            parent, _, layer = name.removesuffix(".weight").rpartition(".")
            siblings.setdefault(parent, {})[layer] = name
    found = []
    for children in siblings.values():
        for layers in _JOINED:
            if len(present := [layer for layer in layers if layer in children]) > 1:
                found.append([children.pop(layer) for layer in present])
    return found


def is_gpt_oss_experts(name: str, shape: tuple[int, ...], config: ModelConfig) -> bool:
    """Whether a tensor is gpt-oss's experts: (experts, inputs, outputs) only when dense."""
    experts = len(shape) == 3 and name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    return experts and (config or {}).get("model_type") == "gpt_oss"


def unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a configuration without its quantization entries."""
    copy = {key: value for key, value in config.items() if key not in _QUANTIZATION_KEYS}
    if isinstance(copy.get("text_config"), dict):
        copy["text_config"] = unquantized(copy["text_config"])
    return copy
