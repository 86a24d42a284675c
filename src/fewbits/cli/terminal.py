"""Writing to a terminal, where names from files must never act as markup or escape codes."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TextIO, TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

_Row = TypeVar("_Row")


def printable(text: str) -> str:
    """`text` on one line, without the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def _amount(number: float, units: list[str]) -> str:
    """`number` to three figures, in the unit that suits. Each unit is 1000 times the last."""
    while number >= 999.5 and len(units) > 1:
        number, units = number / 1000, units[1:]
    return f"{number:.3g}{units[0]}"


def count(number: int) -> str:
    return _amount(number, ["", "k", "M", "B", "T"])


def size(nbytes: int) -> str:
    return _amount(nbytes, [" B", " kB", " MB", " GB", " TB"])


def duration(seconds: float) -> str:
    return _amount(seconds * 1e6, [" us", " ms", " s"])


def shape(lengths: Sequence[int]) -> str:
    return "x".join(map(str, lengths)) or "scalar"


def show(*items: str | Table) -> None:
    """Print text and tables. Text is never wrapped, and a table in a file gets 160 columns."""
    console = Console(markup=False, emoji=False, highlight=False)
    for item in items:
        if isinstance(item, str):
            console.print(item, soft_wrap=True)
        else:
            console.width = console.width if console.is_terminal else 160
            console.print(item)


def standard_input() -> TextIO:
    """A terminal's input as it is, and that of a file or a pipe as UTF-8."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return sys.stdin


def warn(message: object) -> None:
    print(f"fewbits: warning: {printable(str(message))}", file=sys.stderr)


def grouped(
    rows: Iterable[_Row], describe: Callable[[_Row], tuple[str, Hashable]], every: bool
) -> Iterator[tuple[str, list[_Row]]]:
    """Group the rows that differ only in a layer's number, under a name such as `h.*.up`.

    Args:
        describe: gives a row's name, and whatever else must be equal.
        every: whether each row is to stand alone.
    """
    groups: dict[tuple[str, Hashable], list[_Row]] = {}
    for row in rows:
        name, rest = describe(row)
        pattern = name if every else re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
        groups.setdefault((pattern, rest), []).append(row)
    for (pattern, _), alike in groups.items():
        yield printable(pattern if len(alike) > 1 else describe(alike[0])[0]), alike


def progress() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def table(*headings: str, numeric_from: int | None = None) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for i, heading in enumerate(headings):
        numeric = numeric_from is not None and i >= numeric_from
        result.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    return result
