"""Loading a transformers model with packed weights.

transformers renames and joins the tensors as it always does. It is given views of the mapped files,
and a `PackedWeight` for each that is quantized there.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from fewbits.checkpoints import files, models
from fewbits.checkpoints.load import Checkpoint, weights_of
from fewbits.checkpoints.settings import brief
from fewbits.checkpoints.source import Weight
from fewbits.ops.interop import to_torch
from fewbits.quantized import Quantized
from fewbits.schemes import Scheme
from fewbits.torch import extensions
from fewbits.torch.converting import Recipe, nothing_to_do, trim_memory
from fewbits.torch.layers import install
from fewbits.torch.survey import Choice, Use, uses_of
from fewbits.torch.weight import PackedWeight, oriented, repack, standing_for


def _architecture(name: object, settings: models.Config, model_class: Any) -> tuple[Any, Any]:
    """The class and its configuration. Only transformers' own code is ever run."""
    kind = (settings or {}).get("model_type")
    if not settings or not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{name} has the model_type {kind!r}, which transformers {transformers.__version__} "
            "does not know. If you trust its own code, load it yourself and call quantize_."
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(models.unquantized(settings))
    except Exception as error:  # its validators raise classes of their own
        raise ValueError(
            f"the config.json of {name} is not valid: {' '.join(str(error).split())}"
        ) from None
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    is_fit = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    found: Any = model_class or (named if is_fit else transformers.AutoModelForCausalLM)
    if hasattr(found, "_model_mapping"):  # an Auto class
        if type(config) not in found._model_mapping:
            raise ValueError(f"{found.__name__} has no {kind} model. Pass model_class=.")
        found = found._model_mapping[type(config)]
    return found, config


def _tensor(weight: Weight, settings: models.Config, dtype: torch.dtype) -> Tensor:
    value = weight.read_plain()
    if not isinstance(value, Quantized):
        plain: Tensor = to_torch(np.require(value, requirements="A"))
        return plain
    if len(value.shape) not in (2, 3):
        raise ValueError(
            f"tensor {brief(weight.name)} is quantized, but is not a matrix or a stack."
        )
    return standing_for(value, models.is_gpt_oss_experts(weight.name, value.shape, settings), dtype)


class _Loader:
    def __init__(self, weights: list[Weight], recipe: Recipe | None, choice: Choice) -> None:
        self._recipe, self._choice = recipe, choice
        self.faults: list[str] = []  # raised within transformers, they would become long reports
        self._files = list(
            {part.memory: weight for weight in weights for part in weight.parts}.values()
        )

    def plan(self, model: Any) -> dict[str, Callable[[Tensor], Tensor]]:
        """Given the empty model, in which nothing is tied yet."""
        sources, groups = model.all_tied_weights_keys, dict[str, list[Use]]()
        for uses in uses_of(model):
            groups.setdefault(sources.get(uses[0].name, uses[0].name), []).extend(uses)
        self._choice.warn_of_typos("from_pretrained", list(groups.values()))
        reasons = {name: self._choice.reason_to_keep(uses) for name, uses in groups.items()}
        if self._recipe and all(reasons.values()):
            raise nothing_to_do("from_pretrained", list(reasons.values()))
        return {
            use.name: partial(
                self._convert, uses, use.weight.shape, None if reasons[name] else self._recipe
            )
            for name, uses in groups.items()
            for use in uses
        }

    def _convert(
        self, uses: list[Use], shape: torch.Size, recipe: Recipe | None, x: Tensor
    ) -> Tensor:
        if x.shape != shape:
            self.faults.append(
                f"{uses[0].name} has shape {tuple(x.shape)}, but the model needs {tuple(shape)}."
            )
            return torch.empty(shape, dtype=x.dtype)
        if recipe and not recipe.already(x, uses):
            x = recipe.apply(x, uses)[0]
        elif isinstance(x, PackedWeight):
            turned = (
                None if any(use.obstacle() for use in uses) else oriented(x, uses[0].is_flipped)
            )
            if turned is None:
                x = x.dequantize().contiguous()
            else:
                repack(x := turned)
        else:
            x = x.clone()
        self.forget()
        return x

    def forget(self) -> None:
        for weight in self._files:
            weight.forget()
        trim_memory()

    def finish(self, model: nn.Module) -> None:
        """Afterwards nothing refers to the files."""
        for uses in uses_of(model):
            if isinstance(weight := uses[0].weight, PackedWeight):
                for use in uses:
                    install(use.module, use.attribute, weight)
        for x in (*(p for p in model.parameters() if p.ndim < 2), *model.buffers()):
            x.data = x.data.clone()
        extensions.adopt(model)
        self.forget()


def load(
    name: str | os.PathLike[str],
    recipe: Recipe | None,
    choice: Choice,
    dtype: torch.dtype | None,
    model_class: Any,
) -> Any:
    found = files.locate(name, with_companions=True)
    checkpoint = Checkpoint(found)
    if recipe is None and checkpoint.convention is None:
        raise ValueError(f'{name} is not quantized. Pass a scheme, such as "fp8".')
    kind, config = _architecture(name, checkpoint.config, model_class)
    weights = weights_of(checkpoint)
    wide = (
        w.kind for w in weights if w.kind in ("bfloat16", "float16", "float32") and len(w.shape) < 3
    )
    dtype = dtype or config.dtype or getattr(torch, str(next(wide, "bfloat16")))
    loader, has_settings = (
        _Loader(weights, recipe, choice),
        (found.folder / "generation_config.json").is_file(),
    )
    model, outcome = kind.from_pretrained(
        None,
        config=config,
        state_dict={w.name: _tensor(w, checkpoint.config, dtype) for w in weights},
        dtype=dtype,
        quantization_config=extensions.Loading(loader.plan),
        generation_config=transformers.GenerationConfig.from_pretrained(found.folder)
        if has_settings
        else None,
        use_kernels=False,  # which would fetch code from the hub
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    faults = loader.faults + [f"{x[0]} has the wrong shape." for x in outcome["mismatched_keys"]]
    # Another class may have a head of its own, and not the file's.
    body = f"{model.base_model_prefix}." if model_class and model.base_model is not model else ""
    missing = sorted(x for x in outcome["missing_keys"] if x.startswith(body))
    faults += [f"it lacks {x}, which {kind.__name__} needs." for x in missing]
    scaled = [w.name for w in weights if isinstance(w.kind, Scheme) and not model_class]
    faults += [f"{x} and its scales go unused." for x in scaled if x in outcome["unexpected_keys"]]
    if faults:
        raise ValueError(f"{name} does not fit its config.json: {faults[0]}")
    loader.finish(model)
    model.config.name_or_path = model.name_or_path = os.fspath(name)
    return model
