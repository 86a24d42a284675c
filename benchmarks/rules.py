"""The error of each MX scale rule, from which the defaults are chosen."""

import numpy as np

import fewbits as fb
from fewbits.checkpoints.accuracy import relative, squares
from fewbits.formats.schemes import SCALE_RULES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def table():
    model = fb.load(MODEL)
    data = {
        "Gaussian": [np.random.default_rng(0).standard_normal((4096, 4096), np.float32)],
        MODEL.partition("/")[2]: [model[name] for name in model if name.endswith("proj.weight")],
    }
    lines = [
        f"| Error by scale rule | Data | {' | '.join(SCALE_RULES)} |",
        "|---|---|" + "--:|" * 4,
    ]
    for scheme in ("mxfp8", "mxfp6", "mxfp4"):
        for name, matrices in data.items():
            errors = [
                relative(sum(squares(fb.quantize(x, scheme, scale_rule=rule), x) for x in matrices))
                for rule in SCALE_RULES
            ]
            lines.append(f"| {scheme} | {name} | {' | '.join(f'{e:.3%}' for e in errors)} |")
    return "\n".join(lines)
