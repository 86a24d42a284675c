"""A typed-vector language that writes LLVM IR as text.

Python's own `for` and `if` unroll and specialize, while `Function.loop` and `Function.when` happen
at run time. Scalars adapt to the other operand's lanes. There are no fast-math flags: a fused
multiply-add appears only where `fma` is written.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Literal, TypeAlias, final

from fewbits.backends.shared.types import F32, I32, I64, MASK, PTR, Type
from fewbits.backends.shared.values import COMPARISONS, Lanes

ValueLike: TypeAlias = "Value | int | float"

# Each operator's instruction for signed integers, unsigned integers and floats.
_OPCODES = {
    "+": ("add", "add", "fadd"),
    "-": ("sub", "sub", "fsub"),
    "*": ("mul", "mul", "fmul"),
    "/": ("", "", "fdiv"),
    "//": ("sdiv", "udiv"),
    "%": ("srem", "urem"),
    "&": ("and", "and"),
    "|": ("or", "or"),
    "^": ("xor", "xor"),
    "<<": ("shl", "shl"),
    ">>": ("ashr", "lshr"),
    "<": ("icmp slt", "icmp ult", "fcmp olt"),
    "<=": ("icmp sle", "icmp ule", "fcmp ole"),
    ">": ("icmp sgt", "icmp ugt", "fcmp ogt"),
    ">=": ("icmp sge", "icmp uge", "fcmp oge"),
    "==": ("icmp eq", "icmp eq", "fcmp oeq"),
    "!=": ("icmp ne", "icmp ne", "fcmp une"),
}


@final
class Value(Lanes):
    """A run-time scalar, vector or pointer. Pointers move by bytes."""

    def __init__(self, f: Function, type: Type, name: str) -> None:
        self.f, self.type, self.name = f, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def constant(self, number: float, element: Type | None = None) -> Value:
        return self.f.value(number, (element or self.type)[self.type.lanes])

    def binary(self, symbol: str, other: ValueLike, swap: bool) -> Value:
        if self.type == PTR and symbol == "+":
            return self.f.emit(PTR, f"getelementptr i8, {self}, {self.f.value(other, I64)}")
        a, b = unify(other, self) if swap else unify(self, other)
        opcode = _OPCODES[symbol][("int", "uint", "float").index(a.type.kind)]
        result = MASK[a.type.lanes] if symbol in COMPARISONS else a.type
        return self.f.emit(result, f"{opcode} {a}, {b.name}")

    def choose(self, yes: ValueLike, no: ValueLike) -> Value:
        a, b = unify(yes, no)
        return self.f.emit(a.type, f"select {self}, {a}, {b}")

    def leading_zeros(self) -> Value:
        name = f"llvm.ctlz.{self.type.suffix}"
        return self.f.external(name, self.type, self, self.f.value(0, MASK))

    def __neg__(self) -> Value:
        return self.f.emit(self.type, f"fneg {self}") if self.type.kind == "float" else 0 - self

    def sqrt(self) -> Value:
        return intrinsic("sqrt", self)

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    def to(self, element: Type) -> Value:
        old, new = self.type, element[self.type.lanes]
        if old.kind == "ptr":
            opcode = "ptrtoint"
        elif (old.kind == "float") != (new.kind == "float"):
            opcodes = {"int": "sitofp", "uint": "uitofp"}
            opcode = opcodes.get(old.kind) or ("fptosi" if new.kind == "int" else "fptoui")
        elif old.bits == new.bits:
            return Value(self.f, new, self.name)
        elif old.kind == "float":
            opcode = "fpext" if new.bits > old.bits else "fptrunc"
        else:
            opcode = "trunc" if new.bits < old.bits else "sext" if old.kind == "int" else "zext"
        return self.f.emit(new, f"{opcode} {self} to {new}")

    def view(self, element: Type) -> Value:
        new = element[self.type.bits * self.type.lanes // element.bits]
        return self.f.emit(new, f"bitcast {self} to {new}")

    def splat(self, lanes: int) -> Value:
        vector = self.type[lanes]
        first = self.f.emit(vector, f"insertelement {vector} poison, {self}, i32 0")
        return shuffle(first, first, [0] * lanes)

    def split(self, lanes: int) -> list[Value]:
        starts = range(0, self.type.lanes, lanes)
        return [shuffle(self, self, range(start, start + lanes)) for start in starts]

    def fenced(self) -> Value:
        """The same value, but LLVM may not regroup sums across it, which can cost registers."""
        return intrinsic("arithmetic.fence", self.view(F32)).view(self.type[1])

    def load(self, type: Type) -> Value:
        return self.f.emit(type, f"load {type}, {self}, align 1")

    def store(self, value: Value) -> None:
        self.f.do(f"store {value}, {self}, align 1")

    def load_where(self, mask: Value, type: Type) -> Value:
        """A masked load. Lanes that are masked off are zero, and their memory is not touched."""
        operands = self, self.f.value(1, I32), mask, self.f.value(0, type)
        return self.f.external(f"llvm.masked.load.{type.suffix}.p0", type, *operands)

    def store_where(self, mask: Value, value: Value) -> None:
        operands = value, self, self.f.value(1, I32), mask
        self.f.external(f"llvm.masked.store.{value.type.suffix}.p0", None, *operands)

    def gather(self, element: Type, indices: Value) -> Value:
        """The elements of the array here, one for each lane of `indices`."""
        f, type, lanes = self.f, element[indices.type.lanes], indices.type.lanes
        places = f.emit(PTR[lanes], f"getelementptr {element}, {self}, {indices}")
        operands = places, f.value(element.size, I32), f.value(1, MASK[lanes]), f.value(0, type)
        return f.external(f"llvm.masked.gather.{type.suffix}.v{lanes}p0", type, *operands)

    def stream(self, value: Value) -> None:
        """A non-temporal store, at an address aligned to the lesser of its size and 64 bytes."""
        self.f.do(f"store {value}, {self}, align {min(value.type.size, 64)}, !nontemporal !0")

    def prefetch(self, level: Literal[1, 2] = 1) -> None:
        """Ask for a line in the L1 or L2 cache. Any address is safe."""
        hints = (self.f.value(hint, I32) for hint in (0, 4 - level, 1))
        self.f.external("llvm.prefetch.p0", None, self, *hints)

    def call(self, *arguments: ValueLike, returns: Type = I64) -> Value:
        """Call through this function pointer. Python integers are passed as I64."""
        listed = ", ".join(str(self.f.value(argument, I64)) for argument in arguments)
        return self.f.emit(returns, f"call {returns} {self.name}({listed})")

    def atomic_load(self, type: Type = I64) -> Value:
        return self.f.emit(type, f"load atomic {type}, {self} seq_cst, align {type.size}")

    def atomic(self, operation: Literal["xchg", "add", "or", "umax"], operand: ValueLike) -> Value:
        """Update the integer here, and return its old value."""
        value = self.f.value(operand, I64)
        return self.f.emit(value.type, f"atomicrmw {operation} {self}, {value} seq_cst")

    def exchange_if(self, expected: int, new: int) -> Value:
        """Atomically replace the I64 here if it is `expected`, and say whether it was."""
        pair = self.f.emit(I64, f"cmpxchg {self}, i64 {expected}, i64 {new} seq_cst seq_cst")
        return self.f.emit(MASK, f"extractvalue {{i64, i1}} {pair.name}, 1")


class Variable:
    """A value that changes across branches and iterations. LLVM keeps it in registers."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        self._slot = initial.f.stack(initial.type)
        self._slot.store(initial)

    @property
    def value(self) -> Value:
        return self._slot.load(self._type)

    @value.setter
    def value(self, new: Value) -> None:
        assert new.type == self._type, (new.type, self._type)
        self._slot.store(new)


