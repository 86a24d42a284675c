"""The error of each MX scale rule, from which the defaults are chosen."""

import numpy as np

import fewbits as fb
from fewbits.checkpoints.accuracy import relative, squares
from fewbits.formats.schemes import SCALE_RULES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _error(matrices, scheme, rule):
    sums = sum(squares(fb.quantize(x, scheme, scale_rule=rule), x) for x in matrices)
    return float(relative(sums))


def measure():
    """The relative RMS error of quantizing Gaussian data, and a real model's weights."""
    model = fb.load(MODEL)
    data = {
        "Gaussian": [np.random.default_rng(0).standard_normal((4096, 4096), np.float32)],
        MODEL.partition("/")[2]: [model[name] for name in model if name.endswith("proj.weight")],
    }
    for scheme in ("mxfp8", "mxfp6", "mxfp4"):
        for name, matrices in data.items():
            errors = {rule: _error(matrices, scheme, rule) for rule in SCALE_RULES}
            yield {"name": f"{scheme}, {name}", "scheme": scheme, "data": name, "errors": errors}
