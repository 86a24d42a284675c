"""The recorder that is at work in this thread, for code that does not go through torch."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Unfit(BaseException):
    """Why a step cannot be replayed. It is no `Exception`, lest the model's own code catch it."""


class _Active(threading.local):
    recorder: Any = None  # None too while the recorder itself is running something


active = _Active()


def recorded(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Let a recorder see a call of `function` as one operation, as it sees torch's."""

    @wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if active.recorder is None:
            return function(*args, **kwargs)
        result: _Result = active.recorder.__torch_function__(wrapper, (), args, kwargs)
        return result

    return wrapper