class Function:
    """The body of one function that returns an I64, by default 0."""

    def __init__(self, mask_bits: int = 0) -> None:
        self.mask_bits = mask_bits  # the narrowest lanes that have a masked load, or 0 for none
        self._parameters: list[Value] = []
        self._stack: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}
        self._tables: dict[str, str] = {}
        self._numbers = count()

    def parameters(self, *types: Type) -> list[Value]:
        self._parameters = [Value(self, type, self._name()) for type in types]
        return self._parameters

    def _name(self) -> str:
        return f"%v{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, type: Type, instruction: str) -> Value:
        value = Value(self, type, self._name())
        self.do(f"{value.name} = {instruction}")
        return value

    def external(self, name: str, returns: Type | None, *arguments: Value) -> Value:
        """Call an LLVM intrinsic by its full name."""
        types = ", ".join(str(argument.type) for argument in arguments)
        self._declarations[name] = f"declare {returns or 'void'} @{name}({types})"
        call = f"call {returns or 'void'} @{name}({', '.join(map(str, arguments))})"
        if returns is not None:
            return self.emit(returns, call)
        self.do(call)
        return self.value(0, I64)

    def value(self, operand: ValueLike, type: Type) -> Value:
        """A Python number as a constant of `type`. A Value passes through."""
        if isinstance(operand, Value):
            return operand
        literal = _literal(operand, type)
        return Value(self, type, literal if type.lanes == 1 else f"splat ({type[1]} {literal})")

    def vector(self, element: Type, numbers: Iterable[float]) -> Value:
        items = [f"{element} {_literal(number, element)}" for number in numbers]
        return Value(self, element[len(items)], f"<{', '.join(items)}>")

    def table(self, element: Type, numbers: Iterable[float]) -> Value:
        """The address of constants."""
        vector = self.vector(element, numbers)
        name = self._tables.setdefault(str(vector), f"@table{len(self._tables)}")
        return Value(self, PTR, name)

    def variable(self, initial: float, type: Type = I64) -> Variable:
        return Variable(self.value(initial, type))

    def stack(self, type: Type) -> Value:
        """The address of uninitialized room for one `type`."""
        slot = Value(self, PTR, self._name())
        alignment = min(type.size & -type.size, 64) or 1
        self._stack.append(f"{slot.name} = alloca {type}, align {alignment}")
        return slot

    def _branch(self, condition: Value, rare: bool = False) -> str:
        taken, skipped = self._name(), self._name()
        self.do(f"br {condition}, label {taken}, label {skipped}{', !prof !1' if rare else ''}")
        self.do(f"{taken[1:]}:")
        return skipped

    def _jump(self, target: str, then: str) -> None:
        self.do(f"br label {target}")
        self.do(f"{then[1:]}:")

    @contextmanager
    def when(self, condition: Value, *, rare: bool = False) -> Iterator[None]:
        after = self._branch(condition, rare)
        yield
        self._jump(after, after)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop."""
        head = self._name()
        self._jump(head, head)
        after = self._branch(condition())
        yield
        self._jump(head, after)

    @contextmanager
    def loop(self, start: ValueLike, stop: ValueLike, step: ValueLike = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, with a positive step."""
        index = Variable(self.value(start, I64))
        with self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    def exit(self, result: ValueLike = 0) -> None:
        self.do(f"ret {self.value(result, I64)}")
        self.do(f"{self._name()[1:]}:")

    def text(self, name: str, attributes: str) -> str:
        lines = [
            *self._declarations.values(),
            *(
                f"{label} = private constant {text}, align 64"
                for text, label in self._tables.items()
            ),
            f"define i64 @{name}({', '.join(map(str, self._parameters))}) {attributes} {{",
            *self._stack,
            *self._body,
            "ret i64 0\n}",
            "!0 = !{i32 1}",
            '!1 = !{!"branch_weights", i32 1, i32 1000}',
        ]
        return "\n".join(lines)


