"""Loading a transformers model with packed weights.

transformers renames and joins the tensors as it always does. It is given views of the mapped files,
and a `PackedWeight` for each that is quantized there. Each is made only when it is asked for.
"""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fewbits.arrays.quantized import Quantized, blank
from fewbits.checkpoints import files, llama4, models
from fewbits.checkpoints.ggml import reading, vocabulary
from fewbits.checkpoints.opened import Opened
from fewbits.checkpoints.settings import brief
from fewbits.checkpoints.source import Weight
from fewbits.formats.activations import require_integer_dots, why_no_integer_dots
from fewbits.formats.schemes import Scheme
from fewbits.ops.convert.interop import to_torch
from fewbits.torch import extensions, gguf_models, settings
from fewbits.torch.calibration.calibrating import Calibration
from fewbits.torch.converting import Conversion, Schemes, nothing_to_do, trim_memory
from fewbits.torch.model import adopt
from fewbits.torch.originals import Originals
from fewbits.torch.survey import Choice, Use, install_all, packed_uses, uses_of
from fewbits.torch.weight import PackedWeight, oriented, overwrite, repack, standing_for


def _tensor(weight: Weight, config: models.ModelConfig, dtype: torch.dtype) -> Tensor:
    value = weight.read_plain()
    if not isinstance(value, Quantized):
        plain: Tensor = to_torch(np.require(value, requirements="A"))
        return plain
    if len(value.shape) not in (2, 3):
        raise ValueError(
            f"tensor {brief(weight.name)} is quantized, but is not a matrix or a stack."
        )
    return standing_for(value, models.is_gpt_oss_experts(weight.name, value.shape, config), dtype)


@dataclass
class _Unread:
    """Stands for a tensor until transformers takes `[...]` of it, as it does of a file's."""

    read: Callable[[], Tensor]
    faults: list[str]

    def __getitem__(self, _: object) -> Tensor:
        try:
            return self.read()
        except ValueError as error:
            self.faults.append(str(error))
            raise


def _state_dict(
    weights: list[Weight], config: models.ModelConfig, dtype: torch.dtype, faults: list[str]
) -> dict[str, Any]:
    """The tensors under the names and shapes that the dense model's checkpoint would have."""
    state: dict[str, Any] = {
        w.name: _Unread(partial(_tensor, w, config, dtype), faults) for w in weights
    }
    stacks = llama4.stacks(state) if llama4.applies(config) else {}
    for name, experts in stacks.items():
        state[name] = torch.stack(
            [torch.cat([state.pop(x).read() for x in xs]) for xs in experts]
        ).mT
    return state


class _Arrival(NamedTuple):
    """A weight that is not quantized until those that share its global scale have arrived."""

    dense: Tensor
    uses: list[Use]
    packed: PackedWeight  # the model's placeholder, which is filled in then


class _Loader:
    def __init__(
        self,
        weights: list[Weight],
        schemes: Schemes | None,
        choice: Choice,
        activations: str | None,
        is_calibrated: bool,
    ) -> None:
        self._is_calibrated = is_calibrated
        self._originals: Originals | None = None  # of the weights that wait to be calibrated
        self._schemes, self._choice, self._activations = schemes, choice, activations
        self.faults: list[str] = []  # raised within transformers, they would become long reports
        self._joined: dict[str, tuple[str, ...]] = {}
        self._waiting: dict[tuple[str, ...], list[_Arrival]] = {}
        by_file = {part.memory: weight for weight in weights for part in weight.parts}
        self._files = list(by_file.values())  # one weight from each

    def plan(self, model: Any) -> dict[str, Callable[[Tensor], Tensor]]:
        """The conversion of each weight, by name, given the empty model with nothing tied yet."""
        sources = model.all_tied_weights_keys
        groups: dict[str, list[Use]] = {}
        for uses in uses_of(model):
            groups.setdefault(sources.get(uses[0].name, uses[0].name), []).extend(uses)
        self._choice.warn_of_typos("from_pretrained", list(groups.values()))
        reasons = {name: self._choice.reason_to_keep(uses) for name, uses in groups.items()}
        if self._schemes and all(reasons.values()):
            raise nothing_to_do("from_pretrained", list(reasons.values()))
        chosen = [uses for name, uses in groups.items() if not reasons[name]]
        if self._is_calibrated:
            room = sum(8 * use.weight.numel() + 64 for uses in chosen for use in uses)
            self._originals = Originals({x.memory for w in self._files for x in w.parts}, room)
        elif self._schemes:
            for names in self._schemes.joined(chosen):
                self._joined |= dict.fromkeys(names, tuple(names))
        conversions: dict[str, Callable[[Tensor], Tensor]] = {}
        for name, uses in groups.items():
            schemes = None if reasons[name] else self._schemes
            for use in uses:
                conversions[use.name] = partial(self._convert, uses, use.weight.shape, schemes)
        return conversions

    def _convert(
        self, uses: list[Use], shape: torch.Size, schemes: Schemes | None, x: Tensor
    ) -> Tensor:
        if x.shape != shape:
            self.faults.append(
                f"{uses[0].name} has shape {tuple(x.shape)}, but the model needs {tuple(shape)}."
            )
            return torch.empty(shape, dtype=x.dtype)
        if schemes and self._originals and not isinstance(x, PackedWeight):
            x = self._originals.keep(x)
        elif schemes and not self._originals and not schemes.already(x, uses):
            is_joined = uses[0].name in self._joined
            x = (
                self._with_others(schemes, x, uses)
                if is_joined
                else schemes.apply(x, uses, None)[0]
            )
        elif isinstance(x, PackedWeight):
            can_pack = not any(use.obstacle() for use in uses)
            turned = oriented(x, uses[0].is_flipped) if can_pack else None
            if turned is not None:
                repack(turned, activations=self._activations)
            x = x.dequantize().contiguous() if turned is None else turned
        else:
            x = x.clone()
        self.forget()
        return x

    def _with_others(self, schemes: Schemes, x: Tensor, uses: list[Use]) -> PackedWeight:
        """A placeholder, which is filled once all the weights that share its scale have come."""
        names, is_flipped = self._joined[uses[0].name], uses[0].is_flipped
        shape = tuple((x.mT if is_flipped else x).shape)
        packed = standing_for(blank(shape, schemes.scheme), is_flipped, x.dtype)
        arrivals = self._waiting.setdefault(names, [])
        arrivals.append(_Arrival(x, uses, packed))
        if {arrival.uses[0].name for arrival in arrivals} == set(names):
            self._fill(schemes, self._waiting.pop(names))
        return packed

    @staticmethod
    def _fill(schemes: Schemes, arrivals: list[_Arrival]) -> None:
        scale = schemes.shared_scale(arrival.dense for arrival in arrivals)
        for dense, uses, packed in arrivals:
            overwrite(packed, schemes.apply(dense, uses, scale)[0])

    def forget(self) -> None:
        for weight in self._files:
            weight.forget()
        if self._originals:
            self._originals.release()
        trim_memory()

    def finish(self, model: nn.Module) -> None:
        """Install the packed weights, and copy the rest, so that nothing refers to the files."""
        while self._schemes and self._waiting:  # a partner was in the scheme already
            self._fill(self._schemes, self._waiting.popitem()[1])
        for weight, uses in packed_uses(model):
            install_all(uses, weight)
        for x in (*(p for p in model.parameters() if p.ndim < 2), *model.buffers()):
            x.data = x.data.clone()
        if self._originals:
            self._originals.close()
        adopt(model)
        self.forget()


