"""A transformers model with packed weights: it keeps its class, with `PackedModel` mixed in.

Packed weights are not among torch's parameters, which torch would convert, copy and train. These
are the methods of `PreTrainedModel` that would overlook them.
"""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fewbits.arrays import rearranging
from fewbits.checkpoints import atomic, files, folders
from fewbits.checkpoints.save import warn_of_gguf, write_json
from fewbits.checkpoints.settings import Settings
from fewbits.errors import require_version, warn
from fewbits.formats.dtypes import FLOATS
from fewbits.torch import _revived_model, saving
from fewbits.torch.extensions import NAME, Config, Quantizer, describe
from fewbits.torch.fusion.classes import unfused
from fewbits.torch.layers import packed_weights
from fewbits.torch.survey import Use, install_all, packed_uses, uses_of
from fewbits.torch.weight import (
    PackedWeight,
    activations_of,
    changed,
    pieces,
    portable,
    repack,
    requantized,
    scheme_of,
)

_PICKLE_VERSION = 1

# Not PreTrainedModel, whose subclasses get class attributes that would hide the model's own.
_Mixin: Any = object


class PackedModel(_Mixin):
    _original: type

    def __reduce_ex__(self, protocol: Any) -> Any:
        everything: Any = self.__getstate__()
        attributes = {key: x for key, x in everything.items() if key != "hf_quantizer"}
        return _revived_model, (self._original, _PICKLE_VERSION), attributes

    def __setattr__(self, name: str, value: Any) -> None:
        """Make PEFT's `modules_to_save` copies dense, since it unfreezes only parameters."""
        copies = getattr(value, "modules_to_save", None)
        if isinstance(copies, nn.Module):
            for layer in filter(packed_weights, copies.modules()):
                layer.requires_grad_()
        super().__setattr__(name, value)

    @property
    def dtype(self) -> torch.dtype:
        return next(x.dtype for x in _all_weights(self) if x.is_floating_point())

    @property
    def device(self) -> torch.device:
        return next(x.device for x in _all_weights(self))

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        with _as_parameters(self):
            return int(super().num_parameters(only_trainable, exclude_embeddings))

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        packed = sum(weight.nbytes for weight, _ in packed_uses(self))
        return int(super().get_memory_footprint(return_buffers)) + packed

    def get_expanded_tied_weights_keys(self, *args: Any, **kwargs: Any) -> Any:
        with _as_parameters(self):
            return super().get_expanded_tied_weights_keys(*args, **kwargs)

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        super().tie_weights(*args, **kwargs)
        for weight, uses in packed_uses(self):  # an ordinary layer may have been given one
            install_all(uses, weight)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad and packed_uses(self):
            warn(
                "requires_grad_: packed weights stay frozen. To train them, call the model's "
                "dequantize() first, or a single layer's requires_grad_().",
                UserWarning,
            )
        return super().requires_grad_(requires_grad)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        """Expand the tables, resize them, and pack them again. Old rows keep their values."""
        ends = self.get_input_embeddings(), self.get_output_embeddings()
        tables = [(w, uses) for w, uses in packed_uses(self) if any(x.module in ends for x in uses)]
        for weight, uses in tables:
            _expand(weight, uses)
        try:
            return super().resize_token_embeddings(*args, **kwargs)
        finally:
            by_name = {use.name: uses for uses in uses_of(self) for use in uses}
            for weight, (first, *_) in tables:
                uses = by_name[first.name]
                install_all(uses, _resized(weight, uses[0].weight))

    def dequantize(self, dtype: torch.dtype | None = None) -> Any:
        """Make it an ordinary model again, in place, with the packed values as its weights."""
        for weight, uses in packed_uses(self if dtype is None else self.to(dtype)):
            _expand(weight, uses)
        _use_torchs_attention(self)
        for part in [module for module in self.modules() if isinstance(module, PackedModel)]:
            with unfused(part):
                part.__class__ = part._original
            part.__dict__.pop("hf_quantizer", None)
        describe(self.config, {})
        return self

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        _use_torchs_attention(self)  # it takes only the kinds of attention that it knows
        return super().init_continuous_batching(*args, **kwargs)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        *args: Any,
        portable: bool | None = None,
        activations: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Save as transformers does, except that a failure leaves the folder as it was.

        Args:
            portable: whether to save dense those weights that only fewbits could read, so that
                other libraries load the same model. By default only a tied table is, and
                `from_pretrained` packs it again to the same values. False gives the smallest files.
            activations: as for `fewbits.save`.
        """
        save = super().save_pretrained
        given = inspect.signature(PreTrainedModel.save_pretrained).bind(self, "", *args, **kwargs)
        options = dict(list(given.arguments.items())[2:])
        options |= options.pop("kwargs", {})
        quantizer = self.__dict__.setdefault("hf_quantizer", Quantizer(Config()))
        if getattr(self, "_hf_peft_config_loaded", False):  # then only the adapter is saved
            with quantizer.giving(options.get("state_dict"), {}):
                save(save_directory, **options)
            return
        destination = Path(os.path.expanduser(save_directory))
        _check_options(self, destination, options)
        warn_of_gguf("save_pretrained", destination)
        saved = saving.prepare(self, portable, activations)
        metadata = saved.metadata | folders.record(destination, None)
        describe(self.config, saved.settings)
        with atomic.new_folder(destination) as (folder, stale):
            with quantizer.giving(saved.tensors, metadata):
                save(folder, **options | {"push_to_hub": False, "save_original_format": False})
            if not (file := folder / files.CONFIG).exists():  # another process does the writing
                return
            write_json(file, Settings.read(file).raw | saved.settings)
            stale |= folders.outgoing(destination, folder, is_whole=False)
            written = [path.name for path in folder.iterdir()]
        for warning in saved.warnings:
            warn(f"save_pretrained: {warning}", UserWarning)
        if options.get("push_to_hub"):
            _upload(destination, written, options)


def _check_options(model: nn.Module, destination: Path, options: dict[str, Any]) -> None:
    if options.get("variant") and any(destination.glob(f"*{files.SUFFIX}")):
        raise FileExistsError(
            f"save_pretrained: {destination} holds a model, whose config.json a packed variant "
            "cannot share. Choose another folder."
        )
    if (given := options.get("state_dict")) is not None:
        own = model.state_dict()
        if given.keys() != own.keys() or not all(_same_bits(given[key], own[key]) for key in own):
            raise ValueError(
                "save_pretrained: a packed model saves only its own values, but state_dict has "
                "others. Pass them to load_state_dict first."
            )


def _same_bits(a: Tensor, b: Tensor) -> bool:
    a, b = (x.detach().cpu().contiguous().reshape(-1).view(torch.uint8) for x in (a, b))
    return torch.equal(a, b)


def _upload(folder: Path, names: list[str], options: dict[str, Any]) -> None:
    """Push the saved files ourselves: transformers would do so before config.json is complete."""
    hub = huggingface_hub.HfApi(token=options.get("token"))
    name = options.get("repo_id") or folder.resolve().name
    repository = hub.create_repo(name, private=options.get("private"), exist_ok=True)
    hub.upload_folder(
        repo_id=repository.repo_id,
        folder_path=folder,
        allow_patterns=names,
        commit_message=options.get("commit_message"),
        create_pr=options.get("create_pr"),
    )


def _use_torchs_attention(model: Any) -> None:
    if model.config._attn_implementation == NAME:
        model.set_attn_implementation("sdpa")


def _all_weights(model: nn.Module) -> Iterator[Tensor]:
    packed = (x for module in model.modules() for x in packed_weights(module).values())
    return chain(model.parameters(), packed)


@contextmanager
def _as_parameters(model: nn.Module) -> Iterator[None]:
    """Within the block, `named_parameters` lists the packed weights too."""
    added = [
        (use.module._parameters, use.attribute, weight)
        for weight, uses in packed_uses(model)
        for use in uses
        if use.attribute not in use.module._parameters
    ]
    for parameters, name, weight in added:
        parameters[name] = weight  # type: ignore[assignment]
    try:
        yield
    finally:
        for parameters, name, _ in added:
            del parameters[name]


def _expand(weight: PackedWeight, uses: list[Use]) -> None:
    parameter = nn.Parameter(weight.dequantize().contiguous())
    for use in uses:
        setattr(use.module, use.attribute, parameter)


def _resized(old: PackedWeight, new: Tensor) -> PackedWeight:
    """`new` in the scheme of `old`, from whose exact values it takes the rows that both have."""
    if new.shape == old.shape:
        return old
    values, kept = new.detach().float(), min(len(old), len(new))
    values[:kept] = changed(old, dtype=torch.float32).dequantize()[:kept]
    result = requantized(old, values, keeps_scale=True)
    if len(pieces(old)) == 1 and scheme_of(old).element not in FLOATS.values():
        # Unlike floats, these may get other codes when their own values are quantized again.
        before, after = (portable(pieces(w)[0]) for w in (old, result))
        joined = rearranging.concatenated([before[:kept], after[kept:]])
        result = changed(result, [(joined,)]) if joined else result
    repack(result, old.device, activations_of(old))
    return result


@cache
def _packed_class(original: Any) -> Any:
    """`original` with our mixin, under the same name and module, which transformers looks up."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (PackedModel, original), {"_original": original, **names})


