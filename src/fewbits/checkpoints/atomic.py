"""Writing a file or a folder so that a failure leaves the old one as it was."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Staging(NamedTuple):
    """A folder to fill, and the destination's files to remove even if nothing replaces them."""

    folder: Path
    stale: set[Path]


@contextmanager
def _workspace(destination: Path) -> Iterator[Path]:
    """A hidden temporary folder on the destination's file system, outside it if possible."""
    parent = next(folder for folder in (*destination.parents, destination) if folder.exists())
    if not parent.is_dir():
        raise NotADirectoryError(f"cannot write {destination}, because {parent} is not a folder.")
    if destination.is_dir():
        is_mount = destination.stat().st_dev != parent.stat().st_dev
        if is_mount or not os.access(parent, os.W_OK):
            parent = destination
    try:
        workspace = Path(tempfile.mkdtemp(prefix=".fewbits-", dir=parent))
    except OSError as error:
        raise type(error)(f"cannot write {destination}: {error.strerror}.") from None
    try:
        yield workspace
    except BaseException:
        if not any((workspace / "old").glob("*")):  # else it has files that could not be put back
            shutil.rmtree(workspace, ignore_errors=True)
        raise
    shutil.rmtree(workspace, ignore_errors=True)


def refuse_in_use(files: Iterable[Path]) -> None:
    """Raise if one of the files cannot be replaced because it is open or mapped, as on Windows."""
    for file in sorted(filter(Path.is_file, files)):
        try:
            os.rename(file, file)  # which changes nothing, but needs what replacing would
        except PermissionError:
            raise PermissionError(
                f"cannot replace {file}, because it is in use. Loaded arrays are views of their "
                "file, which Windows then locks. Nothing was changed. Write to another path, or "
                "copy the arrays and drop the loaded ones first."
            ) from None


def _flush(file: Path) -> None:
    with open(file, "r+b") as handle:
        os.fsync(handle.fileno())


@contextmanager
def new_file(destination: Path) -> Iterator[Path]:
    """Yield a path to write, which then replaces the destination (or its link's target)."""
    destination = Path(os.path.realpath(destination))
    if destination.is_dir():
        raise IsADirectoryError(f"cannot write the file {destination}, because it is a folder.")
    if destination.is_symlink():
        raise OSError(f"cannot write the file {destination}, because it is a link to itself.")
    refuse_in_use([destination])
    with _workspace(destination) as workspace:
        staged = workspace / "new"
        yield staged
        _flush(staged)
        if destination.exists():
            shutil.copymode(destination, staged)
        destination.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(destination)


@contextmanager
def new_folder(destination: Path) -> Iterator[Staging]:
    """Yield a folder to fill, which then becomes the destination: if that is new, by one rename.

    In an existing folder, the files that are rewritten or stale are removed, and all others stay.
    That takes several renames, which are undone if one fails. The weights leave first and arrive
    last, so that a process which is killed in between leaves nothing that loads.
    """
    real = Path(os.path.realpath(destination))
    if os.path.lexists(real) and not real.is_dir():
        raise NotADirectoryError(f"cannot write the folder {real}, because it is a file.")
    with _workspace(real) as workspace:
        new, old, stale = workspace / "new", workspace / "old", set[Path]()
        new.mkdir()
        yield Staging(new, stale)
        for file in filter(Path.is_file, new.rglob("*")):
            _flush(file)
        if not real.exists():
            real.parent.mkdir(parents=True, exist_ok=True)
            new.rename(real)
            return
        old.mkdir()
        arriving = sorted(_merged(new, destination), key=lambda move: _is_weights(move[0]))
        leaving = stale | {target for _, target in arriving if os.path.lexists(target)}
        if folders := [path for path in leaving if path.is_dir()]:
            raise IsADirectoryError(f"cannot replace {folders[0]}, because it is a folder.")
        refuse_in_use(leaving)
        in_order = sorted(leaving, key=lambda path: (not _is_weights(path), path))
        departures = [(path, old / f"{i}-{path.name}") for i, path in enumerate(in_order)]
        _rename_all(departures + arriving)


def _is_weights(path: Path) -> bool:
    return ".safetensors" in path.name


def _merged(new: Path, existing: Path) -> Iterator[tuple[Path, Path]]:
    """The moves that bring one folder's contents into another."""
    for path in sorted(new.iterdir()):
        if path.is_dir() and (existing / path.name).is_dir():
            yield from _merged(path, existing / path.name)
        else:
            yield path, existing / path.name


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    started = []
    try:
        for move in moves:
            started.append(move)
            move[0].rename(move[1])
    except BaseException:
        for before, after in reversed(started):
            if os.path.lexists(after):
                after.rename(before)
        raise
