"""Arguments and options that several commands take."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from fewbits.formats.schemes import SCHEMES

AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SourceArgument: TypeAlias = Annotated[
    str,
    typer.Argument(help="A safetensors or GGUF file, a folder or a hub name.", show_default=False),
]
Destination: TypeAlias = Annotated[
    Path,
    typer.Argument(
        help="A folder, or a file that ends in .safetensors or .gguf.", show_default=False
    ),
]
Every: TypeAlias = Annotated[
    bool, typer.Option("--all", help="List each numbered layer by itself.")
]
Activations: TypeAlias = Annotated[
    str | None,
    typer.Option(metavar="int8", help="Round inputs to int8, for the CPU's integer dot products."),
]
SCHEME_HELP = f"One of {', '.join(SCHEMES)}, or a call such as 'Scheme(int3, (1, 64), float16)'."
