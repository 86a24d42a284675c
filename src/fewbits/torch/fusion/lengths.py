"""What a model's code is given in place of a length, while it is recorded."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from fewbits.plan.sizes import Assumptions, Polynomial, Size


class Length(torch.SymInt):
    """An integer that may be another in a replay. torch takes it wherever it takes a size.

    Integer arithmetic gives another length, and a comparison adds a guard. Any other use fixes its
    value, so that the record serves that value alone. It does not derive from `int`, which
    Python would read without telling us.
    """

    def __init__(self, size: Polynomial, assume: Assumptions) -> None:
        self.size, self._assume = size, assume

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(length, int)` takes the same branch as in a plain call."""
        return int

    def __index__(self) -> int:
        return self._assume.fixed(self.size)

    def __getattr__(self, name: str) -> Any:
        getattr(0, name)  # torch probes for attributes, which must not fix the value
        return getattr(int(self), name)

    def __bool__(self) -> bool:
        return not self._assume.equal(self.size, 0)

    def __neg__(self) -> Any:
        return 0 - self

    def __deepcopy__(self, memo: object) -> Length:
        return self

    __int__ = __index__


def length(size: Size, assume: Assumptions) -> int | Length:
    return size if isinstance(size, int) else Length(size, assume)


def _binary(name: str, symbolic: Callable[[Assumptions, Size, Size], Any] | None) -> None:
    plain = {"sym_max": max, "sym_min": min}.get(name) or getattr(operator, f"__{name}__")

    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
            return NotImplemented
        assume = (a if isinstance(a, Length) else b)._assume
        if symbolic is None or not all(isinstance(x, int | Length) for x in (a, b)):
            return plain(*(int(x) if isinstance(x, Length) else x for x in (a, b)))
        sizes = (x.size if isinstance(x, Length) else int(x) for x in (a, b))
        return length(symbolic(assume, *sizes), assume)

    setattr(Length, f"__{name}__", apply)
    setattr(Length, f"__r{name}__", lambda a, b: apply(b, a))


_OPERATORS: dict[str, Callable[[Assumptions, Size, Size], Any] | None] = {
    "add": lambda _, a, b: a + b,
    "sub": lambda _, a, b: a - b,
    "mul": lambda _, a, b: a * b,
    "floordiv": Assumptions.quotient,
    "mod": lambda assume, a, b: a - b * assume.quotient(a, b),
    "sym_max": lambda assume, a, b: assume.derived(max, a, b),
    "sym_min": lambda assume, a, b: assume.derived(min, a, b),
    "eq": Assumptions.equal,
    "ne": lambda assume, a, b: not assume.equal(a, b),
    "lt": Assumptions.less,
    "gt": lambda assume, a, b: assume.less(b, a),
    "le": lambda assume, a, b: not assume.less(b, a),
    "ge": lambda assume, a, b: not assume.less(a, b),
    **dict.fromkeys(("truediv", "pow", "and", "or", "xor", "lshift", "rshift")),
}


_BY_VALUE = "float hash repr str format abs pos round ceil floor trunc invert divmod"


def _by_value(name: str) -> None:
    setattr(Length, f"__{name}__", lambda x, *rest: getattr(int(x), f"__{name}__")(*rest))


for _name, _symbolic in _OPERATORS.items():
    _binary(_name, _symbolic)
for _name in _BY_VALUE.split():
    _by_value(_name)
