"""`fewbits bench`: how fast a model reads a prompt and generates, on this machine."""

from __future__ import annotations

import json
import statistics
from typing import Annotated

import typer

from fewbits.cli import running, terminal
from fewbits.cli.machine import describe_machine
from fewbits.cli.options import AsJson

_MOST = 1 << 18  # tokens


def bench(
    model: running.ModelArgument,
    scheme: running.SchemeOption = None,
    exclude: running.Exclude = None,
    activations: running.Activations = None,
    kv_cache: running.KvCache = None,
    threads: running.Threads = None,
    prompt_tokens: Annotated[
        int | None,
        typer.Option(
            min=2, max=_MOST, help="The length of the prompt: 512, if the model takes it."
        ),
    ] = None,
    new_tokens: Annotated[
        int, typer.Option(min=1, max=_MOST, help="How many tokens are timed.")
    ] = 64,
    context: Annotated[
        int, typer.Option(min=2, max=_MOST, help="Tokens that come before those.")
    ] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="How often each is timed.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Time a model's `generate`, in tokens per second."""
    weights = running.Weights(scheme, exclude, activations, kv_cache, threads)
    loaded = running.Loaded("bench", model, weights, reads_text=False)
    from fewbits.torch.generation import context_of, require_text_to_text, token_times

    require_text_to_text("bench", loaded.model)
    limit = context_of(loaded.model)
    prompt_tokens = prompt_tokens or min(512, (limit or _MOST) - 1)
    needed = max(prompt_tokens, context + new_tokens) + 1
    if limit and needed > limit:
        raise ValueError(
            f"bench: it would need {needed} tokens, but the model takes {limit}. Lower "
            "--prompt-tokens, --context or --new-tokens."
        )
    loaded.announce()
    speeds: dict[str, list[float]] = {"prompt": [], "generating": []}
    with terminal.progress() as progress:
        for _ in progress.track(range(rounds + 1), description="timing"):
            start, stop = token_times(loaded.model, prompt_tokens, 1)
            speeds["prompt"].append(prompt_tokens / (stop - start))
            _, first, *later = token_times(loaded.model, context, new_tokens + 1)
            speeds["generating"].append(len(later) / (later[-1] - first))
    timed = {name: each[1:] for name, each in speeds.items()}  # the first round warms up
    if as_json:
        sizes = {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "context": context}
        medians = {f"{name}_tokens_per_second": statistics.median(x) for name, x in timed.items()}
        about = {"model": model, "machine": describe_machine(), "rounds": timed}
        print(json.dumps(about | sizes | medians | loaded.facts(), indent=2))
        return
    table = terminal.table("", "tokens per second", "slowest", "fastest", numeric_from=1)
    titles = f"reading a prompt of {prompt_tokens}", f"generating {new_tokens}, after {context}"
    for title, each in zip(titles, timed.values(), strict=True):
        table.add_row(title, *(f"{f(each):.1f}" for f in (statistics.median, min, max)))
    terminal.show(terminal.printable(model), describe_machine(), table)
    loaded.describe()
