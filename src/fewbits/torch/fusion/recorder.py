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
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewbits.formats.dtypes import UINT8
from fewbits.ops.chains.attention import Rows
from fewbits.ops.chains.flow import Given, Node, Value
from fewbits.plan.sizes import Size, Symbol, hint, product
from fewbits.plan.strided import Strided
from fewbits.torch import operators
from fewbits.torch.fusion.active import Unfit, active
from fewbits.torch.fusion.calls import Call, require_repeatable
from fewbits.torch.fusion.lengths import Length, length
from fewbits.torch.fusion.replay import Frame, Passed, Result, Transcript
from fewbits.torch.fusion.rules import RULES, Rule
from fewbits.torch.fusion.traced import DTYPES, Memory, Traced, arrival, is_followed, require_plain
from fewbits.torch.fusion.trees import CONSTANTS, mapped, tensors_in
from fewbits.torch.products import look_up, project
from fewbits.torch.weight import PackedWeight

# What a tensor says of itself that is the same in every replay.
_STEADY = re.compile(
    r"dtype|device|layout|ndim|dim|ndimension|itemsize|element_size|requires_grad|__hash__"
    r"|is_(floating_point|complex|contiguous|cpu|cuda|xpu|mps|meta|nested|sparse|quantized)"
)
_IN_PLACE = re.compile(
    r"[^_].*[^_]_|__setitem__|__i(and|or|xor|add|sub|mul|pow|mod|\w+div|\wshift)__"
)


def _name_of(function: Any) -> str:
    name: str = function.__name__
    return function.__self__.__name__ if name == "__get__" else name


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
        self._memories: dict[int, Memory] = {}  # of the model's tensors, by their storage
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
        return self.know(x, Traced(tuple(shape), source, Memory(True, False), rows=rows))

    def traced(self, x: Tensor) -> Traced:
        reference, found = self._traced.get(id(x), (None, None))
        if reference and found and reference() is x:
            found.catch_up()
            return found
        if id(x) not in self._state:
            raise Unfit("it uses a tensor that is neither an argument nor the model's own")
        require_plain(x)
        node = Given(DTYPES.get(x.dtype, UINT8), Strided.of(x.shape, x.stride()), 0)
        self.noted.state[node] = x
        memory = self._memories.setdefault(x.untyped_storage().data_ptr(), Memory(True, True))
        return self.traced(self.know(x, Traced(tuple(x.shape), node.value, memory)))

    def argument(self, x: Any, bind: Callable[[Frame, Any], None]) -> Any:
        """Note the next of the arguments that vary, for which the model is given `x`."""
        self._passed[id(x)] = Passed(len(self.noted.binders))
        self.noted.binders.append(bind)
        return x

    def tensor_argument(self, x: Tensor, grows_along_rows: bool) -> Any:
        varies, growing = not isinstance(x, torch.nn.Parameter), [x.ndim - 1] * grows_along_rows
        given = arrival(x, 0, varies, growing)
        traced = Traced(given.node.view.shape, given.node.value, Memory(True, True))
        return self.argument(self.know(x.detach(), traced), given.bind)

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
        active.recorder = None  # for good if it refuses, so that the model's code can unwind
        try:
            result = self._follow(function, args, kwargs or {})
        except Exception as error:
            raise Unfit(f"{_name_of(function)} raised {error!r}") from error
        active.recorder = self
        return result

    def _size(self, name: str, x: Traced, dim: int | None = None) -> Any:
        if name == "numel":
            return length(product(x.shape), self.flow.assume)
        shape = torch.Size([length(n, self.flow.assume) for n in x.shape])  # type: ignore[misc]
        return shape[0] if name == "__len__" else shape if dim is None else shape[dim]

    def _follow(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = _name_of(function)
        first: Any = args[0] if args else None
        if is_followed(first) and name in ("shape", "size", "numel", "__len__"):
            return self._size(name, self.traced(first), *args[1:], **kwargs)
        if _STEADY.fullmatch(name):
            if id(first) in self._state:
                self.traced(first)  # which has it watched
            return function(*args, **kwargs)
        if (compiled := operators.parts_of(function, args)) is not None:
            return self._follow_operator(*compiled)
        require_repeatable(function, name, args, kwargs)
        call = Call(self, function, name, args, kwargs)
        rule = RULES.get(function.__self__ if function.__name__ == "__get__" else function)
        if rule and rule.is_heavy and (value := call.lowered(rule)):
            x = torch.zeros([*map(hint, value.shape)], dtype=getattr(torch, value.dtype.name))
            return self.know(x, Traced(value.shape, value, Memory.own(value, is_real=False)))
        if _IN_PLACE.fullmatch(name) or kwargs.get("inplace"):
            return self._follow_in_place(call, rule, first)
        is_known = rule and not rule.is_heavy
        result = function(*call.real_args, **call.real_kwargs) if is_known else call.result()
        if not (found := [x for x in tensors_in(result) if is_followed(x)]):
            call.expect(result)
            return result
        values = call.values_of(found, rule)
        if found[0] is result and (same := call.operand_that_is(result)) is not None:
            if self.traced(same).source == values[0]:
                return same
            result = found[0] = result.detach()
        for x, value in zip(found, values, strict=True):
            memory = call.memory_of(x, value)
            self.know(x, Traced(value.shape, value, memory, len(memory.versions) - 1))
        return result

    def _follow_in_place(self, call: Call, rule: Rule | None, target: Tensor) -> Tensor:
        traced = self.traced(target)
        if traced.memory.is_outside and id(target) not in self._state:
            raise Unfit("it changes an argument, a cache, or part of a weight in place")
        call.change_in_place(traced, rule)
        return target

    def _follow_operator(self, number: Tensor, x: Tensor, rest: Any) -> Any:
        """A packed layer in a compiled graph, which names its weight by a number."""
        check = Call(self, operators.matrix_of, "a packed weight", (number,), {})
        check.note().expected = matrix = operators.matrix_of(number)
        if isinstance(rest, torch.dtype):
            return self._follow(look_up, (x, matrix[0], rest), {})
        return self._follow(project, (x, matrix, rest), {})
