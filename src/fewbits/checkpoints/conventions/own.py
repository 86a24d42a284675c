"""Our own convention, a versioned entry in every header. docs/checkpoints.md specifies it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fewbits.arrays.adopting import checked_order
from fewbits.arrays.quantized import Quantized, grids_in, with_order
from fewbits.checkpoints import container
from fewbits.checkpoints.conventions import pack_quantized
from fewbits.checkpoints.conventions.compressed_tensors import reciprocal
from fewbits.checkpoints.settings import Settings, brief
from fewbits.checkpoints.source import Parts, Source, StoredValue, Weight, plain, scaled
from fewbits.errors import require_version
from fewbits.formats.dtypes import FLOATS, in_numpy
from fewbits.formats.schemes import Scheme, arguments_of, stored_grids
from fewbits.ops.convert.blocked import Blocked, described, description
from fewbits.ops.convert.quantize import quantize

NAME = "fewbits"
# Version 2 added layouts, 3 guards, 4 elements other than ml_dtypes' floats, and 5 codes in words,
# values that are quantized on loading, an order of columns and `global_last`. A file gets the
# lowest version that describes it.
VERSION = 5
_FACTORS = ("global_scale", "global_divisor")


def applies(source: Source) -> bool:
    return all(NAME in metadata for metadata in source.metadata)


def weights(source: Source) -> Iterator[Weight]:
    # transformers gives every shard the entry of the whole model.
    for text in dict.fromkeys(each[NAME] for each in source.metadata if NAME in each):
        header = Settings.parse(text, f"the {NAME} metadata")
        require_version("the file", header.size("version", 0), VERSION)
        for name in header.names("guards"):
            if name in source.tensors and not source.tensors[name].nbytes:
                del source.tensors[name]
        for name, value in header.section("tensors").raw.items():
            entry = Settings(value, f"the metadata of tensor {brief(name)}")
            if "layout" in entry.raw:
                yield _blocked(source, name, entry)
            elif "scheme" in entry.raw:
                yield _quantized(source, name, entry)
            else:
                yield _plain(source, name, entry)


def _plain(source: Source, name: str, entry: Settings) -> Weight:
    codes = source.take(entry.section("parts").get("data", ""), name)
    fmt = FLOATS.get(entry.get("dtype", ""))
    if fmt is None or fmt.itemsize != 1 or not in_numpy(fmt) or codes.dtype != "uint8":
        raise entry.refuse("dtype", "a float of ml_dtypes that is stored as uint8")
    return Weight(name, codes.shape, fmt.name, (codes,), lambda: codes.read().view(fmt.name))


def _blocked(source: Source, name: str, entry: Settings) -> Weight:
    if "dtype" in entry.raw:
        storage = _plain(source, name, entry)
    else:
        storage = plain(source.take(entry.section("parts").get("data", ""), name))
    try:
        b = described(np.broadcast_to(np.zeros((), str(storage.kind)), storage.shape), entry.raw)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{entry.where} is damaged: {error}") from None
    storage = storage._replace(name=name, shape=b.shape, layout=b.layout.name)
    return storage._replace(read=lambda: described(storage.read(), entry.raw))


def _quantized(source: Source, name: str, entry: Settings) -> Weight:
    given, parts = entry.section("scheme"), entry.section("parts")
    try:
        formats = given.get("element", ""), given.get("scale", "")
        keywords = {
            key: x for key, x in given.raw.items() if key not in ("element", "block", "scale")
        }
        scheme = Scheme(formats[0], given.raw.get("block"), formats[1], **keywords)
        exact = np.frombuffer(bytes.fromhex(entry.get("global_scale", "")), ">f4")
    except (ValueError, TypeError) as error:
        raise ValueError(f"{entry.where} is damaged: {error}") from None
    if "values" in parts.raw:
        values = source.take(parts.get("values", ""), name)
        return Weight(
            name, values.shape, scheme, (values,), lambda: quantize(values.read(), scheme)
        )
    codes, scale = (source.take(parts.get(part, ""), name) for part in ("data", "scale"))
    if "shape" in parts.raw and pack_quantized.holds(scheme):
        return pack_quantized.weight(source, name, codes, scale, scheme, is_ours=True)
    roles = list(stored_grids(scheme))[1:]
    others = {role: source.take(parts.get(role, ""), name) for role in roles}
    order = source.take(parts.get("order", ""), name) if "order" in parts.raw else None
    keys = [key for key in _FACTORS if key in parts.raw]
    factors: dict[str, Any] = {key: source.take(parts.get(key, ""), name) for key in keys}
    weight = scaled(
        name, scheme, codes, scale, shape=entry.sizes("shape"), others=others, **factors
    )

    def read() -> Quantized:
        q = weight.read()
        assert isinstance(q, Quantized)
        if exact.size and q.global_scale is None and q.global_divisor == reciprocal(exact[0]):
            return Quantized(q.data, q.scale, scheme, q.shape, global_scale=exact[0])
        return with_order(q, checked_order(order.read(), q.shape)) if order else q

    return weight._replace(read=read, parts=(*weight.parts, *filter(None, [order])))


def parts_of(name: str, value: StoredValue) -> Parts:
    """The tensors that store `value`, under names that no other loader takes for the weight."""
    if isinstance(value, Blocked):
        storage, is_known = value.storage, value.dtype.name in container.WRITABLE
        return {"data": (f"{name}.blocks", storage if is_known else storage.view(np.uint8))}
    if not isinstance(value, Quantized):
        return {"data": (f"{name}.codes", value.view(np.uint8))}
    parts = {"data": (f"{name}.codes", value.data.view(np.uint8))}
    for role, grid in grids_in(value).items():
        parts[role] = f"{name}.{role}s", grid.view(np.uint8) if grid.itemsize == 1 else grid
    factors = {key: getattr(value, key) for key in (*_FACTORS, "order")}
    return parts | {k: (f"{name}.{k}", np.asarray(x)) for k, x in factors.items() if x is not None}


def entry_of(value: StoredValue, stored: Parts) -> dict[str, Any]:
    parts = {part: tensor for part, (tensor, _) in stored.items()}
    if isinstance(value, Blocked):
        dtype = {} if value.dtype.name in container.WRITABLE else {"dtype": value.dtype.name}
        return {**description(value), **dtype, "parts": parts}
    if not isinstance(value, Quantized):
        return {"dtype": value.dtype.name, "parts": parts}
    scheme = arguments_of(value.scheme)
    entry: dict[str, Any] = {"scheme": scheme, "shape": value.shape, "parts": parts}
    if (
        value.global_scale is not None and "global_scale" not in parts
    ):  # the file has its reciprocal
        entry["global_scale"] = np.array(value.global_scale, ">f4").tobytes().hex()
    return entry


def entry_of_values(name: str, q: Any) -> dict[str, Any]:
    """For a plain tensor, which any library reads, and from which `quantize` gives back `q`."""
    return {"scheme": arguments_of(q.scheme), "shape": q.shape, "parts": {"values": name}}


def metadata_of(entries: Mapping[str, Any], guards: Sequence[str]) -> dict[str, str]:
    header = {"version": 3, "guards": guards} if guards else {"version": 1}
    quantized = [entry for entry in entries.values() if "scheme" in entry]
    if any(x["scheme"]["element"] not in FLOATS for x in quantized):
        header["version"] = 4
    if any(
        {"shape", "values", "order", "global_last"} & {*x["parts"], *x["scheme"]} for x in quantized
    ):
        header["version"] = 5
    text = json.dumps(header | {"tensors": entries}, separators=(",", ":"))
    return {"format": "pt", NAME: text}  # transformers insists on a format that it knows
