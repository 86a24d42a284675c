"""Whether some dicts still hold the very objects that they did.

A model has thousands of attributes, which are checked for every token, when its weights have just
swept the caches. Python would touch each value to count a reference to it, which takes a fifth of
a small model's step. This routine compares only addresses, through CPython's stable C interface.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from fewbits.backends.cpu.jit.compiler import Target, host, routine
from fewbits.backends.cpu.jit.ir import Function, Variable
from fewbits.backends.shared.types import I32, I64, PTR

_AHEAD = 8  # dicts, to prefetch
# It is called with the GIL held, so no dict can change meanwhile.
_Differs = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)
_NEXT_ITEM = ctypes.cast(ctypes.pythonapi.PyDict_Next, ctypes.c_void_p)


@routine
def differs(f: Function, target: Target) -> None:
    """`dicts` ends in nulls. `expected` has the keys and values of each, and then a null."""
    next_item, dicts, expected = f.parameters(PTR, PTR, PTR)
    each, item, position, found = Variable(dicts), Variable(expected), f.stack(I64), f.stack(I64[2])
    with f.repeat(lambda: each.value.load(I64).ne(0)):
        (each.value + 8 * _AHEAD).load(PTR).prefetch()
        position.store(f.value(0, I64))
        arguments = each.value.load(PTR), position, found, found + 8
        with f.repeat(lambda: next_item.call(*arguments, returns=I32).ne(0)):
            for offset in (0, 8):
                with f.when((found + offset).load(I64).ne((item.value + offset).load(I64))):
                    f.exit(1)
            item.value += 16
        with f.when(item.value.load(I64).ne(0)):
            f.exit(1)
        each.value += 8
        item.value += 8


class Snapshot:
    def __init__(self, dicts: list[dict[Any, Any]]) -> None:
        # Holding the objects keeps others from getting their addresses.
        self._dicts, self._items = dicts, [list(dict.items(x)) for x in dicts]
        each = ([*(id(x) for pair in items for x in pair), 0] for items in self._items)
        expected = [address for addresses in each for address in addresses]
        listed = [*map(id, dicts), *[0] * _AHEAD]
        self._arrays = np.array(listed, np.uintp), np.array(expected, np.uintp)
        self._arguments = _NEXT_ITEM, *(x.ctypes.data for x in self._arrays)
        self._routine = differs(Target(host().triple))
        self._differs = _Differs(self._routine.address)

    def is_current(self) -> bool:
        return not self._differs(*self._arguments)
