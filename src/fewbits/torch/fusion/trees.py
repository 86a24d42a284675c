"""Arguments and results: tensors and constants, nested in containers."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import torch

CONSTANTS = (type(None), bool, int, float, str, Enum, torch.dtype, torch.device)
_PLAIN = (torch.Tensor, *CONSTANTS)
_SEQUENCES: dict[type, Any] = {tuple: tuple, list: list, torch.Size: tuple}


def _is_record(x: object) -> bool:
    """Whether an object is no more than its attributes and items, as a model's output is."""
    is_cache = type(x).__module__ == "transformers.cache_utils"
    return not isinstance(x, type) and (
        is_cache or isinstance(x, dict) or dataclasses.is_dataclass(x)
    )


def mapped(tree: Any, change: Callable[[Any], Any], is_leaf: tuple[type, ...] = ()) -> Any:
    """A copy of the containers, with `change(x)` for everything else that is in them."""
    if isinstance(tree, (_PLAIN, is_leaf)):
        return change(tree)
    kind, copy = type(tree), partial(mapped, change=change, is_leaf=is_leaf)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(copy, tree))
    if kind is dict:
        return {key: copy(value) for key, value in tree.items()}
    if kind is slice:
        return slice(*map(copy, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, tuple):
        return getattr(kind, "_make", kind)(list(map(copy, tree)))
    if not (_is_record(tree) and hasattr(tree, "__dict__")):
        return change(tree)
    new: Any = kind.__new__(kind)  # type: ignore[call-overload]
    vars(new).update(copy(vars(tree)))
    put = OrderedDict.__setitem__ if isinstance(tree, OrderedDict) else dict.__setitem__
    for key, value in tree.items() if isinstance(tree, dict) else ():
        put(new, key, copy(value))
    return new


def tensors_in(result: Any) -> list[torch.Tensor]:
    """The tensors that one of torch's functions has returned."""
    if isinstance(result, tuple | list):
        return [x for part in result for x in tensors_in(part)]
    return [result] if isinstance(result, torch.Tensor) else []
