"""The GGUF models that `checkpoints.ggml` does not translate, through transformers' own tables.

Those tables are of two kinds. The newer are conversions that transformers applies as it loads, and
which work on a `PackedWeight`'s codes. The older are functions of dense arrays. They only transpose
a matrix or permute its rows, so we apply them to the rows' numbers, and then do the same to codes.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers import modeling_gguf_pytorch_utils as older
from transformers.integrations import gguf as newer

from fewbits.arrays import rearranging
from fewbits.arrays.quantized import Quantized
from fewbits.checkpoints.ggml import reading, vocabulary
from fewbits.checkpoints.ggml.tensors import PLAIN, File, Tensor
from fewbits.checkpoints.settings import brief
from fewbits.checkpoints.source import Weight
from fewbits.formats.schemes import Scheme, turned


def _by_transformers(file: File, kind: Any) -> Any:
    try:
        return kind.from_pretrained(file.path.parent, gguf_file=file.path.name)
    except Exception as error:  # it reads the metadata unchecked
        raise ValueError(
            f"{file.path} holds a model of the architecture "
            f"{brief(reading.architecture_of(file))}, which transformers "
            f"{transformers.__version__} does not read: {' '.join(str(error).split())}"
        ) from None


def configuration(file: File) -> dict[str, Any]:
    """What transformers makes of the metadata, with the rotary base that it may leave out."""
    prefix, metadata = reading.architecture_of(file), file.metadata
    config: dict[str, Any] = _by_transformers(file, transformers.AutoConfig).to_dict()
    if metadata.get(f"{prefix}.rope.scaling.type", "none") != "none":
        raise metadata.refuse(f"{prefix}.rope.scaling.type", f"none, for transformers' {prefix}")
    if "rope_theta" in (rope := config.get("rope_parameters") or {}):
        rope["rope_theta"] = metadata.get(f"{prefix}.rope.freq_base", float(rope["rope_theta"]))
    ids = {key: x for key, x in vocabulary.special_ids(metadata).items() if x is not None}
    is_tied = reading.is_tied(file) or prefix in ("falcon", "bloom")  # whose heads are copies
    return ids | config | {"tie_word_embeddings": is_tied, "dtype": "float32"}


def tokenizer(file: File) -> Any:
    return _by_transformers(file, transformers.AutoTokenizer)


def conversions(file: File, config: Any) -> list[Any] | None:
    """The newer table, if there is one. It takes the tensors under the file's own names."""
    name = reading.architecture_of(file)
    is_newer = newer.is_gguf_arch_supported(name)
    return newer.get_gguf_conversion_mapping(name, config) if is_newer else None


def _matrix(tensor: Tensor, name: str, process: Any) -> Weight:
    rows = tensor.shape[0]
    numbers = process(np.stack([np.arange(rows)] * (rows + 1 if rows < 4 else 2), 1))
    weight = tensor.weight(name)
    if len(numbers) == rows:
        return tensor.weight(name, np.array(numbers[:, 0]))
    assert isinstance(weight.kind, Scheme)

    def read() -> Quantized:
        q = tensor.read()
        assert isinstance(q, Quantized)
        return rearranging.transposed(q)

    return Weight(name, tensor.shape[::-1], turned(weight.kind), weight.parts, read)


def weights(file: File, kind: Any, config: Any) -> Iterator[Weight]:
    """Through the older table, under transformers' names."""
    make = older.TENSOR_PROCESSORS.get(reading.architecture_of(file), older.TensorProcessor)
    processor = make(config.to_dict())
    with torch.device("meta"):
        names = older.get_gguf_hf_weights_map(kind(copy.deepcopy(config)), processor)

    def process(own: str, values: Any) -> Any:
        return processor.process(weights=values, name=own).weights

    for own, tensor in file.tensors.items():
        if own == "rope_freqs.weight" and config.model_type == "gemma4_text":
            continue  # which its configuration gives too
        if own not in names or len(tensor.shape) > 2:
            raise ValueError(
                f"{file.path} has tensor {brief(own)}, for which transformers' table of "
                f"{config.model_type} has no place."
            )
        if own == "output.weight":
            yield tensor.weight(names[own])
        elif tensor.kind in PLAIN:
            values = np.ascontiguousarray(process(own, tensor.read()))
            parts = (tensor.stored,)
            yield Weight(names[own], values.shape, values.dtype.name, parts, values.view)
        else:
            yield _matrix(tensor, names[own], partial(process, own))
