"""Streaming text from a model, with a stopwatch."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from fewbits.formats.schemes import in_words
from fewbits.torch.report import TIED
from fewbits.torch.survey import Choice, packed_uses, uses_of
from fewbits.torch.weight import PackedWeight, scheme_of


class Timing(NamedTuple):
    prompt_tokens: int
    arrivals: list[float]  # of each new token, in seconds from the start


class _Stream(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.write, self.times = write, list[float]()

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.write(text)


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def weight_bytes(model: Any) -> int:
    small = (p for p in model.parameters() if p.ndim < 2)
    return sum(x.nbytes for x in (*(uses[0].weight for uses in uses_of(model)), *small))


def schemes(model: Any) -> list[str]:
    """The schemes of the packed weights, in words, the commonest first."""
    used = (scheme_of(weight) for weight, _ in packed_uses(model))
    found = Counter(f"{in_words(x)} (the tied table)" if x == TIED else in_words(x) for x in used)
    return [name for name, _ in found.most_common()]


def left_dense(model: Any, choice: Choice) -> dict[str, int]:
    """The size of each dense weight that would have been packed, had a scheme been asked for."""
    dense = (uses for uses in uses_of(model) if not isinstance(uses[0].weight, PackedWeight))
    return {
        uses[0].name: uses[0].weight.nbytes for uses in dense if not choice.reason_to_keep(uses)
    }


def generate(
    model: Any,
    tokenizer: Any,
    prompt: str,
    tokens: int,
    temperature: float,
    raw: bool,
    write: Callable[[str], None],
) -> Timing:
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise ValueError(f"generate: {type(model).__name__} does not go from text to text.")
    if tokenizer.chat_template and not raw:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    limit = getattr(model.config, "max_position_embeddings", None)
    if not length or (limit and length >= limit):
        raise ValueError(
            f"generate: the prompt has {length} tokens, but the model takes 1 to {limit}."
        )
    sampling: dict[str, Any] = {"do_sample": False}
    if temperature > 1e-4:
        sampling = {"do_sample": True, "temperature": temperature}
    stream = _Stream(tokenizer, write)
    with torch.inference_mode():
        most = min(tokens, limit - length) if limit else tokens
        model.generate(**inputs, max_new_tokens=most, num_beams=1, streamer=stream, **sampling)
    return Timing(length, [moment - stream.times[0] for moment in stream.times[1:]])
