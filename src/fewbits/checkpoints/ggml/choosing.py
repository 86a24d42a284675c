"""Which of the GGUF files in a folder or a repository is meant, and the parts of a split one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

SUFFIX = ".gguf"
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_MOST_LISTED = 30


def is_named(name: object) -> bool:
    return str(name).lower().endswith(SUFFIX)


def parts(name: str) -> list[str]:
    """The names of all the parts, given any one."""
    if not (found := _PART.fullmatch(name)):
        return [name]
    stem, count, suffix = found.groups()
    return [f"{stem}-{i:05}-of-{count}{suffix}" for i in range(1, int(count) + 1)] or [name]


def _stem(name: str) -> str:
    return found[1] if (found := _PART.fullmatch(name)) else name[: -len(SUFFIX)]


def choose(source: str, names: Iterable[str], tag: str | None) -> str:
    """The file whose name has the tag, such as Q4_K_M, or with no tag the only one.

    A tag is best matched by a whole name, then by its end, then by any run of its parts.
    Vision projectors and importance matrices are not models.
    """
    stems = {_stem(name): name for name in sorted(filter(is_named, names), reverse=True)}
    helpers = re.compile(r"^mmproj|[-._]mmproj|imatrix$", re.IGNORECASE)
    matches = listed = sorted(x for x in stems if not helpers.search(PurePosixPath(x).name))
    if tag is not None:
        word = re.escape(_stem(tag) if is_named(tag) else tag)
        for pattern in (f"(^|/){word}$", f"[-._]{word}$", f"(^|[-./]){word}[-./]"):
            if matches := [x for x in listed if re.search(pattern, x, re.IGNORECASE)]:
                break
    if len(matches) == 1:
        return stems[matches[0]]
    if not listed:
        raise FileNotFoundError(f"{source} has no {SUFFIX} file.")
    problem = f"{len(matches) or 'no'} GGUF files" + (f" that match {tag!r}" if tag else "")
    choices = ", ".join((matches or listed)[:_MOST_LISTED])
    raise (ValueError if matches else FileNotFoundError)(
        f"{source} has {problem}. After a colon, give the end of one of these names: {choices}."
    )
