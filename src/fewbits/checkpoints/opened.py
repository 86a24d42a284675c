"""A checkpoint, seen as a model's folder: a configuration, weights by name, and companion files."""

from __future__ import annotations

import json
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from fewbits.caching import cached_property
from fewbits.checkpoints import files
from fewbits.checkpoints.ggml import reading, vocabulary
from fewbits.checkpoints.ggml.tensors import File
from fewbits.checkpoints.load import Checkpoint, gguf_of, weights_of
from fewbits.checkpoints.source import Weight


class Opened:
    """For a GGUF file, the folder is a temporary one, into which its metadata is translated.

    Each part is read when it is first asked for.
    """

    def __init__(self, found: files.Files) -> None:
        self.files = found

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.files)

    @property
    def gguf(self) -> File | None:
        return gguf_of(self.checkpoint) if self.files.is_gguf else None

    @cached_property
    def config(self) -> dict[str, Any] | None:
        """None for a GGUF file of a kind that we do not translate, unless one is assigned."""
        if self.gguf and (family := reading.family_of(self.gguf)):
            return reading.configuration(self.gguf, family)
        return self.checkpoint.config

    @cached_property
    def weights(self) -> list[Weight]:
        if self.gguf and (family := reading.family_of(self.gguf)):
            return list(reading.weights(self.gguf, family, self.config or {}))
        return weights_of(self.checkpoint)

    @cached_property
    def folder(self) -> Path:
        """Where the configuration is."""
        if not self.gguf:
            return self.files.folder
        folder = Path(tempfile.mkdtemp(prefix="fewbits-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        if self.config:
            ids = {key: x for key, x in self.config.items() if key.endswith("_token_id")}
            _write(folder, {files.CONFIG: self.config, files.GENERATION_CONFIG: ids})
        return folder

    @cached_property
    def whole_folder(self) -> Path:
        """Where the configuration is, and any tokenizer too."""
        if self.gguf:
            _write(self.folder, vocabulary.to_files(self.gguf.metadata))
        return self.folder


def _write(folder: Path, contents: dict[str, Any]) -> None:
    for name, content in contents.items():
        (folder / name).write_text(
            content if isinstance(content, str) else json.dumps(content), "utf-8"
        )
