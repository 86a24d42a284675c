"""Optimizer steps on bf16 parameters, beside torch's."""

from functools import partial

import numpy as np
import torch

import fewbits as fb
import fewbits.torch as fbt
from benchmarks import limits
from benchmarks.cases import Case, normal

_OPTIONS = {"SGD": {"lr": 1e-3, "momentum": 0.9}, "AdamW": {"lr": 1e-3}}


def optimizer(library, name, sizes, dtype="bf16", **options):
    params = []
    for size in sizes:
        param, grad = (
            fb.to_torch(fb.cast(fb.cast(normal(*np.ravel(size).tolist(), seed=i), "bf16"), dtype))
            for i in (0, 1)
        )
        params.append(torch.nn.Parameter(param))
        params[-1].grad = grad
    return getattr(library.optim, name)(params, **_OPTIONS[name], **options)


def error(name, steps=100, **options):
    """The relative error in how far the parameters move on average, against a float64 run."""
    distances = []
    for each in (
        optimizer(fbt, name, [(256, 256)], **options),
        optimizer(torch, name, [(256, 256)], "float64"),
    ):
        (param,) = each.param_groups[0]["params"]
        start = param.detach().double().clone()
        for _ in range(steps):
            each.step()
        distances.append(((start - param.detach()) * param.grad.sign()).mean().item())
    return abs(distances[0] / distances[1] - 1)


def step(name, sizes, target):
    peers = {
        f"torch, {way}": optimizer(torch, name, sizes, **{way: True}).step
        for way in ("fused", "foreach")
    }
    case = Case(optimizer(fbt, name, sizes).step, error(name), [(target, peers)])
    if len(sizes) == 1:
        case.amount, case.limits = (
            sizes[0] * {"SGD": 10, "AdamW": 14}[name],
            limits.bandwidth(copy=True),
        )
    return case


_SMALL = [256, 1024, 4096, 16384] * 75
CASES = {
    "step of SGD with momentum, 64M bf16": partial(step, "SGD", [64 << 20], 0.9),
    "step of AdamW, 64M bf16": partial(step, "AdamW", [64 << 20], 1),
    **{
        f"step of {name}, 300 tensors of 256 to 16384": partial(step, name, _SMALL, 1)
        for name in _OPTIONS
    },
}
