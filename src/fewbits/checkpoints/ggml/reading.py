"""A GGUF file's model, as transformers would have it: its configuration and named weights."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from fewbits.arrays.quantized import Quantized, from_stored, grids_in
from fewbits.checkpoints.ggml import families, hyperparameters, vocabulary
from fewbits.checkpoints.ggml.families import Family
from fewbits.checkpoints.ggml.tensors import PLAIN, File, Tensor
from fewbits.checkpoints.settings import brief
from fewbits.checkpoints.source import Weight
from fewbits.ops.convert.cast import cast
from fewbits.ops.convert.quantize import dequantize

_TABLE, _HEAD = "token_embd.weight", "output.weight"


def architecture_of(file: File) -> str:
    return file.metadata.get("general.architecture", "")


def family_of(file: File) -> Family | None:
    """None for a kind of model that we do not translate, and for a mere collection of tensors."""
    name, metadata = architecture_of(file), file.metadata
    if _TABLE not in file.tensors or f"{name}.block_count" not in metadata.raw:
        return None
    return families.of_file(name, bool(metadata.raw.get(f"{name}.expert_count")))


def is_tied(file: File) -> bool:
    return _HEAD not in file.tensors


def floats(tensor: Tensor) -> Any:
    value = tensor.read()
    return dequantize(value) if isinstance(value, Quantized) else cast(value, "float32")


def _require_sizes(file: File, config: dict[str, Any]) -> None:
    """transformers makes room for the model that is stated, so a lying header must stop here."""
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    counts = Counter(int(found[1]) for found in map(families.LAYER.search, file.tensors) if found)
    if set(counts) != set(range(layers)) or 2 * min(counts.values()) < max(counts.values()):
        raise ValueError(
            f"{file.path} states {layers} layers, but holds {len(counts)}, or not all whole."
        )
    if (tokens := len(file.metadata.get("tokenizer.ggml.tokens", []))) > config["vocab_size"]:
        raise ValueError(
            f"{file.path} has {tokens} tokens, but {_TABLE} has only {config['vocab_size']} rows."
        )
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    stack = [n for key in ("num_experts", "num_local_experts") if (n := config.get(key))]
    shapes = {
        _TABLE: (config["vocab_size"], width),
        "blk.0.attn_output.weight": (width, config["num_attention_heads"] * config["head_dim"]),
        f"blk.0.ffn_down{'_exps' * len(stack)}.weight": (*stack, width, inner),
    }
    for name, shape in shapes.items():
        if name not in file.tensors or file.tensors[name].shape != shape:
            raise ValueError(
                f"{file.path} lacks {name} of shape {list(shape)}, which its metadata calls for."
            )


def configuration(file: File, family: Family) -> dict[str, Any]:
    tensors = file.tensors
    factors = {name: floats(tensors[name]) for name in hyperparameters.FACTORS if name in tensors}
    config = hyperparameters.to_config(family, file.metadata, factors)
    config |= {"vocab_size": tensors[_TABLE].shape[0], "tie_word_embeddings": is_tied(file)}
    if family.name in ("llama", "qwen3", "qwen3_moe"):
        config["attention_bias"] = "blk.0.attn_output.bias" in tensors
    if family.name == "llama":
        config["mlp_bias"] = "blk.0.ffn_down.bias" in tensors
    for key, name in (("moe", "ffn_down_exps"), ("shared_expert", "ffn_down_shexp")):
        if family.name != "mixtral" and (down := tensors.get(f"blk.0.{name}.weight")):
            config[f"{key}_intermediate_size"] = down.shape[-1]
    # Files of 16-bit floats keep their norms in float32. Blocks have no type of their own.
    kinds = {tensor.kind for tensor in tensors.values()} - {"f32"}
    config["dtype"] = PLAIN[min(kinds)] if kinds in ({"f16"}, {"bf16"}) else "float32"
    _require_sizes(file, config)
    return config | vocabulary.special_ids(file.metadata)


def _scaled(weight: Weight, scale: Tensor, index: int) -> Weight:
    """NVFP4's global scale, which is a tensor of its own, with a number for each expert."""

    def read() -> Quantized:
        q, numbers = weight.read(), floats(scale).ravel()
        assert isinstance(q, Quantized)
        return from_stored(q.data, grids_in(q), q.scheme, q.shape, numbers[index % len(numbers)])

    return weight._replace(read=read)


def _matrices(tensor: Tensor, name: str, half: int | None) -> Iterator[Weight]:
    """Each expert of a stack, or one half of each."""
    if len(tensor.shape) != 3 or (half is not None and tensor.shape[1] % 2):
        raise ValueError(
            f"{tensor.stored.name} has the shape {list(tensor.shape)}, but must be a stack."
        )
    experts, rows = tensor.shape[:2]
    start, count = (0, rows) if half is None else (half * rows // 2, rows // 2)
    for i in range(experts):
        yield tensor.rows(i * rows + start, count).weight(name.replace("*", str(i)))


def _translated(tensor: Tensor, name: str, family: Family, head_dim: int) -> Weight:
    own = tensor.stored.name
    if families.holds_one(family, own):
        return Weight(name, tensor.shape, "float32", (tensor.stored,), lambda: floats(tensor) - 1)
    if name.endswith("shared_expert_gate.weight"):  # a matrix of one row, stored as a vector
        return tensor.rows(0, 1).weight(name)
    picks = (
        families.interleaving(family, own, tensor.shape[0], head_dim)
        if len(tensor.shape) < 3
        else None
    )
    return tensor.weight(name, None if picks is None else np.argsort(picks))


def weights(file: File, family: Family, config: dict[str, Any]) -> Iterator[Weight]:
    table = {theirs: ours for ours, theirs in families.names(family).items()}
    nvfp4 = [own.removesuffix("weight") for own, x in file.tensors.items() if x.kind == "nvfp4"]
    taken = {
        *hyperparameters.FACTORS,
        *(x + end for x in nvfp4 for end in ("scale", "input_scale")),
    }
    experts = config.get("num_experts") or config.get("num_local_experts")
    for own, tensor in file.tensors.items():
        if own in taken:
            continue
        is_joined = "_gate_up_exps" in own
        for half, part in enumerate(("gate", "up")) if is_joined else [(None, "")]:
            name = families.renamed(own.replace("gate_up_exps", f"{part}_exps"), table)
            if name is None or ("*" in name and tensor.shape[0] != experts):
                raise ValueError(
                    f"{file.path} has tensor {brief(own)} of shape {list(tensor.shape)}, which "
                    f"has no place in transformers' {family.name}."
                )
            made = (
                _matrices(tensor, name, half)
                if "*" in name
                else [_translated(tensor, name, family, config["head_dim"])]
            )
            scale = file.tensors.get(own.removesuffix("weight") + "scale")
            if scale and tensor.kind == "nvfp4" and math.prod(scale.shape) not in (1, experts):
                raise ValueError(
                    f"{file.path}: {scale.stored.name} must have a number for each matrix."
                )
            for i, weight in enumerate(made):
                yield _scaled(weight, scale, i) if scale and tensor.kind == "nvfp4" else weight
