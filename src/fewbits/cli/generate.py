"""`fewbits generate`: text from a packed model, and what that cost."""

from __future__ import annotations

from typing import Annotated

import typer

from fewbits.checkpoints import files
from fewbits.checkpoints.load import Checkpoint
from fewbits.cli import terminal
from fewbits.cli.machine import memory
from fewbits.cli.options import SCHEME_HELP, Activations


def _write(text: str) -> None:
    print("\n".join(map(terminal.printable, text.split("\n"))), end="", flush=True)


def generate(
    model: Annotated[str, typer.Argument(help="A folder, or a model on the Hugging Face Hub.")],
    prompt: Annotated[str, typer.Argument(help="A message for a chat model, or text to continue.")],
    scheme: Annotated[
        str | None,
        typer.Option(help=f"{SCHEME_HELP} By default the model's own, or else fp8 or q8_0."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(help="A glob of layers to leave as they are, such as lm_head."),
    ] = None,
    activations: Activations = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most new tokens.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    raw: Annotated[bool, typer.Option("--raw", help="Leave out the chat template.")] = False,
) -> None:
    """Run a language model with packed weights, and print its speed and memory."""
    try:
        from fewbits.torch import generation, pretrained, settings
        from fewbits.torch.converting import Schemes
        from fewbits.torch.survey import Choice
    except ImportError:
        raise ImportError(
            'generate: it needs torch and transformers. Run pip install "fewbits[torch]".'
        ) from None
    generation.quieten()
    default = "q8_0" if activations else "fp8"
    schemes = Schemes.of("generate", default if scheme is None else scheme, None, None, activations)
    choice, found = Choice.of("generate", None, exclude or ()), files.locate(model, files.TOKENIZER)
    settings.architecture(model, found.folder, None)  # a folder may be no model at all
    tokenizer = settings.tokenizer(model, found.folder)
    is_as_stored = scheme is None and Checkpoint(found).convention is not None
    if is_as_stored and exclude:
        terminal.warn(
            f"{model} is run as it is stored, so --exclude does nothing without --scheme."
        )
    recipe = None if is_as_stored else schemes
    network = pretrained.load(model, found, recipe, choice, None, None, schemes.activations)
    length, (first, *later) = generation.generate(
        network, tokenizer, prompt, max_tokens, temperature, raw, _write
    )
    speed = ""
    if len(later) > 1:  # timed from the second token, which still waits for kernels to compile
        speed = f", then {(len(later) - 1) / (later[-1] - later[0]):.1f} tokens per second"
    print()
    counts = f"{length} tokens in, {1 + len(later)} out"
    typer.echo(f"\n{counts}: {terminal.duration(first)} to the first{speed}.", err=True)
    weights = terminal.size(generation.weight_bytes(network))
    size = memory("VmRSS")
    resident = f", and {terminal.size(size)} resident in all" if size else ""
    names = " and ".join(generation.schemes(network))
    in_schemes = f" in {names}" if names else ""
    typer.echo(f"{weights} of weights{in_schemes}{resident}.", err=True)
    if dense := generation.left_dense(network, choice):
        others = f" and {len(dense) - 1} more" if len(dense) > 1 else ""
        typer.echo(
            f"{terminal.printable(max(dense, key=dense.__getitem__))}{others}, of "
            f"{terminal.size(sum(dense.values()))}, stayed dense as in the checkpoint. With "
            "--scheme, all that can be packed is, as for a dense model.",
            err=True,
        )
