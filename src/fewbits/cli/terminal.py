"""Writing to a terminal, where names from files must never act as markup or escape codes."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Table


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def table(*headings: str, numeric_from: int | None = None) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for i, heading in enumerate(headings):
        numeric = numeric_from is not None and i >= numeric_from
        result.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    return result