def _literal(number: float, type: Type) -> str:
    if type.kind != "float":
        assert isinstance(number, int), (number, type)
        half = 1 << (type.bits - 1)
        return str((number + half) % (2 * half) - half)
    if type.bits == 32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return f"0x{struct.pack('>d', number).hex()}"


def unify(*operands: ValueLike) -> list[Value]:
    """Bring operands to one type, by giving Python numbers a type and broadcasting scalars."""
    widest = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.type.lanes)
    values = [widest.f.value(operand, widest.type) for operand in operands]
    assert all(x.type[1] is widest.type[1] for x in values), [x.type for x in values]
    return [x.splat(widest.type.lanes) if x.type.lanes < widest.type.lanes else x for x in values]


def intrinsic(name: str, *operands: ValueLike) -> Value:
    """A lane-wise LLVM intrinsic whose operands and result have one type."""
    first, *rest = unify(*operands)
    return first.f.external(f"llvm.{name}.{first.type.suffix}", first.type, first, *rest)


def fma(a: ValueLike, b: ValueLike, c: ValueLike) -> Value:
    return intrinsic("fma", a, b, c)


def shuffle(a: Value, b: Value, indices: Iterable[int]) -> Value:
    """Pick lanes from `a` followed by `b`."""
    picks = a.f.vector(I32, indices)
    if picks.type.lanes == 1:
        return a.f.emit(a.type[1], f"extractelement {a}, {picks.name[1:-1]}")
    return a.f.emit(a.type[picks.type.lanes], f"shufflevector {a}, {b}, {picks}")


def concat(parts: Sequence[Value]) -> Value:
    """Join a power-of-two number of equal vectors."""
    if len(parts) == 1:
        return parts[0]
    low, high = concat(parts[: len(parts) // 2]), concat(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.type.lanes))


def interleave(a: Value, b: Value) -> Value:
    """a0, b0, a1, b1, ..."""
    lanes = a.type.lanes
    return shuffle(a, b, (i // 2 + i % 2 * lanes for i in range(2 * lanes)))


def reduce(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a vector's halves until one lane is left, which fixes the order of operations."""
    while vector.type.lanes > 1:
        vector = combine(*vector.split(vector.type.lanes // 2))
    return vector


def reduce_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """A vector whose lane i combines all the lanes of `vectors[i]`. There are as many as lanes."""
    lanes = vectors[0].type.lanes
    even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(shuffle(a, b, even), shuffle(a, b, odd)) for a, b in pairs]
    return vectors[0]
