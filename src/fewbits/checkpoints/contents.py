"""The plan of a checkpoint: all that will be written, decided before any value is read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits.checkpoints import files, models, placement, readers
from fewbits.checkpoints.conventions import compressed_tensors, gpt_oss, own
from fewbits.checkpoints.leftovers import is_part_name
from fewbits.checkpoints.models import ModelConfig
from fewbits.checkpoints.placement import Placed
from fewbits.checkpoints.source import StoredValue
from fewbits.formats.layout import Shape

_GUARD = np.zeros(0, np.uint8)
# vLLM stops at a tensor that its model has no place for, and quotes the name.
_UNEQUAL_SCALES = "joined_layers_have_unequal_global_scales"


class Contents:
    """The tensors, header entries and configuration of a checkpoint.

    Args:
        outlines: each value's name, and anything with its types, shapes and global factors.
        config: the model's configuration.
        is_public: whether other libraries' conventions may be used. They need a configuration that
            describes them to lie beside the tensors.
        activations: "fp8" to declare that runtimes may round the activations so, or None.

    Attributes:
        placed: how each value is stored.
        config: the configuration to write, whose `quantization_config` is true of the tensors.
        warnings: which libraries will refuse the model, and why.
    """

    def __init__(
        self,
        outlines: Iterable[tuple[str, StoredValue]],
        config: ModelConfig,
        is_public: bool = True,
        activations: str | None = None,
    ) -> None:
        self._model, self._is_public = config, is_public
        self.placed = placement.place(outlines, config, is_public)
        self.warnings: list[str] = []
        self.config = self._described(_has_fp8_activations(activations))
        if "model_type" in self.config:
            self._stop_misreading(bool(activations))

    def _described(self, has_activations: bool) -> dict[str, Any]:
        conventions = {item.convention for item in self.placed}
        if has_activations and compressed_tensors.NAME not in conventions:
            raise ValueError(
                "activations can be declared only in a folder, for linear layers that other "
                "libraries can read. They take them only with a scheme of floats."
            )
        if conventions <= {None} and any(is_part_name(item.name) for item in self.placed):
            return dict(self._model or {})  # the caller's tensors follow a convention of their own
        config = models.unquantized(self._model or {})
        weights = (x for x in self.placed if len(x.shape) == 2 and x.name.endswith(".weight"))
        matrices = {item.name.removesuffix(".weight"): item for item in weights}
        if compressed_tensors.NAME in conventions:
            schemes = {
                module: item.scheme
                for module, item in matrices.items()
                if item.scheme and item.convention == compressed_tensors.NAME
            }
            ignored = models.other_layers(matrices, schemes)
            described = compressed_tensors.configuration(schemes, ignored, has_activations)
            described["dequantize"] = readers.expands_on_loading(config, self.placed)
            config["quantization_config"] = described
            if "lm_head" in schemes:
                config["tie_word_embeddings"] = False
        elif gpt_oss.NAME in conventions:
            config["quantization_config"] = gpt_oss.configuration(matrices)
        elif own.NAME in conventions and "model_type" in config:
            config["quantization_config"] = {"quant_method": own.NAME}
        return config

    def _stop_misreading(self, has_activations: bool) -> None:
        if reason := readers.why_not_transformers(self.config, self.placed):
            # transformers takes this for the name of the weights' file, and quotes it in its error.
            self.config[files.WEIGHTS_KEY] = (
                f"none, because {reason}. Load the model with fewbits.torch.from_pretrained, or "
                "expand it with `fewbits dequantize`."
            )
            self.warnings.append(f"{reason}, so transformers alone will refuse the model.")
        if not readers.only_ours(self.placed):
            reasons = readers.why_not_vllm(self.placed, has_activations)
            self.warnings += [f"vLLM will refuse the model: {reason}" for reason in reasons]
        if item := readers.unequal_global_scales(self.placed):
            self.placed[self.placed.index(item)] = item._replace(guards=(_UNEQUAL_SCALES,))

    @staticmethod
    def outlines(item: Placed) -> dict[str, tuple[str, Shape]]:
        """The dtype and shape of each tensor that `tensors` will give."""
        return item.outlines | dict.fromkeys(item.guards, (_GUARD.dtype.name, _GUARD.shape))

    def tensors(self, item: Placed, value: StoredValue) -> Iterator[tuple[str, NDArray[Any]]]:
        yield from placement.parts_of(item.name, value, self._model, self._is_public)[1].values()
        yield from ((name, _GUARD) for name in item.guards)

    @staticmethod
    def metadata(items: Sequence[Placed]) -> dict[str, str]:
        """For the header of a file that holds these values."""
        entries = {item.name: item.entry for item in items if item.entry}
        return own.metadata_of(entries, [name for item in items for name in item.guards])


def _has_fp8_activations(activations: object) -> bool:
    if activations is not None and str(activations).lower() != "fp8":
        raise ValueError(
            f"activations is {activations!r}, but must be 'fp8' or left out. A file does not "
            "record 'int8': ask for that when you load the model."
        )
    return activations is not None
