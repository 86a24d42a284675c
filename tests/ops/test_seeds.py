"""Random draws with no seed: for torch tensors they come from torch's generator."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fewbits as fb
from fewbits.torch.functional import scaled_dot_product_attention

X = torch.linspace(0.5, 2, 2048).reshape(64, 32)


def stepped(function, *state, dtype=torch.bfloat16, **options):
    param = X.to(dtype, copy=True)
    function(param, param.clone(), *(torch.zeros_like(param) for _ in state), lr=0.003, **options)
    return param


DIFFERENTIABLE = {
    "attention": lambda x: fb.attention(x, x, x, dropout=0.5),
    "scaled_dot_product_attention": lambda x: scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "cast": lambda x: fb.cast(x, "bf16", rounding="stochastic"),
    "round_to": lambda x: fb.round_to(x, "e2m1", rounding="stochastic"),
}
DRAWS = DIFFERENTIABLE | {
    "cast into a tensor": lambda x: fb.cast(
        x.numpy(), "bf16", rounding="stochastic", out=x.bfloat16()
    ),
    "quantize": lambda x: fb.quantize(x, "mxfp4", rounding="stochastic").data,
    "sgd_step": lambda _: stepped(fb.sgd_step),
    "adamw_step": lambda _: stepped(fb.adamw_step, "exp_avg", "exp_avg_sq", step=1),
}


@pytest.fixture(autouse=True)
def _own_generator():
    with torch.random.fork_rng(devices=[]):
        yield


@pytest.mark.parametrize("name", DRAWS)
def test_manual_seed_and_fork_rng_repeat_a_draw(name):
    draw = DRAWS[name]
    torch.manual_seed(1)
    first = draw(X)
    with torch.random.fork_rng(devices=[]):
        second = draw(X)
    assert not torch.equal(first, second)
    assert torch.equal(draw(X), second)
    torch.manual_seed(1)
    assert torch.equal(draw(X), first)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_checkpointing_changes_no_gradient(name, reentrant):
    def block(x):
        return DIFFERENTIABLE[name](x).float().square()

    def gradient(run):
        torch.manual_seed(0)
        run(x := X.clone().requires_grad_()).sum().backward()
        return x.grad

    recomputed = gradient(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    assert torch.equal(recomputed, gradient(block))


def test_the_default_device_does_not_matter():
    torch.manual_seed(0)
    wanted = DRAWS["attention"](X)
    torch.manual_seed(0)
    with torch.device("meta"):
        assert torch.equal(DRAWS["attention"](X), wanted)


def test_a_call_that_needs_no_fresh_bits_leaves_the_generator_alone():
    before = torch.get_rng_state()
    for draw in DRAWS.values():
        fb.explain(draw, X)
    fb.attention(X, X, X)
    fb.attention(X, X, X, dropout=0.5, seed=1)
    fb.cast(X, "bf16")
    fb.cast(np.ones(4), "bf16", rounding="stochastic")
    stepped(fb.sgd_step, update="nearest")
    stepped(fb.sgd_step, dtype=torch.float32)
    assert torch.equal(torch.get_rng_state(), before)
