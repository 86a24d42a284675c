"""What `quantize_` did."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from fewbits.formats.schemes import Scheme, in_words

# A head's errors go straight into the logits, so it gets the 8-bit format with the most mantissa.
# Powers of two round a column that is nearly constant alike in every row, and softmax ignores that.
TIED = Scheme("e3m4", (1, None), "e8m0")


@dataclass(frozen=True)
class LayerReport:
    """The report on one weight. `error` is relative RMS, and `kernel` multiplies one input row."""

    name: str
    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    error: float | None = None
    kernel: str | None = None
    skipped: str | None = None  # why
    tied: tuple[str, ...] = ()  # its other names
    scheme: str | None = None


@dataclass(frozen=True)
class Report:
    """What `quantize_` did. `str()` gives a table, in which numbered layers share a line.

    The sizes are of all of the model's parameters.
    """

    scheme: str
    bytes_before: int
    bytes_after: int
    layers: tuple[LayerReport, ...]

    @property
    def skipped(self) -> dict[str, str]:
        return {layer.name: layer.skipped for layer in self.layers if layer.skipped}

    def __str__(self) -> str:
        groups: dict[tuple[str, ...], list[LayerReport]] = {}
        for layer in self.layers:
            name = " = ".join(re.sub(r"\.\d+\.", ".*.", x) for x in (layer.name, *layer.tied))
            outcome = f"skipped: {layer.skipped}" if layer.skipped else str(layer.kernel)
            scheme = in_words(Scheme.named(layer.scheme)) if layer.scheme else ""
            groups.setdefault((name, "x".join(map(str, layer.shape)), scheme, outcome), []).append(
                layer
            )
        rows = [
            ["weight", "count", "shape", "scheme", "MB before", "MB after", "worst error", "kernel"]
        ]
        counts = Counter(name for name, *_ in groups)
        for (name, shape, scheme, outcome), alike in groups.items():
            sizes = sum(x.bytes_before for x in alike), sum(x.bytes_after for x in alike)
            errors = [x.error for x in alike if x.error is not None]
            worst = f"{max(errors, key=lambda e: (e != e, e)):.2%}" if errors else ""
            if len(alike) == 1 and not alike[0].tied:
                name = alike[0].name
            elif counts[name] > 1 and alike[0].scheme not in (None, self.scheme):
                numbers = (found[1] for x in alike if (found := re.search(r"\.(\d+)\.", x.name)))
                name = name.replace("*", f"{{{','.join(numbers)}}}", 1)
            megabytes = (f"{n / 1e6:.2f}" for n in sizes)
            rows.append([name, str(len(alike)), shape, scheme, *megabytes, worst, outcome])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), outcome])
            for name, *numbers, outcome in rows
        ]
        converted = len(self.layers) - len(self.skipped)
        total = f"{self.bytes_before / 1e6:.1f} MB became {self.bytes_after / 1e6:.1f} MB"
        used = dict.fromkeys([self.scheme, *(x.scheme for x in self.layers if x.scheme)])
        lines.append(
            f"{converted} of {len(self.layers)} weights are now {' or '.join(used)}: {total}."
        )
        return "\n".join(lines)

    __repr__ = __str__
