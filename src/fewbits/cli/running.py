"""What `generate`, `chat` and `bench` share: their options, loading a model, and what it cost."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias

import typer

from fewbits.checkpoints import files
from fewbits.checkpoints.load import weights_of
from fewbits.checkpoints.opened import Opened
from fewbits.cli import terminal
from fewbits.cli.machine import memory
from fewbits.cli.options import SCHEME_HELP
from fewbits.formats.activations import why_no_integer_dots
from fewbits.formats.dtypes import Format
from fewbits.formats.schemes import Scheme
from fewbits.ops.control import set_num_threads
from fewbits.plan.threads import MAX_THREADS

if TYPE_CHECKING:
    from fewbits.torch.calibration.calibrating import Calibration
    from fewbits.torch.generation import Answer, Sampling

_DENSE = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_DENSE |= {name: name for name in _DENSE.values()}
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey
_LONGEST_TEXT = 1 << 26  # characters
_DEFAULT_SCHEME, _DEFAULT_ACTIVATIONS = "q8_0", "int8"

ModelArgument: TypeAlias = Annotated[
    str,
    typer.Argument(
        help="A folder, a GGUF file, or a hub name such as owner/name or owner/name:Q4_K_M."
    ),
]
SchemeOption: TypeAlias = Annotated[
    str | None,
    typer.Option(
        help=f"{SCHEME_HELP} bf16 runs the model with dense weights. "
        "By default the model's own, or else q8_0 with int8 activations."
    ),
]
Activations: TypeAlias = Annotated[
    str | None,
    typer.Option(
        metavar="int8|none",
        help="Whether to round inputs to int8, for the CPU's integer dot products. By default they "
        "are, with no --scheme, unless the model is stored in a scheme of floats.",
    ),
]
Exclude: TypeAlias = Annotated[
    list[str] | None, typer.Option(help="A glob of layers to leave as they are, such as lm_head.")
]
KvCache: TypeAlias = Annotated[
    str | None, typer.Option(help="A scheme for the keys and values, such as q8_0 or fp8.")
]
Threads: TypeAlias = Annotated[
    int | None, typer.Option(min=1, max=MAX_THREADS, help="By default, one for each core.")
]
MaxTokens: TypeAlias = Annotated[int, typer.Option(min=1, help="The most new tokens.")]
Temperature: TypeAlias = Annotated[
    float | None,
    typer.Option(min=0, help="0 takes the likeliest token. By default 0, or 1 with --top-p."),
]
TopP: TypeAlias = Annotated[
    float | None,
    typer.Option(
        min=0, max=1, help="Sample from the likeliest tokens that have this much together."
    ),
]
Penalty: TypeAlias = Annotated[
    float | None,
    typer.Option(min=0.01, help="Above 1, tokens that have been used are less likely."),
]
Seed: TypeAlias = Annotated[
    int | None, typer.Option(min=0, max=2**63 - 1, help="The same seed gives the same text.")
]
Stop: TypeAlias = Annotated[
    list[str] | None, typer.Option(help="End the answer before this text. May be repeated.")
]
System: TypeAlias = Annotated[str | None, typer.Option(help="A system message for a chat model.")]


CalibrationOption: TypeAlias = Annotated[
    str | None,
    typer.Option(
        metavar="self|FILE",
        help="Round each layer so that the outputs change least: on text that the model samples "
        "itself, or on that of a file.",
    ),
]
Bits: TypeAlias = Annotated[
    float | None,
    typer.Option(help="Mean bits for each weight. The layers that hurt most get wider schemes."),
]
CalibrationSeed: TypeAlias = Annotated[
    int,
    typer.Option(
        min=0, max=2**63 - 1, help="For calibration: the same seed gives the same weights."
    ),
]


def text_of(operation: str, path: Path) -> str:
    """The start of a file, as far as it could be needed."""
    try:
        with open(path.expanduser(), encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_TEXT)
    except UnicodeDecodeError:
        raise ValueError(f"{operation}: {path} is not text in UTF-8. Save it so.") from None
    if not text.strip() or "\0" in text:
        raise ValueError(
            f"{operation}: {path} {'is not text in UTF-8' if text.strip() else 'is empty'}."
        )
    return text


def calibration(
    operation: str, given: str | None, bits: float | None, seed: int
) -> Calibration | None:
    if given is None and bits is None:
        return None
    is_self = given is None or given.lower() == "self"
    if given is not None and not is_self and not Path(given).expanduser().exists():
        raise FileNotFoundError(
            f"{operation}: --calibration is {given!r}, but must be self or a file."
        )
    source = "self" if given is None or is_self else [text_of(operation, Path(given))]
    require_torch(operation)
    from fewbits.torch.calibration.calibrating import Calibration

    return Calibration.of(operation, source, bits, seed)


class Weights(NamedTuple):
    """The options that say how a model is to be held and run."""

    scheme: str | None
    exclude: list[str] | None
    activations: str | None
    kv_cache: str | None
    threads: int | None


def require_torch(operation: str) -> None:
    try:
        from fewbits.torch import generation
    except ImportError:
        raise ImportError(
            f'{operation}: it needs torch and transformers. Run pip install "fewbits[torch]".'
        ) from None
    generation.quieten()


def sampling(
    operation: str,
    tokens: int,
    temperature: float | None,
    top_p: float | None,
    penalty: float | None,
    stop: list[str] | None,
    seed: int | None,
) -> Sampling:
    require_torch(operation)
    from fewbits.torch import generation

    if not all(x is None or math.isfinite(x) for x in (temperature, top_p, penalty)):
        raise ValueError(f"{operation}: --temperature, --top-p and the penalty must be finite.")
    if "" in (stop or ()):
        raise ValueError(f"{operation}: --stop is empty, which would end the answer at once.")
    generation.seed(seed)
    warmth = float(top_p is not None) if temperature is None else temperature
    return generation.Sampling(tokens, warmth, top_p, penalty, tuple(stop or ()))


def _has_integers(source: Opened) -> bool:
    """Whether the weights are made for integer dot products, as all of llama.cpp's are."""
    stored = {w.kind for w in weights_of(source.checkpoint) if isinstance(w.kind, Scheme)}
    able = (x for x in stored if not why_no_integer_dots(x))
    return any(source.gguf or not isinstance(x.element, Format) for x in able)


