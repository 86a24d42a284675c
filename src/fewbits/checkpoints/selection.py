"""Which of a checkpoint's tensors to quantize."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from fewbits.checkpoints import models
from fewbits.checkpoints.conventions import compressed_tensors
from fewbits.checkpoints.source import Weight
from fewbits.formats.schemes import Scheme, turned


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
        reasons = {weight.name: self._reason(weight, config, has_layers) for weight in weights}
        if all(reasons.values()) and f"already {self.scheme}" not in reasons.values():
            raise ValueError("no tensor is left to quantize. See `fewbits inspect`, and --include.")
        return {name: reason for name, reason in reasons.items() if reason}

    def _reason(self, weight: Weight, config: models.ModelConfig, has_layers: bool) -> str | None:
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
        group = compressed_tensors.group_size(self.scheme)
        ragged = config and group and not is_conv1d and shape[-1] % group
        return delicate or ("ragged blocks" if ragged else None)
