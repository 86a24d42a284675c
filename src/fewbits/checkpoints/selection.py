"""Which of a checkpoint's tensors to quantize."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from fewbits.checkpoints import models
from fewbits.checkpoints.conventions import compressed_tensors
from fewbits.checkpoints.ggml import writing
from fewbits.checkpoints.source import Weight
from fewbits.formats.schemes import SCHEMES, Scheme, turned


def matches(name: str, pattern: str) -> bool:
    """Whether a glob matches the name, or any run of its dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _singles_out(name: str, pattern: str) -> bool:
    """Whether a glob matches the layer itself, and not just something that contains it."""
    return any(fnmatchcase(f".{end}", f"*.{pattern}") for end in (name, name.rpartition(".")[0]))


class Selection(NamedTuple):
    scheme: Scheme
    include: Sequence[str]
    exclude: Sequence[str]

    def reasons_to_keep(
        self, weights: Collection[Weight], config: models.ModelConfig
    ) -> dict[str, str]:
        """Why each tensor that is not to be quantized stays as it is, by its name."""
        has_layers = any(weight.name.endswith(".weight") for weight in weights)
        reasons = {weight.name: self.reason(weight, config, has_layers) for weight in weights}
        if all(reasons.values()) and f"already {self.scheme}" not in reasons.values():
            raise ValueError("no tensor is left to quantize. See `fewbits inspect`, and --include.")
        return {name: reason for name, reason in reasons.items() if reason}

    def for_gguf(
        self, weights: Collection[Weight], config: models.ModelConfig
    ) -> tuple[dict[str, Scheme], dict[str, str]]:
        """The scheme of each tensor that is to be quantized, and why each other one stays.

        llama.cpp reads packed tables, so the embedding and the head take a byte per value.
        """
        writing.require_scheme(self.scheme)
        schemes, kept = {}, {}
        for weight in weights:
            reason = self.reason(weight, None, has_layers=True)
            is_table = reason in ("embedding", "output head") and not self.include
            wanted = SCHEMES["q8_0"] if is_table else None if reason else self.scheme
            scheme = wanted and writing.fitting(wanted, weight.shape[-1])
            if models.delicate_part(weight.name, weight.shape or (0,), config) == "router":
                kept[weight.name] = "router"
            elif scheme and scheme != weight.kind:
                schemes[weight.name] = scheme
            else:
                kept[weight.name] = (
                    f"already {scheme}" if scheme else "ragged blocks" if wanted else str(reason)
                )
        return schemes, kept

    def reason(self, weight: Weight, config: models.ModelConfig, has_layers: bool) -> str | None:
        name, shape = weight.name, weight.shape
        if len(shape) < 2 or not all(shape) or not weight.is_float:
            return "not a float matrix"
        is_conv1d = models.is_conv1d(name, config)
        if weight.kind == (turned(self.scheme) if is_conv1d else self.scheme):
            return f"already {self.scheme}"
        if any(matches(name, pattern) for pattern in self.exclude):
            return "excluded"
        delicate = models.delicate_part(name, shape, config)
        if self.include:
            if not any(matches(name, pattern) for pattern in self.include):
                return "not included"
            return None if any(_singles_out(name, p) for p in self.include) else delicate
        if len(shape) > 2 or (has_layers and not name.endswith(".weight")):
            return "not a linear layer"
        is_public = config and compressed_tensors.has(self.scheme) and not is_conv1d
        ragged = is_public and not compressed_tensors.fits(self.scheme, shape[-1])
        return delicate or ("ragged blocks" if ragged else None)
