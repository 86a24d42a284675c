"""`fewbits.torch.optim`, beside torch's own."""

import copy
import io
import pickle
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from harness import DATA, ROOT

import fewbits as fb
import fewbits.torch as fbt
from examples import train as example


def parameters(*dtypes):
    torch.manual_seed(0)
    shapes = [(2, 3, 4, 5), (50,), ()]
    params = [
        torch.randn(shape).to(dtype) for shape, dtype in zip(shapes, dtypes * 3, strict=False)
    ]
    params[0] = params[0].contiguous(memory_format=torch.channels_last)
    return list(map(torch.nn.Parameter, params))


def train(optimizer, steps, schedule=None):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            loss = sum(((p.double() - step % 3) ** 2).sum() for p in params[: 2 + step % 2])
            loss.backward()
            return loss

        assert optimizer.step(closure) > 0
        if schedule:
            schedule.step()
    return params


def same(first, second):
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "foreach": True}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.8, 0.7)}),
        ("AdamW", {"maximize": True, "eps": 0.1, "fused": True}),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_it_is_torch_s_optimizer(name, options, dtype, tolerance):
    results = []
    for library in (fbt, torch):
        first, *rest = parameters(dtype)
        groups = [{"params": [first], "lr": torch.tensor(0.03, dtype=dtype)}, {"params": rest[:1]}]
        optimizer = getattr(library.optim, name)(groups, 0.01, **options)
        optimizer.add_param_group({"params": rest[1:], "weight_decay": 0.5})
        assert isinstance(optimizer, getattr(torch.optim, name))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        results.append(train(optimizer, range(12), schedule))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("update", "size"), [("stochastic", 4), ("kahan", 6), ("nearest", 4)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_are_kept_in_little_state(update, size, dtype):
    param = torch.nn.Parameter(torch.ones(2, 5000, dtype=dtype))
    param.grad = torch.tensor([[1], [0]], dtype=dtype).expand(2, 5000)
    optimizer = fbt.optim.AdamW([param], lr=1e-4, weight_decay=0, update=update)
    for _ in range(200):
        optimizer.step()
    assert param[0].float().mean().item() == pytest.approx(
        1 if update == "nearest" else 0.98, abs=5e-4
    )
    assert (param[1] == 1).all()
    state = optimizer.state[param]
    assert sum(x.nbytes for x in state.values() if torch.is_tensor(x)) == size * param.numel()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        ("AdamW", {"update": "kahan"}),
        ("Adam", {"state_dtype": torch.float32}),
    ],
)
def test_state_resumes_bit_for_bit(name, options):
    make, mixed = getattr(fbt.optim, name), (torch.bfloat16, torch.float16, torch.float32)
    optimizer = make(parameters(*mixed), 0.01, seed=7, **options)
    params, file = train(optimizer, range(3)), io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    loaded, shared = make(copy.deepcopy(params)), make(copy.deepcopy(params))
    loaded.load_state_dict(torch.load(file))
    shared.load_state_dict(optimizer.state_dict())
    others = [loaded, shared, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    train(optimizer, range(3, 8))
    assert all(same(train(other, range(3, 8)), params) for other in others)
    assert not same(train(make(parameters(*mixed), 0.01, seed=8, **options), range(8)), params)


def test_state_of_version_1_opens():
    saved = torch.load(DATA / "optimizer1.pt")
    params = parameters(torch.bfloat16, torch.float16, torch.float32)
    optimizer = fbt.optim.AdamW(params)
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)
    assert optimizer.param_groups[0].items() >= {"update": "kahan", "seed": 7, "lr": 0.01}.items()
    train(optimizer, [3])
    assert optimizer.state[params[0]]["step"] == 4


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.9, "dampening": 0.5}), ("AdamW", {"eps": 0.01})]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 0.02)])
def test_torch_s_state_loads(name, options, dtype, tolerance):
    theirs = getattr(torch.optim, name)(parameters(dtype), 0.01, **options)
    ours = getattr(fbt.optim, name)(copy.deepcopy(train(theirs, range(4))))
    ours.load_state_dict(theirs.state_dict())
    results = [train(optimizer, range(4, 7)) for optimizer in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def test_state_that_does_not_fit_is_refused_whole():
    optimizer = fbt.optim.AdamW(parameters(torch.bfloat16))
    params = train(optimizer, range(2))
    later, reshaped = (copy.deepcopy(optimizer.state_dict()) for _ in range(2))
    later["param_groups"][0]["fewbits_version"], reshaped["state"][1]["exp_avg"] = 3, torch.ones(3)
    for saved, message in [
        (later, "Upgrade fewbits"),
        (reshaped, "exp_avg of parameter 1"),
        (torch.optim.SGD(params).state_dict(), "another kind"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
    assert optimizer.state[params[1]]["exp_avg"].shape == (50,)


def test_a_grad_scaler_unscales_in_the_step_and_skips_an_overflow():
    param = torch.nn.Parameter(torch.zeros(1000, dtype=torch.float16))
    optimizer, scaler = fbt.optim.SGD([param], 1000.0, momentum=0.5), torch.amp.GradScaler("cpu")
    for gain, steps in [(10.0, 0), (1e-8, 1), (10.0, 1)]:  # unscaled, 1e-8 would be zero
        optimizer.zero_grad()
        scaler.scale(param.float().sum() * gain).backward()
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.state.get(param, {}).get("step", 0) == steps
        assert param.float().mean().item() == pytest.approx(-1e-5 * steps, rel=0.01)
    assert scaler.get_scale() == 2**14


@pytest.mark.parametrize("fault", ["sparse", "rate", "twice"])
def test_a_fault_in_the_last_group_changes_nothing(fault):
    first, second, _ = parameters(torch.bfloat16)
    optimizer = fbt.optim.AdamW([{"params": [first]}, {"params": [second]}])
    first.grad, second.grad, before = torch.ones_like(first), torch.ones_like(second), first.clone()
    if fault == "sparse":
        second.grad = second.grad.to_sparse()
    elif fault == "rate":
        optimizer.param_groups[1]["lr"] = -1
    else:
        second.data = first.data.as_strided((50,), (1,))
    with pytest.raises(
        (TypeError, ValueError), match={"sparse": "sparse", "rate": "lr", "twice": "share"}[fault]
    ):
        optimizer.step()
    assert torch.equal(first, before)
    assert not optimizer.state


@pytest.mark.parametrize(
    "options",
    [
        {"update": "up"},
        {"lr": -1},
        {"seed": None},
        {"state_dtype": torch.half},
        {"capturable": True},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(
        (TypeError, ValueError), match=r"update|learning rate|seed|state_dtype|capturable"
    ):
        fbt.optim.Adam(parameters(torch.float32), **options)


def test_autograd_sees_a_step():
    (param, *_) = params = parameters(torch.float32)
    loss, param.grad = (param * param).sum(), torch.ones_like(param)
    fbt.optim.SGD(params).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
def test_two_processes_stay_in_step(tmp_path):
    command = [sys.executable, ROOT / "tests/support/replicas.py", tmp_path / "store"]
    ranks = [
        subprocess.Popen([*command, str(rank)], stderr=subprocess.PIPE, text=True)
        for rank in (0, 1)
    ]
    try:
        for process in ranks:
            errors = process.communicate(timeout=180)[1]
            assert process.returncode == 0, errors
    finally:
        for process in ranks:
            process.kill()


@pytest.mark.slow
def test_the_example_keeps_up_with_float32():
    ends = {
        name: example.losses(*way, steps=150, width=64)[-1] for name, way in example.WAYS.items()
    }
    wanted = ends.pop("float32")
    assert ends.pop("bf16, torch's AdamW") > 1.03 * wanted
    assert ends == pytest.approx(dict.fromkeys(ends, wanted), rel=0.02)


def test_a_long_list_is_checked_afresh_at_every_step():
    params = [torch.nn.Parameter(torch.zeros(4, 4)) for _ in range(6)]
    optimizer, ramp = fbt.optim.SGD(params, 1.0), torch.arange(16.0).reshape(4, 4)
    for param in params:
        param.grad = torch.zeros(4, 4)
    for grad in (ramp, ramp.T, torch._neg_view(ramp), torch._neg_view(ramp), ramp.clone()):
        params[2].grad, wanted = grad, params[2] - grad
        optimizer.step()
        assert torch.equal(params[2], wanted)
    grad.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="freed"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.view(torch.int32), "is int32"),
        (lambda x: x[:2], "has shape"),
        (lambda x: x.to_sparse(), "sparse"),
        (lambda x: x.to("meta"), "different devices"),
        (lambda x: torch.autograd.forward_ad.make_dual(x, x), "dual"),
    ],
)
def test_a_long_list_that_was_seen_before_is_still_refused(change, message):
    params, grads = ([torch.ones(4, 4) for _ in range(6)] for _ in range(2))
    with torch.no_grad():
        for _ in range(2):
            fb.sgd_step(params, grads, lr=0.25)
        with torch.autograd.forward_ad.dual_level() if message == "dual" else nullcontext():
            grads[2] = change(grads[2])
            with pytest.raises((TypeError, ValueError), match=message):
                fb.sgd_step(params, grads, lr=0.25)
    assert all((param == 0.5).all() for param in params)


def test_only_public_names_of_torch_are_used():
    root = Path(fb.__file__).parent
    files = [*root.glob("ops/**/*.py"), root / "arrays/buffers.py", root / "torch/optim.py"]
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]\w*|\b_dynamo|\._current_level")
    assert [file.name for file in files if private.search(file.read_text())] == []


@pytest.mark.parametrize(
    ("dtype", "asked"), [(torch.float32, None), (torch.bfloat16, torch.float32)]
)
def test_narrow_state_is_widened_where_that_is_called_for(dtype, asked):
    train(theirs := torch.optim.AdamW(parameters(torch.bfloat16)), range(2))
    ours = fbt.optim.AdamW(parameters(dtype), state_dtype=asked)
    ours.load_state_dict(theirs.state_dict())
    assert {state["exp_avg_sq"].dtype for state in ours.state.values()} == {torch.float32}


def test_a_momentum_that_starts_late_or_again_is_not_dampened():
    results = []
    for library in (fbt, torch):
        optimizer = library.optim.SGD(parameters(torch.float64), 0.1, dampening=0.5)
        first, *_ = train(optimizer, range(2))
        optimizer.param_groups[0]["momentum"] = 0.9
        train(optimizer, range(2, 5))
        optimizer.state[first]["momentum_buffer"] = None
        results.append(train(optimizer, range(5, 7)))
    torch.testing.assert_close(*results)
