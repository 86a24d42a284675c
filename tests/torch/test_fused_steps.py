"""Recording and replaying plain modules: each rule, and all that could make a record stale."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from fusing import assert_close, pair
from torch import nn
from torch.nn import functional

import fewbits as fb
import fewbits.torch as fbt

pytestmark = pytest.mark.usefixtures("without_gradients")
GAIN = 2.0


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(8, 8))

    def forward(self, *args):
        return self.function(*args, self.weight)


def checked(function, shapes=((3, 5, 8), (2, 7, 8), (1, 4, 8), (4, 1, 8))):
    """The report, once the fused function has given the plain one's results."""
    model, fused, report = pair(Calling(function))
    for shape in shapes:
        x = torch.randn(shape)
        assert_close(fused(x.clone()), model(x.clone()))
    return report


def rotated(x, _):
    low, high = x.chunk(2, -1)
    return x * x.cos() + torch.cat([-high, low], -1) * x.sin()


def in_place(x, w):
    y = x * 2
    y += x
    y.masked_fill_(x > 0, -1.0)
    y[..., 0] = 5
    return functional.relu(y @ w, inplace=True)


def through_views(x, w):
    y = x @ w
    row, column, kept = y[0], y[..., 1], y.clone()
    row[:, ::2] = x[1, :, :4]
    column += y[..., 2]
    y *= 2
    y.unsqueeze_(0)
    return kept, y


def seen_through_views(x, _):
    first = (y := x + 1)[:, 0]
    y.mul_(3)
    y[:, :1, 2:].neg_()
    return first + 1, y


LOWERED = {
    "arithmetic": lambda x, w: (1 - x / 3 + w[0]).pow(2) * 2 / (x.abs() + 1).sqrt() - x**3,
    "activations": lambda x, _: functional.gelu(x, approximate="tanh") + functional.silu(x).tanh(),
    "choices": lambda x, w: torch.maximum(x, w[1]).clamp(max=0.5) + x.clamp(-0.1, None),
    "casts": lambda x, _: (x.half().float(), x.to(torch.bfloat16).type_as(x)),
    "norms": lambda x, w: (
        functional.layer_norm(x, (8,), w[0], w[1]) + functional.rms_norm(x, (8,), eps=0.1)
    ),
    "reductions": lambda x, _: (
        x.sum(1),
        x.mean(),
        x.amax((0, 2), True),
        x.softmax(1).log_softmax(-1),
    ),
    "kept and reduced": lambda x, w: (
        y := x + w[0],
        y * y.square().mean(-1, True).rsqrt(),
        y.sum(0),
    ),
    "views": lambda x, _: (
        x.transpose(0, 1).reshape(-1, 2, 4)[:, None, -1, 1::2].expand(-1, 3, -1) + 1
    ),
    "lengths": lambda x, _: x.flatten(1)[:, x.shape[1] : -1].unsqueeze(0).squeeze(0).T * 2,
    "parts": lambda x, _: [
        y.exp() for y in (*x.split([3, 5], 2), *x.unflatten(2, (2, 4)).unbind(2))
    ],
    "joins": lambda x, _: (torch.cat([x, x + 1], 1), torch.stack([x.sum(-1), x[..., 0]], 1) * 3),
    "nested joins": lambda x, w: torch.cat([rotated(x[..., :4], w), x[..., 4:]], -1).softmax(-1),
    "products": lambda x, w: (
        functional.linear(x, w, w[0]).relu(),
        x @ x.mT,
        torch.addmm(w[2], x[0], w),
    ),
    "attention": lambda x, _: functional.scaled_dot_product_attention(
        *[x.unflatten(2, (2, 4)).transpose(1, 2)] * 3, is_causal=True
    ),
}


@pytest.mark.parametrize("name", LOWERED)
def test_what_becomes_our_kernels(name):
    report = checked(LOWERED[name])
    assert (report.replays, report.in_torch, report.declined) == (4, {}, {})


IN_PART = {
    "no kernel": lambda x, w: (x @ w).cumsum(1).sort(-1).values.mul(2).double().exp().float() + 1,
    "options": lambda x, _: torch.add(x, x, alpha=2) + torch.div(x, 0.3, rounding_mode="floor"),
    "in place": in_place,
    "through views": through_views,
    "seen through views": seen_through_views,
    "a length as a number": lambda x, _: x / x.shape[1] + math.sqrt(x.shape[0]) + 0.5 * x.size(1),
    "a loop over a length": lambda x, _: sum(x[:, i] * i for i in range(x.shape[1])),
    "a branch on a length": lambda x, _: x + 1 if x.shape[1] % 2 or x.shape[0] > 2 else x - 1,
    "a length is an int": lambda x, _: x + isinstance(x.shape[1], int),
    "a length as a key": lambda x, _: x * {5: 1, 7: 2}.get(x.shape[1], 3),
    "a branch on an argument": lambda x, _: x + 1 if x.flatten()[0] > 0 else x - 1,
    "shapes from values": lambda x, _: x[x > 0] * 2,
    "new tensors": lambda x, _: (
        x + torch.arange(x.shape[1])[:, None] + x.new_ones(x.shape[0], 1, 1)
    ),
    "empty": lambda x, _: (x[:, 9:] * 2, x[:, :4] + 1, x[:, 2:].sum(1)),
    "complex": lambda x, _: torch.view_as_real(torch.view_as_complex(x.unflatten(2, (4, 2))) ** 2),
}


