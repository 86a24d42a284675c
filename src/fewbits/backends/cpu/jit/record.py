"""Structures that Python writes and generated code reads, declared once for both."""

from __future__ import annotations

import struct
from typing import Any, ClassVar, Generic, TypeVar

from fewbits.backends.cpu.jit.ir import Value
from fewbits.backends.shared.types import F64, I64, PTR, U64, Type
from fewbits.plan.blocks import Address, Block, Callee, Scalar

_CODES = {I64: "q", U64: "Q", PTR: "Q", F64: "d"}


class Field:
    """Eight bytes of a `Record`. Reading the attribute emits a load."""

    offset: int

    def __init__(self, type: Type = I64) -> None:
        self.type = type
        self.code = _CODES[type]

    def __get__(self, record: Record, owner: type) -> Value:
        return (record.address + self.offset).load(self.type)


class Record:
    """A view, from generated code, of the bytes that `pack` or `template` describes.

    Subclasses list `Field`s and `Nested` records as class attributes.
    """

    _members: ClassVar[dict[str, Field | Nested[Any] | Repeated[Any]]]
    layout: ClassVar[struct.Struct]

    def __init_subclass__(cls) -> None:
        kinds = (Field, Nested, Repeated)
        cls._members = {k: v for k, v in vars(cls).items() if isinstance(v, kinds)}
        codes = "="
        for member in cls._members.values():
            member.offset = struct.calcsize(codes)
            codes += member.code
        cls.layout = struct.Struct(codes)

    def __init__(self, address: Value) -> None:
        self.address = address

    @property
    def end(self) -> Value:
        """The address of whatever follows the record."""
        return self.address + self.layout.size

    def update(self, **fields: Value) -> None:
        for name, value in fields.items():
            (self.address + self.offset_of(name)).store(value)

    @classmethod
    def offset_of(cls, name: str) -> int:
        return cls._members[name].offset

    @classmethod
    def pack(cls, **values: float | bytes) -> bytes:
        assert values.keys() == cls._members.keys(), values.keys() ^ cls._members.keys()
        return cls.layout.pack(*[values[name] for name in cls._members])

    @classmethod
    def template(cls, **values: float | bytes | str | Block | Address | Callee | None) -> Block:
        """Pack the record with holes. A value may also be a slot's name, a routine, or None."""
        assert values.keys() == cls._members.keys(), values.keys() ^ cls._members.keys()
        words: list[Any] = []
        for name, member in cls._members.items():
            value = values[name]
            if isinstance(value, str):
                is_pointer = isinstance(member, Field) and member.type == PTR
                words.append(Address(value) if is_pointer else Scalar(value, member.code))
            elif value is None or isinstance(value, int | float):
                words.append(struct.pack(f"={member.code}", value or 0))
            else:
                words += value if type(value) is tuple else [value]
        return tuple(words)


_Inner = TypeVar("_Inner", bound=Record)


class Nested(Generic[_Inner]):
    """A record inside another, packed from its own bytes."""

    offset: int

    def __init__(self, record: type[_Inner]) -> None:
        self.record = record
        self.code = f"{record.layout.size}s"

    def __get__(self, record: Record, owner: type) -> _Inner:
        return self.record(record.address + self.offset)


class Repeated(Generic[_Inner]):
    """Several records of one kind in a row. Reading the attribute gives a list."""

    offset: int

    def __init__(self, record: type[_Inner], count: int) -> None:
        self.record, self.count = record, count
        self.code = f"{count * record.layout.size}s"

    def __get__(self, record: Record, owner: type) -> list[_Inner]:
        offsets = (self.offset + i * self.record.layout.size for i in range(self.count))
        return [self.record(record.address + offset) for offset in offsets]


class Pointer(Record):
    value = Field(PTR)
