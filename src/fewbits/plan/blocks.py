"""Argument blocks: the bytes that a routine is given, with holes for what only a call knows.

    Address("source")   Address("out", 4096)   Scalar("key", "Q")   b"\\x40\\0\\0\\0\\0\\0\\0\\0"
    └── a buffer's ──┘  └─ 4096 bytes in ──┘   └── a number ───┘    └────── a constant ─────┘

A hole names a slot. A call fills the slots with its buffers and its numbers.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

Slots: TypeAlias = dict[str, Any]


class Address(NamedTuple):
    """The address of the buffer in a slot, plus `offset` bytes."""

    slot: str
    offset: int = 0


class Scalar(NamedTuple):
    """The number in a slot. `code` is its type, as the `struct` module writes it."""

    slot: str
    code: str = "q"


class AddressOrScalar(NamedTuple):
    """Two words, for a float that may be in a GPU's memory: its address and 0, or null and it."""

    slot: str


class Callee(Protocol):
    """A routine that another calls. Asking for its address compiles it."""

    @property
    def address(self) -> int: ...


Hole: TypeAlias = Address | Scalar | AddressOrScalar
Block: TypeAlias = tuple[Hole | Callee | bytes, ...]
# What takes a slot's place: another slot, a place within another slot's buffer, or a constant.
Binding: TypeAlias = str | Address | float


def slots_in(block: Block) -> list[str]:
    return list(dict.fromkeys(word.slot for word in block if isinstance(word, Hole)))


def rebound(block: Block, bindings: Mapping[str, Binding]) -> Block:
    def bind(hole: Hole) -> Hole | bytes:
        new = bindings.get(hole.slot, hole.slot)
        if isinstance(new, str):
            return hole._replace(slot=new)
        if isinstance(hole, Scalar):
            return struct.pack(f"={hole.code}", new)
        assert isinstance(hole, Address)
        assert isinstance(new, Address)
        return Address(new.slot, new.offset + hole.offset)

    return tuple(bind(word) if isinstance(word, Hole) else word for word in block)


def with_constants_joined(block: Block) -> list[Hole | bytes]:
    words: list[Hole | bytes] = []
    for word in block:
        if not isinstance(word, Hole | bytes):
            word = struct.pack("=Q", word.address)
        if isinstance(word, bytes) and words and isinstance(words[-1], bytes):
            words[-1] += word
        else:
            words.append(word)
    return words


def packer(block: Block) -> Callable[[Slots], bytes]:
    """A function that fills the block's holes. It runs in every call, so all else is done here."""
    codes, template = "=", list[Any]()
    addresses, scalars, either = [], [], []
    for word in with_constants_joined(block):
        if isinstance(word, Address):
            addresses.append((len(template), word.slot, word.offset))
            code, values = "Q", list[Any]([0])
        elif isinstance(word, Scalar):
            scalars.append((len(template), word.slot))
            code, values = word.code, [0]
        elif isinstance(word, AddressOrScalar):
            either.append((len(template), word.slot))
            code, values = "Qd", [0, 0]
        else:
            code, values = f"{len(word)}s", [word]
        codes += code
        template += values
    layout = struct.Struct(codes)

    def pack(slots: Slots) -> bytes:
        values = template.copy()
        for i, slot, offset in addresses:
            values[i] = slots[slot].address + offset
        for i, slot in scalars:
            values[i] = slots[slot]
        for i, slot in either:
            if isinstance(number := slots[slot], int | float):
                values[i + 1] = number
            else:
                values[i] = number.address
        return layout.pack(*values)

    return pack
