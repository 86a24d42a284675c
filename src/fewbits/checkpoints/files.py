"""Finding the files of a checkpoint, on disk or on the hub."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fewbits.checkpoints.settings import Settings, brief

SUFFIX = ".safetensors"
SINGLE = f"model{SUFFIX}"
INDEX = f"{SINGLE}.index.json"
CONFIG, MODELOPT_CONFIG, MISTRAL_CONFIG = "config.json", "hf_quant_config.json", "params.json"

_ANY_INDEX = f"*{SUFFIX}.index.json"
_SHARD = re.compile(rf"(.*)-(\d{{5}})-of-(\d{{5}})\{SUFFIX}")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# What a converted model needs beside its weights: tokenizer, templates, code and licence.
_COMPANIONS = (
    *("*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "*.jinja", "*.py"),
    *("tokenizer*", "LICENSE*", "NOTICE*", "additional_chat_templates/*", "[0-9]_*/*"),
)


class Files(NamedTuple):
    folder: Path
    shards: dict[Path, list[str]]  # with the tensors that an index expects in each
    is_partial: bool = False  # one shard of several

    def companions(self) -> dict[Path, Path]:
        """The files to carry over, by their place in the folder, if it is a model's."""
        if not (self.folder / CONFIG).is_file():
            return {}
        found = sorted({path for pattern in _COMPANIONS for path in self.folder.glob(pattern)})
        stale = {
            self.folder / CONFIG,
            self.folder / MODELOPT_CONFIG,
            *self.folder.glob("*.index.json"),
        }
        return {p.relative_to(self.folder): p for p in found if p.is_file() and p not in stale}


def locate(source: str | os.PathLike[str], with_companions: bool = False) -> Files:
    """A file, an index, a folder or a model on the hub. A local path wins over a hub name."""
    path = Path(os.path.expanduser(source))
    if path.is_file():
        if path.match(_ANY_INDEX):
            return Files(path.parent, _indexed(path))
        return Files(path.parent, {path: []}, is_partial=bool(_SHARD.fullmatch(path.name)))
    if not path.is_dir():
        is_name = isinstance(source, str) and _HUB_NAME.fullmatch(source)
        if not is_name or path.suffix in (SUFFIX, ".json", *_PICKLES):
            raise FileNotFoundError(
                f"{source} does not exist. Give a safetensors file, a folder, or a hub name such "
                "as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        path = _download(str(source), _COMPANIONS if with_companions else ())
    if (path / SINGLE).is_file():
        return Files(path, {path / SINGLE: []})
    if index := _index_in(path):
        return Files(path, _indexed(index))
    return Files(path, {file: [] for file in _unindexed(source, path)})


def _index_in(folder: Path) -> Path | None:
    return min(folder.glob(_ANY_INDEX), key=lambda path: (path.name != INDEX, path), default=None)


def _unindexed(source: object, folder: Path) -> list[Path]:
    files = sorted(file for file in folder.glob(f"*{SUFFIX}") if not file.name.startswith("."))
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


def _shard_names(index: Path) -> dict[str, list[str]]:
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
    shards = {index.parent / name: tensors for name, tensors in sorted(_shard_names(index).items())}
    for file, tensors in shards.items():
        if not os.path.isfile(file):
            raise FileNotFoundError(
                f"{index} puts tensor {brief(tensors[0])} in the shard {brief(file.name)}, "
                "which is missing."
            )
    return shards


def _download(name: str, extras: Sequence[str]) -> Path:
    """Fetch one copy of the weights, even where a repository has several."""
    from huggingface_hub import snapshot_download

    def fetch(patterns: Sequence[str], nested: bool = False) -> Path:
        try:
            skipped = None if nested else "*/*"
            folder = snapshot_download(name, allow_patterns=[*patterns], ignore_patterns=skipped)
        except Exception as error:  # which HTTP library raises depends on the hub client's version
            cause = str(error).strip().partition("\n")[0]
            raise OSError(
                f"{name} is not a local path, and the hub did not supply it: {cause}"
            ) from error
        return Path(folder)

    folder = fetch([SINGLE, _ANY_INDEX, CONFIG, MODELOPT_CONFIG, MISTRAL_CONFIG, *extras])
    if nested := [pattern for pattern in extras if "/" in pattern]:
        fetch([CONFIG, *nested], nested=True)  # the client complains if nothing matches
    if (folder / SINGLE).is_file():
        return folder
    index = _index_in(folder)
    return fetch(list(_shard_names(index)), nested=True) if index else fetch([f"*{SUFFIX}"])
