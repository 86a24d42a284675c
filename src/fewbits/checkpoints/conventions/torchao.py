"""torchao's Float8Tensor, described by an entry in the header."""

from __future__ import annotations

from collections.abc import Iterator

from fewbits.checkpoints.settings import Settings, brief
from fewbits.checkpoints.source import Source, Weight, fp8_format, scaled
from fewbits.formats.schemes import Scheme

NAME = "torchao"


def applies(source: Source) -> bool:
    described = any("tensor_names" in metadata for metadata in source.metadata)
    return source.method == NAME or (described and not source.method)


def weights(source: Source) -> Iterator[Weight]:
    metadata = {key: text for shard in source.metadata for key, text in shard.items()}
    for stem in source.ending_in("_qdata"):
        module, dot, parameter = stem.rpartition(".")
        name = f"{module}{dot}{parameter.removeprefix('_')}"
        codes = source.take(f"{stem}_qdata", name)
        entry = Settings.parse(metadata.get(name, "{}"), f"the metadata of tensor {brief(name)}")
        if entry.get("_type", "") != "Float8Tensor":
            raise entry.refuse("_type", "Float8Tensor")
        scale = source.take(f"{stem}_scale", name)
        sizes = entry.section("_data").sizes("block_size")
        if sizes == codes.shape:
            block = None
        elif len(sizes) == len(codes.shape) >= 2 and set(sizes[:-2]) <= {1} and all(sizes):
            rows, columns = sizes[-2:]
            block = (rows, None if rows == 1 and columns == codes.shape[-1] else columns)
        else:
            raise entry.section("_data").refuse("block_size", f"a block of {list(codes.shape)}")
        yield scaled(name, Scheme(fp8_format(codes), block), codes, scale)
