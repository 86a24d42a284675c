"""A model's settings, between config.json and a GGUF file's metadata.

transformers' own table for this leaves out rotary scaling, so it misreads Llama 3.1 and Gemma 3,
and it goes one way only.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fewbits.checkpoints.ggml.families import Family
from fewbits.checkpoints.settings import Settings, brief

Factors: TypeAlias = dict[str, NDArray[np.float32]]  # what divides each rotary frequency, by tensor
FREQS, _SHORT, _LONG = (f"rope_{x}.weight" for x in ("freqs", "factors_short", "factors_long"))
FACTORS = (FREQS, _SHORT, _LONG)

_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_EXPERT_SIZES = {
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}
_HARMLESS = (
    *("vocab_size", "pooling_type", "use_parallel_residual", "tensor_data_layout"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length", "expert_count"),
    *("expert_group_count", "expert_group_used_count", *_EXPERT_SIZES),
)
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_MOST_LAYERS = 4096
_SLIDING, _FULL = "sliding_attention", "full_attention"


class _Keys(Settings):
    """An architecture's metadata, which remembers what has been asked for."""

    def __init__(self, metadata: Settings, architecture: str) -> None:
        prefix = f"{architecture}."
        own = {k.removeprefix(prefix): x for k, x in metadata.raw.items() if k.startswith(prefix)}
        super().__init__(own, metadata.where)
        self.unread = set(own) - set(_HARMLESS)

    def get(self, key: str, default: Any) -> Any:
        self.unread.discard(key)
        return super().get(key, default)


def _positive(settings: Settings, key: str, default: float) -> float:
    if not 0 < (number := float(settings.get(key, float(default)))) < math.inf:
        raise settings.refuse(key, "a positive number")
    return number


def _llama3_factors(rope: Mapping[str, Any], width: int) -> NDArray[np.float32]:
    """Slow frequencies are divided by the factor, fast ones are kept, and those between blend."""
    low, high, context = (rope[key] for key in _LLAMA3)
    turns = context * rope["rope_theta"] ** (-np.arange(0, width, 2) / width) / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / ((1 - kept) / rope["factor"] + kept), np.float32)


def _layer_types(pattern: int, layers: int) -> list[str]:
    return [_SLIDING if (i + 1) % pattern else _FULL for i in range(layers)]


def _query_scalar(family: Family, config: Mapping[str, Any]) -> int:
    """llama.cpp has no key for it. It knows the one size of Gemma that differs by its depth."""
    is_27b = (family.architecture, config["num_hidden_layers"]) in (("gemma2", 46), ("gemma3", 62))
    return int(
        config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    )


