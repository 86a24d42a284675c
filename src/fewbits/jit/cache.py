"""The disk cache of object code. It only ever saves time: any failure is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("FEWBITS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    variable, default = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.path.expanduser(os.environ.get(variable) or default), "fewbits")


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    """The code stored under `key`, if it is whole and this user (or root) wrote it."""
    try:
        with open(directory() / f"{key}.o", "rb") as file:
            owner = os.fstat(file.fileno()).st_uid
            content = file.read()
    except OSError:
        return None
    if hasattr(os, "geteuid") and owner not in (0, os.geteuid()):
        return None
    digest, code = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    """Publish by renaming, so that racing processes see all of a file or none of it."""
    with contextlib.suppress(OSError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=folder, suffix=".tmp")
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(temporary, folder / f"{key}.o")
        finally:
            Path(temporary).unlink(missing_ok=True)
