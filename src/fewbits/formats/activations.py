"""`activations="int8"`: which weights let a product round its input, and use integer dots."""

from __future__ import annotations

from fewbits.formats import spelling
from fewbits.formats.dtypes import DType
from fewbits.formats.elements import whole_numbers
from fewbits.formats.schemes import Scheme, grids_of, in_words

_SHORTEST_BLOCK, _SEGMENT = 16, 128


def checked_activations(operation: str, activations: object) -> str | None:
    if activations is None or (isinstance(activations, str) and activations.lower() == "int8"):
        return activations and "int8"
    error = ValueError if isinstance(activations, str) else TypeError
    raise error(
        f"{operation}: activations is {spelling.shown(activations)}, but must be 'int8' or None."
    )


def runs_along_rows(blocks: list[tuple[int, ...]]) -> bool:
    """Whether each block is a run of 16, 32, 64 or so on within one row, or a whole row."""
    return all(b[-2] == 1 and b[-1] >= _SHORTEST_BLOCK and b[-1].bit_count() == 1 for b in blocks)


def why_no_integer_dots(weight: Scheme | DType) -> str | None:
    element = weight.element if isinstance(weight, Scheme) else weight
    is_plain_float = not isinstance(weight, Scheme) and element.bits < 8
    if is_plain_float or whole_numbers(element) is None:
        kind = in_words(weight) if isinstance(weight, Scheme) else f"a plain {element} array"
        return f"the codes of {kind} do not fit in int8"
    if isinstance(weight, Scheme):
        blocks = [grid.extents(2) for grid in grids_of(weight).values()]
        if not (runs_along_rows(blocks) or (len(blocks) == 1 and blocks[0][1] % _SEGMENT == 0)):
            return (
                f"the scheme is {in_words(weight)}, and a block must be a power of two from 16 on "
                "along one row, or a multiple of 128 wide"
            )
    return None


def require_integer_dots(operation: str, weight: Scheme | DType) -> None:
    if reason := why_no_integer_dots(weight):
        raise ValueError(
            f"{operation}: activations is 'int8', but {reason}. Leave it out, or use a scheme such "
            "as 'q8_0', 'q4_0' or 'mxfp4'."
        )
