"""Finding the files of a checkpoint, on disk or on the hub."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fewbits.checkpoints import hub
from fewbits.checkpoints.ggml import choosing, header
from fewbits.checkpoints.settings import Settings, brief

SUFFIX = ".safetensors"
SINGLE = f"model{SUFFIX}"
INDEX = f"{SINGLE}.index.json"
CONFIG, MODELOPT_CONFIG, MISTRAL_CONFIG = "config.json", "hf_quant_config.json", "params.json"
GENERATION_CONFIG, ADAPTER_CONFIG = "generation_config.json", "adapter_config.json"
OLDER_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # with their methods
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
    is_gguf: bool = False


def has_suffix(path: Path) -> bool:
    """Whether the path names a safetensors file, in any letter case."""
    return path.suffix.lower() == SUFFIX


def companions(folder: Path, patterns: Sequence[str] = COMPANIONS) -> dict[Path, Path]:
    """The files to copy along with a model's weights, keyed by their paths within its folder."""
    if not (folder / CONFIG).is_file():
        return {}
    found = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    of_weights = {
        folder / name for name in (CONFIG, MODELOPT_CONFIG, ADAPTER_CONFIG, *OLDER_CONFIGS)
    }
    of_weights.update(folder.glob("*.index.json"))
    return {p.relative_to(folder): p for p in found if p.is_file() and p not in of_weights}


def _gguf(path: Path) -> Files:
    parts = [path.with_name(name) for name in choosing.parts(path.name)]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise FileNotFoundError(f"{missing} does not exist.")
    return Files(path.parent, {part: [] for part in parts}, is_gguf=True)


def _gguf_in(source: str, folder: Path, tag: str | None) -> Files:
    files = (*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*"))
    names = (file.relative_to(folder).as_posix() for file in files if file.is_file())
    return _gguf(folder / choosing.choose(source, names, tag))


def _is_hub_name(source: object) -> bool:
    suffixes = (SUFFIX, choosing.SUFFIX, ".json", *_PICKLES)
    is_name = isinstance(source, str) and _HUB_NAME.fullmatch(source)
    return bool(is_name) and not str(source).lower().endswith(suffixes)


def _local(source: str, path: Path, tag: str | None) -> Files:
    if path.is_file():
        if path.name.lower().endswith(_ANY_INDEX[1:]):
            return Files(path.parent, _indexed(path))
        if choosing.is_named(path) or header.starts(path):
            return _gguf(path)
        return Files(path.parent, {path: []}, is_partial=bool(_SHARD.fullmatch(path.name)))
    if not path.is_dir():
        raise FileNotFoundError(
            f"{path} does not exist. Give a safetensors or GGUF file, a folder, or a hub name such "
            "as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if tag is not None:
        return _gguf_in(source, path, tag)
    if (path / SINGLE).is_file():
        return Files(path, {path / SINGLE: []})
    if index := _index_in(path):
        return Files(path, _indexed(index))
    if any(map(choosing.is_named, path.iterdir())) and not any(map(has_suffix, path.iterdir())):
        return _gguf_in(source, path, None)
    return Files(path, {file: [] for file in _unindexed(source, path)})


def locate(
    source: str | os.PathLike[str], extras: Sequence[str] = (), options: hub.Options | None = None
) -> Files:
    """Find the files of a checkpoint: a file, an index, a folder or a hub model. A local path wins.

    After a folder or a hub name, a colon and a tag such as Q4_K_M choose a GGUF file.

    Args:
        extras: patterns of other files to download along with the weights and configuration.
    """
    options, tag = options or hub.Options(), None
    if isinstance(source, str) and not os.path.exists(os.path.expanduser(source)):
        name, _, after = source.rpartition(":")
        if after and (_is_hub_name(name) or os.path.isdir(os.path.expanduser(name))):
            source, tag = name, after
    if tag and options.gguf_file:
        raise ValueError(f"both gguf_file and :{tag} choose a file. Give one of them.")
    path, file = (
        Path(os.path.expanduser(source)),
        options.gguf_file and os.fspath(options.gguf_file),
    )
    if path.exists() or not _is_hub_name(source):
        path /= options.prefix
        return _gguf(path / file) if file else _local(str(source), path, tag)
    if tag or file:
        return _download_gguf(str(source), options, file or _on_hub(str(source), options, tag))
    return _download(str(source), extras, options)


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


def _on_hub(name: str, options: hub.Options, tag: str | None) -> str:
    return choosing.choose(name, hub.names(name, options), tag)


def _download_gguf(name: str, options: hub.Options, file: str) -> Files:
    parts = list(map(glob.escape, choosing.parts(file)))
    folder = hub.Snapshot(name, options, parts, parts).folder
    if not (folder / file).is_file():
        raise FileNotFoundError(f"{name} has no file {file}.")
    return _gguf(folder / file)


def _download(name: str, extras: Sequence[str], options: hub.Options) -> Files:
    """Fetch one copy of the weights, even where a repository has several."""
    settings = (CONFIG, MODELOPT_CONFIG, MISTRAL_CONFIG, ADAPTER_CONFIG, *OLDER_CONFIGS)
    try:
        snapshot = hub.Snapshot(name, options, [SINGLE, _ANY_INDEX, *settings], [CONFIG])
    except OSError:
        if not any(map(choosing.is_named, hub.cached_names(name, options))):
            raise
        return _download_gguf(name, options, _on_hub(name, options, None))
    if index := None if (snapshot.folder / SINGLE).is_file() else _index_in(snapshot.folder):
        snapshot.fetch(list(shard_names(index)))
    elif not (snapshot.folder / SINGLE).is_file():
        names = hub.names(name, options)
        has_own = any(x.endswith(SUFFIX) and "/" not in x for x in names)
        if not has_own and any(map(choosing.is_named, names)):
            return _download_gguf(name, options, choosing.choose(name, names, None))
        snapshot.fetch([f"*{SUFFIX}"])
        # When a request fails, the client makes do with what it has cached, and says nothing.
        if has_own and not any(snapshot.folder.glob(f"*{SUFFIX}")):
            raise OSError(f"{name} has {SUFFIX} files, but the hub did not supply them. Try again.")
    if extras and (snapshot.folder / CONFIG).is_file():
        for is_nested in (False, True):
            # The client complains if nothing matches, which the configuration prevents.
            snapshot.fetch([CONFIG, *(x for x in extras if ("/" in x) == is_nested)])
    if not snapshot.folder.is_dir():
        raise FileNotFoundError(
            f"{name} has no {options.prefix}*{SUFFIX} file. Pickles are never read."
        )
    return _local(name, snapshot.folder, None)
