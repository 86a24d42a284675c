"""What `calibration=` takes, as calls of a model: texts, batches, or text of its own."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewbits.formats.spelling import shown

SELF = "self"
_ROWS, _LENGTH = 128, 160  # of sampled text
_WINDOW, _MOST_TOKENS = 512, 1 << 15  # of given text, of which a longer one is sampled
_PIECE = 1 << 14  # characters that are tokenized at a time
_BATCH_TOKENS, _MOST_BATCHES = 2048, 1024


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def mask(self) -> Tensor | None:
        """Which positions are not padding, if the batch says."""
        mask = self.kwargs.get("attention_mask")
        return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None

    def through(self, model: nn.Module) -> Any:
        """The model's result. It keeps no keys and values, where it can be told so.

        It is given copies, since it may change them, and each batch is used more than once.
        """
        has_cache = "use_cache" in inspect.signature(model.forward).parameters
        is_configured = hasattr(getattr(model, "config", None), "use_cache")
        named = {key: _copied(x) for key, x in self.kwargs.items()}
        named |= {"use_cache": False} if has_cache or is_configured else {}
        try:
            return model(*map(_copied, self.args), **named)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            shown_args = [*map(_outline, self.args)][:4] + ["..."] * (len(self.args) > 4)
            given = shown_args + [f"{key}={_outline(x)}" for key, x in self.kwargs.items()]
            raise ValueError(
                f"calibration: {type(model).__name__}({', '.join(given)}) failed: "
                f"{str(error).rstrip('.')}. A batch must hold the model's inputs, as tensors with "
                "a batch axis, and no labels: for a loader of pairs, pass (x for x, _ in loader)."
            ) from error


def _copied(x: Any) -> Any:
    return x.clone() if isinstance(x, Tensor) else x


def _outline(x: Any) -> str:
    return f"tensor{list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__


def checked(operation: str, calibration: object) -> str | list[Any] | None:
    """ "self", or a list of texts, or a list of batches."""
    if calibration is None or (isinstance(calibration, str) and calibration.lower() == SELF):
        return calibration and SELF
    if isinstance(calibration, str | bytes | Tensor | Mapping) or not isinstance(
        calibration, Iterable
    ):
        error = ValueError if isinstance(calibration, str) else TypeError
        given = shown(calibration) if isinstance(calibration, str) else type(calibration).__name__
        raise error(
            f"{operation}: calibration is {given}, but must be 'self', a list of texts, or an "
            "iterable of batches. Put a single one in a list."
        )
    items = list(
        calibration if isinstance(calibration, Sequence) else islice(calibration, _MOST_BATCHES + 1)
    )
    texts = sum(isinstance(item, str) for item in items)
    if not items or 0 < texts < len(items):
        raise ValueError(
            f"{operation}: calibration must hold texts or batches, one kind and at least one."
        )
    if len(items) > _MOST_BATCHES and not (texts and isinstance(calibration, Sequence)):
        raise ValueError(
            f"{operation}: calibration has over {_MOST_BATCHES} items, and all are held at once. "
            "Some ten thousand tokens or rows in all are enough."
        )
    for item in items:
        if not isinstance(item, str | Tensor | tuple | list | Mapping):
            raise TypeError(
                f"{operation}: calibration holds {type(item).__name__}, but a batch is a tensor, a "
                "tuple or a dict of the model's inputs."
            )
    return items


def of_item(model: nn.Module, item: Any, device: torch.device) -> Batch:
    def placed(x: Any) -> Any:
        return x.to(device) if isinstance(x, Tensor) else x

    if isinstance(item, Mapping):
        # From labels a model would compute a loss, but a decoder may have no other inputs.
        has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        needs_labels = has_decoder and not any(key.startswith("decoder_input") for key in item)
        return Batch((), {k: placed(x) for k, x in item.items() if k != "labels" or needs_labels})
    return Batch(tuple(map(placed, [item] if isinstance(item, Tensor) else item)), {})


def _context(model: Any, most: int) -> int:
    return min(
        getattr(model.config.get_text_config(), "max_position_embeddings", None) or most, most
    )


def _of_rows(model: Any, rows: list[list[int]]) -> list[Batch]:
    """Rows of one length share a batch, so that none is padded."""
    batches = []
    for length in sorted({len(row) for row in rows}, reverse=True):
        alike = torch.tensor([row for row in rows if len(row) == length], device=model.device)
        for ids in torch.split(alike, max(_BATCH_TOKENS // length, 1)):
            inputs = {"input_ids": ids}
            if model.config.is_encoder_decoder:  # whose decoder is given the same text to repeat
                start = getattr(model.config, "decoder_start_token_id", None) or 0
                inputs["decoder_input_ids"] = nn.functional.pad(ids, (1, -1), value=start)
            batches.append(Batch((), inputs))
    return batches


def of_texts(
    operation: str, model: Any, tokenizer: Any, texts: list[str], seed: int
) -> list[Batch]:
    if (needed := model.main_input_name) != "input_ids":
        raise ValueError(
            f"{operation}: calibration holds texts, but {type(model).__name__} takes {needed}. "
            "Pass batches of its inputs."
        )
    window = min(_context(model, _WINDOW + 2) - 2, tokenizer.model_max_length)  # RoBERTa skips two
    pieces = [text[i : i + _PIECE] for text in texts for i in range(0, len(text), _PIECE)]
    random.Random(seed).shuffle(pieces)
    rows, count = [], 0
    for piece in filter(str.strip, pieces):
        ids = tokenizer(piece, verbose=False)["input_ids"]
        # A model that is given BOS puts it to use in every window.
        first = (
            ids[:1] if ids and ids[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id) else []
        )
        step = window - len(first)
        rows += [first + ids[i : i + step] for i in range(len(first), len(ids), step)]
        if (count := count + len(ids)) >= _MOST_TOKENS:
            break
    if not rows:
        raise ValueError(f"{operation}: the calibration texts are empty.")
    return _of_rows(model, rows)


def can_sample(model: Any) -> bool:
    is_able = hasattr(model, "can_generate") and model.can_generate()
    return is_able and model.main_input_name == "input_ids" and not model.config.is_encoder_decoder


def sampled(model: Any, tokenizer: Any, seed: int, advance: Callable[[float], None]) -> list[Batch]:
    """Text that the model samples, each row from a random token. torch's seed is not used.

    The rows are many and short, since a first token is treated unlike any other, and all later ones
    attend to it. BOS takes its place as often as the tokenizer, which may be None, suggests.
    """
    import transformers

    generator, length = torch.Generator().manual_seed(seed), _context(model, _LENGTH)
    config = model.config.get_text_config()
    start = torch.randint(config.vocab_size, (_ROWS, 1), generator=generator)
    if isinstance(bos := getattr(config, "bos_token_id", None), int) and bos < config.vocab_size:
        start[:: 2 if tokenizer is None else 1 if bos in tokenizer("")["input_ids"] else 8] = bos

    def draw(_: Tensor, scores: Tensor) -> Tensor:
        totals = scores.softmax(-1).cumsum(-1)
        marks = torch.rand(len(scores), 1, generator=generator).to(scores.device) * totals[:, -1:]
        picks = torch.searchsorted(totals, marks).clamp(max=scores.shape[1] - 1)
        advance(1 / length)
        return scores.scatter_(1, picks, torch.inf)

    plain = transformers.GenerationConfig(do_sample=False, max_length=length, pad_token_id=0)
    model.generation_config, start = plain, start.to(model.device)
    processors = transformers.LogitsProcessorList([draw])
    ids = model.generate(start, attention_mask=torch.ones_like(start), logits_processor=processors)
    return _of_rows(model, ids.tolist())
