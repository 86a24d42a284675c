"""The exceptions and warnings that fewbits adds to Python's own."""

import inspect
import warnings


class NoKernelError(RuntimeError):
    """No kernel accepts a call, or the one forced by `use` refuses it. The message says why."""


class PerformanceWarning(UserWarning):
    """A call fell back to a slow kernel: from a GPU to the CPU, or to the reference if large.

    It is also given when a GPU kernel fails its trial, and the next takes its place.
    """


def require_version(subject: str, version: int, newest: int) -> None:
    """Refuse what a later release has stored."""
    if version > newest:
        raise ValueError(
            f"{subject} has format version {version}, but this release reads up to {newest}. "
            "Upgrade fewbits."
        )


def warn(message: str, category: type[Warning]) -> None:
    """Point the warning at the caller's own line, however deep it arises."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("fewbits."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
