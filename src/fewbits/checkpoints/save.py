"""`save`: a plan made from outlines, and then one tensor at a time."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits import arrays
from fewbits.arrays import Array, Shape
from fewbits.checkpoints import atomic, container, files, models
from fewbits.checkpoints.conventions import compressed_tensors, own
from fewbits.checkpoints.load import Checkpoint
from fewbits.checkpoints.models import Config
from fewbits.checkpoints.settings import Settings, brief
from fewbits.checkpoints.source import Value
from fewbits.ops.interop import to_numpy
from fewbits.ops.pack import Packed, unpacked
from fewbits.quantized import Quantized
from fewbits.schemes import Scheme

SHARD_BYTES = 5_000_000_000
_STALE = (files.SINGLE, f"model-*-of-*{files.SUFFIX}", files.INDEX, files.MODELOPT_CONFIG)


class Planned(NamedTuple):
    """How one value will be stored."""

    name: str
    outlines: dict[str, tuple[str, Shape]]  # the dtype and shape of each of its tensors
    entry: dict[str, Any] | None  # for the header
    public: Scheme | None  # if it is in the compressed-tensors convention
    is_matrix: bool
    nbytes: int


def _parts(
    name: str, value: Value, config: Config
) -> tuple[dict[str, tuple[str, NDArray[Any]]], bool]:
    """The name and array of each part, and whether they are in the public convention."""
    if not isinstance(value, Quantized):
        writable = value.dtype.name in container.WRITABLE
        return {"plain": (name, value)} if writable else own.parts_of(name, value), False
    if (
        models.is_linear(name, value.shape, config)
        and compressed_tensors.holds(value.scheme, value.shape[-1])
        and (parts := compressed_tensors.parts_of(name, value))
    ):
        return parts, True
    return own.parts_of(name, value), False


def plan(outlines: Iterable[tuple[str, Value]], config: Config) -> list[Planned]:
    """An outline has a value's types, shapes and global factors. Its contents are not read."""
    planned, owners = [], {"__metadata__": ""}
    for name, value in outlines:
        parts, public = _parts(name, value, config)
        for tensor, _ in parts.values():
            if tensor in owners:
                raise ValueError(
                    f"tensor {brief(name)} needs the name {brief(tensor)}, which is taken."
                )
            owners[tensor] = name
        names = {part: tensor for part, (tensor, _) in parts.items()}
        planned.append(
            Planned(
                name,
                {tensor: (array.dtype.name, array.shape) for tensor, array in parts.values()},
                None if "plain" in parts else own.entry_of(value, names),
                value.scheme if public and isinstance(value, Quantized) else None,
                len(value.shape) == 2 and name.endswith(".weight"),
                sum(array.nbytes for _, array in parts.values()),
            )
        )
    return planned


def _shards(planned: Sequence[Planned]) -> dict[str, list[Planned]]:
    shards, size = [list[Planned]()], 0
    for item in planned:
        if size and size + item.nbytes > SHARD_BYTES:
            shards, size = [*shards, []], 0
        shards[-1].append(item)
        size += item.nbytes
    if len(shards) == 1:
        return {files.SINGLE: shards[0]}
    return {f"model-{i:05}-of-{len(shards):05}{files.SUFFIX}": s for i, s in enumerate(shards, 1)}


def _configured(config: Config, planned: Sequence[Planned]) -> dict[str, Any]:
    result = models.unquantized(config or {})
    modules = {item.name.removesuffix(".weight"): item.public for item in planned if item.is_matrix}
    if schemes := {module: scheme for module, scheme in modules.items() if scheme}:
        # A head that is tied to the embedding is not in the file, and must not be looked for.
        ignored = {*modules, "lm_head"} - schemes.keys()
        result["quantization_config"] = compressed_tensors.configuration(schemes, ignored)
    if "lm_head" in schemes:
        result["tie_word_embeddings"] = False
    return result


def is_file(path: Path) -> bool:
    return path.suffix == files.SUFFIX


def write(
    path: Path,
    planned: Sequence[Planned],
    produce: Callable[[str], Value],
    config: Config,
    companions: Sequence[Path] = (),
) -> None:
    """`produce` is called once for each name, in order, after the last value has been dropped."""

    def tensors(items: Sequence[Planned]) -> Iterator[tuple[str, NDArray[Any]]]:
        for item in items:
            yield from _parts(item.name, produce(item.name), config)[0].values()

    def write_file(file: Path, items: Sequence[Planned]) -> None:
        outlines = {name: outline for item in items for name, outline in item.outlines.items()}
        metadata = own.metadata_of({item.name: item.entry for item in items if item.entry})
        container.write(file, outlines, metadata, tensors(items))

    if is_file(path):
        with atomic.new_file(path) as staged:
            write_file(staged, planned)
        return
    shards, settings = _shards(planned), _configured(config, planned)
    with atomic.new_folder(path, _STALE) as folder:
        if settings or (path / files.CONFIG).exists():
            (folder / files.CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
        for companion in companions:
            shutil.copyfile(companion, folder / companion.name)
        for name, items in shards.items():
            write_file(folder / name, items)
        if len(shards) > 1:
            where = {t: name for name in shards for item in shards[name] for t in item.outlines}
            index = {
                "metadata": {"total_size": sum(p.nbytes for p in planned)},
                "weight_map": where,
            }
            (folder / files.INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _value(name: object, x: Array) -> Value:
    if not isinstance(name, str):
        raise TypeError(f"save: the name {name!r} is {type(name).__name__}, but must be text.")
    x = unpacked(x) if isinstance(x, Packed) else x
    if isinstance(x, Quantized):
        q: Quantized = to_numpy(x)
        return q
    if type(x) is np.ndarray and x.dtype == np.complex64:
        return x
    x = x.detach() if arrays.library_of(x) == "torch" else x
    return arrays.as_numpy(f"save: tensor {brief(name)}", x)


def save(
    path: str | os.PathLike[str], tensors: Mapping[str, Array], *, config: Config = None
) -> None:
    """Write arrays, `Quantized` and `Packed` so that `load` gives back the same bits.

    A failure leaves an existing destination as it was. Quantized `*.weight` matrices take the
    compressed-tensors convention, where it has their scheme. The rest are described in the header.

    Args:
        path: a file if it ends in ".safetensors". Otherwise a folder, which gets shards of 5 GB and
            a config.json, so that vLLM and transformers can read it. Its other files are kept.
        tensors: a mapping from names to values of any library and strides.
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
    destination = Path(path).expanduser()
    if config is None and isinstance(tensors, Checkpoint):
        config = tensors.config
    if config is None and not is_file(destination):
        config = Settings.read(destination / files.CONFIG).raw
    planned = plan(((name, _value(name, tensors[name])) for name in tensors), config)
    write(destination, planned, lambda name: _value(name, tensors[name]), config)
