"""Arguments and options that several commands take."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, TypeAlias

import typer

AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SourceArgument: TypeAlias = Annotated[
    str, typer.Argument(help="A safetensors file, a folder or a hub name.", show_default=False)
]
Destination: TypeAlias = Annotated[
    Path, typer.Argument(help="A folder, or a file that ends in .safetensors.", show_default=False)
]
Every: TypeAlias = Annotated[
    bool, typer.Option("--all", help="List each numbered layer by itself.")
]
