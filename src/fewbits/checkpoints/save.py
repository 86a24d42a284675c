"""`save`, which plans a checkpoint from dtypes and shapes, then writes a tensor at a time."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np

from fewbits.arrays import transfers
from fewbits.arrays.buffers import Array
from fewbits.arrays.libraries import library_of
from fewbits.arrays.quantized import Quantized, moved
from fewbits.checkpoints import atomic, container, files, folders, models
from fewbits.checkpoints.contents import Contents
from fewbits.checkpoints.ggml import choosing
from fewbits.checkpoints.load import Checkpoint
from fewbits.checkpoints.models import ModelConfig
from fewbits.checkpoints.placement import Placed
from fewbits.checkpoints.settings import Settings, brief
from fewbits.checkpoints.source import StoredValue
from fewbits.errors import warn
from fewbits.ops.convert.blocked import Blocked, described, description
from fewbits.ops.matmul.pack import Packed, unpacked

SHARD_BYTES = 5_000_000_000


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


def existing_config(path: Path) -> ModelConfig:
    """The configuration that is already in the destination folder, if there is one."""
    return None if files.has_suffix(path) else Settings.read(path / files.CONFIG).raw or None


def contents_for(
    path: Path,
    outlines: Iterable[tuple[str, StoredValue]],
    config: ModelConfig,
    activations: str | None,
    is_final: bool = False,
) -> Contents:
    """Plan the checkpoint to write at `path`, a file or a folder.

    A lone file has no configuration. Read with a dense model's, codes in a public convention would
    pass for values. So a file takes our own convention if a dense model's configuration is given
    or lies beside it, or if it `is_final`: nobody will write a configuration for it afterwards.
    """
    if not files.has_suffix(path):
        return Contents(outlines, config, activations=activations)
    if activations:
        raise ValueError("activations are declared in a folder's config.json. Save to a folder.")
    if path.name.lower() == files.SINGLE and (path.parent / files.INDEX).exists():
        raise FileExistsError(
            f"{path} would hide the shards beside it. To replace that model, save to its folder."
        )
    at_hand = config or {}
    with suppress(ValueError):  # what is not even JSON configures no model
        at_hand = at_hand or Settings.read(path.parent / files.CONFIG).raw
    is_public = "quantization_config" in at_hand or not (is_final or models.is_model(at_hand))
    return Contents(outlines, config, is_public)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _small_files(
    path: Path, folder: Path, config: ModelConfig, companions: Mapping[Path, Path] | None
) -> set[Path]:
    """Put all but the weights in the `folder` that is to become `path`. Returns the stale files."""
    if config or (path / files.CONFIG).exists():
        write_json(folder / files.CONFIG, config)
    for relative, original in (companions or {}).items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, folder / relative)
    stale = folders.outgoing(path, folder, is_whole=companions is not None)
    atomic.refuse_in_use(stale)  # before the weights are written, which may take long
    return stale


class _Rehearsed(Exception):
    """Abandons a write, which then changes nothing."""


def rehearse(
    path: Path, is_file: bool, config: ModelConfig, companions: Mapping[Path, Path] | None
) -> None:
    """Raise what `write` would about the destination."""
    with suppress(_Rehearsed):
        if is_file:
            with atomic.new_file(path):
                raise _Rehearsed
        with atomic.new_folder(path) as (folder, _):
            _small_files(path, folder, config or {}, companions)
            raise _Rehearsed


def write(
    path: Path,
    contents: Contents,
    produce: Callable[[str], StoredValue],
    companions: Mapping[Path, Path] | None = None,
) -> None:
    """Write a file or a folder.

    Args:
        produce: is called once for each name, in order, after the last value has been dropped.
        companions: all the other files of a whole model, by their place in its folder.
    """

    def write_file(file: Path, items: Sequence[Placed], notes: Mapping[str, str]) -> None:
        outlines = {name: x for item in items for name, x in contents.outlines(item).items()}
        tensors = (contents.tensors(item, produce(item.name)) for item in items)
        metadata = {**contents.metadata(items), **notes}
        container.write(file, outlines, metadata, chain.from_iterable(tensors))

    if files.has_suffix(path):
        with atomic.new_file(path) as staged:
            write_file(staged, contents.placed, {})
        return
    shards = _shards(contents.placed)
    with atomic.new_folder(path) as (folder, stale):
        stale |= _small_files(path, folder, contents.config, companions)
        notes = folders.record(path, companions)
        for name, items in shards.items():
            write_file(folder / name, items, notes)
        if len(shards) > 1:
            where: dict[str, str] = {}
            for name, items in shards.items():
                where |= {tensor: name for item in items for tensor in contents.outlines(item)}
            total = {"total_size": sum(item.nbytes for item in contents.placed)}
            write_json(folder / files.INDEX, {"metadata": total, "weight_map": where})


def _value(name: object, x: Array) -> StoredValue:
    if not isinstance(name, str):
        raise TypeError(f"save: the name {name!r} is {type(name).__name__}, but must be text.")
    x = unpacked(x) if isinstance(x, Packed) else x
    if isinstance(x, Quantized):
        return moved(x, "numpy", "cpu")
    if isinstance(x, Blocked):
        return described(_value(name, x.storage), description(x))
    if type(x) is np.ndarray and x.dtype == np.complex64:
        return x
    x = x.detach() if library_of(x) == "torch" else x
    return transfers.fetch(f"save: tensor {brief(name)}", x)


def warn_of_gguf(operation: str, destination: Path) -> None:
    if choosing.is_named(destination):
        warn(
            f"{operation}: {destination} will be a folder of safetensors. To get a GGUF file from "
            "such a folder, run `fewbits quantize FOLDER FILE.gguf`.",
            UserWarning,
        )


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Array],
    *,
    config: ModelConfig = None,
    activations: str | None = None,
) -> None:
    """Write arrays, `Quantized`, `Packed` and `Blocked` so that `load` gives back the same bits.

    A failure leaves an existing destination as it was. Quantized `*.weight` matrices take the
    compressed-tensors convention, where it has their scheme. The rest are described in the header.
    Other libraries read the same model or raise an error, and a warning here says if they will.

    Args:
        path: a file if it ends in ".safetensors". Otherwise a folder, which gets shards of 5 GB and
            a config.json, so that vLLM and transformers can read it. Its other files are kept.
        tensors: a mapping from names to values of any library, device and strides.
        config: the model's configuration, to which its `quantization_config` is added. By default,
            that of a `Checkpoint`, or else the one that is already in the folder.
        activations: "fp8" declares dynamic FP8 activations in the configuration, which vLLM needs
            for FP8 experts. No tensor changes, and fewbits itself leaves activations as they are.

    Raises:
        FileExistsError: a file of your own would be replaced, or another model's would be left.
        PermissionError: on Windows, arrays that were loaded from the destination still exist.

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
    warn_of_gguf("save", destination)
    if config is None and isinstance(tensors, Checkpoint):
        config = tensors.config
    config = existing_config(destination) if config is None else config
    outlines = ((name, _value(name, tensors[name])) for name in tensors)
    contents = contents_for(destination, outlines, config, activations)
    write(destination, contents, lambda name: _value(name, tensors[name]))
    for warning in contents.warnings:
        warn(f"save: {warning}", UserWarning)
