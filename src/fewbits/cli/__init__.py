"""The `fewbits` command."""

from __future__ import annotations

import io
import os
import signal
import sys
import warnings
from typing import Annotated

import typer

from fewbits import __version__
from fewbits.cli import check
from fewbits.cli.bench import bench
from fewbits.cli.chat import chat
from fewbits.cli.compare import compare
from fewbits.cli.convert import dequantize, quantize
from fewbits.cli.evaluate import evaluate
from fewbits.cli.generate import generate
from fewbits.cli.info import info
from fewbits.cli.inspect import inspect
from fewbits.cli.serve import serve
from fewbits.cli.terminal import printable, warn
from fewbits.errors import NoKernelError

# Typer's rich help shows every flag as if it took a value.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_RUNNING = generate, chat, serve, bench, evaluate
for _command in (*_RUNNING, compare, info, check.check, inspect, quantize, dequantize):
    app.command()(_command)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Fast, exact kernels for arrays of few bits: narrow floats, integers and codebooks."""
    if version:
        print(f"fewbits {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def run() -> None:
    """The entry point. Being terminated unwinds like Ctrl-C, so nothing half written is left."""
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a pipe's code page lacks most characters
    warnings.showwarning = lambda message, *_: warn(message)
    sys.exit(main())


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status. Bad input is one line on standard error."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        return app(arguments, prog_name="fewbits", standalone_mode=False) or 0
    except (OSError, ValueError, ImportError, MemoryError, NoKernelError) as error:
        message, status = str(error), 1
    except typer.Abort:
        return 130
    except Exception as error:
        if not hasattr(error, "format_message"):  # a usage error, whose class Typer does not export
            raise
        message, status = f"{error.format_message().rstrip('.')}. See --help.", 2
    print(f"fewbits: {printable(message)}", file=sys.stderr)
    return status
