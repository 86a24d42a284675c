"""`fewbits generate`: text from a packed model, and what that cost."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from fewbits.cli import running, terminal
from fewbits.cli.options import AsJson

_LONGEST_PROMPT = 1 << 26  # characters on standard input


def _from_standard_input(is_asked: bool) -> str:
    if sys.stdin is None or (sys.stdin.isatty() and not is_asked):
        raise ValueError("generate: it needs a PROMPT, or one on standard input.")
    text = terminal.standard_input().read(_LONGEST_PROMPT + 1)
    if len(text) > _LONGEST_PROMPT:
        raise ValueError(f"generate: standard input has over {_LONGEST_PROMPT} characters.")
    if not text.strip():
        raise ValueError("generate: standard input is empty, but must hold the prompt.")
    return text.removesuffix("\n")


def generate(
    model: running.ModelArgument,
    prompt: Annotated[
        str | None,
        typer.Argument(
            help="A message for a chat model, or text to continue. With none, or -, standard input."
        ),
    ] = None,
    scheme: running.SchemeOption = None,
    exclude: running.Exclude = None,
    activations: running.Activations = None,
    kv_cache: running.KvCache = None,
    threads: running.Threads = None,
    system: running.System = None,
    max_tokens: running.MaxTokens = 128,
    temperature: running.Temperature = None,
    top_p: running.TopP = None,
    repetition_penalty: running.Penalty = None,
    seed: running.Seed = None,
    stop: running.Stop = None,
    as_json: AsJson = False,
    raw: Annotated[bool, typer.Option("--raw", help="Leave out the chat template.")] = False,
) -> None:
    """Run a language model with packed weights, and print its speed and memory."""
    text = _from_standard_input(prompt == "-") if prompt is None or prompt == "-" else prompt
    options = max_tokens, temperature, top_p, repetition_penalty, stop, seed
    sampling = running.sampling("generate", *options)
    from fewbits.torch import generation

    weights = running.Weights(scheme, exclude, activations, kv_cache, threads)
    loaded = running.Loaded("generate", model, weights, reads_text=True)
    is_chat = bool(loaded.tokenizer.chat_template) and not raw
    if system is not None and not is_chat:
        raise ValueError("generate: --system needs a chat template. Put it in the prompt instead.")
    conversation = generation.Conversation("generate", loaded.model, loaded.tokenizer)
    messages = [*running.opening(system), {"role": "user", "content": text}]
    ids = conversation.tokens(messages if is_chat else text)
    loaded.announce()
    answer = generation.Answer(loaded.tokenizer, sampling.stop, running.writer(as_json))
    conversation.answer(ids, sampling, answer)
    running.conclude(loaded, len(ids), answer, as_json)
    if not as_json:
        loaded.describe()
