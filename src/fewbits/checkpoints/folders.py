"""Writing a model into a folder that already has files.

Afterwards the folder holds the new model and nothing of the old one, and all that was the user's
own is still there. Where a file could be either's, nothing is written.
"""

from __future__ import annotations

import filecmp
import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fewbits.checkpoints import container, files, models
from fewbits.checkpoints.settings import Settings

_FIVE_DIGITS = "[0-9]" * 5
_WEIGHTS = (files.SINGLE, files.INDEX, f"model-{_FIVE_DIGITS}-of-{_FIVE_DIGITS}{files.SUFFIX}")
# Some loader would take these for the folder's model, or apply them to it. We never write them.
_OTHER_WEIGHTS = (
    *("pytorch_model*.bin", "diffusion_pytorch_model*", "adapter_model.*"),
    *(f"consolidated*{files.SUFFIX}", f"model.*{files.SUFFIX}"),
)
# What transformers and sentence-transformers read to prepare a model's inputs.
_PREPROCESSING = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tokenizer.model.v[0-9]"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("spiece.model", "sentencepiece.bpe.model", "spm.model", "source.spm", "target.spm"),
    *("tekken.json", "normalizer.json", "chat_template.jinja", "chat_template.json"),
    *("additional_chat_templates/*.jinja", "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "modules.json", "sentence_bert_config.json"),
    "config_sentence_transformers.json",
)
# Settings that may change while the model stays the same.
_INCIDENTAL = (
    *("dtype", "torch_dtype", "transformers_version", "architectures", "_name_or_path"),
    "tie_word_embeddings",
)
_COPIED = "fewbits_files"  # the header's key for the digests of the files copied with the weights


def record_of(companions: Mapping[Path, Path]) -> dict[str, str]:
    """Metadata by which a later write can tell these files from the user's own."""
    digests = {place.as_posix(): _digest(file) for place, file in companions.items()}
    return {_COPIED: json.dumps(digests)} if digests else {}


def weights_in(folder: Path) -> set[Path]:
    """The files of the safetensors model that a loader would find there."""
    found = _matching(folder, _WEIGHTS)
    with suppress(ValueError):  # a damaged or absent index names nothing
        shards = (folder / name for name in files.shard_names(folder / files.INDEX))
        found |= {path for path in shards if path.suffix == files.SUFFIX and path.is_file()}
    return found


def outgoing(folder: Path, staged: Path, is_whole: bool) -> set[Path]:
    """The files of `folder` that must give way to a model whose small files are in `staged`.

    Args:
        is_whole: whether the new model brings its own tokenizer and the like. If not, those in the
            folder stay, since people save them there separately, before or after.

    Raises:
        FileExistsError: the folder would be a mixture, or a file of the user's would be lost.
    """
    weights, others = weights_in(folder), _matching(folder, _OTHER_WEIGHTS)
    is_same = _is_same_model(folder, staged)
    if others and not is_same:
        raise FileExistsError(
            f"{min(others)} belongs to another model, and would be left beside this one. "
            "Remove it, or choose another folder."
        )
    stale = weights | _matching(folder, [files.MODELOPT_CONFIG] if weights else [])
    replaceable = {folder / files.CONFIG} if weights or is_same else set()
    if weights or others:
        replaceable.add(folder / files.GENERATION_CONFIG)
        if is_whole:
            stale |= _copied(folder, weights) | _matching(folder, [files.GENERATION_CONFIG])
        if is_whole and (_matching(staged, _PREPROCESSING) or not is_same):
            stale |= _matching(folder, _PREPROCESSING)
    for new in sorted(filter(Path.is_file, staged.rglob("*"))):
        old = folder / new.relative_to(staged)
        if old.is_file() and old not in stale | replaceable and not filecmp.cmp(old, new, False):
            raise FileExistsError(
                f"{old} would be replaced, but may be your own file and not an earlier model's. "
                "Move it, or choose another folder."
            )
    return stale


def _matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern)}


def _is_same_model(folder: Path, staged: Path) -> bool:
    """Whether the new configuration says all that the old one did, quantization aside."""
    new = models.unquantized(Settings.read(staged / files.CONFIG).raw)
    with suppress(ValueError):  # the old one is damaged
        return _is_within(models.unquantized(Settings.read(folder / files.CONFIG).raw), new)
    return False


def _is_within(old: Any, new: Any) -> bool:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return bool(old == new)
    return all(key in _INCIDENTAL or _is_within(old[key], new.get(key)) for key in old)


def _copied(folder: Path, weights: Iterable[Path]) -> set[Path]:
    """The files that were copied along with these weights, and have not changed since."""
    digests: dict[str, Any] = {}
    with suppress(ValueError, OSError):  # the weights are missing or damaged
        first = min(path for path in weights if path.suffix == files.SUFFIX)
        digests = Settings.parse(container.read(first)[1].get(_COPIED, "{}"), _COPIED).raw
    return {
        file
        for place, file in files.companions(folder).items()
        if place.as_posix() in digests and digests[place.as_posix()] == _digest(file)
    }


def _digest(file: Path) -> str:
    with open(file, "rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()
