"""`load`, which accounts for every tensor of a checkpoint before it reads any."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fewbits.checkpoints import files, hub, leftovers
from fewbits.checkpoints.conventions import CONVENTIONS, own
from fewbits.checkpoints.ggml import tensors as ggml
from fewbits.checkpoints.settings import brief
from fewbits.checkpoints.source import Source, StoredValue, Weight, plain
from fewbits.formats.schemes import Scheme


class Checkpoint(Mapping[str, StoredValue]):
    """What `load` returns: a read-only mapping from dense names to arrays and `Quantized`.

    Attributes:
        convention: how the quantized weights were stored, or None if there are none.
        config: the contents of config.json, or None.
        metadata: a GGUF file's keys and values. For other files it is empty.
    """

    def __init__(self, found: files.Files) -> None:
        self._gguf = ggml.File(list(found.shards)) if found.is_gguf else None
        self.config: dict[str, Any] | None = None
        self.metadata = self._gguf.metadata.raw if self._gguf else {}
        if self._gguf:
            weights = [tensor.weight(name) for name, tensor in self._gguf.tensors.items()]
            self.convention = (
                ggml.NAME if any(isinstance(w.kind, Scheme) for w in weights) else None
            )
        else:
            self.config = (source := Source(found)).config.raw or None
            self.convention, weights = _read(source)
        self._weights: dict[str, Weight] = {}
        for weight in sorted(weights, key=lambda weight: _natural_order(weight.name)):
            if self._weights.setdefault(weight.name, weight) is not weight:
                raise ValueError(f"tensor {brief(weight.name)} is stored in two ways.")

    def __getitem__(self, name: str) -> StoredValue:
        return self._weights[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __repr__(self) -> str:
        return f"Checkpoint({len(self)} tensors, convention={self.convention!r})"


def weights_of(checkpoint: Checkpoint) -> list[Weight]:
    return list(checkpoint._weights.values())


def gguf_of(checkpoint: Checkpoint) -> ggml.File | None:
    return checkpoint._gguf


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _read(source: Source) -> tuple[str | None, list[Weight]]:
    """The convention and the weights. Ours come first; another tool may have quantized the rest."""
    ours, trusted = list(own.weights(source)), own.applies(source)
    convention = next((each for each in CONVENTIONS if each.applies(source)), None)
    theirs = list(convention.weights(source)) if convention else []
    name = convention.NAME if convention else None
    if theirs:
        leftovers.drop_activation_scales(source, theirs)
    if theirs or not trusted or (source.quantization and not ours):
        leftovers.refuse(source, name, [each.NAME for each in CONVENTIONS], trusted)
    if not theirs:
        name = (name or own.NAME) if any(isinstance(w.kind, Scheme) for w in ours) else None
    return name, [*ours, *theirs, *map(plain, source.tensors.values())]


def load(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    subfolder: str | None = None,
    gguf_file: str | None = None,
) -> Checkpoint:
    """Open a safetensors or GGUF file, an index, a folder, or a model on the Hugging Face Hub.

    Only the headers are read. Each value is a NumPy array or a `Quantized`, made from the mapped
    file when it is asked for, under its dense name and with its blocks along its last axis. Writing
    to one leaves the file as it is. The scales of activations are left out.

    It reads GGUF, GPTQ, AWQ, bitsandbytes, compressed-tensors, fine-grained FP8 (DeepSeek, Qwen),
    ModelOpt, gpt-oss, ComfyUI, torchao, and what `save` writes. A GGUF file's tensors keep their
    own names and order of rows.

    Args:
        source: after a hub name or a folder, a tag as in "owner/name:Q4_K_M" chooses a GGUF file.
        revision, token, cache_dir, local_files_only, subfolder, gguf_file: as in transformers.

    Raises:
        OSError: a file is missing, or the hub cannot supply it.
        ValueError: a file is damaged, is a pickle, or has codes or scales that do not add up.

    >>> fb.save("layer.safetensors", {"up.weight": fb.quantize(np.ones((2, 32)), "mxfp4")})
    >>> dict(load("layer.safetensors"))
    {'up.weight': Quantized(shape=(2, 32), scheme='mxfp4')}
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"load: got {type(source).__name__}, but needs a path or a hub name.")
    options = hub.Options(revision, token, cache_dir, local_files_only, subfolder, gguf_file)
    try:
        return Checkpoint(files.locate(source, (), options.checked("load")))
    except ValueError as error:
        raise ValueError(f"load: {error}") from None
