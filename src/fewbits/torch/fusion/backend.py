"""`torch.compile(model, backend="fewbits")`, which torch finds by the package's entry point."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fewbits.torch.fusion.steps import Steps


def compile_graph(graph: torch.fx.GraphModule, _examples: Any) -> Callable[..., Any]:
    """A graph is recorded as any module is. Its integer arguments are the sizes that vary."""
    steps = Steps(integers_vary=True)
    _ = graph.code  # or else it would write its `forward` while it is being recorded
    return lambda *args: steps.run(graph, graph.forward, args, {})
