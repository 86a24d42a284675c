"""The disk cache of object code. It only ever saves time: any failure is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import sys
import tempfile
from pathlib import Path

LIMIT = 64 << 20  # bytes: several thousand kernels
_OURS = re.compile(r"\w+_[0-9a-f]{32}\.o|fewbits-\w+\.tmp")
_writes = itertools.count()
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
    """The code stored under `key`, if it is whole and only this user (or root) could write it."""
    try:
        with open(directory() / f"{key}.o", "rb") as file:
            facts = os.fstat(file.fileno())
            content = file.read()
    except OSError:
        return None
    if hasattr(os, "geteuid") and (facts.st_uid not in (0, os.geteuid()) or facts.st_mode & 0o022):
        return None
    with contextlib.suppress(OSError):
        os.utime(file.name)  # which tells `_prune` that it is in use
    digest, code = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    """Store `code` by renaming a temporary file, so that other processes never see part of it."""
    with contextlib.suppress(OSError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=folder, prefix="fewbits-", suffix=".tmp")
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(temporary, folder / f"{key}.o")
        finally:
            Path(temporary).unlink(missing_ok=True)
        if next(_writes) % 100 == 0:
            _prune(folder)


def _prune(folder: Path) -> None:
    """Remove our least recently used files, until the rest fit in `LIMIT`."""
    found = []
    for entry in os.scandir(folder):
        if _OURS.fullmatch(entry.name):
            with contextlib.suppress(OSError):  # another process may be pruning too
                found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(found, reverse=True):
        total += size
        if total > LIMIT:
            Path(path).unlink(missing_ok=True)
