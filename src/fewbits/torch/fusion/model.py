"""`fuse_`, and the report that it returns."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import nn

from fewbits.arrays.libraries import imported
from fewbits.formats import schemes
from fewbits.formats.schemes import SCHEMES, Scheme
from fewbits.torch.fusion.classes import STEPS, fused_class, is_fused
from fewbits.torch.fusion.replay import Record
from fewbits.torch.fusion.steps import Steps

_ADVICE = "Use 'q8_0', 'fp8' or 'q4_0', or 'none' for the model's own dtype."


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{n} {name}" for name, n in counts.most_common())


class FusionReport:
    """What has been fused so far, and why the rest was not. It follows the model as that runs.

    Attributes:
        replays: how many calls have been replayed from the records that the model has now.
        in_torch: how often each function that has no kernel of ours appears in those records.
        declined: how many calls ran unfused, by the reason.
    """

    def __init__(self, parts: dict[str, Steps]) -> None:
        self._parts = parts

    def _records(self) -> list[tuple[str, Record]]:
        each = ((name, list(steps.records.values())) for name, steps in self._parts.items())
        return [(name, record) for name, kinds in each for paths in kinds for record in paths]

    @property
    def replays(self) -> int:
        return sum(record.replays for _, record in self._records())

    @property
    def in_torch(self) -> dict[str, int]:
        return dict(sum((record.in_torch for _, record in self._records()), Counter[str]()))

    @property
    def declined(self) -> dict[str, int]:
        return dict(sum((steps.declined for steps in self._parts.values()), Counter[str]()))

    def __str__(self) -> str:
        lines = []
        for name, record in self._records():
            chains = "1 chain" if record.chains == 1 else f"{record.chains} chains"
            lines.append(f"{name}({record.title}): replays: {record.replays}")
            lines.append(f"  fused, in {chains}: {_counted(record.kernels) or 'nothing'}")
            if record.in_torch:
                lines.append(f"  in torch, having no kernel here: {_counted(record.in_torch)}")
        for name, steps in self._parts.items():
            lines += [
                f"{name}: unfused calls: {n}, since {why}" for why, n in steps.declined.items()
            ]
        return (
            "\n".join(lines) or "Nothing has run yet. Each kind of step is fused at its first call."
        )

    __repr__ = __str__


def checked_kv_cache(operation: str, kv_cache: Any) -> Scheme | None:
    if kv_cache is None or str(kv_cache).lower() == "none":
        return None
    if isinstance(kv_cache, str) and kv_cache.lower() not in SCHEMES and "(" not in kv_cache:
        raise ValueError(f"{operation}: unknown scheme {kv_cache!r} for kv_cache. {_ADVICE}")
    scheme = schemes.resolve_scheme(operation, kv_cache)
    if (
        not scheme.block
        or scheme.block[0] != 1
        or scheme.super_block
        or schemes.has_global_scale(scheme)
    ):
        raise ValueError(
            f"{operation}: kv_cache is {schemes.in_words(scheme)}, but each head's row of a token "
            f"must be scaled by itself, with no super-block. {_ADVICE}"
        )
    return scheme


def make_fused(module: Any, kv_cache: Scheme | None) -> Steps:
    if not is_fused(module):
        module.__class__ = fused_class(module.__class__)
    if STEPS not in vars(module) or vars(module)[STEPS].kv_cache != kv_cache:
        vars(module)[STEPS] = Steps(kv_cache)
    steps: Steps = vars(module)[STEPS]
    return steps


def fuse_(model: nn.Module, *, kv_cache: str | Scheme | None = None) -> FusionReport:
    """Make a model run each step on the CPU as one chain of kernels, in place.

    The first call of each kind is recorded, and then serves every length and batch size. A call
    that cannot be replayed, such as one that needs gradients, runs as it did before. Results may be
    rounded less often than the unfused model's, and never more. Calling this again on a fused
    model gives its report.

    Args:
        model: any module, packed or dense. The transformers models within it are fused too, since
            `generate` calls some of them directly.
        kv_cache: a scheme to keep keys and values in, such as "q8_0" or "fp8", or "none". A
            model that is already fused keeps its own by default.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU())
    >>> report = fuse_(model)
    >>> with torch.no_grad():
    ...     y = model(torch.ones(5, 64))
    >>> print(report)
    Sequential(nxn): replays: 1
      fused, in 1 chain: 1 linear
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse_: got {type(model).__name__}, but needs a torch module.")
    scheme = checked_kv_cache("fuse_", kv_cache)
    if kv_cache is None and STEPS in vars(model):
        scheme = vars(model)[STEPS].kv_cache
    whole = getattr(imported("transformers.modeling_utils"), "PreTrainedModel", ())
    parts = {name: x for name, x in model.named_modules() if not name or isinstance(x, whole)}
    named = {name or type(model).__name__: make_fused(x, scheme) for name, x in parts.items()}
    return FusionReport(named)
