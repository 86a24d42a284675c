"""One call of a torch function, while a step is recorded: lowered, left to torch, or refused."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fewbits.formats.dtypes import DType
from fewbits.ops.chains.flow import Given, Value
from fewbits.plan.sizes import Polynomial, grows, hint, symbols_in
from fewbits.torch.fusion.active import Unfit
from fewbits.torch.fusion.lengths import Length
from fewbits.torch.fusion.replay import Arrival, TorchCall
from fewbits.torch.fusion.rules import Rule
from fewbits.torch.fusion.traced import DTYPES, Memory, Traced, arrival, is_followed
from fewbits.torch.fusion.trees import CONSTANTS, mapped

if TYPE_CHECKING:
    from fewbits.torch.fusion.recorder import Recorder

_RANDOM = re.compile(
    r"rand.*|.*(normal|uniform|exponential|cauchy|geometric)_?"
    r"|bernoulli_?|poisson|multinomial|gumbel_softmax"
)


def require_repeatable(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
    is_learning = kwargs.get("training") and kwargs.get("p", kwargs.get("dropout_p", 1))
    if (
        _RANDOM.fullmatch(name)
        or is_learning
        or (kwargs.get("dropout_p") and "training" not in kwargs)
    ):
        raise Unfit(f"it calls {name}, which is random or learns; is the model in eval()?")
    has_effects = kwargs.get("out") is not None or kwargs.get("max_norm") or name == "__set__"
    keeps_statistics = (
        bool(kwargs.get("use_input_stats")) and kwargs.get("running_mean") is not None
    )
    keeps_statistics |= name.endswith(("batch_norm", "instance_norm")) and True in args[5:6]
    is_custom = str(getattr(function, "__module__", "")).startswith("torch._ops")
    if has_effects or keeps_statistics or is_custom or name.startswith(("as_strided", "_foreach")):
        raise Unfit(f"it calls {name}, whose effects cannot be followed")
    if torch.is_autocast_enabled("cpu"):
        raise Unfit("autocast is on")


def _on_a_copy(function: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    function(copy := x.clone(), *args, **kwargs)
    return copy


def _through_a_view(
    function: Callable[..., Any], whole: Tensor, view: Any, *args: Any, **kwargs: Any
) -> Tensor:
    copy = whole.clone(memory_format=torch.contiguous_format)
    function(copy.as_strided(*view), *args, **kwargs)
    return copy


def _growing(result: Tensor, reads: list[Value], sizes: list[Any]) -> list[int]:
    """A guess at which axes of a result grow with a cache. A wrong one costs only time."""
    hints = {n.hint for n in sizes if isinstance(n, Polynomial) and grows([n])}
    steady = {(i, hint(n)) for x in reads for i, n in enumerate(x.shape) if not grows([n])}
    return [i for i, n in enumerate(result.shape) if n in hints and (i, n) not in steady]


class Call:
    """One call of a torch function, with its arguments as torch takes them and as a graph does."""

    def __init__(
        self, recorder: Recorder, function: Any, name: str, args: Any, kwargs: Any
    ) -> None:
        self._recorder, self._given = recorder, (args, kwargs)
        self.function, self._name = function, name
        self._operands: list[tuple[Tensor, Tensor, Traced]] = []
        self._lengths: list[Length] = []
        self.real_args, self.real_kwargs = mapped(self._given, self._real)
        self.is_real = all(traced.memory.is_real for *_, traced in self._operands)

    def _real(self, x: Any) -> Any:
        if isinstance(x, Length):
            self._lengths.append(x)
            return x.size.hint
        if not is_followed(x):
            return x
        traced = self._recorder.traced(x)
        self._operands.append((x, x if traced.changed is None else traced.changed, traced))
        return self._operands[-1][1]

    def _symbolic(self, keeps_rows: bool = False) -> Any:
        def change(x: Any) -> Any:
            if not is_followed(x):
                return x.size if isinstance(x, Length) else x
            traced = self._recorder.traced(x)
            return traced.rows if keeps_rows and traced.rows else traced.value

        return mapped(self._given, change)

    def operand_that_is(self, result: Tensor) -> Tensor | None:
        return next((x for x, real, _ in self._operands if real is result), None)

    def memory_of(self, result: Tensor, value: Value) -> Memory:
        address = result.untyped_storage().data_ptr()
        shared = (
            x for _, real, x in self._operands if real.untyped_storage().data_ptr() == address
        )
        return next((x.memory for x in shared if address), None) or Memory.own(value, self.is_real)

    def lowered(self, rule: Rule, *result: DType) -> Any:
        reals = [real for _, real, _ in self._operands]
        is_empty = self.function is not torch.cat and not all(x.numel() for x in reals)
        if is_empty or not reals or not all(x.dtype in DTYPES for x in reals):
            return None
        args, kwargs = self._symbolic(keeps_rows=rule.is_attention)
        sizes = (n for *_, x in self._operands for n in x.value.sizes[:-1])
        if not (rule.is_view or rule.is_attention) and grows(sizes):
            return None
        arguments = self._recorder.flow, *result, *args
        try:
            rule.signature.bind(*arguments, **kwargs)
        except TypeError:
            return None
        return rule.lower(*arguments, **kwargs)

    def note(self) -> TorchCall:
        self._recorder.noted.works.append(
            work := TorchCall(self._name, self.function, *self._symbolic())
        )
        return work

    def _by_rule(self, results: list[Tensor], rule: Rule) -> list[Value]:
        """The results' values, or none if the rule does not serve."""
        if rule.is_heavy or not all(x.dtype in DTYPES and x.is_cpu for x in results):
            return []
        dtype = DTYPES[results[0].dtype]
        lowered = self.lowered(rule, *([] if rule.is_view else [dtype]))
        values: list[Value] = [lowered] if isinstance(lowered, Value) else lowered or []
        for x, value in zip(results, values, strict=bool(values)):
            assert (x.shape, dtype) == (tuple(map(hint, value.shape)), value.dtype)
        return values

    def values_of(self, results: list[Tensor], rule: Rule | None) -> list[Value]:
        """By the rule if it serves, and else by leaving the call to torch."""
        if rule and (values := self._by_rule(results, rule)):
            return values
        work = self.note()
        sizes = [n for x in work.reads for n in x.shape] + work.leaves
        varies = bool(symbols_in(sizes))
        work.results = [
            arrival(x, work.phase, varies, _growing(x, work.reads, sizes)) for x in results
        ]
        return [each.node.value for each in work.results]

    def result(self) -> Any:
        """What torch gives, unless it draws random numbers, which a replay would draw again."""
        start = torch.get_rng_state()
        for _ in range(2):  # another thread may have drawn them
            before, result = (
                torch.get_rng_state(),
                self.function(*self.real_args, **self.real_kwargs),
            )
            if torch.equal(before, torch.get_rng_state()):
                return result
        torch.set_rng_state(start)
        raise Unfit(f"it calls {self._name}, which is random; is the model in eval()?")

    def change_in_place(self, target: Traced, rule: Rule | None) -> None:
        """Nothing in a record is changed, so the target gets a new value instead."""
        memory, old, function = target.memory, target.value, self.function
        self.function = partial(_on_a_copy, function)
        if memory.is_outside:
            real = target.changed = self.function(*self.real_args, **self.real_kwargs)
        else:
            function(*self.real_args, **self.real_kwargs)
            real = self.real_args[0]
        memory.is_real, whole = self.is_real, memory.versions[-1]
        is_same_shape = real.shape == tuple(map(hint, old.shape))
        if old.node is not whole or not is_same_shape:
            target.become(self.values_of([real], rule)[0], None)
            return
        new = next(iter(self._by_rule([real], rule)), None) if old.is_whole and rule else None
        if not (new and new.view == new.node.view == whole.view):
            (_, *rest), kwargs = self._symbolic()
            given = whole.value, tuple(old.view), *rest
            work = TorchCall(self._name, partial(_through_a_view, function), given, kwargs)
            node = Given(whole.dtype, whole.view, work.phase)
            work.results = [Arrival(node, real.dtype, whole.view.shape)]
            self._recorder.noted.works.append(work)
            new = Value(node, old.view)
        target.become(new, new.node)

    def expect(self, result: Any) -> None:
        """The model has a result that is no tensor, and may branch on it. A replay must agree."""
        if not self._operands:
            list(map(int, self._lengths))
            return
        leaves: list[Any] = []
        mapped(result, leaves.append)
        if not all(isinstance(x, CONSTANTS) for x in leaves) or self._name == "data_ptr":
            raise Unfit(f"it calls {self._name}, which takes a tensor out of torch")
        if not self.is_real:
            raise Unfit(f"it branches on a value that its layers compute, by {self._name}")
        self.note().expected = result
