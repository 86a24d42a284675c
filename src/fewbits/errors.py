"""The exceptions and warnings that fewbits adds to Python's own."""

import inspect
import warnings


class NoKernelError(RuntimeError):
    """No kernel accepts a call, or the one forced by `use` refuses it. The message says why."""


class PerformanceWarning(UserWarning):
    """A large call fell back to the slow reference kernel."""


def warn(message: str, category: type[Warning]) -> None:
    """Point the warning at the caller's own line, however deep it arises."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("fewbits."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