def _rope_of_file(keys: _Keys, factors: Factors, width: int, context: int) -> dict[str, Any]:
    rope: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": _positive(keys, "rope.freq_base", 1e4),
    }
    original = {
        "original_max_position_embeddings": keys.size(
            "rope.scaling.original_context_length", context
        )
    }
    kind = keys.get("rope.scaling.type", "linear")
    older = keys.get("rope.scale_linear", 0.0)
    factor = (
        _positive(keys, "rope.scaling.factor", older)
        if keys.get("rope.scaling.factor", older)
        else 1.0
    )
    if any(x.shape != (width // 2,) for x in factors.values()) or {*factors} & {
        _SHORT,
        _LONG,
    } not in (set(), {_SHORT, _LONG}):
        raise ValueError(
            f"{keys.where}: {min(factors)} does not fit {width // 2} rotary frequencies."
        )
    if kind not in ("none", "linear", "yarn", "longrope") or (factors and factor != 1):
        raise keys.refuse("rope.scaling.type", "linear or yarn, and without a tensor of factors")
    if FREQS in factors:
        llama3 = rope | _LLAMA3 | {"rope_type": "llama3", "factor": float(factors[FREQS].max())}
        if np.allclose(_llama3_factors(llama3, width), factors[FREQS], rtol=1e-5):
            return llama3
    if factors:  # the one kind in transformers that takes any factors
        short, long = (factors.get(name, factors.get(FREQS)) for name in (_SHORT, _LONG))
        assert short is not None
        assert long is not None
        stretch = context / original["original_max_position_embeddings"]
        rope |= {
            "rope_type": "longrope",
            "short_factor": short.tolist(),
            "long_factor": long.tolist(),
        }
        gain = float(keys.get("rope.scaling.attn_factor", 1.0))
        return rope | original | {"factor": stretch, "attention_factor": gain}
    if kind == "yarn":
        defaults = zip(_YARN.items(), (32.0, 1.0, True), strict=True)
        rope |= original | {ours: keys.get(f"rope.scaling.{key}", x) for (key, ours), x in defaults}
    return rope if factor == 1 or kind == "none" else rope | {"rope_type": kind, "factor": factor}


def _window_of_file(keys: _Keys, default: int) -> int | None:
    key = "attention.sliding_window"
    return keys.size(key, default) if keys.get(key, default) else None


def _windows_of_file(keys: _Keys, family: Family, layers: int) -> dict[str, Any]:
    window = _window_of_file(keys, 4096 if family.name == "gemma2" else 0)
    given = keys.raw.get("attention.sliding_window_pattern")
    if isinstance(given, list) and len(given) == layers:
        types = [_SLIDING if x else _FULL for x in keys.get("attention.sliding_window_pattern", [])]
    else:
        pattern = keys.size("attention.sliding_window_pattern", family.window_pattern)
        types = _layer_types(pattern, layers)
    return (
        {"sliding_window": window, "layer_types": types}
        if window
        else {"layer_types": [_FULL] * layers}
    )


def to_config(family: Family, metadata: Settings, factors: Factors) -> dict[str, Any]:
    """The settings that the metadata gives. A key that means nothing to us is refused."""
    keys = _Keys(metadata, family.architecture)
    config: dict[str, Any] = {"model_type": family.name, "architectures": [family.model_class]}
    config |= {**family.assumed, **{ours: keys.size(key, 0) for key, ours in _SIZES.items()}}
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    if layers > _MOST_LAYERS:
        raise keys.refuse("block_count", f"at most {_MOST_LAYERS}")
    width = config["head_dim"] = keys.size("attention.key_length", config["hidden_size"] // heads)
    config["num_key_value_heads"] = keys.size("attention.head_count_kv", heads)
    if heads % config["num_key_value_heads"]:
        raise keys.refuse("attention.head_count_kv", f"a divisor of the {heads} heads")
    config["rms_norm_eps"] = _positive(keys, "attention.layer_norm_rms_epsilon", 1e-6)
    turning = keys.size("rope.dimension_count", width)
    if keys.size("attention.value_length", width) != width:
        raise keys.refuse("attention.value_length", f"the keys' length, {width}")
    if turning != width and family.name != "phi3":
        raise keys.refuse("rope.dimension_count", f"the length of a head, {width}")
    if not keys.get("attention.causal", True):
        raise keys.refuse("attention.causal", "true")
    rope = _rope_of_file(keys, factors, turning, config["max_position_embeddings"])
    if family.name == "phi3":
        rope["partial_rotary_factor"] = turning / width
        original = "original_max_position_embeddings"
        config[original] = rope.get(original, config["max_position_embeddings"])
    if family.window_pattern:
        config |= _windows_of_file(keys, family, layers)
        config["query_pre_attn_scalar"] = _query_scalar(family, config)
        usual = {cap: float(family.defaults.get(cap, 0)) for cap in _CAPS}
        config |= {cap: float(keys.get(cap, usual[cap])) or None for cap in _CAPS}
    elif family.name in ("phi3", "mixtral"):
        config["sliding_window"] = _window_of_file(keys, 0)
    if family.name == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": _positive(keys, "rope.freq_base_swa", 1e4)}
        rope = {_FULL: rope, _SLIDING: local}
    if family.has_experts:
        config[_expert_count(family)] = experts = keys.size("expert_count", 0)
        if keys.size("expert_used_count", 0) > experts:
            raise keys.refuse("expert_used_count", f"at most the {experts} experts")
        config |= {
            ours: keys.size(key, 0) for key, ours in _EXPERT_SIZES.items() if key in keys.raw
        }
    if keys.unread:
        key = f"{family.architecture}.{min(keys.unread)}"
        raise ValueError(f"{keys.where} has the setting {brief(key)}, which is not understood.")
    return config | {"rope_parameters": rope}


def _expert_count(family: Family) -> str:
    return "num_local_experts" if family.name == "mixtral" else "num_experts"


def _rope_of_config(config: Settings) -> tuple[Settings, float]:
    """The rotary settings, in the form of transformers 4 or 5, and the base of sliding layers."""
    rope = config.section("rope_parameters") or config.section("rope_scaling")
    if rope.section(_SLIDING).get("rope_type", "default") != "default":
        raise rope.section(_SLIDING).refuse("rope_type", "default, for a GGUF file")
    local = rope.section(_SLIDING).get("rope_theta", config.get("rope_local_base_freq", 1e4))
    rope = rope.section(_FULL) or rope
    given = {"rope_theta": config.get("rope_theta", 1e4), "rope_type": rope.get("type", "default")}
    return Settings(given | rope.raw, rope.where), float(local)


def _rope_keys(rope: Settings, width: int, context: int) -> tuple[dict[str, Any], Factors]:
    keys: dict[str, Any] = {"rope.freq_base": float(rope.get("rope_theta", 0.0))}
    kind, factor = rope.get("rope_type", ""), float(rope.get("factor", 1.0))
    for key in ("mscale", "attention_factor", "mrope_section"):
        if rope.raw.get(key) and (kind, rope.raw[key]) != ("longrope", 1):
            raise rope.refuse(key, "left out, for a GGUF file")
    if rope.get("partial_rotary_factor", 1.0) != 1:
        raise rope.refuse("partial_rotary_factor", "1, for a GGUF file")
    if kind == "llama3":
        numbers = {key: rope.get(key, float(x)) for key, x in (_LLAMA3 | {"rope_theta": 0}).items()}
        return keys, {FREQS: _llama3_factors(numbers | {"factor": factor}, width)}
    if kind == "longrope" and rope.get("short_factor", []) == rope.get("long_factor", []):
        return keys, {FREQS: np.array(rope.get("long_factor", []), np.float32)}
    if kind not in ("default", "linear", "yarn"):
        raise rope.refuse("rope_type", "default, linear, yarn or llama3, for a GGUF file")
    if kind != "default":
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    if kind == "yarn":
        keys["rope.scaling.original_context_length"] = rope.size(
            "original_max_position_embeddings", context
        )
        for (key, ours), usual in zip(_YARN.items(), (32.0, 1.0, True), strict=True):
            if (value := rope.get(ours, usual)) != usual:
                keys[f"rope.scaling.{key}"] = type(usual)(value)
    return keys, {}


def _window_keys(config: Settings, family: Family, layers: int) -> dict[str, Any]:
    usual = _layer_types(family.window_pattern, layers)
    pattern = config.size("sliding_window_pattern", family.window_pattern)
    types = config.names("layer_types") or _layer_types(pattern, layers)
    keys: dict[str, Any] = {
        cap: float(config.get(cap, 0.0)) for cap in _CAPS if config.raw.get(cap)
    }
    if family.name == "gemma2" and (absent := set(_CAPS) - set(keys)):
        raise config.refuse(min(absent), "a number, which llama.cpp always applies")
    keys["attention.sliding_window"] = config.size("sliding_window", 0)
    if types != usual:
        keys["attention.sliding_window_pattern"] = [kind == _SLIDING for kind in types]
    return keys


def from_config(family: Family, given: Settings) -> tuple[dict[str, Any], Factors]:
    """The metadata, without its prefix. A setting that llama.cpp would not follow is refused."""
    config = Settings({**family.defaults, **given.raw}, given.where)
    keys: dict[str, Any] = {key: config.size(ours, 0) for key, ours in _SIZES.items()}
    heads, layers = keys["attention.head_count"], keys["block_count"]
    width = config.size("head_dim", keys["embedding_length"] // heads)
    keys |= dict.fromkeys(
        ("attention.key_length", "attention.value_length", "rope.dimension_count"), width
    )
    keys["attention.head_count_kv"] = config.size("num_key_value_heads", heads)
    keys["attention.layer_norm_rms_epsilon"] = float(config.get("rms_norm_eps", 1e-6))
    keys["vocab_size"] = config.size("vocab_size", 0)
    assumed = dict(family.assumed)
    rope, local = _rope_of_config(config)
    if family.window_pattern:
        keys |= _window_keys(config, family, layers)
        assumed["query_pre_attn_scalar"] = _query_scalar(family, config.raw)
    elif (
        family.is_interleaved
    ):  # llama.cpp's Mistral has no window, so it must stop where that starts
        keys["context_length"] = min(keys["context_length"], config.size("sliding_window", 2**31))
    if family.name == "gemma3_text":
        keys["rope.freq_base_swa"] = local
    if family.has_experts:
        keys["expert_count"] = config.size("num_experts", config.get("num_local_experts", 0))
        keys |= {
            key: config.size(ours, 0) for key, ours in _EXPERT_SIZES.items() if config.raw.get(ours)
        }
    for key, value in assumed.items():
        if config.raw.get(key) not in (None, value):
            raise config.refuse(key, f"{value!r}, which llama.cpp takes it to be")
    scaling, factors = _rope_keys(rope, width, keys["context_length"])
    if factors and not family.is_interleaved:
        raise rope.refuse(
            "rope_type", f"default, linear or yarn, for llama.cpp's {family.architecture}"
        )
    return keys | scaling, factors
