"""`fewbits serve`: a model behind OpenAI's routes."""

from __future__ import annotations

import importlib.util
import ipaddress
import logging
import socket
from typing import Annotated

import typer

from fewbits.checkpoints import files
from fewbits.cli import running, terminal

_NEEDED = ("starlette", "pydantic", "uvicorn", "torch", "transformers")


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(f"serve: cannot listen on {host}, port {port}: {error.strerror}.") from None


def _is_fault(record: logging.LogRecord) -> bool:
    """Ctrl-C cancels the answers under way, and uvicorn would print a traceback for each."""
    from asyncio import CancelledError  # not above, where it would slow every command

    return not (record.exc_info and isinstance(record.exc_info[1], CancelledError))


def serve(
    model: running.ModelArgument,
    scheme: running.SchemeOption = None,
    exclude: running.Exclude = None,
    activations: running.Activations = None,
    kv_cache: running.KvCache = None,
    threads: running.Threads = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="FEWBITS_API_KEY", help="What each request must give as its key."),
    ] = None,
) -> None:
    """Answer OpenAI's chat, completion and embedding routes with a model."""
    if not all(map(importlib.util.find_spec, _NEEDED)):
        raise ImportError(
            'serve: it needs a web server and torch. Run pip install "fewbits[serve]".'
        )
    import uvicorn

    with _listening(host, port) as listener:  # before the model, so that a busy port fails at once
        from fewbits.cli.server import Server

        weights = running.Weights(scheme, exclude, activations, kv_cache, threads)
        loaded = running.Loaded("serve", model, weights, True, (*files.TOKENIZER, "[0-9]_*/*.json"))
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        app = Server(
            model, loaded, api_key, {host.lower(), address, "localhost"} if is_local else None
        ).app()
        loaded.announce()
        if not (is_local or api_key):
            terminal.warn("anyone who can reach this machine can use the model. See --api-key.")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        running.note(f"Serving {terminal.printable(model)} at {url}. Ctrl-C stops.")
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
        logging.getLogger("uvicorn.error").addFilter(_is_fault)
        uvicorn.Server(config).run([listener])
