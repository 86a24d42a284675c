"""Python 3.11's own `cached_property` takes a lock, which a forked child can inherit while held."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")


class cached_property(Generic[_Result]):
    """Threads that race may each compute the value."""

    def __init__(self, compute: Callable[[Any], _Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type) -> _Result:
        if instance is None:
            return self  # type: ignore[return-value]
        result = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return result
