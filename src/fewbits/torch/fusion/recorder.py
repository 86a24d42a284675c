"""Following one call of a model through torch's functions, and noting each in a graph.

The model's code runs on real tensors, so torch itself checks the arguments and finds the types.
But products, look-ups and attention are only noted, and give zeros. So recording is quick, and the
values that come of them mean nothing. The call's real result comes from the first replay.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewbits.formats.dtypes import UINT8, DType, resolve
from fewbits.ops.chains.attention import Rows
from fewbits.ops.chains.flow import Given, Node, Value
from fewbits.plan.sizes import Polynomial, Size, Symbol, grows, hint, product, symbols_in
from fewbits.plan.strided import Strided
from fewbits.torch import operators
from fewbits.torch.fusion.active import Unfit, active
from fewbits.torch.fusion.lengths import Length, length
from fewbits.torch.fusion.replay import Arrival, Frame, Passed, Result, TorchCall, Transcript
from fewbits.torch.fusion.rules import RULES, Rule
from fewbits.torch.fusion.trees import CONSTANTS, mapped, tensors_in
from fewbits.torch.products import look_up, project
from fewbits.torch.weight import PackedWeight

# The types that our kernels take. A tensor of any other only passes from torch to torch.
_NAMES = "float32", "bfloat16", "float16", "int64", "int32", "int8", "uint8", "bool"
_DTYPES: dict[torch.dtype, DType] = {getattr(torch, x): resolve("fuse_", x) for x in _NAMES}
# What a tensor says of itself that is the same in every replay.
_STEADY = re.compile(
    r"dtype|device|layout|ndim|dim|ndimension|itemsize|element_size|requires_grad|__hash__"
    r"|is_(floating_point|complex|contiguous|cpu|cuda|xpu|mps|meta|nested|sparse|quantized)"
)
_RANDOM = re.compile(
    r"rand.*|.*(normal|uniform|exponential|cauchy|geometric)_?|bernoulli_?|poisson|multinomial|gumbel_softmax"
)
_IN_PLACE = re.compile(
    r"[^_].*[^_]_|__setitem__|__i(and|or|xor|add|sub|mul|pow|mod|\w+div|\wshift)__"
)


@dataclass(eq=False)
class _Memory:
    """What several tensors may share."""

    is_outside: bool  # whether it outlives the step
    writes: int = 0


@dataclass(eq=False)
class Traced:
    """What is known of a tensor."""

    shape: tuple[Size, ...]
    source: Value | Callable[[], Value]  # the latter is called only if the value is needed
    memory: _Memory
    is_real: bool  # whether its values mean anything
    rows: Rows | None = None  # the narrow keys or values that it stands for
    changed: Tensor | None = None  # a copy that has taken its changes in place
    writes: int = 0  # to its memory, that it knows of

    @property
    def value(self) -> Value:
        if not isinstance(self.source, Value):
            self.source = self.source()
        return self.source


def _name_of(function: Any) -> str:
    name: str = function.__name__
    return function.__self__.__name__ if name == "__get__" else name


def _on_a_copy(function: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    function(copy := x.clone(), *args, **kwargs)
    return copy


def _require_repeatable(function: Any, name: str, kwargs: dict[str, Any]) -> None:
    is_learning = kwargs.get("training") and kwargs.get("p", kwargs.get("dropout_p", 1))
    if (
        _RANDOM.fullmatch(name)
        or is_learning
        or (kwargs.get("dropout_p") and "training" not in kwargs)
    ):
        raise Unfit(f"it calls {name}, which is random or learns; is the model in eval()?")
    has_effects = kwargs.get("out") is not None or kwargs.get("max_norm") or name == "__set__"
    keeps_statistics = kwargs.get("use_input_stats") and kwargs.get("running_mean") is not None
    is_custom = str(getattr(function, "__module__", "")).startswith("torch._ops")
    if has_effects or keeps_statistics or is_custom or name.startswith(("as_strided", "_foreach")):
        raise Unfit(f"it calls {name}, whose effects cannot be followed")
    if torch.is_autocast_enabled("cpu"):
        raise Unfit("autocast is on")


class _WriteBack:
    """Gives one of the model's tensors the value that the step has changed it to."""

    phase = 0

    def __init__(self, tensor: Tensor, value: Value) -> None:
        self._tensor, self.reads = tensor, [value]

    def run(self, frame: Frame) -> None:
        self._tensor.copy_(frame.fetch(self.reads[0]))


