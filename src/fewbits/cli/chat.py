"""`fewbits chat`: a conversation, whose turns keep the model's cache."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from fewbits.cli import running, terminal
from fewbits.cli.options import AsJson

if TYPE_CHECKING:
    from fewbits.torch.generation import Answer, Conversation

_Messages = list[dict[str, str]]


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (which gives `input` editing and a history)
    running.note("Ctrl-C stops an answer, /clear starts again, and Ctrl-D or /exit leaves.")
    while True:
        try:
            yield input("\n> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


@contextmanager
def _stoppable(answer: Answer) -> Iterator[None]:
    """Ctrl-C ends an answer at its next token, or at once if the prompt is still being read."""

    def interrupt(*_: object) -> None:
        if answer.is_over or answer.new_tokens < 1:
            raise KeyboardInterrupt
        answer.is_over = True

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _fitting(conversation: Conversation, opening: _Messages, turns: _Messages) -> list[int]:
    """The tokens of the conversation, from which the earliest turns go if it is too long."""
    conversation.tokens([*opening, turns[-1]])
    while True:
        try:
            return conversation.tokens(opening + turns)
        except ValueError:
            del turns[:2]
            terminal.warn(
                "the conversation fills the model's context, so its first turn is dropped."
            )


def chat(
    model: running.ModelArgument,
    scheme: running.SchemeOption = None,
    exclude: running.Exclude = None,
    activations: running.Activations = None,
    kv_cache: running.KvCache = None,
    threads: running.Threads = None,
    system: running.System = None,
    max_tokens: running.MaxTokens = 1024,
    temperature: running.Temperature = None,
    top_p: running.TopP = None,
    repetition_penalty: running.Penalty = None,
    seed: running.Seed = None,
    stop: running.Stop = None,
    as_json: AsJson = False,
) -> None:
    """Talk to a language model. Each line of standard input is a message."""
    options = max_tokens, temperature, top_p, repetition_penalty, stop, seed
    sampling = running.sampling("chat", *options)
    from fewbits.torch import generation

    weights = running.Weights(scheme, exclude, activations, kv_cache, threads)
    loaded = running.Loaded("chat", model, weights, reads_text=True)
    if not loaded.tokenizer.chat_template:
        raise ValueError(
            f"chat: {model} has no chat template. `fewbits generate` continues a text."
        )
    conversation = generation.Conversation("chat", loaded.model, loaded.tokenizer)
    loaded.announce()
    opening, turns, is_live = running.opening(system), _Messages(), sys.stdin.isatty()
    for line in map(str.strip, _typed() if is_live else terminal.standard_input()):
        if line == "/exit":
            break
        if line in ("", "/clear"):
            turns = [] if line else turns
            continue
        answer = generation.Answer(loaded.tokenizer, sampling.stop, running.writer(as_json))
        asked = [*turns, {"role": "user", "content": line}]
        try:
            with _stoppable(answer):
                conversation.answer(ids := _fitting(conversation, opening, asked), sampling, answer)
        except KeyboardInterrupt:
            running.note("\nStopped. That message is forgotten.")
        except ValueError as error:
            if not is_live:
                raise
            terminal.warn(error)
        else:
            turns = [*asked, {"role": "assistant", "content": answer.text}]
            running.conclude(loaded, len(ids), answer, as_json)
