"""Finding a checkpoint's safetensors files, and reading their tensors one at a time."""

from __future__ import annotations

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

_SUFFIX = ".safetensors"
_INDEX = f"*{_SUFFIX}.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Entry(NamedTuple):
    """A tensor that has not been read yet."""

    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    file: Path

    def read(self) -> NDArray[Any]:
        with _open(self.file) as tensors:
            array: NDArray[Any] = tensors.get_tensor(self.name)
        return array


def entries(source: str) -> list[Entry]:
    """Every tensor of a file, a folder or a model on the hub. A local path wins over a hub name."""
    found = []
    for file in _files(source):
        with _open(file) as tensors:
            for name in sorted(tensors.keys()):
                header = tensors.get_slice(name)
                found.append(Entry(name, header.get_dtype(), tuple(header.get_shape()), file))
    return found


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="numpy")
    except SafetensorError as error:
        raise ValueError(f"{file} is not a whole safetensors file ({error}).") from None


def _files(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return _shards(path) if path.match(_INDEX) else [path]
    if not path.is_dir():
        if not _HUB_NAME.fullmatch(source) or source.endswith(_SUFFIX):
            raise FileNotFoundError(
                f"{source} does not exist. Give a safetensors file, a folder, or a hub name such "
                "as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        path = _download(source)
    indexes = sorted(path.glob(_INDEX))
    files = _shards(indexes[0]) if indexes else sorted(path.glob(f"*{_SUFFIX}"))
    if not files:
        raise FileNotFoundError(f"{source} has no {_SUFFIX} file. Pickled weights are not read.")
    return files


def _shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        outside = [name for name in names if PureWindowsPath(name).name != name or name == ".."]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{index} is not JSON with a weight_map from tensors to files.") from None
    if outside:
        raise ValueError(f"{index} names the shard {outside[0]!r}, which is not beside it.")
    return names


def _shards(index: Path) -> list[Path]:
    files = [index.parent / name for name in _shard_names(index)]
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{index} names the shard {file.name!r}, which is missing.")
    return files


def _download(name: str) -> Path:
    """Fetch the weights alone, and only one copy where a repository has them sharded as well."""
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
        except Exception as error:  # which HTTP library raises depends on the hub client's version
            cause = str(error).strip().partition("\n")[0]
            raise OSError(
                f"{name} is not a local path, and the hub did not supply it: {cause}"
            ) from error

    indexes = sorted(fetch([_INDEX, "config.json"]).glob(_INDEX))
    return fetch(_shard_names(indexes[0]) if indexes else [f"*{_SUFFIX}"])
