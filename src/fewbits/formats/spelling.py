"""Reading a record back from its constructor call, such as "Scheme('int4', (1, 64), 'float16')".

The text is parsed and never run, so it may come from a file or a command line.
"""

from __future__ import annotations

import ast
import reprlib
from typing import Any

_LONGEST = 1 << 14  # characters: twice those of the largest codebook
_brief = reprlib.Repr()
_brief.maxstring = 80
shown = _brief.repr


def evaluate(text: str, *classes: type) -> Any:
    """The result of a call of the first class, or None if `text` does not start like one.

    Its arguments are literals, calls of any of the classes, and bare words, which count as text.

    Raises:
        ValueError: the text is no such call, or a constructor refuses its arguments.
    """
    known = {kind.__name__.lower(): kind for kind in classes}
    head, bracket, _ = text.partition("(")
    if not bracket or known.get(head.strip().lower()) is not classes[0]:
        return None
    if len(text) > _LONGEST:
        raise ValueError(f"It has {len(text)} characters, but may have {_LONGEST}.")

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Name(name), args, keywords) if name.lower() in known:
                options = {str(keyword.arg): value(keyword.value) for keyword in keywords}
                return known[name.lower()](*map(value, args), **options)
            case ast.Name(word):
                return word
        try:
            return ast.literal_eval(node)
        except ValueError:
            raise ValueError(f"{shown(ast.unparse(node))} is not a plain value.") from None

    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("Its brackets, commas or quotes are out of place.") from None
    except TypeError as error:
        raise ValueError(str(error)) from None
