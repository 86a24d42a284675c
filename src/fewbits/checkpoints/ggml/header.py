"""A GGUF file's header: typed metadata, and then a table of tensors.

The gguf package's own reader takes ten seconds over a large vocabulary, and believes any count.
"""

from __future__ import annotations

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from fewbits.checkpoints.settings import MAX_JSON_BYTES, brief
from fewbits.formats.layout import Shape

_MAGIC = b"GGUF"
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MOST_ITEMS = 3_000_000  # twice what the largest vocabulary takes, with its scores and merges
_MOST_ENTRIES, _MOST_AXES = 100_000, 4
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    name: str
    shape: Shape  # outermost first, unlike the file's
    type: int
    offset: int  # from the start of the file


class _Reader:
    def __init__(self, path: Path, memory: mmap.mmap) -> None:
        self._path, self._memory, self._items = path, memory, 0
        self.position, self._end = len(_MAGIC), min(len(memory), MAX_JSON_BYTES)

    def damaged(self, problem: str) -> ValueError:
        return ValueError(f"{self._path} is truncated or damaged: {problem}.")

    def _overrun(self) -> ValueError:
        limit = "the file's" if self._end == len(self._memory) else "the limit of"
        return self.damaged(f"its header runs past {limit} {self._end:,} bytes")

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        start = self.position
        self.position += count * struct.calcsize(code)
        if self.position > self._end:
            raise self._overrun()
        return struct.unpack_from(f"<{count}{code}", self._memory, start)

    def strings(self, count: int = 1) -> list[str]:
        memory, stop, end, found = self._memory, self.position, self._end, []
        for _ in range(count):
            start = stop + _LENGTH.size
            if start > end or (stop := start + _LENGTH.unpack_from(memory, stop)[0]) > end:
                raise self._overrun()
            found.append(memory[start:stop].decode(errors="replace"))
        self.position = stop
        return found

    def value(self, key: str) -> Any:
        (kind,), count = self.numbers("I"), None
        if kind == _ARRAY:
            (kind,), (count,) = self.numbers("I"), self.numbers("Q")
            self._items += count
            if self._items > _MOST_ITEMS:
                raise self.damaged(f"{brief(key)} takes its lists past {_MOST_ITEMS:,} items")
        if kind != _STRING and kind not in _NUMBERS:
            raise self.damaged(f"{brief(key)} has values of type {kind}, which are not read")
        length = 1 if count is None else count
        items = self.strings(length) if kind == _STRING else self.numbers(_NUMBERS[kind], length)
        return items[0] if count is None else list(items)

    def entry(self) -> Entry:
        (name,), (rank,) = self.strings(), self.numbers("I")
        if not 1 <= rank <= _MOST_AXES:
            raise self.damaged(f"tensor {brief(name)} has {rank} axes")
        return Entry(name, self.numbers("Q", rank)[::-1], *self.numbers("I"), *self.numbers("Q"))


def starts(path: Path) -> bool:
    """Whether a file starts as GGUF does. Ollama's have no suffix."""
    with open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read(path: Path, memory: mmap.mmap) -> tuple[dict[str, Any], list[Entry]]:
    """The metadata and the tensors of a mapped file that `starts` as GGUF does."""
    reader = _Reader(path, memory)
    (version,) = reader.numbers("I")
    if version not in (2, 3):
        kind = "big-endian GGUF" if version and not version & 0xFFFF else f"GGUF version {version}"
        raise ValueError(f"{path} is {kind}, but only the little-endian versions 2 and 3 are read.")
    tensors, keys = reader.numbers("Q", 2)
    if max(tensors, keys) > _MOST_ENTRIES:
        raise reader.damaged(
            f"it claims {tensors:,} tensors and {keys:,} keys, and the limit is {_MOST_ENTRIES:,}"
        )
    metadata: dict[str, Any] = {}
    for _ in range(keys):
        (key,) = reader.strings()
        if key in metadata:
            raise reader.damaged(f"{brief(key)} appears twice")
        metadata[key] = reader.value(key)
    entries = [reader.entry() for _ in range(tensors)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise reader.damaged(f"its alignment is {brief(alignment)}")
    if stray := next((entry for entry in entries if entry.offset % alignment), None):
        raise reader.damaged(f"tensor {brief(stray.name)} is not aligned to {alignment} bytes")
    start = reader.position + -reader.position % alignment
    return metadata, [entry._replace(offset=start + entry.offset) for entry in entries]
