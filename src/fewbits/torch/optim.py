"""torch's SGD, Adam and AdamW, fused, and made to work on 16-bit parameters with no master copy."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fewbits.errors import require_version
from fewbits.formats.dtypes import is_integer, resolve
from fewbits.ops.optimizers import batches as steps
from fewbits.ops.optimizers import steps as optimizers
from fewbits.plan.calls import SCALE_ROLES, Rates, Role, Rule, UpdateMode
from fewbits.torch import byte_state

__all__ = ["SGD", "Adam", "AdamW"]

# In each group, which every checkpointer keeps. Version 2 added state in bytes, and a group without
# any is still written as 1.
_VERSION_KEY, _VERSION = "fewbits_version", 2
_State = dict[str, Any]


@dataclass
class _Kept:
    """Hides a tensor from torch, which would convert it to its parameter's dtype on loading."""

    tensor: Tensor


class _Members(NamedTuple):
    """Parameters of one group that share a step count and state, and so take one update."""

    group: _State
    step: int
    names: dict[Role, str]  # the key in `state` of each role
    new: set[str]  # the keys whose tensors were just made
    numbers: list[int]
    params: list[Tensor]
    grads: list[Tensor]
    states: list[_State]


class _Fused(torch.optim.Optimizer):
    _step_supports_amp_scaling = True
    _read: ClassVar[Callable[[str, Mapping[str, Any], Any, Any], tuple[Rule, Rates]]]

    def __init__(
        self,
        params: Any,
        *arguments: Any,
        update: UpdateMode = "stochastic",
        seed: int = 0,
        state_dtype: torch.dtype | str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, *arguments, **options)
        own = {"update": update, "seed": seed, "state_dtype": state_dtype, _VERSION_KEY: 1}
        self.defaults.update(own)
        for group in self.param_groups:
            group.update(own | group)
            self._check(group)

    def add_param_group(self, param_group: _State) -> None:
        if _VERSION_KEY in self.defaults and isinstance(param_group, dict):
            self._check(self.defaults | param_group)
        super().add_param_group(param_group)

    def _check(self, group: _State) -> None:
        name = type(self).__name__
        optimizers.checked_update(name, group["update"])
        if not is_integer(group["seed"]):
            raise TypeError(f"{name}: seed is {group['seed']!r}, but must be an integer.")
        group["seed"] = operator.index(group["seed"])
        if (given := group["state_dtype"]) is not None:
            found = resolve(name, given).name if isinstance(given, str | torch.dtype) else None
            if found not in (byte_state.NAME, "bfloat16", "float32"):
                raise TypeError(
                    f"{name}: state_dtype is {given!r}, but must be 'int8', torch.bfloat16, "
                    "torch.float32 or None."
                )
            group["state_dtype"] = found if found == byte_state.NAME else getattr(torch, found)
        group[_VERSION_KEY] = _VERSION if group["state_dtype"] == byte_state.NAME else 1
        if group.get("differentiable") or group.get("capturable"):
            raise ValueError(f"{name}: its step is not differentiable or capturable. Use torch's.")

    @abstractmethod
    def _names(self, group: _State) -> dict[Role, str]:
        """The key in a parameter's state of each role, apart from the compensation."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Bad input raises before any has changed."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _step(self) -> None:
        # GradScaler sets these two for the length of the call.
        if getattr(self, "found_inf", False):
            return
        found: list[_Members] = []
        first = 0
        for group in self.param_groups:
            self._check(group)
            found += self._members(group, first)
            first += len(group["params"])
        steps.run(type(self).__name__, list(map(self._update, found)))
        for members in found:  # only now, so that a refused step leaves no trace
            for param, state in zip(members.params, members.states, strict=True):
                state["step"] = members.step
                if members.new or members.step == 1:
                    self.state[param].update(state)

    def _members(self, group: _State, first: int) -> Iterator[_Members]:
        """The parameters that have a gradient, in sets that one update can take."""
        params, is_kahan = group["params"], group["update"] == "kahan"
        grads = [p.grad for p in params]
        states = list(map(self.state.get, params, repeat({})))
        alike = defaultdict[tuple[int, bool, bool, bool], list[int]](list)
        has_bytes = group["state_dtype"] == byte_state.NAME
        for i, grad in enumerate(grads):
            if grad is not None:
                is_bare = states[i].get("momentum_buffer") is None  # a first step is not dampened
                is_compensated = is_kahan and params[i].itemsize == 2
                in_bytes = has_bytes and byte_state.suits(params[i])
                alike[states[i].get("step", 0), is_compensated, in_bytes, is_bare].append(i)
        for (taken, is_compensated, in_bytes, _), picks in alike.items():
            names = self._names(group)
            if in_bytes:
                names |= {SCALE_ROLES[role]: key + byte_state.SUFFIX for role, key in names.items()}
            if is_compensated:
                names["compensation"] = "compensation"
            some, own, state = ([xs[i] for i in picks] for xs in (params, grads, states))
            new = {name for name in names.values() if _any_lacks(state, name)}
            if new or not taken:
                state = [dict(old) for old in state]  # the step may yet be refused
                for param, entries in zip(some, state, strict=True):
                    entries |= {x: _zeros(param, group, x) for x in new if entries.get(x) is None}
            numbers = [first + i for i in picks]
            yield _Members(group, taken + 1, names, new, numbers, some, own, state)

    def _update(self, members: _Members) -> steps.Update:
        group, count, names, new, numbers, params, grads, states = members
        name, scale = type(self).__name__, getattr(self, "grad_scale", None)
        rule, rates = type(self)._read(name, group, count, 1.0 if scale is None else scale)
        if "momentum_buffer" in new:
            rates = rates._replace(take=1.0)
        columns: dict[Role, Any] = {"param": params, "grad": grads}
        columns |= {role: [state[stored] for state in states] for role, stored in names.items()}
        if rule.update == "kahan" and "compensation" not in names:
            rule = rule._replace(update="stochastic")
        firsts = [0] * len(params)
        if (sharded := byte_state.sharded_type()) and sharded in map(type, params):
            firsts = [_first_index(p) if isinstance(p, sharded) else 0 for p in params]
            columns = {role: list(map(_local, xs, params)) for role, xs in columns.items()}
        if "momentum_scale" in names and any(param.ndim > 2 for param in params):
            columns = {role: [x.flatten(1) for x in xs] for role, xs in columns.items()}
        noise = optimizers.step_key(name, group["seed"], count)
        return steps.Update(rule, rates, noise, columns, tuple(zip(numbers, firsts, strict=True)))

    def load_state_dict(self, state_dict: _State) -> None:
        """Load this class's state, bit for bit, or that of torch's class of the same name."""
        with self.register_load_state_dict_pre_hook(_Fused._adopted):  # type: ignore[arg-type]
            super().load_state_dict(state_dict)

    def _adopted(self, saved: _State) -> _State:
        name, groups = type(self).__name__, saved["param_groups"]
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            return saved  # for torch to refuse
        _require_version(name, groups)
        if any((x in g) != (x in self.defaults) for g in groups for x in ("amsgrad", "dampening")):
            raise ValueError(f"{name}: this state is from another kind of optimizer.")
        # torch's options for how a step is run mean nothing here.
        merged = [
            mine | theirs | {"capturable": False}
            for mine, theirs in zip(self.param_groups, groups, strict=True)
        ]
        for group in merged:
            self._check(group)
        state = dict(saved["state"])
        for group, mine, theirs in zip(merged, self.param_groups, groups, strict=True):
            wanted = group["state_dtype"] = mine["state_dtype"] or group["state_dtype"]
            self._check(group)
            for key, param in zip(theirs["params"], mine["params"], strict=True):
                if key in state:
                    state[key] = dict(_adopted_state(name, key, state[key], param, wanted))
        return saved | {"state": state, "param_groups": merged}

    def __setstate__(self, state: _State) -> None:
        _require_version(type(self).__name__, state["param_groups"])
        for entries in state["state"].values():
            entries.update({k: v.tensor for k, v in entries.items() if isinstance(v, _Kept)})
        torch.optim.Optimizer.__setstate__(self, state)


def _any_lacks(states: list[_State], name: str) -> bool:
    """Whether any state lacks this entry. It loops in C, since it runs on every step."""
    return type(None) in map(type, map(dict.get, states, repeat(name)))


def _require_version(name: str, groups: list[_State]) -> None:
    version = max(group.get(_VERSION_KEY, 0) for group in groups)
    require_version(f"{name}: this state", version, _VERSION)


def _adopted_state(
    name: str, key: object, saved: _State, param: Tensor, wanted: torch.dtype | str | None
) -> Iterator[tuple[str, Any]]:
    # torch's SGD counts no steps, but a buffer shows that it has taken one.
    yield "step", int(saved.get("step", saved.get("momentum_buffer") is not None))
    in_bytes = wanted == byte_state.NAME and byte_state.suits(param)
    for entry, value in saved.items():
        if entry == "step" or value is None or entry.endswith(byte_state.SUFFIX):
            continue
        if not isinstance(value, Tensor):
            yield entry, value
            continue
        scale = saved.get(entry + byte_state.SUFFIX)
        has_scale = scale is not None and scale.shape == byte_state.scale_shape(value)
        if value.shape != param.shape or has_scale == value.is_floating_point():
            raise ValueError(
                f"{name}: {entry} of parameter {key} has shape {tuple(value.shape)}, but the "
                f"parameter has {tuple(param.shape)}."
                if value.shape != param.shape
                else f"{name}: {entry} of parameter {key} has scales that do not fit."
            )
        if scale is not None and in_bytes:
            entries = {entry: value, entry + byte_state.SUFFIX: scale}
        elif in_bytes and entry != "compensation":
            entries = byte_state.narrowed(entry, value, param)
        else:
            value = value if scale is None else byte_state.widened(entry, value, scale)
            narrow = torch.bfloat16 if value.itemsize == 2 else torch.float32
            dtype = narrow if param.itemsize == 2 else param.dtype
            is_asked = isinstance(wanted, torch.dtype) and entry != "compensation"
            entries = {entry: value.to(wanted if is_asked else dtype)}
        for own, x in entries.items():
            order = torch.preserve_format if x.is_floating_point() else torch.contiguous_format
            yield own, _Kept(x.detach().to(param.device, copy=True, memory_format=order))


def _zeros(param: Tensor, group: _State, name: str) -> Tensor:
    asked = None if name == "compensation" else group["state_dtype"]
    if asked == byte_state.NAME and byte_state.suits(param):
        codes: Tensor = byte_state.zeros(param, name)
        return codes
    default = torch.bfloat16 if param.itemsize == 2 else param.dtype
    return torch.zeros_like(param, dtype=asked if isinstance(asked, torch.dtype) else default)


def _local(x: Any, param: Any) -> Any:
    """This rank's part of a parameter, its gradient or its state."""
    if not isinstance(x, byte_state.sharded_type()):
        return x
    if x.placements != param.placements:
        x = x.redistribute(placements=param.placements)
    return x.to_local()


