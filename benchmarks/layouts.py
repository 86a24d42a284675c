"""Changes of layout, beside a permute and a copy."""

from functools import partial

import numpy as np
import torch

import fewbits as fb
from benchmarks import limits
from benchmarks.cases import Case, normal

# The logical shape, that shape with its blocked axes split, and the stored order of those axes.
_LAYOUTS = {
    "FRACTAL_NZ": ((4096, 4096), (256, 16, 256, 16), (2, 0, 1, 3)),
    "NC1HWC0": ((32, 128, 64, 64), (32, 8, 16, 64, 64), (0, 1, 3, 4, 2)),
}


def change(name, direction, target=2):
    shape, split, order = _LAYOUTS[name]
    x = fb.cast(normal(*shape), "fp16")
    b = fb.to_layout(x, name)
    if direction == "to":
        ours, permuted = lambda: fb.to_layout(x, name).storage, x.reshape(split).transpose(order)
    else:
        permuted = b.storage.transpose(np.argsort(order))
        ours = partial(fb.from_layout, b if direction == "from" else b.reshape(-1))
    peers = {"NumPy": permuted.copy, "torch": torch.from_numpy(permuted).contiguous}
    wrong = np.count_nonzero(ours().ravel() != permuted.ravel())
    return Case(ours, wrong, [(target, peers)], 2 * x.nbytes, limits.bandwidth(copy=True))


CASES = {
    **{
        f"layout, {way} {name}, 16M fp16": partial(change, name, way)
        for name in _LAYOUTS
        for way in ("to", "from")
    },
    "layout, from a view of FRACTAL_NZ": partial(change, "FRACTAL_NZ", "view", None),
}