def open_model(found: files.Files) -> Opened:
    source = Opened(found)
    if source.gguf and source.config is None:
        source.config = gguf_models.configuration(source.gguf)
    return source


def tokenizer(name: object, source: Opened) -> Any:
    if source.gguf and vocabulary.is_foreign(source.gguf.metadata):
        return gguf_models.tokenizer(source.gguf)
    return settings.tokenizer(name, source.whole_folder)


def _weights(source: Opened, kind: Any, config: Any) -> tuple[list[Weight], list[Any] | None]:
    """The weights, and any conversions that they need in place of the model's own."""
    if not source.gguf or reading.family_of(source.gguf):
        return source.weights, None
    if renaming := gguf_models.conversions(source.gguf, config):
        return source.weights, renaming
    return list(gguf_models.weights(source.gguf, kind, config)), None


def load(
    name: str | os.PathLike[str],
    source: Opened,
    schemes: Schemes | None,
    choice: Choice,
    dtype: torch.dtype | None,
    model_class: Any,
    activations: str | None = None,
    may_be_dense: bool = False,
    calibration: Calibration | None = None,
) -> Any:
    kind, config = settings.architecture(name, source.folder, model_class)
    if (
        schemes is None
        and source.checkpoint.convention is None
        and (activations or not may_be_dense)
    ):
        example = "q8_0" if activations else "fp8"
        raise ValueError(f'{name} is not quantized. Pass a scheme, such as "{example}".')
    weights, renaming = _weights(source, kind, config)
    stored = [w.kind for w in weights if isinstance(w.kind, Scheme)]
    if activations and not schemes and all(map(why_no_integer_dots, stored)):
        require_integer_dots("from_pretrained", statistics.mode(stored))
    floats = ("bfloat16", "float16", "float32")
    wide = (w.kind for w in weights if w.kind in floats and len(w.shape) < 3)
    dtype = dtype or config.dtype or getattr(torch, str(next(wide, "bfloat16")))
    loader = _Loader(weights, schemes, choice, activations, calibration is not None)
    unreadable: list[str] = []
    try:
        model, outcome = kind.from_pretrained(
            None,
            config=config,
            state_dict=_state_dict(weights, source.config, dtype, unreadable),
            dtype=dtype,
            quantization_config=extensions.Loading(loader.plan, renaming),
            generation_config=settings.generation_config(kind, source.folder),
            use_kernels=False,  # which would fetch code from the hub
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    finally:
        if unreadable:
            raise ValueError(unreadable[0]) from None
    faults = loader.faults + [f"{x[0]} has the wrong shape." for x in outcome["mismatched_keys"]]
    # Another class may have a head of its own, and not the file's.
    body = f"{model.base_model_prefix}." if model_class and model.base_model is not model else ""
    missing = sorted(x for x in outcome["missing_keys"] if x.startswith(body))
    faults += [f"it lacks {x}, which {kind.__name__} needs." for x in missing]
    scaled = [w.name for w in weights if isinstance(w.kind, Scheme) and not model_class]
    faults += [f"{x} and its scales go unused." for x in scaled if x in outcome["unexpected_keys"]]
    if source.gguf and not model_class:
        faults += [f"{x} goes unused." for x in sorted(outcome["unexpected_keys"])]
    if faults:
        raise ValueError(
            f"{name} does not fit its {'metadata' if source.gguf else files.CONFIG}: {faults[0]}"
        )
    if renaming:
        model._weight_conversions = None  # or saving would bring back the GGUF file's names
    loader.finish(model)
    model.config.name_or_path = model.name_or_path = os.fspath(name)
    if calibration and schemes:
        conversion = Conversion("from_pretrained", model, schemes, choice, loader.forget)
        conversion.run(partial(calibration.run, partial(tokenizer, name, source)))
    return model
