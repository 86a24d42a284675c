"""The ways in which quantized weights are stored.

A convention is a module with a `NAME`, `applies(source)`, and `weights(source)`, which takes the
tensors that it understands out of the source. The first that applies is used, after `own`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from fewbits.checkpoints.conventions import (
    awq,
    bitsandbytes,
    comfy,
    compressed_tensors,
    finegrained,
    gpt_oss,
    gptq,
    modelopt,
    torchao,
)
from fewbits.checkpoints.source import Source, Weight


class Convention(Protocol):
    NAME: str

    def applies(self, source: Source) -> bool: ...

    def weights(self, source: Source) -> Iterator[Weight]: ...


CONVENTIONS: list[Convention] = [
    comfy,
    compressed_tensors,
    modelopt,
    finegrained,
    torchao,
    gptq,
    awq,
    bitsandbytes,
    gpt_oss,
]
