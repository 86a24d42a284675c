"""Storage orders as data."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# K is padded to this many values, so that a kernel's inner loop needs no remainder.
K_STEP = 4


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


class Panels(NamedTuple):
    """An (N, K) matrix stored as [N / width][K / group][width][group], padded with zero codes.

    A panel is read front to back: each step holds `group` consecutive K for `width` outputs.
    """

    width: int
    group: int

    def storage_shape(self, n: int, k: int) -> tuple[int, int, int, int]:
        return -(-n // self.width), round_up(k, K_STEP) // self.group, self.width, self.group

    def pack(self, matrix: NDArray[Any]) -> NDArray[Any]:
        panels, steps, width, group = self.storage_shape(*matrix.shape)
        padded = np.zeros((panels * width, steps * group), matrix.dtype)
        padded[: matrix.shape[0], : matrix.shape[1]] = matrix
        return padded.reshape(panels, width, steps, group).swapaxes(1, 2)

    def unpack(self, storage: NDArray[Any], n: int, k: int) -> NDArray[Any]:
        panels, steps, width, group = storage.shape
        return storage.swapaxes(1, 2).reshape(panels * width, steps * group)[:n, :k]
