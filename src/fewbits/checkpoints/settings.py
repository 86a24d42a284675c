"""Reading untrusted JSON, so that any surprise is a one-line ValueError."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, TypeVar

# The most that a header, an index or a configuration may hold, as in the safetensors library.
MAX_JSON_BYTES = 100_000_000

_T = TypeVar("_T")
_KINDS = {str: "text", int: "an integer", list: "a list", float: "a number", bool: "true or false"}


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:197]}..."


class Settings:
    """A JSON object, and where it came from. Null counts as absent."""

    def __init__(self, value: object, where: str) -> None:
        if not isinstance(value, dict | None):
            raise ValueError(f"{where} is {brief(value)}, but must be a JSON object.")
        self.raw: dict[str, Any] = value or {}
        self.where = where

    @classmethod
    def parse(cls, text: str | bytes, where: str, **options: Any) -> Settings:
        try:
            value = json.loads(text, **options)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where} is not valid JSON: {error}.") from None
        return cls(value, where)

    @classmethod
    def read(cls, path: Path) -> Settings:
        """Parse a JSON file. One that does not exist gives empty settings."""
        if not path.is_file():
            return cls(None, str(path))
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_JSON_BYTES:,} bytes.")
        return cls.parse(path.read_bytes(), str(path))

    def __bool__(self) -> bool:
        return bool(self.raw)

    def refuse(self, key: str, needed: str) -> ValueError:
        return ValueError(
            f"{self.where}: {key} is {brief(self.raw.get(key))}, but must be {needed}."
        )

    def get(self, key: str, default: _T) -> _T:
        """The value of `key`, which must have the type of `default`, or `default` if absent."""
        value = self.raw.get(key)
        if value is None:
            return default
        if type(value) is not type(default) and (type(value), type(default)) != (int, float):
            raise self.refuse(key, _KINDS[type(default)])
        return value  # type: ignore[no-any-return]

    def section(self, key: str) -> Settings:
        return Settings(self.raw.get(key), f"{self.where}: {key}")

    def names(self, key: str) -> list[str]:
        items: list[str] = self.get(key, [])
        if not all(isinstance(item, str) for item in items):
            raise self.refuse(key, "a list of names")
        return items

    def sizes(self, key: str) -> tuple[int, ...]:
        items: list[int] = self.get(key, [])
        if not all(type(item) is int and 0 <= item < 2**62 for item in items):
            raise self.refuse(key, "a list of sizes")
        return tuple(items)

    def size(self, key: str, default: int) -> int:
        if not 0 < (size := self.get(key, default)) < 2**62:
            raise self.refuse(key, "a positive integer")
        return size

    def block(self, key: str) -> tuple[int, int] | None:
        match self.sizes(key):
            case ():
                return None
            case (rows, columns) if rows and columns:
                return rows, columns
        raise self.refuse(key, "two positive integers")