def revived(original: Any, version: int) -> Any:
    """An empty model, for a pickle to fill."""
    require_version("a pickled model", version, _PICKLE_VERSION)
    model = object.__new__(_packed_class(original))
    model.__dict__["hf_quantizer"] = Quantizer(Config())
    return model


def adopt(model: nn.Module) -> None:
    """Set up each transformers model within `model` for the packed weights that it now has."""
    if not isinstance(model, PreTrainedModel):
        for child in model.children():
            adopt(child)
        return
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        copies: dict[int, Any] = {}  # its configuration is about to change, and may be shared
        copy.deepcopy(model.config, copies)
        for module in model.modules():
            if id(config := vars(module).get("config")) in copies:
                vars(module)["config"] = copies[id(config)]
    if any(hasattr(module, "is_transposed") for module in model.modules()):
        model.set_experts_implementation("eager")  # which indexes one expert at a time
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    uses_sdpa = all(x.config._attn_implementation == "sdpa" for x in parts)
    if uses_sdpa and all(x._supports_attention_backend for x in parts):
        model.set_attn_implementation(NAME)
    for part in parts:
        if not isinstance(part, PackedModel):
            with unfused(part):
                part.__class__ = _packed_class(part.__class__)
        if "_fewbits_conversions" in vars(part):  # see `extensions._of_an_old_pickle`
            part._weight_conversions = vars(part).pop("_fewbits_conversions")
        vars(part).update(hf_quantizer=Quantizer(Config()), is_quantized=False)
    vars(model).pop("quantization_method", None)
    describe(model.config, {})