@pytest.mark.parametrize("name", IN_PART)
def test_the_rest_runs_in_torch_or_is_guarded(name):
    report = checked(IN_PART[name], [(3, 5, 8), (2, 7, 8), (3, 7, 8), (2, 4, 8), (2, 2, 8)] * 2)
    assert (report.replays, report.declined) == (10, {})


def through_a_copy(x, _):
    y = (x + 1).clone().mT.clone()  # which is one array to torch, but a view of another to a record
    y[0].zero_()
    return y


REFUSED = {
    "branches on a value": lambda x, w: x if (x @ w).sum() > 0 else -x,
    "reads another view": through_a_copy,
    "changes an argument": lambda x, _: x.add_(1),
    "takes a tensor out of torch": lambda x, _: torch.from_numpy(x.numpy() * 2),
    "takes a tensor out": lambda x, _: fb.rms_norm(x),
    "neither an argument": lambda x, _: x * torch.from_numpy(fb.ones(8, "float32")),
    "is random": lambda x, _: torch.dropout(x, 0.5, True) * 0,
    "when its lengths are symbols": lambda x, _: torch.vmap(torch.exp)(x),
    "cannot be followed": lambda x, _: torch.exp(x, out=torch.empty_like(x)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_replayed_runs_as_it_did(reason):
    report = checked(REFUSED[reason])
    assert (report.replays, sum(report.declined.values())) == (0, 4)
    assert reason in str(report)


def test_random_numbers_are_drawn_once():
    model, fused, report = pair(nn.Sequential(nn.Linear(8, 8), nn.Dropout()))
    results = []
    for each in (model, fused):
        torch.manual_seed(0)
        results.append([each(torch.ones(4, 8)) for _ in range(2)])
    assert_close(*results, 0)
    assert "is the model in eval()?" in str(report)
    assert_close(fused.eval()(torch.ones(4, 8)), model.eval()(torch.ones(4, 8)))
    assert report.replays == 1


@dataclasses.dataclass(slots=True)
class Settings:
    gain: float = 1.0

    def __call__(self, x):
        return x * self.gain


class Adapted(nn.Module):
    level = 1.0

    def __init__(self):
        super().__init__()
        self.settings, self.table = Settings(), np.ones(2)
        self.base, self.extra = nn.Linear(32, 8), nn.ModuleDict({x: nn.Linear(32, 8) for x in "ab"})
        self.active, self.scales, self.is_on = ["a"], {"a": 1.0, "b": 0.5}, True
        self.shift = nn.Buffer(torch.zeros(8))

    def forward(self, x):
        extras = (self.extra[name](x) * self.scales[name] for name in self.active if self.is_on)
        base = self.settings(self.base(x)) * GAIN * self.level * float(self.table[0])
        return sum(extras, base + self.shift)


CHANGES = {
    "a flag": lambda m: setattr(m, "is_on", False),
    "a list": lambda m: m.active.append("b"),
    "a slot": lambda m: setattr(m.settings, "gain", 2.0),
    "an array": lambda m: m.table.fill(3),
    "a dict": lambda m: m.scales.update(a=3.0),
    "values": lambda m: m.extra["a"].weight.mul_(2),
    "data": lambda m: setattr(m.extra["a"].bias, "data", torch.ones(8)),
    "strides": lambda m: setattr(m.extra["a"].weight, "data", m.extra["a"].weight.view(32, 8).T),
    "a parameter": lambda m: setattr(m.base, "bias", nn.Parameter(torch.ones(8))),
    "no bias": lambda m: setattr(m.base, "bias", None),
    "a buffer": lambda m: setattr(m, "shift", torch.ones(8)),
    "a layer": lambda m: m.extra.update({"a": m.extra["b"]}),
    "a forward": lambda m: setattr(m.base, "forward", lambda x: x[..., :8]),
    "a hook": lambda m: m.base.register_forward_hook(lambda *args: -args[2]),
    "a pre-hook": lambda m: m.base.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "its own hook": lambda m: m.register_forward_hook(lambda *args: -args[2]),
    "codes": lambda m: m.load_state_dict({"base.weight": torch.ones(8, 32)}, strict=False),
    "activations": lambda m: fbt.quantize_(m, "q8_0", exclude="extra", activations="int8"),
    "a scheme": lambda m: fbt.quantize_(m, "q4_0"),
    "dense again": lambda m: m.base.requires_grad_(),
}


@pytest.mark.parametrize(
    "name", [*CHANGES, "a global", "a class", "its attribute", "a global hook"]
)
def test_a_change_is_never_missed(name, monkeypatch, request):
    fbt.quantize_(model := Adapted(), "q8_0", exclude="extra")
    model, fused, report = pair(model)
    before = fused(x := torch.randn(3, 32))
    assert report.replays == 1
    if name == "a global":
        monkeypatch.setitem(globals(), "GAIN", 3.0)
    elif name == "its attribute":
        monkeypatch.setattr(Adapted, "level", 2.0)
    elif name == "a class":
        monkeypatch.setattr(nn.Linear, "forward", lambda _, x: x[..., :8])
    elif name == "a global hook":
        hook = nn.modules.module.register_module_forward_hook(lambda *args: args[2] + 1)
        request.addfinalizer(hook.remove)
    else:
        CHANGES[name](model), CHANGES[name](fused)
    assert_close(fused(x), model(x), 1e-5)
    assert name == "dense again" or not torch.allclose(before, model(x), atol=1e-4)


class Counting(nn.Module):
    def __init__(self, in_python):
        super().__init__()
        self.calls, self.seen, self.total, self.in_python = (
            0,
            [],
            nn.Buffer(torch.zeros(2)),
            in_python,
        )

    def forward(self, x):
        if self.in_python:
            self.calls += 1
            self.seen.append(x.shape[0])
        self.total += x.sum(0)
        return x * self.calls + self.total


@pytest.mark.parametrize("in_python", [False, True])
def test_what_a_step_changes_is_changed_once(in_python):
    model, fused, report = pair(Counting(in_python))
    for rows in range(2, 60):
        assert_close(fused(x := torch.randn(rows, 2)), model(x))
    assert (fused.calls, fused.seen) == (model.calls, model.seen)
    assert report.replays == 58 * (not in_python)
    assert ("too often" in str(report)) == in_python


def test_a_result_shares_no_memory_that_the_plain_one_does_not():
    _, fused, report = pair(
        Calling(lambda x, w: (x, x.clone(), w[:2].clone(), y := x + 1, y.clone()))
    )
    results = fused(x := torch.ones(2, 8))
    assert results[0] is x
    assert len({each.untyped_storage().data_ptr() for each in (*results, fused.weight)}) == 6
    assert report.replays == 1


def test_one_tensor_given_twice_is_not_two():
    _, fused, _ = pair(Calling(lambda a, b, _: a - 2 * b))
    x, y = torch.randn(2, 3, 8)
    assert_close(
        (fused(x, x), fused(x, y), fused(y.T.contiguous().T, x)), (-x, x - 2 * y, y - 2 * x)
    )


def test_errors_gradients_and_autocast_are_torchs():
    model, fused, report = pair(nn.Sequential(nn.Linear(8, 4), nn.Tanh()))
    for bad in (torch.ones(2, 9), torch.ones(2, 8).half()) * 2:
        with pytest.raises(RuntimeError, match="mat1 and mat2"):
            fused(bad)
        assert_close(fused(x := torch.randn(2, 8)), model(x))
    assert report.replays == 4
    with torch.enable_grad():
        fused(x).sum().backward()
    with torch.autocast("cpu"):
        assert_close(fused(x), model(x), 0)
    assert fused[0].weight.grad.any()
    assert all(word in str(report) for word in ("needs gradients", "autocast is on"))
    with pytest.raises(TypeError, match="needs a torch module"):
        fbt.fuse_(lambda x: x)


def test_neighbours_share_a_kernel():
    def block(x, w):
        h = x + functional.gelu(x @ w)
        return h, rotated(functional.layer_norm(h, (8,)) @ w, w)

    assert "in 1 chain: 3 elementwise, 2 linear" in str(checked(block, [(2, 3, 8)]))


@pytest.mark.quick("q4_k", "nvfp4")
@pytest.mark.parametrize("scheme", ["q8_0", "q4_k", "nvfp4", "int8", "q6_k"])
def test_products_that_share_an_input_keep_their_bits(scheme):
    class Three(nn.ModuleList):
        def forward(self, x):
            return [layer(x[..., : layer.in_features]) for layer in self]

    model = Three(nn.Linear(k, n) for k, n in ((1077, 70), (1077, 200), (600, 70)))
    fbt.quantize_(model, scheme, activations="int8")
    model, fused, report = pair(model)
    for rows in (1, 7, 43, 100):
        assert_close(fused(x := torch.randn(2, rows, 1077)), model(x), 0)
    assert report.replays == 4


def test_a_list_that_a_step_fills_is_filled():
    _, fused, report = pair(Calling(lambda x, found, _: found.append(x * 2) or x))
    fused(torch.ones(2), found := [])
    assert (found[0].tolist(), report.replays) == ([2, 2], 0)


def test_torchs_own_encoder_keeps_its_zeros():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, fused, _ = pair(nn.TransformerEncoder(layer, 1).eval())
    x, padding = torch.randn(2, 5, 8), torch.arange(5) > torch.tensor([[4], [2]])
    assert_close(*(each(x, src_key_padding_mask=padding) for each in (fused, model)))


def test_bad_calls_use_up_no_records():
    _, fused, report = pair(nn.Embedding(4, 4))
    for _ in range(40):
        with pytest.raises(IndexError):
            fused(torch.tensor([1, 9]))
    fused(torch.tensor([1, 3]))
    assert report.replays == 1
