"""Whether a model is still what it was when its steps were recorded.

A record holds whatever the model's code read from Python: flags, numbers, which adapter is on,
which tensors there are. So every replay first compares a copy of all that with the model.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import product, repeat, starmap
from types import FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fewbits.torch.fusion.active import Unfit
from fewbits.torch.fusion.classes import STEPS
from fewbits.torch.fusion.snapshot import Snapshot
from fewbits.torch.weight import PackedWeight

_DEEPEST = 4  # containers and objects within one another, counted from a module
_LONGEST = 4096  # items: a larger container is a vocabulary or the like, and is not looked into
_CONTAINERS = (dict, list, tuple, set)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_UNREAD = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules", *_HOOKS}
_OUTPUT_CAPTURE = "transformers.utils.output_capturing"  # whose hooks do only what a call asks


class _Same:
    """Equal only to one object, whose own `==` would compare elements."""

    __slots__ = ("thing",)

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return other is self.thing


def _guarded(x: Any) -> Any:
    return _Same(x) if isinstance(x, Tensor | np.ndarray) else x


def _copied(container: Any, change: Callable[[Any], Any] = lambda x: x) -> Any:
    """What it stores, past any `__getitem__` of its own, which may make new things."""
    if isinstance(container, dict):
        return {key: change(x) for key, x in dict.items(container)}
    return list(map(change, container)) if isinstance(container, list) else set(container)


def _own(model: nn.Module) -> dict[str, Any]:
    """The model's attributes. Holding the model or its steps would keep it from being freed."""
    return {key: x for key, x in vars(model).items() if key != STEPS}


def _methods(kind: type) -> Iterator[FunctionType]:
    """Those that a step of a layer of this class may run, other than torch's and ours."""
    for base in kind.__mro__:
        if not base.__module__.startswith(("torch.", "fewbits.")) and "forward" in vars(base):
            own = (x for name, x in vars(base).items() if name != "__init__")
            yield from filter(
                inspect.isfunction, map(inspect.unwrap, filter(inspect.isfunction, own))
            )


def _is_settings(x: object) -> bool:
    """Whether an object's attributes could change, as a configuration's can. Ours never do."""
    is_code = inspect.isroutine(x) or inspect.ismodule(x)
    return not (is_code or type(x).__module__.startswith(("fewbits", "torch.")))


def global_hook() -> str | None:
    is_hooked = any(getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS)
    return "every layer has a hook" if is_hooked else None


def _obstacle(name: str, layer: nn.Module) -> str | None:
    hooks = (hook for kind in _HOOKS for hook in getattr(layer, kind).values())
    if name and any(getattr(hook, "__module__", None) != _OUTPUT_CAPTURE for hook in hooks):
        return f"{name} has a hook"
    if isinstance(layer, nn.TransformerEncoder) and layer.use_nested_tensor:
        return "torch's TransformerEncoder gives other values for padding while it is recorded"
    return None