class Loaded:
    """A fused model. `tokenizer` is None unless it was asked for."""

    def __init__(
        self,
        operation: str,
        name: str,
        weights: Weights,
        reads_text: bool,
        extras: Sequence[str] = files.TOKENIZER,
    ) -> None:
        require_torch(operation)
        from fewbits.torch import fuse_, generation, pretrained, settings
        from fewbits.torch.converting import Schemes
        from fewbits.torch.fusion.model import checked_kv_cache
        from fewbits.torch.survey import Choice

        scheme, exclude, activations, kv_cache, threads = weights
        dense = _DENSE.get((scheme or "").lower())
        is_exact = (activations or "").lower() == "none"
        activations = None if is_exact else activations
        if dense and activations:
            raise ValueError(f"{operation}: --activations needs packed weights, not {scheme}.")
        asked = _DEFAULT_SCHEME if dense or scheme is None else scheme
        recipe = Schemes.of(operation, asked, None, None, activations)
        checked_kv_cache(operation, kv_cache)
        self._choice = Choice.of(operation, None, exclude or ())
        if threads:
            set_num_threads(threads)
            generation.set_threads(threads)
        self.source = source = pretrained.open_model(files.locate(name, extras))
        settings.architecture(name, source.folder, None)  # a folder may be no model at all
        self.tokenizer: Any = pretrained.tokenizer(name, source) if reads_text else None
        self._is_as_stored = scheme is None and source.checkpoint.convention is not None
        if self._is_as_stored and exclude:
            terminal.warn(
                f"{name} is run as it is stored, so --exclude does nothing without --scheme."
            )
        self._choices = [] if scheme or self._is_as_stored else [f"{_DEFAULT_SCHEME} weights"]
        if not (scheme or activations or is_exact) and (self._choices or _has_integers(source)):
            recipe = Schemes.of(operation, asked, None, None, _DEFAULT_ACTIVATIONS)
            self._choices.append(f"{_DEFAULT_ACTIVATIONS} activations")
        converts = None if self._is_as_stored or dense else recipe
        dtype = generation.dtype_named(dense) if dense else None
        options = converts, self._choice, dtype, None, recipe.activations, bool(dense)
        self.model = pretrained.load(name, source, *options)
        if dense and generation.schemes(self.model):
            self.model.dequantize()
        self.fusion, self._kv_cache = fuse_(self.model, kv_cache=kv_cache), kv_cache

    def announce(self) -> None:
        if self._choices:
            options = "--activations none" if self._is_as_stored else "--scheme"
            note(
                f"Using {' and '.join(self._choices)}, the fastest that lose next to nothing. "
                f"{options} chooses others."
            )

    def facts(self) -> dict[str, Any]:
        from fewbits.torch import generation

        return {
            "schemes": generation.schemes(self.model),
            "activations": "int8" if generation.rounds_activations(self.model) else None,
            "kv_cache": self._kv_cache if self.fusion.replays else None,
            "weight_bytes": generation.weight_bytes(self.model),
            "resident_bytes": memory("VmRSS") or None,
            "unfused_steps": self.fusion.declined,
        }

    def describe(self) -> None:
        from fewbits.torch import generation

        facts = self.facts()
        size, names = facts["resident_bytes"], " and ".join(facts["schemes"])
        resident = f", and {terminal.size(size)} resident in all" if size else ""
        in_schemes = f" in {names}" if names else ""
        note(f"{terminal.size(facts['weight_bytes'])} of weights{in_schemes}{resident}.")
        for reason in facts["unfused_steps"]:
            note(f"Some steps ran unfused, and so more slowly, since {terminal.printable(reason)}.")
        if self._is_as_stored and (dense := generation.left_dense(self.model, self._choice)):
            others = f" and {len(dense) - 1} more" if len(dense) > 1 else ""
            note(
                f"{terminal.printable(max(dense, key=dense.__getitem__))}{others}, of "
                f"{terminal.size(sum(dense.values()))}, stayed dense as in the checkpoint. With "
                "--scheme, all that can be packed is, as for a dense model."
            )


def note(text: str) -> None:
    typer.echo(text, err=True)


def writer(as_json: bool) -> Callable[[str], None]:
    """What is done with an answer's text as it comes."""

    def write(text: str) -> None:
        if not as_json:
            print(_CONTROLS.sub("?", text) if sys.stdout.isatty() else text, end="", flush=True)

    return write


def conclude(loaded: Loaded, prompt_tokens: int, answer: Answer, as_json: bool) -> None:
    """End an answer, with its length and its speed."""
    first = answer.times[1] - answer.times[0]
    if as_json:
        counts = {"prompt_tokens": prompt_tokens, "cached_tokens": answer.cached}
        counts["new_tokens"] = answer.new_tokens
        times = {"seconds_to_first_token": first, "tokens_per_second": answer.speed}
        print(json.dumps({"text": answer.text} | counts | times | loaded.facts()), flush=True)
        return
    cached = f" ({answer.cached} cached)" if answer.cached else ""
    speed = f", then {answer.speed:.1f} tokens per second" if answer.speed else ""
    print(flush=True)
    lengths = f"{prompt_tokens} tokens in{cached}, {answer.new_tokens} out"
    note(f"\n{lengths}: {terminal.duration(first)} to the first{speed}.")


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]
