"""Downloading a checkpoint from the Hugging Face Hub, all of it from one revision."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from fewbits.errors import warn


class Options(NamedTuple):
    """Which files are meant, and how to reach them. The names are those that transformers uses."""

    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    subfolder: str | None = None
    gguf_file: str | None = None

    def checked(self, operation: str) -> Options:
        for key, value in self._asdict().items():
            kinds = {"token": str | bool, "local_files_only": bool}.get(key, str | os.PathLike)
            if not (value is None or isinstance(value, kinds)):  # a token is never shown
                raise TypeError(
                    f"{operation}: {key} is {type(value).__name__}, which it cannot be."
                )
        return self

    @property
    def prefix(self) -> str:
        """The subfolder, as it starts the name of a file in a repository."""
        return "".join(f"{part}/" for part in PureWindowsPath(self.subfolder or "").parts)


def _failure(name: str, error: Exception) -> OSError:
    reason = " ".join(str(error).split())
    return OSError(f"{name} is not a local path, and the hub did not supply it: {reason}")


def cached_names(name: str, options: Options) -> list[str]:
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        repositories = scan_cache_dir(Path(options.cache_dir) if options.cache_dir else None).repos
    except CacheNotFound:
        return []
    return [
        file.file_path.relative_to(revision.snapshot_path).as_posix()
        for repository in repositories
        if (repository.repo_id, repository.repo_type) == (name, "model")
        for revision in repository.revisions
        if (options.revision or "main") in (*revision.refs, revision.commit_hash)
        for file in revision.files
    ]


def names(name: str, options: Options) -> list[str]:
    """The files of a repository, or of its subfolder. Offline, they are those that are cached."""
    from huggingface_hub import model_info

    try:
        if options.local_files_only:
            raise OSError("local_files_only is set, and none of its files is cached.")
        about = model_info(name, revision=options.revision, token=options.token)
        found = [file.rfilename for file in about.siblings or ()]
    except Exception as error:  # which HTTP library raises depends on the hub client's version
        if not (found := cached_names(name, options)):
            raise _failure(name, error) from error
    return [x.removeprefix(options.prefix) for x in found if x.startswith(options.prefix)]


class Snapshot:
    """One commit of a repository, in the hub client's cache.

    Where the hub is out of reach, the files that are already cached have to do. Another library
    will have fetched only those that it needed.
    """

    def __init__(
        self, name: str, options: Options, wanted: Sequence[str], needed: Sequence[str]
    ) -> None:
        """Resolve the revision, and fetch the first files. Offline, those `needed` will do."""
        from huggingface_hub.errors import LocalEntryNotFoundError

        self._name, self._options, self._offline = name, options, LocalEntryNotFoundError
        try:
            self._root = self._download(wanted, options.revision)
        except self._offline:
            try:
                self._root = self._download(needed, options.revision)
            except self._offline as error:
                raise _failure(name, error) from error
        self.folder = self._root / options.prefix

    def fetch(self, patterns: Sequence[str]) -> None:
        try:
            self._download(patterns, self._root.name)
        except self._offline:
            message = f"the hub is out of reach, so only the cached files of {self._name} are used."
            if not self._options.local_files_only:
                warn(message, UserWarning)

    def _download(self, patterns: Sequence[str], revision: str | None) -> Path:
        """Fetch the files that match. Subfolders are searched only if some pattern names one."""
        from huggingface_hub import snapshot_download

        prefix, options = glob.escape(self._options.prefix), self._options
        settings: dict[str, Any] = {
            "allow_patterns": [prefix + pattern for pattern in patterns],
            "ignore_patterns": None if any("/" in x for x in patterns) else f"{prefix}*/*",
            **{key: getattr(options, key) for key in ("token", "cache_dir", "local_files_only")},
        }
        try:
            return Path(snapshot_download(self._name, revision=revision, **settings))
        except self._offline:
            raise
        except Exception as error:
            raise _failure(self._name, error) from error
