"""Finding the files of a checkpoint, on disk or on the hub."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fewbits.checkpoints import hub
from fewbits.checkpoints.settings import Settings, brief

SUFFIX = ".safetensors"
SINGLE = f"model{SUFFIX}"
INDEX = f"{SINGLE}.index.json"
CONFIG, MODELOPT_CONFIG, MISTRAL_CONFIG = "config.json", "hf_quant_config.json", "params.json"
GENERATION_CONFIG, ADAPTER_CONFIG = "generation_config.json", "adapter_config.json"
WEIGHTS_KEY = "transformers_weights"  # of a configuration: the file that transformers is to load

# Patterns for a tokenizer's files, and for all that a converted model needs beside its weights.
TOKENIZER = (
    *("*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "*.jinja", "tokenizer*"),
    "additional_chat_templates/*",
)
COMPANIONS = (*TOKENIZER, "*.py", "LICENSE*", "NOTICE*", "[0-9]_*/*")

_ANY_INDEX = f"*{SUFFIX}.index.json"
_SHARD = re.compile(rf"(.*)-(\d{{5}})-of-(\d{{5}})\{SUFFIX}")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class Files(NamedTuple):
    folder: Path
    shards: dict[Path, list[str]]  # with the tensors that an index expects in each
    is_partial: bool = False  # one shard of several


def has_suffix(path: Path) -> bool:
    """Whether the path names a safetensors file, in any letter case."""
    return path.suffix.lower() == SUFFIX


def companions(folder: Path, patterns: Sequence[str] = COMPANIONS) -> dict[Path, Path]:
    """The files to copy along with a model's weights, keyed by their paths within its folder."""
    if not (folder / CONFIG).is_file():
        return {}
    found = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    of_weights = {folder / name for name in (CONFIG, MODELOPT_CONFIG, ADAPTER_CONFIG)}
    of_weights.update(folder.glob("*.index.json"))
    return {p.relative_to(folder): p for p in found if p.is_file() and p not in of_weights}


def locate(source: str | os.PathLike[str], extras: Sequence[str] = ()) -> Files:
    """Find the files of a safetensors file, index, folder or hub model. A local path wins.

    Args:
        extras: patterns of other files to download along with the weights and configuration.
    """
    path = Path(os.path.expanduser(source))
    if path.is_file():
        if path.name.lower().endswith(_ANY_INDEX[1:]):
            return Files(path.parent, _indexed(path))
        return Files(path.parent, {path: []}, is_partial=bool(_SHARD.fullmatch(path.name)))
    if not path.is_dir():
        is_name = isinstance(source, str) and _HUB_NAME.fullmatch(source)
        if not is_name or path.suffix.lower() in (SUFFIX, ".json", *_PICKLES):
            raise FileNotFoundError(
                f"{source} does not exist. Give a safetensors file, a folder, or a hub name such "
                "as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        path = _download(str(source), extras)
    if (path / SINGLE).is_file():
        return Files(path, {path / SINGLE: []})
    if index := _index_in(path):
        return Files(path, _indexed(index))
    return Files(path, {file: [] for file in _unindexed(source, path)})


def would_be_read(file: Path, folder: Path) -> bool:
    """Whether a loader would take a new `file` in `folder` for the model's weights."""
    has_own = (folder / SINGLE).is_file() or _index_in(folder)
    return file.name.lower() == SINGLE or not has_own


def _index_in(folder: Path) -> Path | None:
    return min(folder.glob(_ANY_INDEX), key=lambda path: (path.name != INDEX, path), default=None)


def _unindexed(source: object, folder: Path) -> list[Path]:
    files = sorted(file for file in folder.iterdir() if has_suffix(file) and file.name[0] != ".")
    if not files:
        if pickles := sorted(file.name for file in folder.iterdir() if file.suffix in _PICKLES):
            raise ValueError(
                f"{source} has only a pickle ({pickles[0]}), which could run any code, so it is "
                "not read. Convert it to safetensors."
            )
        raise FileNotFoundError(f"{source} has no {SUFFIX} file. Pickles are never read.")
    for stem, count in {m.group(1, 3) for file in files if (m := _SHARD.fullmatch(file.name))}:
        for number in range(1, int(count)):  # some count from 0, so the last may not exist
            if not (folder / f"{stem}-{number:05}-of-{count}{SUFFIX}").is_file():
                raise FileNotFoundError(f"{source} is missing shard {number} of {int(count)}.")
        if not any((folder / f"{stem}-{n}-of-{count}{SUFFIX}").is_file() for n in ("00000", count)):
            raise FileNotFoundError(f"{source} is missing the last of its {int(count)} shards.")
    return files


def shard_names(index: Path) -> dict[str, list[str]]:
    """The files that an index names, each with its tensors."""
    weight_map, shards = Settings.read(index).section("weight_map"), dict[str, list[str]]()
    if not weight_map:
        raise ValueError(f"{index} has no weight_map from tensors to files.")
    for tensor in weight_map.raw:
        shard = weight_map.get(tensor, "")
        parsed = PureWindowsPath(shard)  # which takes both kinds of slash
        if parsed.anchor or ".." in parsed.parts or not parsed.parts:
            raise ValueError(
                f"{index} puts tensor {brief(tensor)} in {brief(shard)}, outside its folder."
            )
        shards.setdefault(shard, []).append(tensor)
    return shards


def _indexed(index: Path) -> dict[Path, list[str]]:
    shards = {index.parent / name: tensors for name, tensors in sorted(shard_names(index).items())}
    for file, tensors in shards.items():
        if not os.path.isfile(file):
            raise FileNotFoundError(
                f"{index} puts tensor {brief(tensors[0])} in the shard {brief(file.name)}, "
                "which is missing."
            )
    return shards


def _download(name: str, extras: Sequence[str]) -> Path:
    """Fetch one copy of the weights, even where a repository has several."""
    settings = (CONFIG, MODELOPT_CONFIG, MISTRAL_CONFIG, ADAPTER_CONFIG)
    snapshot = hub.Snapshot(name, [SINGLE, _ANY_INDEX, *settings], CONFIG)
    if not (snapshot.folder / SINGLE).is_file():
        index = _index_in(snapshot.folder)
        snapshot.fetch(list(shard_names(index)) if index else [f"*{SUFFIX}"])
    if extras and (snapshot.folder / CONFIG).is_file():
        for is_nested in (False, True):
            # The client complains if nothing matches, which the configuration prevents.
            snapshot.fetch([CONFIG, *(x for x in extras if ("/" in x) == is_nested)])
    return snapshot.folder
