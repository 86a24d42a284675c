"""Streaming text from a model, with a stopwatch."""

from __future__ import annotations

import operator
import re
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import jinja2
import torch
import transformers

from fewbits.formats.schemes import in_words
from fewbits.torch.fusion.cache import ROOMY
from fewbits.torch.report import TIED
from fewbits.torch.survey import Choice, packed_uses, uses_of
from fewbits.torch.weight import PackedWeight, activations_of, scheme_of

_LONGEST_TOKEN = 128  # characters: a prompt of more than this for each token is not even read
# jinja lets the errors of a template's own expressions through.
_TEMPLATE_ERRORS = jinja2.TemplateError, TypeError, ArithmeticError, LookupError, RecursionError


class Sampling(NamedTuple):
    tokens: int
    temperature: float = 0.0
    top_p: float | None = None
    repetition_penalty: float | None = None
    stop: tuple[str, ...] = ()
    top_k: int | None = None  # 0 keeps every token
    min_p: float | None = None

    def options(self) -> dict[str, Any]:
        """As `generate` takes them. What is not given comes from the model's own settings."""
        chosen: dict[str, Any] = {"do_sample": self.temperature > 1e-4}
        if chosen["do_sample"]:
            chosen |= {"temperature": self.temperature, "top_p": self.top_p}
            chosen |= {"top_k": self.top_k, "min_p": self.min_p}
        chosen["repetition_penalty"] = self.repetition_penalty
        return {key: value for key, value in chosen.items() if value is not None}


