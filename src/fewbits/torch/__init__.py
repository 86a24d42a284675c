"""fewbits in torch's own terms. The names in `__all__` are public."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

if importlib.util.find_spec("torch") is None:
    raise ImportError(
        'fewbits.torch needs torch and transformers. Run pip install "fewbits[torch]".'
    )

import torch

from fewbits import pickles as _pickles
from fewbits.checkpoints import files as _files
from fewbits.checkpoints import hub as _hub
from fewbits.errors import require_version as _require_version
from fewbits.formats.activations import checked_activations as _checked_activations
from fewbits.formats.schemes import ScaleRule, Scheme
from fewbits.torch import optim
from fewbits.torch.calibration.calibrating import Calibration as _Calibration
from fewbits.torch.converting import Schemes as _Schemes
from fewbits.torch.functional import scaled_dot_product_attention
from fewbits.torch.fusion import classes as _classes
from fewbits.torch.fusion import model as _fusion
from fewbits.torch.fusion.model import FusionReport, fuse_
from fewbits.torch.layers import _revived as _revived
from fewbits.torch.losses import linear_cross_entropy
from fewbits.torch.quantizing import quantize_
from fewbits.torch.report import LayerReport, Report
from fewbits.torch.survey import Choice as _Choice
from fewbits.torch.training import Recipe, train_in_
from fewbits.torch.weight import PackedWeight

__all__ = [
    "FusionReport",
    "LayerReport",
    "PackedWeight",
    "Recipe",
    "Report",
    "from_pretrained",
    "fuse_",
    "linear_cross_entropy",
    "optim",
    "quantize_",
    "scaled_dot_product_attention",
    "train_in_",
]


def from_pretrained(
    name: str | os.PathLike[str],
    scheme: str | Scheme | None = None,
    *,
    dtype: torch.dtype | None = None,
    filter: Callable[[str, torch.nn.Module], bool] | None = None,
    exclude: str | Sequence[str] = (),
    scale_rule: ScaleRule | None = None,
    tied_scheme: str | Scheme | None = None,
    model_class: type | None = None,
    activations: str | None = None,
    kv_cache: str | Scheme | None = None,
    fuse: bool = True,
    calibration: str | Iterable[Any] | None = None,
    bits: float | None = None,
    seed: int = 0,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    subfolder: str | None = None,
    gguf_file: str | None = None,
) -> Any:
    """A transformers model on the CPU, whose weights stay packed. It is never held dense.

    No code from the model's repository is run.

    Args:
        name: a folder, a GGUF file or a model on the hub, as `fewbits.load` takes them.
        scheme: what to quantize to, a weight at a time. None keeps a quantized model as it is.
        dtype: of the activations and the other parameters. By default, the checkpoint's, which for
            a quantized GGUF file is float32.
        filter, exclude, scale_rule, tied_scheme, calibration, bits, seed: as for `quantize_`.
        model_class: such as `AutoModelForCausalLM`. By default, the checkpoint's architecture.
        activations: "int8" lets the products round their input, as for `fewbits.pack`. With no
            `scheme`, it applies to those of the checkpoint's weights whose codes allow it.
        kv_cache, fuse: whether to apply `fuse_`, and its option.
        revision, token, cache_dir, local_files_only, subfolder, gguf_file: as in transformers.

    >>> import transformers
    >>> config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, n_positions=16)
    >>> transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    >>> model = from_pretrained("tiny", "q8_0", activations="int8")
    >>> isinstance(model, transformers.GPT2LMHeadModel), type(model.lm_head.weight).__name__
    (True, 'PackedWeight')
    """
    operation = "from_pretrained"
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"{operation}: got {type(name).__name__}, but needs a path or a hub name.")
    if dtype not in (None, torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise TypeError(
            f"{operation}: dtype is {dtype!r}, but must be a torch float of 16 bits or more."
        )
    if not (model_class is None or isinstance(model_class, type)):
        raise TypeError(f"{operation}: model_class is {model_class!r}, but must be a class.")
    if scheme is None and tied_scheme is not None:
        raise ValueError(f"{operation}: tied_scheme needs a scheme for the other weights.")
    if (plan := _Calibration.of(operation, calibration, bits, seed)) and scheme is None:
        raise ValueError(f'{operation}: calibration and bits need a scheme, such as "q4_k".')
    if _fusion.checked_kv_cache(operation, kv_cache) and not fuse:
        raise ValueError(f"{operation}: only a fused model has a kv_cache. Leave out fuse=False.")
    rounding, recipe = _checked_activations(operation, activations), None
    if scheme is not None:
        recipe = _Schemes.of(operation, scheme, scale_rule, tied_scheme, rounding)
    options = _hub.Options(revision, token, cache_dir, local_files_only, subfolder, gguf_file)
    choice = _Choice.of(operation, filter, exclude)
    if importlib.util.find_spec("transformers") is None:
        raise ImportError(f'{operation} needs transformers. Run pip install "fewbits[torch]".')
    from fewbits.torch import pretrained

    try:
        extras = _files.TOKENIZER if plan else [_files.GENERATION_CONFIG]
        found = _files.locate(name, extras, options.checked(operation))
        source = pretrained.open_model(found)
        model = pretrained.load(
            name, source, recipe, choice, dtype, model_class, rounding, calibration=plan
        )
    except ValueError as error:
        raise ValueError(f"{operation}: {str(error).removeprefix(operation + ': ')}") from None
    if fuse:
        fuse_(model, kv_cache=kv_cache)
    return model


def _revived_model(original: type, version: int) -> Any:
    """Pickles of packed transformers models call this, as those of layers call `_revived`."""
    from fewbits.torch.model import revived

    return revived(original, version)


def _revived_fused(make: Callable[..., Any], given: Any, kv_cache: Any, version: int) -> Any:
    """Pickles of fused models call this. `make(*given)` is the empty model, not yet fused."""
    _require_version("a pickled fused model", version, _classes.PICKLE_VERSION)
    _fusion.make_fused(model := make(*given), kv_cache)
    return model


_pickles.publish(__name__, [*__all__, "_revived"])
