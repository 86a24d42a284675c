"""`save`: a plan made from outlines, and then one tensor at a time."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits import arrays, transfers
from fewbits.arrays import Array
from fewbits.checkpoints import atomic, container, files, placement
from fewbits.checkpoints.conventions import own
from fewbits.checkpoints.load import Checkpoint
from fewbits.checkpoints.models import Config
from fewbits.checkpoints.placement import Placed
from fewbits.checkpoints.settings import Settings, brief
from fewbits.checkpoints.source import Value
from fewbits.errors import warn
from fewbits.ops.blocked import Blocked, described, description
from fewbits.ops.pack import Packed, unpacked
from fewbits.quantized import Quantized, moved

SHARD_BYTES = 5_000_000_000
_STALE = (files.SINGLE, f"model-*-of-*{files.SUFFIX}", files.INDEX, files.MODELOPT_CONFIG)


def _shards(placed: Sequence[Placed]) -> dict[str, list[Placed]]:
    shards, size = [list[Placed]()], 0
    for item in placed:
        if size and size + item.nbytes > SHARD_BYTES:
            shards, size = [*shards, []], 0
        shards[-1].append(item)
        size += item.nbytes
    if len(shards) == 1:
        return {files.SINGLE: shards[0]}
    return {f"model-{i:05}-of-{len(shards):05}{files.SUFFIX}": s for i, s in enumerate(shards, 1)}


def is_file(path: Path) -> bool:
    return path.suffix == files.SUFFIX


def existing_config(path: Path) -> Config:
    """That of the folder which is about to be written."""
    return None if is_file(path) else Settings.read(path / files.CONFIG).raw or None


def write(
    path: Path,
    placed: Sequence[Placed],
    produce: Callable[[str], Value],
    config: Config,
    companions: Mapping[Path, Path] | None = None,
) -> None:
    """`produce` is called once for each name, in order, after the last value has been dropped."""

    def tensors(items: Sequence[Placed]) -> Iterator[tuple[str, NDArray[Any]]]:
        for item in items:
            yield from placement.parts_of(item.name, produce(item.name), config)[1].values()

    def write_file(file: Path, items: Sequence[Placed]) -> None:
        outlines = {name: outline for item in items for name, outline in item.outlines.items()}
        metadata = own.metadata_of({item.name: item.entry for item in items if item.entry})
        container.write(file, outlines, metadata, tensors(items))

    if is_file(path):
        with atomic.new_file(path) as staged:
            write_file(staged, placed)
        return
    shards, settings = _shards(placed), placement.configured(config, placed)
    with atomic.new_folder(path, _STALE) as folder:
        if settings or (path / files.CONFIG).exists():
            (folder / files.CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
        for relative, original in (companions or {}).items():
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, folder / relative)
        for name, items in shards.items():
            write_file(folder / name, items)
        if len(shards) > 1:
            where = {t: name for name in shards for item in shards[name] for t in item.outlines}
            index = {
                "metadata": {"total_size": sum(p.nbytes for p in placed)},
                "weight_map": where,
            }
            (folder / files.INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _value(name: object, x: Array) -> Value:
    if not isinstance(name, str):
        raise TypeError(f"save: the name {name!r} is {type(name).__name__}, but must be text.")
    x = unpacked(x) if isinstance(x, Packed) else x
    if isinstance(x, Quantized):
        return moved(x, "numpy", "cpu")
    if isinstance(x, Blocked):
        return described(_value(name, x.storage), description(x))
    if type(x) is np.ndarray and x.dtype == np.complex64:
        return x
    x = x.detach() if arrays.library_of(x) == "torch" else x
    return transfers.fetch(f"save: tensor {brief(name)}", x)


def save(
    path: str | os.PathLike[str], tensors: Mapping[str, Array], *, config: Config = None
) -> None:
    """Write arrays, `Quantized`, `Packed` and `Blocked` so that `load` gives back the same bits.

    A failure leaves an existing destination as it was. Quantized `*.weight` matrices take the
    compressed-tensors convention, where it has their scheme. The rest are described in the header,
    with a warning if that leaves a model which other libraries cannot read.

    Args:
        path: a file if it ends in ".safetensors". Otherwise a folder, which gets shards of 5 GB and
            a config.json, so that vLLM and transformers can read it. Its other files are kept.
        tensors: a mapping from names to values of any library, device and strides.
        config: the model's configuration, to which its `quantization_config` is added. By default,
            that of a `Checkpoint`, or else the one that is already in the folder.

    >>> save("tiny", {"up.weight": fb.quantize(np.ones((2, 16)), "nvfp4"), "bias": np.ones(2)})
    >>> fb.load("tiny")
    Checkpoint(2 tensors, convention='compressed-tensors')
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(tensors, Mapping):
        raise TypeError(
            f"save: got {type(path).__name__} and {type(tensors).__name__}, but needs a path and "
            "then a mapping from names to arrays."
        )
    if not isinstance(config, Mapping | None):
        raise TypeError(f"save: config is {type(config).__name__}, but must be a mapping.")
    if not os.fspath(path):
        raise ValueError('save: the path is empty. For the current folder, pass ".".')
    destination = Path(os.path.expanduser(path))
    if config is None and isinstance(tensors, Checkpoint):
        config = tensors.config
    config = existing_config(destination) if config is None else config
    placed = placement.place(((name, _value(name, tensors[name])) for name in tensors), config)
    write(destination, placed, lambda name: _value(name, tensors[name]), config)
    for caveat in placement.caveats(config, placed):
        warn(f"save: {caveat}", UserWarning)
