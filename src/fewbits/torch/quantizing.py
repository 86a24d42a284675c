"""`quantize_`, which quantizes and packs the weights of a torch model in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import nn

from fewbits.checkpoints import files
from fewbits.formats.schemes import ScaleRule, Scheme
from fewbits.torch import fake_layers
from fewbits.torch.calibration.calibrating import Calibration
from fewbits.torch.converting import Conversion, Schemes
from fewbits.torch.report import Report
from fewbits.torch.survey import Choice, uses_of


def _tokenizer_of(model: nn.Module) -> Any:
    if not (name := getattr(model, "name_or_path", None)):
        raise ValueError(
            "quantize_: calibration holds texts, but the model was not loaded from a place that "
            "has a tokenizer. Pass batches, such as tokenizer(text, return_tensors='pt')."
        )
    from fewbits.torch import pretrained

    return pretrained.tokenizer(name, pretrained.open_model(files.locate(name, files.TOKENIZER)))


def quantize_(
    model: nn.Module,
    scheme: str | Scheme,
    *,
    filter: Callable[[str, nn.Module], bool] | None = None,
    exclude: str | Sequence[str] = (),
    scale_rule: ScaleRule | None = None,
    tied_scheme: str | Scheme | None = None,
    activations: str | None = None,
    calibration: str | Iterable[Any] | None = None,
    bits: float | None = None,
    seed: int = 0,
) -> Report:
    """Quantize and pack a model's weights in place, one at a time, so a failure leaves it usable.

    It converts `nn.Linear`, transformers' `Conv1D` and stacked experts, and the output head along
    with any embedding that is tied to it. Activations keep their dtype. The weights are frozen, but
    gradients reach the inputs and biases. Layers that vLLM joins, such as q, k and v, share any
    global scale.

    Args:
        scheme, scale_rule: as for `fewbits.quantize`.
        filter: given a layer's name and the layer, whether to convert it. It can also choose
            routers and untied embeddings, which are otherwise left as they are.
        exclude: globs, such as "lm_head" or "layers.0", for any run of a name's dotted parts.
        tied_scheme: for a table that an embedding and the head share, which rounding hurts most.
            By default it takes a byte per value: "q8_0" beside integers, codebooks or int8
            activations, and otherwise `Scheme("e3m4", (1, None), "e8m0")`. `scale_rule` applies to
            it only if it is the same as `scheme`.
        activations: "int8" lets the products round their input, as for `fewbits.pack`. Weights
            that are in the scheme already keep their codes.
        calibration: inputs like those that the model will get, on which each layer is rounded so
            that the model's outputs change least. "self" is text that a language model samples
            itself. A list of texts is tokenized by the tokenizer that lies with the model. Any
            other iterable gives batches: a tensor, a tuple or a dict of the model's inputs.
        bits: a mean number of bits for each converted weight, scales included, a tied table apart.
            What the scheme leaves of that goes to the layers that hurt most, in wider schemes.
            Unless `calibration` is given, it is "self".
        seed: for sampling text, and for choosing from a long one. torch's own is left as it is.

    Raises:
        ValueError: no layer is left to convert.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 2))
    >>> report = quantize_(model, "q4_0", exclude="1", calibration=[torch.randn(256, 64)])
    >>> model[0].weight.nbytes, report.skipped
    (2304, {'1.weight': 'excluded'})
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_: got {type(model).__name__}, but needs a torch.nn.Module.")
    recipe = Schemes.of("quantize_", scheme, scale_rule, tied_scheme, activations)
    choice = Choice.of("quantize_", filter, exclude)
    plan = Calibration.of("quantize_", calibration, bits, seed)
    choice.warn_of_typos("quantize_", uses_of(model))
    with fake_layers.made_plain(model, recipe.scheme, choice) as names:
        conversion = Conversion("quantize_", model, recipe._replace(apart=names), choice)
        fake_layers.warn_of_ties(conversion)
        if plan:
            return conversion.run(partial(plan.run, partial(_tokenizer_of, model)))
        return conversion.run()