class Recorder(TorchFunctionMode):
    def __init__(self, state: dict[int, Tensor]) -> None:
        """`state` has the tensors that the model holds, by their ids."""
        super().__init__()
        self.noted, self._state = Transcript(), state
        self.flow = self.noted.flow
        self._traced: dict[int, tuple[weakref.ref[Tensor], Traced]] = {}
        self._memories: dict[int, _Memory] = {}  # of the model's tensors, by their storage
        self._passed: dict[int, Passed] = {}

    @contextmanager
    def following(self, is_on: bool = True) -> Iterator[None]:
        before, active.recorder = active.recorder, self if is_on else None
        try:
            yield
        finally:
            active.recorder = before

    def know(self, x: Tensor, traced: Traced) -> Tensor:
        self._traced[id(x)] = weakref.ref(x), traced
        return x

    def stand_in(
        self, source: Any, shape: Sequence[Size], dtype: torch.dtype, rows: Rows | None
    ) -> Tensor:
        """A tensor for what a cache holds."""
        x = torch.zeros((), dtype=dtype).expand(*map(hint, shape))
        return self.know(x, Traced(tuple(shape), source, _Memory(True), False, rows))

    def traced(self, x: Tensor) -> Traced:
        reference, found = self._traced.get(id(x), (None, None))
        if reference and found and reference() is x:
            if found.writes != found.memory.writes:
                raise Unfit("it changes a tensor in place, and then reads another view of it")
            return found
        if id(x) not in self._state:
            raise Unfit("it uses a tensor that is neither an argument nor the model's own")
        require_plain(x)
        node = Given(_DTYPES.get(x.dtype, UINT8), Strided.of(x.shape, x.stride()), 0)
        self.noted.state[node] = x
        memory = self._memories.setdefault(x.untyped_storage().data_ptr(), _Memory(True))
        return self.traced(self.know(x, Traced(tuple(x.shape), node.value, memory, True)))

    def arrival(self, x: Tensor, phase: int, varies: bool, growing: set[int]) -> Arrival:
        """If it `varies`, its lengths above 1 become symbols, of which those in `growing` grow."""
        require_plain(x)
        shape = tuple(Symbol(n, phase, n in growing) if varies and n > 1 else n for n in x.shape)
        sizes = tuple(n.size if isinstance(n, Symbol) else n for n in shape)
        return Arrival(
            Given(_DTYPES.get(x.dtype, UINT8), Strided.dense(sizes), phase), x.dtype, shape
        )

    def argument(self, x: Any, bind: Callable[[Frame, Any], None]) -> Any:
        """Note the next of the arguments that vary, for which the model is given `x`."""
        self._passed[id(x)] = Passed(len(self.noted.binders))
        self.noted.binders.append(bind)
        return x

    def tensor_argument(self, x: Tensor, growing: set[int]) -> Any:
        arrival = self.arrival(x, 0, not isinstance(x, torch.nn.Parameter), growing)
        traced = Traced(arrival.node.view.shape, arrival.node.value, _Memory(True), True)
        return self.argument(self.know(x.detach(), traced), arrival.bind)

    def integer_argument(self, n: int) -> Any:
        symbol = Symbol(n)
        stand_in = Length(symbol.size, self.flow.assume)
        return self.argument(stand_in, lambda frame, given: frame.sizes.update({symbol: given}))

    def finish(self, returned: Any, cache: object) -> Transcript:
        results: dict[int, Result] = {}
        homes: set[Node] = set()

        def note(x: Any) -> Any:
            if id(x) in self._passed:
                return self._passed[id(x)]
            if isinstance(x, Length):
                return x.size
            if isinstance(x, (*CONSTANTS, type)):
                return x
            if not isinstance(x, Tensor) or isinstance(x, PackedWeight):
                raise Unfit(f"it returns a {type(x).__name__}, which cannot be made again")
            if id(x) not in results:
                value = self.traced(x).value
                is_shared = value.node.home in homes or value.node.home in outside
                results[id(x)] = Result(value, is_shared, x.is_contiguous())
                homes.add(value.node.home)
            return results[id(x)]

        made = {each.node for work in self.noted.works for each in getattr(work, "results", ())}
        given = (x.value.node.home for _, x in self._traced.values() if isinstance(x.source, Value))
        outside = {node for node in given if isinstance(node, Given) and node not in made}
        self.noted.returned = mapped(returned, note, (type(cache),))
        self.noted.results = list(results.values())
        for x in self.noted.state.values():
            if (traced := self._traced[id(x)][1]).changed is not None:
                self.noted.effects.append(_WriteBack(x, traced.value))
        self._traced.clear()
        return self.noted

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if active.recorder is not self:
            return function(*args, **(kwargs or {}))
        active.recorder = None
        try:
            return self._follow(function, args, kwargs or {})
        except Exception as error:
            raise Unfit(f"{_name_of(function)} raised {error!r}") from error
        finally:
            active.recorder = self

    def _size(self, name: str, x: Traced, dim: int | None = None) -> Any:
        if name == "numel":
            return length(product(x.shape), self.flow.assume)
        shape = torch.Size([length(n, self.flow.assume) for n in x.shape])  # type: ignore[misc]
        return shape[0] if name == "__len__" else shape if dim is None else shape[dim]

    def _follow(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = _name_of(function)
        first: Any = args[0] if args else None
        if _is_followed(first) and name in ("shape", "size", "numel", "__len__"):
            return self._size(name, self.traced(first), *args[1:], **kwargs)
        if _STEADY.fullmatch(name):
            if id(first) in self._state:
                self.traced(first)  # which has it watched
            return function(*args, **kwargs)
        if (compiled := operators.parts_of(function, args)) is not None:
            return self._follow_operator(*compiled)
        _require_repeatable(function, name, kwargs)
        call = _Call(self, function, name, args, kwargs)
        rule = RULES.get(function.__self__ if function.__name__ == "__get__" else function)
        if rule and rule.is_heavy and (value := call.lowered(rule)):
            x = torch.zeros([*map(hint, value.shape)], dtype=getattr(torch, value.dtype.name))
            return self.know(x, Traced(value.shape, value, _Memory(False), False))
        if _IN_PLACE.fullmatch(name) or kwargs.get("inplace"):
            return self._follow_in_place(call, rule, first)
        result = function(*call.real_args, **call.real_kwargs)
        if not (found := [x for x in tensors_in(result) if _is_followed(x)]):
            call.expect(result)
            return result
        values = call.values_of(found, rule)
        if found[0] is result and (same := call.operand_that_is(result)) is not None:
            if self.traced(same).source == values[0]:
                return same
            result = found[0] = result.detach()
        for x, value in zip(found, values, strict=True):
            memory = call.memory_of(x)
            self.know(x, Traced(value.shape, value, memory, call.is_real, writes=memory.writes))
        return result

    def _follow_in_place(self, call: _Call, rule: Rule | None, target: Tensor) -> Tensor:
        """The tensor gets a new value, and any other view of its memory can no longer be read."""
        traced = self.traced(target)
        if traced.memory.is_outside and id(target) not in self._state:
            raise Unfit("it changes an argument, a cache, or part of a weight in place")
        call.function = partial(_on_a_copy, call.function)
        traced.changed = call.function(*call.real_args, **call.real_kwargs)
        (value,) = call.values_of([traced.changed], rule)
        traced.source, traced.shape, traced.is_real = value, value.shape, call.is_real
        traced.writes = traced.memory.writes = traced.writes + 1
        return target

    def _follow_operator(self, number: Tensor, x: Tensor, rest: Any) -> Any:
        """A packed layer in a compiled graph, which names its weight by a number."""
        check = _Call(self, operators.matrix_of, "a packed weight", (number,), {})
        check.note().expected = matrix = operators.matrix_of(number)
        if isinstance(rest, torch.dtype):
            return self._follow(look_up, (x, matrix[0], rest), {})
        return self._follow(project, (x, matrix, rest), {})


def _is_followed(x: object) -> bool:
    """Whether it is a tensor that may vary. A packed weight is a constant."""
    return isinstance(x, Tensor) and not isinstance(x, PackedWeight)


def require_plain(x: Tensor) -> None:
    if not x.is_cpu:
        raise Unfit(f"a tensor is on {x.device}, and only the CPU's steps are fused")
    is_dense = x.layout is torch.strided and not (x.is_nested or x.is_quantized or x.is_neg())
    if type(x) not in (Tensor, torch.nn.Parameter) or not is_dense:
        raise Unfit("a tensor is sparse, nested, or of a class of its own")


class _Call:
    """One call of a torch function, with its arguments as torch takes them and as a graph does."""

    def __init__(
        self, recorder: Recorder, function: Any, name: str, args: Any, kwargs: Any
    ) -> None:
        self._recorder, self._given = recorder, (args, kwargs)
        self.function, self._name = function, name
        self._operands: list[tuple[Tensor, Tensor, Traced]] = []
        self._lengths: list[Length] = []
        self.real_args, self.real_kwargs = mapped(self._given, self._real)
        self.is_real = all(traced.is_real for *_, traced in self._operands)

    def _real(self, x: Any) -> Any:
        if isinstance(x, Length):
            self._lengths.append(x)
            return x.size.hint
        if not _is_followed(x):
            return x
        traced = self._recorder.traced(x)
        self._operands.append((x, x if traced.changed is None else traced.changed, traced))
        return self._operands[-1][1]

    def _symbolic(self, keeps_rows: bool = False) -> Any:
        def change(x: Any) -> Any:
            if not _is_followed(x):
                return x.size if isinstance(x, Length) else x
            traced = self._recorder.traced(x)
            return traced.rows if keeps_rows and traced.rows else traced.value

        return mapped(self._given, change)

    def operand_that_is(self, result: Tensor) -> Tensor | None:
        return next((x for x, real, _ in self._operands if real is result), None)

    def memory_of(self, result: Tensor) -> _Memory:
        address = result.untyped_storage().data_ptr()
        shared = (
            x for _, real, x in self._operands if real.untyped_storage().data_ptr() == address
        )
        return next((x.memory for x in shared if address), None) or _Memory(False)

    def lowered(self, rule: Rule, *result: DType) -> Any:
        reals = [real for _, real, _ in self._operands]
        is_empty = self.function is not torch.cat and not all(x.numel() for x in reals)
        if is_empty or not reals or not all(x.dtype in _DTYPES for x in reals):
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

    def values_of(self, results: list[Tensor], rule: Rule | None) -> list[Value]:
        """By the rule if it serves, and else by leaving the call to torch."""
        if rule and not rule.is_heavy and all(x.dtype in _DTYPES and x.is_cpu for x in results):
            dtype = _DTYPES[results[0].dtype]
            if lowered := self.lowered(rule, *([] if rule.is_view else [dtype])):
                values = [lowered] if isinstance(lowered, Value) else lowered
                for x, value in zip(results, values, strict=True):
                    assert (x.shape, dtype) == (tuple(map(hint, value.shape)), value.dtype)
                return values
        work = self.note()
        sizes = [n for x in work.reads for n in x.shape] + work.leaves
        growing = {n.hint for n in sizes if isinstance(n, Polynomial) and grows([n])}
        arrive = self._recorder.arrival
        work.results = [arrive(x, work.phase, bool(symbols_in(sizes)), growing) for x in results]
        return [arrival.node.value for arrival in work.results]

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
