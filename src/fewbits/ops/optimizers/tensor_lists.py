"""Describing hundreds of torch tensors at once, when they are like some that were seen before.

Describing a tensor takes longer than stepping a small one. Asking a whole list for one property at
a time, and comparing the answers with the last ones, runs no Python for each tensor.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from fewbits.arrays.buffers import ALIGNMENT, Array, Buffer, Spec
from fewbits.arrays.libraries import imported

_buffer = partial(tuple.__new__, Buffer)
_DTYPE, _SHAPE, _DEVICE = map(operator.attrgetter, ("dtype", "shape", "device"))


class _Seen(NamedTuple):
    layouts: list[list[Any]]
    devices: list[Any]
    specs: list[Spec]
    itemsizes: list[int]
    sizes: list[int]
    on_gpu: bool
    addresses: list[int]
    buffers: list[Buffer]  # with no owners, which only a GPU needs, and which must be free to go


@lru_cache(maxsize=256)
def _slot(*likeness: object) -> list[_Seen]:
    return []


def _layouts(torch: Any, tensors: Sequence[Array]) -> list[list[Any]]:
    """All that can differ between two ordinary tensors at one address."""
    properties = _DTYPE, _SHAPE, torch.Tensor.stride, torch.Tensor.is_neg
    return [list(map(ask, tensors)) for ask in properties]


def _again(torch: Any, slot: list[_Seen], tensors: Sequence[Array]) -> list[Buffer] | None:
    """Buffers for `tensors` from the specs last seen, or None if those may no longer be true."""
    seen, kind = slot[0], torch.Tensor
    addresses = list(map(kind.data_ptr, tensors))
    if _layouts(torch, tensors) != seen.layouts:
        return None
    if addresses == seen.addresses:
        return seen.buffers
    if list(map(_DEVICE, tensors)) != seen.devices:
        return None
    stored = map(torch.UntypedStorage.nbytes, map(kind.untyped_storage, tensors))
    skipped = map(operator.mul, map(kind.storage_offset, tensors), seen.itemsizes)
    if any(map(operator.lt, map(operator.sub, stored, skipped), seen.sizes)):
        return None
    if 0 in addresses and any(n and not at for n, at in zip(seen.sizes, addresses, strict=True)):
        return None
    if seen.on_gpu and any(address % ALIGNMENT for address in addresses):
        return None
    owners = tensors if seen.on_gpu else [None] * len(tensors)
    found = list(map(_buffer, zip(seen.specs, addresses, owners, strict=True)))
    if not seen.on_gpu:
        slot[0] = seen._replace(addresses=addresses, buffers=found)
    return found


def _may_be_dual(torch: Any, x: Array) -> bool:
    """Whether forward-mode differentiation is on. Outside it, unpacking gives the tensor itself."""
    return torch.autograd.forward_ad.unpack_dual(x).primal is not x


def buffers(role: str, describe: Callable[[Array], Buffer], given: Sequence[Array]) -> list[Buffer]:
    """`describe` of each array. The caller keeps them alive, and does not change the list."""
    torch = imported("torch")
    if (
        len(given) < 4
        or not (torch and {*map(type, given)} <= {torch.Tensor, torch.nn.Parameter})
        or torch.is_grad_enabled()
        or _may_be_dual(torch, given[0])
    ):
        return list(map(describe, given))
    slot = _slot(len(given), role, describe(given[0]).spec, describe(given[-1]).spec)
    with suppress(RuntimeError):  # from a sparse or nested tensor, which `describe` refuses by name
        if slot and (found := _again(torch, slot, given)):
            return found
    found = list(map(describe, given))
    specs = [buffer.spec for buffer in found]
    if all(b.owner is x and b.spec.aligned for b, x in zip(found, given, strict=True)):
        known = _layouts(torch, given), list(map(_DEVICE, given)), specs
        itemsizes, sizes = [x.dtype.itemsize for x in specs], [x.span[1] for x in specs]
        slot[:] = [_Seen(*known, itemsizes, sizes, any(x.on_gpu for x in specs), [], [])]
    return found
