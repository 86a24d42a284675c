"""Writing a model into a folder that already has files.

Afterwards the folder holds the new model and nothing of the old one, and the user's own files are
still there. If a file could be either the old model's or the user's, nothing is written.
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
from fewbits.checkpoints.conventions import own
from fewbits.checkpoints.settings import Settings
from fewbits.errors import warn

_FIVE_DIGITS = "[0-9]" * 5
_WEIGHTS = (files.SINGLE, files.INDEX, f"model-{_FIVE_DIGITS}-of-{_FIVE_DIGITS}{files.SUFFIX}")
_ADAPTER = "adapter_model.*"  # which transformers would apply to the folder's model
# Some loader would take these for the folder's model. We never write them.
_OTHER_WEIGHTS = (
    *("pytorch_model*.bin", "diffusion_pytorch_model*"),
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


def record(folder: Path, companions: Mapping[Path, Path] | None) -> dict[str, str]:
    """Header metadata by which a later write tells the files that we copied from the user's.

    With no `companions`, those in the folder stay, and so does their record.
    """
    if companions is None:
        found = _notes(weights_in(folder))
        return {_COPIED: found[_COPIED]} if _COPIED in found else {}
    return {_COPIED: json.dumps({x.as_posix(): _digest(file) for x, file in companions.items()})}


def weights_in(folder: Path) -> set[Path]:
    """The files of the safetensors model that a loader would find there."""
    found = _matching(folder, _WEIGHTS)
    with suppress(ValueError):  # a damaged or absent index names nothing
        shards = (folder / name for name in files.shard_names(folder / files.INDEX))
        found |= {path for path in shards if path.suffix == files.SUFFIX and path.is_file()}
    return found


def outgoing(folder: Path, staged: Path, is_whole: bool) -> set[Path]:
    """The files to remove from `folder`, for a new model whose small files are in `staged`.

    Args:
        is_whole: whether the new model brings its own tokenizer and the like. If not, those in the
            folder stay, since people save them there separately, before or after.

    Raises:
        FileExistsError: the folder would be a mixture, or a file of the user's would be lost.
    """
    weights, is_same = weights_in(folder), _is_same_model(folder, staged)
    # A model's pickle may stay while its first safetensors are written beside it.
    may_stay = is_same and not weights and not is_whole
    if others := _matching(folder, [_ADAPTER] if may_stay else [_ADAPTER, *_OTHER_WEIGHTS]):
        raise FileExistsError(
            f"{min(others)} would be left beside the new weights, and some loaders would take it. "
            "Remove it, or choose another folder."
        )
    notes, preprocessing = _notes(weights), _matching(folder, _PREPROCESSING)
    is_model = weights and (own.NAME in notes or models.is_model(_configuration(folder) or {}))
    stale = weights | _matching(folder, [files.MODELOPT_CONFIG] if is_model else [])
    replaceable = {folder / files.CONFIG} if is_model or is_same else set()
    unwanted = set[Path]()  # these must not stay as they are, but may be the user's own
    if is_model and is_whole:
        if _matching(staged, _PREPROCESSING) or not is_same:
            unwanted = preprocessing
        unwanted |= _matching(folder, [files.GENERATION_CONFIG])
        stale |= _copied(folder, notes[_COPIED]) if _COPIED in notes else unwanted
    elif is_model:
        replaceable.add(folder / files.GENERATION_CONFIG)
    unwanted |= {folder / new.relative_to(staged) for new in staged.rglob("*") if new.is_file()}
    for old in sorted(filter(Path.is_file, unwanted - stale - replaceable)):
        new = staged / old.relative_to(folder)
        if not (new.is_file() and filecmp.cmp(old, new, shallow=False)):
            raise FileExistsError(
                f"{old} would be {'replaced' if new.is_file() else 'removed'}, but may be your own "
                "file and not an earlier model's. Move it, or choose another folder."
            )
    if is_model and preprocessing and not (is_whole or is_same):
        kept = ", ".join(sorted(path.name for path in preprocessing))
        message = f"{folder} held another model. Its {kept} stay: see that they suit this one."
        warn(message, UserWarning)
    return stale


def _matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern)}


def _configuration(folder: Path) -> dict[str, Any] | None:
    """The folder's config.json without its quantization entries, or None if it is damaged."""
    with suppress(ValueError):
        return models.unquantized(Settings.read(folder / files.CONFIG).raw)
    return None


def _is_same_model(folder: Path, staged: Path) -> bool:
    """Whether the new configuration has every setting of the old one, incidental ones aside."""
    return _is_within(_configuration(folder), _configuration(staged))


def _is_within(old: Any, new: Any) -> bool:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return bool(old == new)
    return all(key in _INCIDENTAL or _is_within(old[key], new.get(key)) for key in old)


def _notes(weights: Iterable[Path]) -> dict[str, str]:
    """The header metadata of the first safetensors file, or nothing if that cannot be read."""
    with suppress(ValueError, OSError):
        return container.read(min(filter(files.has_suffix, weights)))[1]
    return {}


def _copied(folder: Path, record: str) -> set[Path]:
    """The files that were copied along with the weights, and have not changed since."""
    digests = Settings.parse(record, _COPIED).raw
    found = ((x.as_posix(), file) for x, file in files.companions(folder).items())
    return {file for name, file in found if name in digests and digests[name] == _digest(file)}


def _digest(file: Path) -> str:
    with open(file, "rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()
