"""Forward and backward passes, a step with 8-bit state, and a step of LoRA."""

import subprocess
import sys
from functools import partial

import torch
from torch.nn import functional

import fewbits as fb
import fewbits.torch as fbt
from benchmarks import elementwise, models, optimizers
from benchmarks.cases import Case
from benchmarks.timing import median_and_spread


def _both_passes(function, inputs, upstream):
    return torch.autograd.grad(function(*inputs), inputs, upstream)


def differentiated(ours, eager, others):
    """The error is that of the first gradient's first rows, against float64."""
    x, y, upstream = (fb.to_torch(elementwise.values(seed=seed)) for seed in range(3))
    inputs = [each.detach().requires_grad_() for each in (x, *others(y))]
    own, plain, compiled = (
        partial(_both_passes, f, inputs, upstream) for f in (ours, eager, torch.compile(eager))
    )
    compiled()
    few = [
        (each[:64] if each.ndim == 2 else each).detach().double().requires_grad_()
        for each in inputs
    ]
    exact = _both_passes(eager, few, upstream[:64].double())[0]
    error = float((own()[0][:64] - exact).norm() / exact.norm())
    return Case(own, error, [(2, {"torch": plain}), (1.2, {"torch.compile": compiled})])


def byte_state():
    ours, wider = (
        optimizers.optimizer(fbt, "AdamW", [elementwise.SHAPE], state_dtype=x)
        for x in ("int8", None)
    )
    error = optimizers.error("AdamW", state_dtype="int8")
    return Case(ours.step, error, [(1, {"fewbits, with bf16 state": wider.step})])


_PASSES = {
    "rms_norm": (
        fb.rms_norm,
        lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6),
        lambda y: [y[0]],
    ),
    "softmax": (fb.softmax, lambda x: x.softmax(-1), lambda y: []),
    "silu(x) * y": (
        fb.fuse(lambda x, y: fb.silu(x) * y),
        lambda x, y: functional.silu(x) * y,
        lambda y: [y],
    ),
}
CASES = {
    **{
        f"forward and backward of {name}, bf16": partial(differentiated, *x)
        for name, x in _PASSES.items()
    },
    "step of AdamW with 8-bit state, 64M bf16": byte_state,
}

_LORA = """
import sys, time, peft, torch, transformers
from transformers import LlamaForCausalLM
import fewbits.torch as fbt
from fewbits.cli.machine import memory
name, scheme, dtype, loss, recomputes, rounds = sys.argv[1:]
before, options = memory("VmRSS"), {"dtype": getattr(torch, dtype)}
if scheme:
    model = fbt.from_pretrained(name, scheme, **options)
else:
    model = LlamaForCausalLM.from_pretrained(name, **options)
if recomputes:
    model.gradient_checkpointing_enable()
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
ids = torch.randint(1000, (4, 256))
for _ in range(int(rounds) + 1):
    start = time.perf_counter()
    if loss:
        hidden = model.get_decoder()(ids, use_cache=False).last_hidden_state
        fbt.linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, ids[:, 1:]).backward()
    else:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step(), optimizer.zero_grad()
    print(time.perf_counter() - start)
print(memory("VmHWM") - before)
"""


def measure_lora(rounds):
    """Each in a process of its own, one after another, so that its peak memory is known."""
    ways = {
        "transformers in bf16": ("", "bfloat16", "", ""),
        "transformers in float32": ("", "float32", "", ""),
        "fewbits in nf4": ("nf4", "bfloat16", "", ""),
        "the same, with `linear_cross_entropy`": ("nf4", "bfloat16", "fused", ""),
        "with gradient checkpointing: transformers in bf16": ("", "bfloat16", "", "yes"),
        "with it: fewbits in nf4, and `linear_cross_entropy`": ("nf4", "bfloat16", "fused", "yes"),
    }
    for name, way in ways.items():
        command = [sys.executable, "-c", _LORA, models.SMOL, *way, str(rounds)]
        _, *times, peak = map(float, subprocess.check_output(command).split())
        seconds, spread = median_and_spread(times)
        yield {"name": name, "seconds": seconds, "spread": spread, "peak_bytes": int(peak)}
