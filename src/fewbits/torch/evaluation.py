"""How far a language model's predictions are from another's, with standard errors."""

from __future__ import annotations

import math
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits.torch import generation

_RUN = 64  # neighbouring tokens are alike, so errors are estimated from the means of runs so long
_CHARACTERS = 16  # for each token that is wanted: a longer text is sampled before it is tokenized


class Estimate(NamedTuple):
    value: float
    error: float  # its standard error

    @staticmethod
    def of(samples: Tensor) -> Estimate:
        run = max(min(_RUN, len(samples) // 8), 1)
        means = samples[: len(samples) // run * run].view(-1, run).mean(1)
        return Estimate(float(samples.mean()), float(means.std()) / math.sqrt(len(means)))

    def exp(self) -> Estimate:
        value = math.exp(min(self.value, 700))
        return Estimate(value, value * self.error)


def built_in_text() -> str:
    """Python's language reference, which every installation has."""
    return " ".join(" ".join(topics.values()).split())


def windows(model: Any, tokenizer: Any, text: str, length: int, tokens: int) -> list[Tensor]:
    """Rows of up to `length` tokens, spread evenly over the text, with BOS if it is usual."""
    length = min(length, generation.context_of(model) or length, tokens + 1)
    count, size = -(-tokens // max(length - 1, 1)), _CHARACTERS * length
    starts = (
        range(0, count * (len(text) // count), len(text) // count)
        if len(text) > count * size
        else None
    )
    bos = [x for x in tokenizer("")["input_ids"][:1] if x == tokenizer.bos_token_id]
    step = max(length - len(bos), 1)

    def encoded(part: str) -> list[int]:
        ids: list[int] = tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    if starts:
        rows = [encoded(text[i : i + size])[:step] for i in starts]
    else:
        ids = encoded(text)
        rows = [ids[i : i + step] for i in range(0, len(ids), step)][:count]
    found = [torch.tensor(bos + row) for row in rows if len(bos + row) > 1]
    if sum(len(row) - 1 for row in found) < 2:
        raise ValueError("evaluate: the text is too short. It needs a few hundred words at least.")
    return found


@torch.inference_mode()
def measure(
    model: Any, original: Any, rows: list[Tensor], advance: Callable[[], None]
) -> dict[str, Estimate]:
    """Perplexities, and the KL divergence and top-1 agreement if there is an `original`."""
    samples, highest = [], max(int(ids.max()) for ids in rows)
    if highest >= (count := model.get_input_embeddings().weight.shape[0]):
        raise ValueError(
            f"evaluate: the model has {count} tokens, but the tokenizer gives number {highest}."
        )
    for ids in rows:
        ours, theirs = (
            x and x(ids[None, :-1], use_cache=False).logits[0] for x in (model, original)
        )
        theirs = ours if original is None else theirs
        if ours.shape != theirs.shape:
            raise ValueError(
                f"evaluate: the model has {ours.shape[1]} tokens, but the original has "
                f"{theirs.shape[1]}."
            )
        for a, b, wanted in zip(
            *(x.split(_RUN) for x in (ours, theirs, ids[1:, None])), strict=True
        ):
            a, b = (x.double().log_softmax(-1) for x in (a, b))
            divergence = torch.where(b > -math.inf, b.exp() * (b - a), 0).sum(-1)
            losses = (-x.gather(1, wanted)[:, 0] for x in (a, b))
            samples.append(torch.stack([*losses, divergence, a.argmax(-1) == b.argmax(-1)]))
        advance()
    loss, original_loss, divergence, agreement = torch.cat(samples, 1)
    if not torch.cat([loss, original_loss]).isfinite().all():
        raise ValueError("evaluate: a model's predictions are not finite. Try --dtype float32.")
    found = {"perplexity": Estimate.of(loss).exp()}
    if original is None:
        return found
    return found | {
        "original_perplexity": Estimate.of(original_loss).exp(),
        "perplexity_ratio": Estimate.of(loss - original_loss).exp(),
        "kl_divergence": Estimate.of(divergence),
        "top1_agreement": Estimate.of(agreement),
    }