class Watch:
    """A copy of a model's state.

    Attributes:
        tensors: those that the model holds, by their ids.
        obstacle: why no step can be recorded, if none can.
    """

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.obstacle = next(filter(None, starmap(_obstacle, model.named_modules())), None)
        self._containers: list[Any] = []
        self._arrays: list[NDArray[Any]] = []
        self._layers: list[nn.Module] = []
        self._named: dict[tuple[int, str], object] = {}  # attributes that are in no dict of ours
        self._seen = {id(model), *(id(vars(model)[name]) for name in _HOOKS)}
        self._visit_attributes(model)
        for kind in {*map(type, self._layers), getattr(model, "_unfused", type(model))}:
            self._visit_class(kind)
        self._kinds = list(map(type, self._layers))
        self._owners, self._names = list(self._named.values()), [name for _, name in self._named]
        self._values = list(map(_guarded, self._named_values()))
        self._root = _copied(_own(model), _guarded)
        self._snapshot = Snapshot([x for x in self._containers if isinstance(x, dict)])
        self._others = [x for x in self._containers if not isinstance(x, dict)]
        self._copies = [_copied(x, _guarded) for x in self._others]
        self._bytes = [x.tobytes() for x in self._arrays]
        self._used: dict[int, Tensor] = {}
        self._aliases: list[Tensor] = []
        self._dtypes: list[torch.dtype] = []

    def _visit_class(self, kind: type) -> None:
        """Note its `forward`, and the class attributes and globals that its methods name."""
        self._named[id(kind), "forward"] = kind
        for method in _methods(kind):
            module = sys.modules.get(method.__globals__.get("__name__", ""))
            for name, owner in product(method.__code__.co_names, (kind, module)):
                if not hasattr(nn.Module, name) and hasattr(owner, name):
                    self._named[id(owner), name] = owner
                    if isinstance(x := getattr(owner, name), (Tensor, np.ndarray, *_CONTAINERS)):
                        self._visit(x, 1)

    def _visit_attributes(self, module: nn.Module) -> None:
        for name, x in vars(module).items():
            if name not in _UNREAD and name != STEPS:
                self._visit(x, 1)

    def _visit(self, x: Any, depth: int) -> None:
        if id(x) in self._seen or isinstance(x, str | int | float | type | None):
            return
        if isinstance(x, nn.Module):
            self._seen.add(id(x))
            self._layers.append(x)
            self._containers.append(vars(x))
            self._visit_attributes(x)
        elif isinstance(x, Tensor) and not isinstance(x, PackedWeight):
            self.tensors[id(x)] = x
        elif isinstance(x, _CONTAINERS):
            if depth <= _DEEPEST and len(x) <= _LONGEST:
                self._seen.add(id(x))
                self._containers += [] if isinstance(x, tuple) else [x]
                for each in dict.values(x) if isinstance(x, dict) else x:
                    self._visit(each, depth + 1)
        elif isinstance(x, PackedWeight):
            self._visit(x._matrices, depth)
        elif isinstance(x, np.ndarray):
            self._arrays += [x] if x.size <= _LONGEST else []
        elif _is_settings(x) and depth <= _DEEPEST:
            self._visit(getattr(x, "__dict__", None), depth)
            for name in getattr(x, "__slots__", ()):
                self._named[id(x), name] = x
                self._visit(getattr(x, name, None), depth + 1)

    def _named_values(self) -> list[Any]:
        return list(map(getattr, self._owners, self._names, repeat(None)))

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """From now on, notice if one of these gets other memory, or another shape or type."""
        for x in tensors:
            if id(x) not in self._used:
                self._used[id(x)] = x
                self._aliases.append(x.detach())
                self._dtypes.append(x.dtype)

    def is_current(self, model: nn.Module) -> bool:
        used = self._used.values()
        with suppress(RuntimeError, ValueError):  # of comparing a new array with what it replaced
            return (
                self._snapshot.is_current()
                and self._root == _own(model)
                and self._values == self._named_values()
                and self._bytes == [x.tobytes() for x in self._arrays]
                and self._copies == self._others
                and self._kinds == list(map(type, self._layers))
                and self._dtypes == [x.dtype for x in used]
                and all(map(Tensor.is_set_to, used, self._aliases))
            )
        return False

    @contextmanager
    def unchanged(self, model: nn.Module) -> Iterator[None]:
        """If the block changes the model, or a global that its code names, undo that and refuse."""
        saved = [(x, _copied(x)) for x in (vars(model), *self._containers)]
        saved += [(x, x.copy()) for x in self._arrays if x.flags.writeable]
        entries = list(zip(self._owners, self._names, self._named_values(), strict=True))
        try:
            yield
        finally:
            if not self.is_current(model):
                for container, before in saved:
                    _restore(container, before)
                for owner, name, value in entries:
                    if _guarded(value) != getattr(owner, name, None):
                        setattr(owner, name, value)
                raise Unfit("it changes the model's attributes as it runs")


def _restore(container: Any, before: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = before
    elif isinstance(container, list):
        container[:] = before
    elif isinstance(container, set):
        container ^= container ^ before
    else:
        for key in container.keys() - before.keys():
            del container[key]
        for key, value in before.items():
            if dict.get(container, key, before) is not value:
                container[key] = value