def _first_index(param: Any) -> int:
    """The row-major index at which this rank's shard starts, so that it rounds as unsharded."""
    mesh = param.device_mesh
    lengths, corner = list(param.shape), [0] * param.ndim
    places = zip(param.placements, mesh.shape, mesh.get_coordinate() or (), strict=False)
    for placement, ranks, rank in places:
        if (axis := getattr(placement, "dim", None)) is not None:  # it is cut as torch.chunk cuts
            chunk = -(-lengths[axis] // ranks)
            skipped = min(rank * chunk, lengths[axis])
            corner[axis] += skipped
            lengths[axis] = min(chunk, lengths[axis] - skipped)
    return sum(i * math.prod(param.shape[axis + 1 :]) for axis, i in enumerate(corner))


class SGD(_Fused, torch.optim.SGD):
    """`torch.optim.SGD`, with its arguments, and the three that `Adam` here adds.

    >>> weight = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    >>> weight.sum().backward()
    >>> SGD([weight], lr=0.25).step()
    >>> weight.tolist()
    [0.75, 0.75]
    """

    _read = optimizers.read_sgd

    def _names(self, group: _State) -> dict[Role, str]:
        return {"momentum": "momentum_buffer"} if group["momentum"] else {}


class Adam(_Fused, torch.optim.Adam):
    """`torch.optim.Adam`, with its arguments and these, which a group may also set.

    Args:
        update: "stochastic", "kahan" or "nearest", as for `fewbits.adamw_step`.
        seed: with the step and a parameter's index, it decides the rounding. Replicas need the
            same one, and so it is not drawn from torch's generator.
        state_dtype: by default bfloat16 for 16-bit parameters, and otherwise the parameter's.
            "int8" gives each value of a matrix a byte, with a scale for every 32.

    >>> weight = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    >>> weight.sum().backward()
    >>> Adam([weight], lr=0.5, update="kahan").step()
    >>> weight.tolist()
    [0.5, 0.5]
    """

    _read = optimizers.read_adam

    def _names(self, group: _State) -> dict[Role, str]:
        roles: list[Role] = ["momentum", "variance"]
        if group["amsgrad"]:
            roles.append("max_variance")
        return {role: steps.argument_name(Rule("adam"), role) for role in roles}


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with its arguments, and the three that `Adam` here adds.

    >>> weight = torch.nn.Parameter(torch.ones(4, 32, dtype=torch.bfloat16))
    >>> optimizer = AdamW([weight], state_dtype="int8")
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[weight]["exp_avg"].dtype
    torch.int8
    """

    def __setstate__(self, state: _State) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
