"""A vector for each text, pooled from the last hidden states as sentence-transformers does."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fewbits.checkpoints.ggml import reading
from fewbits.checkpoints.opened import Opened
from fewbits.checkpoints.settings import Settings, brief
from fewbits.torch import generation

_BATCH_TOKENS = 4096
_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda states: states.mean(0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(0),
}
_OF_GGUF = {1: "mean", 2: "cls", 3: "lasttoken"}


def _pooling(source: Opened, is_causal: bool) -> str:
    """What modules.json or a GGUF file says, or else what suits the kind of model."""
    folder, found = source.folder, []
    if file := source.gguf:
        number = file.metadata.get(f"{reading.architecture_of(file)}.pooling_type", 0)
        found = [_OF_GGUF.get(number, f"llama.cpp's type {number}")] if number > 0 else []
    listing = folder / "modules.json"
    for module in json.loads(listing.read_bytes()) if listing.is_file() else ():
        entry = Settings(module, str(listing))
        kind = entry.get("type", "").rpartition(".")[2]
        if kind not in ("Transformer", "Pooling", "Normalize"):
            raise ValueError(
                f"the model's embeddings pass through a {brief(kind)} module, which is not run."
            )
        if kind == "Pooling":
            settings = Settings.read(folder / entry.get("path", "") / "config.json").raw
            flags = (key for key, x in settings.items() if key.startswith("pooling_mode_") and x)
            found = [key.split("_")[2] for key in flags if "sqrt" not in key] or [
                settings.get("pooling_mode", "mean")
            ]
    if len(found) > 1 or (found and str(found[0]) not in _POOLINGS):
        raise ValueError(
            f"the model pools by {brief(found)}, but only {', '.join(_POOLINGS)} are known."
        )
    return found[0] if found else "lasttoken" if is_causal else "mean"


class Embedder:
    def __init__(self, operation: str, model: Any, tokenizer: Any, source: Opened) -> None:
        if model.main_input_name != "input_ids":
            raise ValueError(f"{operation}: {type(model).__name__} does not read text.")
        is_pair = model.config.is_encoder_decoder
        self._operation, self._tokenizer = operation, tokenizer
        self._body = model.get_encoder() if is_pair else model.base_model
        self._pool = _POOLINGS[_pooling(source, model.can_generate() and not is_pair)]
        self._vocabulary = model.config.get_text_config().vocab_size
        self._limit = min(generation.context_of(model) or _BATCH_TOKENS, tokenizer.model_max_length)

    def tokens(self, text: str | list[int]) -> list[int]:
        if isinstance(text, str):
            generation.require_readable(self._operation, text, self._limit)
        ids: list[int] = self._tokenizer(text)["input_ids"] if isinstance(text, str) else text
        generation.require_room(self._operation, len(ids), self._limit)
        if not 0 <= min(ids) <= max(ids) < self._vocabulary:
            raise ValueError(
                f"{self._operation}: a token must be from 0 to {self._vocabulary - 1}."
            )
        return ids

    @staticmethod
    def batches(texts: Sequence[list[int]]) -> list[list[int]]:
        """The numbers of the texts, grouped so that each batch is small and has little padding."""
        batches: list[list[int]] = []
        for i in sorted(range(len(texts)), key=lambda i: len(texts[i])):
            if not batches or (len(batches[-1]) + 1) * len(texts[i]) > _BATCH_TOKENS:
                batches.append([])
            batches[-1].append(i)
        return batches

    def embed(self, texts: Sequence[list[int]], dimensions: int | None = None) -> Tensor:
        """A float32 row of length 1 for each text, from its first `dimensions` or from all."""
        lengths = torch.tensor(list(map(len, texts)))
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True)
        mask = (torch.arange(ids.shape[1]) < lengths[:, None]).long()
        with torch.inference_mode():
            states = self._body(input_ids=ids, attention_mask=mask)[0]
        rows = [self._pool(x[:length].float()) for x, length in zip(states, lengths, strict=True)]
        if dimensions and dimensions > len(rows[0]):
            raise ValueError(f"dimensions is {dimensions}, but the model has {len(rows[0])}.")
        return torch.nn.functional.normalize(torch.stack(rows)[:, :dimensions])
