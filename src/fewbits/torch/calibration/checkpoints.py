"""Calibrating the tensors that a conversion of a checkpoint is about to write."""

from __future__ import annotations

from torch import nn

from fewbits.arrays.quantized import Quantized
from fewbits.checkpoints.convert import CheckpointConversion
from fewbits.checkpoints.selection import Selection
from fewbits.formats.schemes import ScaleRule
from fewbits.torch import pretrained, saving
from fewbits.torch.calibration.calibrating import Calibration
from fewbits.torch.converting import Schemes
from fewbits.torch.survey import Choice, uses_of


def calibrated(
    name: str,
    conversion: CheckpointConversion,
    selection: Selection,
    rule: ScaleRule | None,
    plan: Calibration,
) -> dict[str, Quantized]:
    """By the checkpoint's names. Loading may rename and stack layers, so they are chosen anew."""
    source = pretrained.open_model(conversion.files)

    def is_chosen(path: str, layer: nn.Module) -> bool:
        ((use, *_), *_) = uses_of(layer)
        shape = tuple(use.weight.shape[-2:])
        return conversion.selects(
            selection,
            f"{path}.weight",
            shape[::-1] if use.is_flipped and use.weight.ndim > 2 else shape,
        )

    recipe = Schemes(selection.scheme, rule, None, fitted=conversion.fitted)
    model = pretrained.load(
        name, source, recipe, Choice(is_chosen, ()), None, None, calibration=plan
    )
    prefix = f"{model.base_model_prefix}."
    return {
        own if own in conversion.weights else own.removeprefix(prefix): q
        for own, q in saving.quantized_values(model).items()
    }
