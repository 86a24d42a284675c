"""The exceptions and warnings that fewbits adds to Python's own."""


class NoKernelError(RuntimeError):
    """No kernel accepts a call, or the one forced by `use` refuses it. The message says why."""


class PerformanceWarning(UserWarning):
    """A large call fell back to the slow reference kernel."""
