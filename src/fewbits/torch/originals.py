"""Dense weights that wait in files to be calibrated, and take memory only while they are in use."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def _address(memory: mmap.mmap) -> int:
    return int(np.frombuffer(memory, np.uint8).ctypes.data)


class Originals:
    """Most are views of the checkpoint. Those that loading has joined or cast get a temporary file.

    Args:
        room: the most bytes that the file may have to hold.
    """

    def __init__(self, checkpoint: Iterable[mmap.mmap], room: int) -> None:
        self._ranges = [range(_address(x), _address(x) + len(x)) for x in checkpoint]
        self._file, self._room, self._used = tempfile.TemporaryFile(), room, 0  # noqa: SIM115
        self._memory: mmap.mmap | None = None

    def keep(self, x: Tensor) -> Tensor:
        if any(x.data_ptr() in span for span in self._ranges):
            return x
        if self._memory is None:
            self._file.truncate(self._room)
            self._memory = mmap.mmap(self._file.fileno(), self._room)
        start, self._used = self._used, self._used + x.nbytes + -x.nbytes % 64
        self._file.seek(start)  # a full disk is then an error, and not a signal
        self._file.write(x.contiguous().view(torch.uint8).numpy().data)
        self._file.flush()
        return torch.frombuffer(self._memory, dtype=x.dtype, count=x.numel(), offset=start).view(
            x.shape
        )

    def release(self) -> None:
        if self._memory and hasattr(mmap, "MADV_DONTNEED"):
            self._memory.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        """The mapping lasts as long as its tensors."""
        self._file.close()
