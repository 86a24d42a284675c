"""The kinds of model that we translate between transformers and llama.cpp, and their tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LAYER = re.compile(r"(?:^blk|(?<=^model\.)layers)\.(\d{1,9})\.")  # in a name of either kind
_ENDS = ("model.embed_tokens", "model.norm", "lm_head")
_NORMS = "input_layernorm post_attention_layernorm"
_ATTENTION = f"{_NORMS} self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj"
_MLP, _QK = "mlp.gate_proj mlp.up_proj mlp.down_proj", "self_attn.q_norm self_attn.k_norm"
_SANDWICH = "pre_feedforward_layernorm post_feedforward_layernorm"
_EXPERTS = "mlp.gate mlp.experts.*.gate_proj mlp.experts.*.up_proj mlp.experts.*.down_proj"
_SHARED = "mlp.shared_expert_gate " + _MLP.replace("mlp", "mlp.shared_expert")
_MIXTRAL = {
    f"block_sparse_moe.experts.*.{ours}": f"mlp.experts.*.{theirs}_proj"
    for ours, theirs in (("w1", "gate"), ("w2", "down"), ("w3", "up"))
}


class Family(NamedTuple):
    """A `model_type` of transformers."""

    name: str
    architecture: str  # llama.cpp's name
    model_class: str
    modules: str  # of a layer, as its checkpoints name them; * is an expert's number
    assumed: Mapping[str, Any]  # the settings that llama.cpp takes for granted
    defaults: Mapping[str, Any]  # what transformers takes a setting to be if it is left out
    is_interleaved: bool = (
        False  # whether llama.cpp wants the two values of a rotation side by side
    )
    window_pattern: int = 0  # every so many layers, one has no sliding window
    is_gemma: bool = False  # whose norms multiply by 1 + w, which is what llama.cpp stores

    @property
    def has_experts(self) -> bool:
        return "*" in self.modules


_SILU, _GELU = {"hidden_act": "silu"}, {"hidden_activation": "gelu_pytorch_tanh"}
_QWEN = _SILU | {"use_sliding_window": False}
_SPARSE = _QWEN | {"decoder_sparse_step": 1, "mlp_only_layers": []}
_MISTRAL = {"num_key_value_heads": 8, "sliding_window": 4096}
_GEMMA = {"head_dim": 256, "query_pre_attn_scalar": 256, "tie_word_embeddings": True}
_GEMMA2 = _GEMMA | {
    "sliding_window": 4096,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}
# The configuration of a Gemma 3 that also sees leaves out all of these.
_GEMMA3 = _GEMMA | {
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208},
    **{"max_position_embeddings": 131072, "rope_theta": 1e6, "sliding_window": 4096},
}
_DENSE = f"{_ATTENTION} {_MLP}"

# A file gets the first family with its architecture, and with experts if the file has them.
FAMILIES = [
    Family("llama", "llama", "LlamaForCausalLM", _DENSE, _SILU, {}, is_interleaved=True),
    Family("mistral", "llama", "MistralForCausalLM", _DENSE, _SILU, _MISTRAL, is_interleaved=True),
    Family(
        "mixtral",
        "llama",
        "MixtralForCausalLM",
        f"{_ATTENTION} block_sparse_moe.gate {' '.join(_MIXTRAL)}",
        _SILU,
        {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        is_interleaved=True,
    ),
    Family("qwen2", "qwen2", "Qwen2ForCausalLM", _DENSE, _QWEN, {}),
    Family("qwen3", "qwen3", "Qwen3ForCausalLM", f"{_DENSE} {_QK}", _QWEN, {"head_dim": 128}),
    Family(
        "qwen2_moe",
        "qwen2moe",
        "Qwen2MoeForCausalLM",
        f"{_ATTENTION} {_EXPERTS} {_SHARED}",
        _SPARSE | {"norm_topk_prob": False},
        {},
    ),
    Family(
        "qwen3_moe",
        "qwen3moe",
        "Qwen3MoeForCausalLM",
        f"{_ATTENTION} {_QK} {_EXPERTS}",
        _SPARSE | {"norm_topk_prob": True},
        {"norm_topk_prob": False},
    ),
    Family("gemma", "gemma", "GemmaForCausalLM", _DENSE, {}, _GEMMA, is_gemma=True),
    Family(
        "gemma2",
        "gemma2",
        "Gemma2ForCausalLM",
        f"{_DENSE} {_SANDWICH}",
        _GELU,
        _GEMMA2,
        window_pattern=2,
        is_gemma=True,
    ),
    Family(
        "gemma3_text",
        "gemma3",
        "Gemma3ForCausalLM",
        f"{_DENSE} {_SANDWICH} {_QK}",
        _GELU | {"attn_logit_softcapping": None, "use_bidirectional_attention": False},
        _GEMMA3,
        window_pattern=6,
        is_gemma=True,
    ),
    Family(
        "phi3",
        "phi3",
        "Phi3ForCausalLM",
        f"{_NORMS} self_attn.qkv_proj self_attn.o_proj mlp.gate_up_proj mlp.down_proj",
        _SILU,
        {},
    ),
]


def of_file(architecture: str, has_experts: bool) -> Family | None:
    fitting = (
        x for x in FAMILIES if (x.architecture, x.has_experts) == (architecture, has_experts)
    )
    return next(fitting, None)


@cache
def _names(architecture: str, modules: str) -> dict[str, str]:
    import gguf

    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(number, 1)
    names = {module: module for module in _ENDS}
    for module in modules.split():
        stack = _MIXTRAL.get(module, module).replace(".*", "")
        names[f"model.layers.0.{module}"] = f"model.layers.0.{stack}"
    return {ours: found for ours, key in names.items() if (found := table.get_name(key))}


def names(family: Family) -> dict[str, str]:
    """llama.cpp's name for each module outside the layers, and for each one in layer 0.

    They come from the gguf package's table, as they do in transformers and in llama.cpp.
    """
    return _names(family.architecture, family.modules)


def renamed(name: str, table: Mapping[str, str]) -> str | None:
    """A tensor's name through a table of `names`, or through its reverse."""
    module, _, suffix = name.rpartition(".")
    layer = found[1] if (found := LAYER.search(module)) else "0"
    other = (
        table.get(module.replace(f".{layer}.", ".0.", 1)) if suffix in ("weight", "bias") else None
    )
    return other and f"{other.replace('.0.', f'.{layer}.', 1)}.{suffix}"


def interleaving(family: Family, name: str, rows: int, head_dim: int) -> NDArray[np.intp] | None:
    """Which of transformers' rows each row of llama.cpp's tensor is, or None if they agree.

    transformers rotates value i of a head with value i + head_dim / 2, and llama.cpp with i + 1.
    """
    if not (family.is_interleaved and re.search(r"\.attn_[qk]\.", name)):
        return None
    if head_dim % 2 or rows % head_dim:
        raise ValueError(
            f"tensor {name!r} has {rows} rows, which are not whole heads of {head_dim}."
        )
    return np.arange(rows).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel()


def holds_one(family: Family, name: str) -> bool:
    """Whether llama.cpp's tensor is transformers' plus 1."""
    return family.is_gemma and name.endswith("norm.weight")
