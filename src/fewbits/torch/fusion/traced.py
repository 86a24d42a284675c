"""What a recorder knows of a tensor, and of the memory that tensors share."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fewbits.formats.dtypes import UINT8, DType, resolve
from fewbits.ops.chains.attention import Rows
from fewbits.ops.chains.flow import Given, Node, Value
from fewbits.plan.sizes import Size, Symbol
from fewbits.plan.strided import Strided
from fewbits.torch.fusion.active import Unfit
from fewbits.torch.fusion.replay import Arrival
from fewbits.torch.weight import PackedWeight

# The types that our kernels take. A tensor of any other only passes from torch to torch.
_NAMES = "float32", "bfloat16", "float16", "int64", "int32", "int8", "uint8", "bool"
DTYPES: dict[torch.dtype, DType] = {getattr(torch, x): resolve("fuse_", x) for x in _NAMES}


@dataclass(eq=False)
class Memory:
    """A change in place gives a memory a new *version*, which is a new node of the graph.

    A version is None if the memory is not one whole node, whose views could move on to the next.
    """

    is_outside: bool  # whether it outlives the step
    is_real: bool  # whether its values mean anything
    versions: list[Node | None] = field(default_factory=lambda: [None])

    @staticmethod
    def own(value: Value, is_real: bool) -> Memory:
        return Memory(False, is_real, [value.node if value.is_whole else None])


@dataclass(eq=False)
class Traced:
    shape: tuple[Size, ...]
    source: Value | Callable[[], Value]  # the latter is called only if the value is needed
    memory: Memory
    version: int = 0
    rows: Rows | None = None  # the narrow keys or values that it stands for
    changed: Tensor | None = None  # of one of the model's own: a copy that has taken its changes

    @property
    def value(self) -> Value:
        if not isinstance(self.source, Value):
            self.source = self.source()
        return self.source

    def catch_up(self) -> None:
        """Follow the changes that were made through other views of its memory."""
        own, *later = self.memory.versions[self.version :]
        if later:
            if None in later or self.value.node is not own:
                raise Unfit("it changes a tensor in place, and then reads another view of it")
            assert later[-1]
            self.source, self.version = Value(later[-1], self.value.view), self.version + len(later)

    def become(self, value: Value, whole: Node | None) -> None:
        """Take a new value, and give the memory a new version."""
        self.memory.versions.append(whole)
        self.source, self.shape, self.version = value, value.shape, len(self.memory.versions) - 1


def arrival(x: Tensor, phase: int, varies: bool, growing: Container[int] = ()) -> Arrival:
    """If it `varies`, its lengths above 1 become symbols. Those of the `growing` axes grow."""
    require_plain(x)
    lengths = enumerate(x.shape)
    shape = tuple(Symbol(n, phase, i in growing) if varies and n > 1 else n for i, n in lengths)
    view = Strided.dense(tuple(n.size if isinstance(n, Symbol) else n for n in shape))
    return Arrival(Given(DTYPES.get(x.dtype, UINT8), view, phase), x.dtype, shape)


def is_followed(x: object) -> bool:
    """Whether it is a tensor that may vary. A packed weight is a constant."""
    return isinstance(x, Tensor) and not isinstance(x, PackedWeight)


def require_plain(x: Tensor) -> None:
    if not x.is_cpu:
        raise Unfit(f"a tensor is on {x.device}, and only the CPU's steps are fused")
    is_dense = x.layout is torch.strided and not (x.is_nested or x.is_quantized or x.is_neg())
    if type(x) not in (Tensor, torch.nn.Parameter) or not is_dense:
        raise Unfit("a tensor is sparse, nested, or of a class of its own")


def require_no_gradients(tensors: Iterable[Tensor]) -> None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise Unfit("it needs gradients; call it under torch.no_grad() if it does not")