class Answer(transformers.TextStreamer):
    """Text as it is generated. It ends before a stop string, none of which is ever written.

    Attributes:
        ids: the prompt's tokens, and then the new ones.
        times: when the prompt was given, and when each new token came.
        is_complete: whether it ended of itself or at a stop string, and not for lack of room.
        is_over: whether generation is to end after the present token.
    """

    def __init__(self, tokenizer: Any, stop: tuple[str, ...], write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._stop, self._write, self._written, self._is_cut = stop, write, 0, False
        self.text, self.ids, self.times, self.is_over = "", list[int](), list[float](), False
        self.is_complete = False
        self.cached = 0  # tokens of the prompt that were not read again

    def keep_first_space(self) -> None:
        """For text that continues its prompt. SentencePiece drops a space at the start of a text.

        So the tokens are decoded after a word, which counts as written already.
        """
        self.token_cache = self.tokenizer.encode("a", add_special_tokens=False)
        self.print_len = len(self.tokenizer.decode(self.token_cache, **self.decode_kwargs))

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        self.ids += value.flatten().tolist()
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += "" if self._is_cut else text
        if places := [i for stop in self._stop if (i := self.text.find(stop, self._written)) >= 0]:
            self.text = self.text[: min(places)]
            self._is_cut = self.is_over = self.is_complete = True
        starts = (stop[:n] for stop in self._stop for n in range(1, len(stop)))
        held = max((len(start) for start in starts if self.text.endswith(start)), default=0)
        end = max(len(self.text) - (0 if stream_end or self._is_cut else held), self._written)
        self._write(self.text[self._written : end])
        self._written = end

    def __call__(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """As a stopping criterion."""
        return torch.tensor([self.is_over])

    @property
    def new_tokens(self) -> int:
        return len(self.times) - 1

    @property
    def speed(self) -> float | None:
        """Tokens per second. The first two tokens are left out, since they wait to be recorded."""
        times = self.times[2:]
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def seed(number: int | None) -> None:
    """Seed torch's generator, with a fresh number if there is none."""
    torch.manual_seed(torch.seed() if number is None else number)


def set_threads(count: int) -> None:
    torch.set_num_threads(count)


def dtype_named(name: str) -> Any:
    return getattr(torch, name)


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


def rounds_activations(model: Any) -> bool:
    return any(activations_of(weight) for weight, _ in packed_uses(model))


def is_text_to_text(model: Any) -> bool:
    return bool(model.can_generate() and model.main_input_name == "input_ids")


def require_text_to_text(operation: str, model: Any) -> None:
    if not is_text_to_text(model):
        raise ValueError(f"{operation}: {type(model).__name__} does not go from text to text.")


def context_of(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


class TooLongError(ValueError):
    """A prompt does not fit in the model's context."""


def require_readable(operation: str, text: str, most_tokens: int | None) -> None:
    if most_tokens and len(text) > most_tokens * _LONGEST_TOKEN:
        raise TooLongError(
            f"{operation}: the prompt has {len(text)} characters, but the model takes 1 to "
            f"{most_tokens} tokens."
        )
    if re.search("[\ud800-\udfff]", text):  # which is how Python keeps bytes that it cannot read
        raise ValueError(f"{operation}: the text is not in UTF-8. Save or type it so.")


def require_room(operation: str, tokens: int, most_tokens: int | None) -> None:
    if not 0 < tokens <= (most_tokens or tokens):
        takes = (
            f"the model takes 1 to {most_tokens} tokens" if most_tokens else "needs at least one"
        )
        error = TooLongError if tokens else ValueError
        raise error(f"{operation}: the prompt has {tokens} tokens, but {takes}.")


class Conversation:
    """Prompts for one model, each of which reads again only what differs from the one before."""

    def __init__(self, operation: str, model: Any, tokenizer: Any) -> None:
        require_text_to_text(operation, model)
        self._operation, self._model, self._tokenizer = operation, model, tokenizer
        self._cache: Any = None
        self._ids: list[int] = []  # those that the cache holds

    def tokens(self, prompt: str | list[dict[str, str]]) -> list[int]:
        """Those of a text, or of messages in the chat template. They must leave room to answer."""
        limit, is_text = context_of(self._model), isinstance(prompt, str)
        most = limit and limit - 1
        text = prompt if isinstance(prompt, str) else "".join(x["content"] for x in prompt)
        require_readable(self._operation, text, most)
        try:
            template = partial(self._tokenizer.apply_chat_template, add_generation_prompt=True)
            encoded = self._tokenizer(prompt) if is_text else template(prompt, return_dict=True)
        except _TEMPLATE_ERRORS as error:
            raise ValueError(
                f"{self._operation}: the model's chat template says: {error}"
            ) from None
        ids: list[int] = encoded["input_ids"]
        require_room(self._operation, len(ids), most)
        return ids

    def _rewound(self, ids: list[int]) -> Any:
        """The cache, cut back to what it shares with these tokens. None if that cannot be done."""
        cache, self._cache = self._cache, None  # an answer that is cut off may leave it uneven
        shared = sum(takewhile(bool, map(operator.eq, self._ids, ids[:-1])))
        excess = len(self._ids) - shared
        if not shared or type(cache) is not transformers.DynamicCache:
            return None
        for layer in cache.layers:  # a recurrent state, or a window that has moved, cannot go back
            if getattr(layer, "plain_class", type(layer)) not in ROOMY:
                return None
            if excess and layer.is_sliding and len(self._ids) >= layer.sliding_window:
                return None
        if excess:
            cache.crop(-excess)
        return cache

    def answer(self, ids: list[int], sampling: Sampling, answer: Answer) -> None:
        limit, prompt, cache = context_of(self._model), torch.tensor([ids]), self._rewound(ids)
        answer.cached = 0 if cache is None else cache.get_seq_length()
        with torch.inference_mode():
            result = self._model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=min(sampling.tokens, limit - len(ids)) if limit else sampling.tokens,
                num_beams=1,
                streamer=answer,
                stopping_criteria=transformers.StoppingCriteriaList([answer]),
                return_dict_in_generate=True,
                **({} if cache is None else {"cache": cache}),
                **sampling.options(),
            )
        self._cache, self._ids = result.get("cache"), answer.ids[:-1]
        endings = self._model.generation_config.eos_token_id
        answer.is_complete |= answer.ids[-1] in (
            endings if isinstance(endings, list) else [endings]
        )


class _Clock(list[float]):
    """A streamer that keeps the time of each call."""

    def put(self, _: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def token_times(model: Any, prompt: int, new: int) -> list[float]:
    """The times at which `generate` was given so many tokens, and then made each new one."""
    clock, vocabulary = _Clock(), model.config.get_text_config().vocab_size
    ids = torch.arange(prompt)[None] % (vocabulary - 1) + 1
    with torch.inference_mode():
        options = {"do_sample": False, "num_beams": 1, "eos_token_id": None, "pad_token_id": 0}
        model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, streamer=clock, **options
        )
    return clock
