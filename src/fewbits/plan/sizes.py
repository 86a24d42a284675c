"""Sizes that are not known until a step is run, such as a prompt's length.

A size is an integer, or a polynomial in *symbols*. A step is recorded on one example, whose value
for each symbol is its *hint*. A question about sizes is answered from the hints, and the answer is
kept as a *guard*. The record then serves every example that passes the guards.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import reduce
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from fewbits.caching import cached_property


@dataclass(frozen=True, eq=False)
class Symbol:
    hint: int
    phase: int = 0  # of the step, from which its value is known
    grows: bool = False  # whether it changes with every token, so that no plan should depend on it
    rule: tuple[Callable[[int, int], int], Size, Size] | None = None  # if others determine it
    number: int = field(default_factory=count().__next__)

    @property
    def size(self) -> Polynomial:
        return Polynomial(frozenset({((self,), 1)}))


_Monomial: TypeAlias = tuple[Symbol, ...]


@dataclass(frozen=True)
class Polynomial:
    """A sum of products of symbols, never a constant. `==` compares the form, not the value."""

    terms: frozenset[tuple[_Monomial, int]]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(symbol for monomial, _ in self.terms for symbol in monomial)

    @cached_property
    def hint(self) -> int:
        return sum(n * math.prod(x.hint for x in monomial) for monomial, n in self.terms)

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *_terms(other)]) if other else self

    def __mul__(self, other: Size) -> Size:
        if other in (0, 1):
            return self if other else 0
        return _sum((_sorted(a + b), m * n) for a, m in self.terms for b, n in _terms(other))

    def __sub__(self, other: Size) -> Size:
        return self + -1 * other

    def __rsub__(self, other: Size) -> Size:
        return -1 * self + other

    __radd__, __rmul__ = __add__, __mul__


Size: TypeAlias = int | Polynomial


def _terms(size: Size) -> Iterable[tuple[_Monomial, int]]:
    return [((), size)] if isinstance(size, int) else size.terms


def _sorted(symbols: Iterable[Symbol]) -> _Monomial:
    return tuple(sorted(symbols, key=operator.attrgetter("number")))


def _sum(terms: Iterable[tuple[_Monomial, int]]) -> Size:
    totals: dict[_Monomial, int] = {}
    for monomial, n in terms:
        totals[monomial] = totals.get(monomial, 0) + n
    kept = frozenset(term for term in totals.items() if term[1])
    return Polynomial(kept) if any(monomial for monomial, _ in kept) else totals.get((), 0)


def product(sizes: Iterable[Size]) -> Size:
    return reduce(operator.mul, sizes, 1)


def hint(size: Size) -> int:
    return size if isinstance(size, int) else size.hint


def symbols_in(sizes: Iterable[object]) -> set[Symbol]:
    return {symbol for size in sizes if isinstance(size, Polynomial) for symbol in size.symbols}


def phase_of(sizes: Iterable[object]) -> int:
    return max((symbol.phase for symbol in symbols_in(sizes)), default=0)


def grows(sizes: Iterable[object]) -> bool:
    return any(symbol.grows for symbol in symbols_in(sizes))


def _exact_quotient(a: Size, b: Size) -> Size | None:
    (divisors, divisor), *others = _terms(b)
    terms = [(Counter(monomial), n) for monomial, n in _terms(a)]
    if others or not all(Counter(divisors) <= symbols and not n % divisor for symbols, n in terms):
        return None
    return _sum((_sorted((x - Counter(divisors)).elements()), n // divisor) for x, n in terms)


class Sizes(dict[Any, int]):
    """The values of symbols in one run. It can be asked for that of any size."""

    def __missing__(self, size: Size | Symbol) -> int:
        if isinstance(size, Polynomial):
            value = sum(n * math.prod(map(self.__getitem__, each)) for each, n in size.terms)
        elif isinstance(size, Symbol):
            assert size.rule, "a symbol was used before its phase"
            function, a, b = size.rule
            value = function(self[a], self[b])
        else:
            value = size
        self[size] = value
        return value

    def of(self, sizes: Iterable[Size | Symbol]) -> tuple[int, ...]:
        return tuple(map(self.__getitem__, sizes))


class Guard(NamedTuple):
    """That `compare(size, 0)` gives this answer."""

    compare: Callable[[int, int], bool]
    size: Polynomial
    answer: bool


class Assumptions:
    """Answers questions about the sizes of one record, and keeps the guards that those need."""

    def __init__(self) -> None:
        self.guards: set[Guard] = set()
        self._derived: dict[object, Symbol] = {}

    def _ask(self, compare: Callable[[int, int], bool], a: Size, b: Size) -> bool:
        answer = compare(hint(a), hint(b))
        if a != b and isinstance(difference := a - b, Polynomial):
            self.guards.add(Guard(compare, difference, answer))
        return answer

    def equal(self, a: Size, b: Size) -> bool:
        return self._ask(operator.eq, a, b)

    def less(self, a: Size, b: Size) -> bool:
        return self._ask(operator.lt, a, b)

    def fixed(self, size: Size) -> int:
        """The size's value, which the record will then need it to have."""
        self.equal(size, hint(size))
        return hint(size)

    def derived(
        self, function: Callable[[int, int], int], a: Size, b: Size, is_steady: bool = False
    ) -> Size:
        """`function(a, b)`. One that `is_steady` changes seldom, even if they grow."""
        if isinstance(a, int) and isinstance(b, int):
            return function(a, b)
        rule, is_growing = (function, a, b), grows((a, b)) and not is_steady
        new = Symbol(function(hint(a), hint(b)), phase_of((a, b)), is_growing, rule)
        return self._derived.setdefault(rule, new).size

    def quotient(self, a: Size, b: Size) -> Size:
        """`a // b`."""
        exact = None if isinstance(a, int) else _exact_quotient(a, b)
        return self.derived(operator.floordiv, a, b) if exact is None else exact

    def can_broadcast(self, shape: tuple[Size, ...], to: tuple[Size, ...]) -> bool:
        pairs = zip(reversed(shape), reversed(to), strict=False)
        fits = (self.equal(n, 1 if hint(n) == 1 != hint(m) else m) for n, m in pairs)
        return len(shape) <= len(to) and all(fits)

    def broadcast(self, *shapes: tuple[Size, ...]) -> tuple[Size, ...] | None:
        """The shape that these broadcast to, or None if they do not."""
        result: list[Size] = []
        for axis in range(-max(map(len, shapes)), 0):
            lengths = [shape[axis] for shape in shapes if len(shape) >= -axis]
            # A constant is the best name for a length, and one that grows is the worst.
            best = min(lengths, key=lambda n: (hint(n) == 1, not isinstance(n, int), grows([n])))
            if not all(self.equal(n, best if hint(n) != 1 else 1) for n in lengths):
                return None
            result.append(best)
        return tuple(result)
