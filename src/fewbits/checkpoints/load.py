"""`load`: every tensor is accounted for before any is read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fewbits.checkpoints import files
from fewbits.checkpoints.container import FP4, Stored
from fewbits.checkpoints.conventions import CONVENTIONS, compressed_tensors, own
from fewbits.checkpoints.settings import brief
from fewbits.checkpoints.source import Source, Value, Weight, is_fp8, plain
from fewbits.formats import E8M0

# Scales of activations and of the KV cache, which play no part in a weight's value.
_ACTIVATION_SCALE = re.compile(
    r"[._]((input|output|activation|[qkv]|kv|prob)_(global_scale|scale|zero_point)"
    r"|scale_input|qscale_act)$"
)
_WEIGHT_SCALE = re.compile(
    r"(weight_(global_)?scale(_inv|_2)?|_scale_inv|scale_weight|qscale_weight|pre_quant_scale"
    r"|weight_zero_point|weight_g_idx|weight\.absmax|\.SCB)$"
)
_PACKED = re.compile(r"(weight_packed|_qdata|qweight|[._]blocks|[._]scales|weight\.codes)$")


class Checkpoint(Mapping[str, Value]):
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

    def __getitem__(self, name: str) -> Value:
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
    convention = next((each for each in CONVENTIONS if each.applies(source)), None)
    weights = list(convention.weights(source)) if convention else []
    name = convention.NAME if convention else None
    if convention is own:  # whatever is left was saved as a plain array
        name = source.method if compressed_tensors.applies(source) else name
    else:
        if weights:
            for tensor in list(filter(_ACTIVATION_SCALE.search, source.tensors)):
                del source.tensors[tensor]
        _refuse_leftovers(source, name)
    quantized = any(not isinstance(weight.kind, str) for weight in weights)
    return name if quantized else None, weights + list(map(plain, source.tensors.values()))


def _is_scale(tensor: Stored, in_quantized_file: bool) -> bool:
    """Some models have a vector named "scale" as a parameter of their own."""
    grid = tensor.dtype == E8M0.name or (tensor.name.endswith(".scale") and len(tensor.shape) == 2)
    return bool(_WEIGHT_SCALE.search(tensor.name)) or (grid and in_quantized_file)


def _is_codes(tensor: Stored, suspect: bool) -> bool:
    """Narrow matrices are plain values only where nothing hints at a scale."""
    if len(tensor.shape) < 2 or _is_scale(tensor, suspect):
        return False
    packed = tensor.dtype in (FP4, "uint8", "int8", "int32")
    if _PACKED.search(tensor.name):
        return packed or is_fp8(tensor)
    return suspect and (is_fp8(tensor) or (packed and tensor.name.endswith("weight")))


def _refuse_leftovers(source: Source, convention: str | None) -> None:
    """Codes without their scales, or scales without their codes, would be wrong in silence."""
    tensors, quantized = source.tensors.values(), bool(convention or source.quantization)
    scaled_modules = {name.rpartition(".")[0] for name in source.tensors if "scale" in name}
    scales = [tensor for tensor in tensors if _is_scale(tensor, quantized)]
    codes = [
        t for t in tensors if _is_codes(t, quantized or t.name.rpartition(".")[0] in scaled_modules)
    ]
    if convention is None and (codes or quantized):
        method = f"quant_method {brief(source.method)}" if source.method else "no quant_method"
        raise ValueError(
            f"{[*codes, *scales, source.folder][0]} is quantized in an unknown convention: "
            f"config.json has {method}. Those known are {', '.join(c.NAME for c in CONVENTIONS)}."
        )
    if codes:
        raise ValueError(f"{codes[0]} holds codes, but has no scale that {convention} knows.")
    if scales:
        raise ValueError(f"{scales[0]} is a scale that no quantized weight uses.")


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
