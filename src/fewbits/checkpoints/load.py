"""`load`, which accounts for every tensor of a checkpoint before it reads any."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fewbits.checkpoints import files, leftovers
from fewbits.checkpoints.conventions import CONVENTIONS, own
from fewbits.checkpoints.settings import brief
from fewbits.checkpoints.source import Source, StoredValue, Weight, plain
from fewbits.formats.schemes import Scheme


class Checkpoint(Mapping[str, StoredValue]):
    """What `load` returns: a read-only mapping from dense names to arrays and `Quantized`.

    Attributes:
        convention: how the quantized weights were stored, or None if there are none.
        config: the contents of config.json, or None.
    """

    def __init__(self, found: files.Files) -> None:
        source = Source(found)
        self.config: dict[str, Any] | None = source.config.raw or None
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


def load(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a safetensors file, a sharded index, a folder, or a model on the Hugging Face Hub.

    Only the headers are read. Each value is a NumPy array or a `Quantized` over the mapped file,
    under its dense name and with its blocks along its last axis. Writing to one leaves the file as
    it is. The scales of activations are left out.

    It reads fine-grained FP8 (DeepSeek, Qwen), compressed-tensors, ModelOpt, gpt-oss, ComfyUI,
    torchao, and what `save` writes.

    Raises:
        OSError: a file is missing, or the hub cannot supply it.
        ValueError: a file is damaged, is a pickle, or has codes or scales that do not add up.

    >>> fb.save("layer.safetensors", {"up.weight": fb.quantize(np.ones((2, 32)), "mxfp4")})
    >>> dict(load("layer.safetensors"))
    {'up.weight': Quantized(shape=(2, 32), scheme='mxfp4')}
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"load: got {type(source).__name__}, but needs a path or a hub name.")
    try:
        return Checkpoint(files.locate(source))
    except ValueError as error:
        raise ValueError(f"load: {error}") from None
