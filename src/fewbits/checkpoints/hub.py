"""Downloading a checkpoint from the Hugging Face Hub, all of it from one revision."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fewbits.errors import warn


class Snapshot:
    """One commit of a repository, in the hub client's cache.

    Where the hub is out of reach, the files that are already cached have to do. Another library
    will have fetched only those that it needed.
    """

    def __init__(self, name: str, wanted: Sequence[str], needed: str) -> None:
        """Resolve the main branch, and fetch the first files. `needed` is one of those `wanted`."""
        from huggingface_hub.errors import LocalEntryNotFoundError

        self._name, self._offline = name, LocalEntryNotFoundError
        try:
            self.folder = self._download(wanted, None)
        except self._offline:
            try:
                self.folder = self._download([needed], None)
            except self._offline as error:
                raise self._failure(error) from error

    def fetch(self, patterns: Sequence[str]) -> None:
        try:
            self._download(patterns, self.folder.name)
        except self._offline:
            message = f"the hub is out of reach, so only the cached files of {self._name} are used."
            warn(message, UserWarning)

    def _download(self, patterns: Sequence[str], commit: str | None) -> Path:
        """Fetch the files that match. Subfolders are searched only if some pattern names one."""
        from huggingface_hub import snapshot_download

        skipped = None if any("/" in pattern for pattern in patterns) else "*/*"
        try:
            folder = snapshot_download(
                self._name, revision=commit, allow_patterns=[*patterns], ignore_patterns=skipped
            )
        except self._offline:
            raise
        except Exception as error:  # which HTTP library raises depends on the hub client's version
            raise self._failure(error) from error
        return Path(folder)

    def _failure(self, error: Exception) -> OSError:
        reason = " ".join(str(error).split())
        return OSError(f"{self._name} is not a local path, and the hub did not supply it: {reason}")
