"""Narrow training, the fused loss, training with `fake_quantize`, and state in bytes."""

import copy
import io
import pickle

import chatting
import ml_dtypes
import numpy as np
import peft
import pytest
import torch
from conftest import running_on
from fusing import small, tokens
from harness import guarded
from torch import nn
from torch.nn import functional

import fewbits as fb
import fewbits.torch as fbt
from examples import finetune
from fewbits.torch import losses, training


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def products(layer, x, upstream):
    y = layer(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), upstream)


def by_hand(x, block, dtype=ml_dtypes.float8_e4m3fn, is_power=False):
    """Each block over its absmax, rounded by ml_dtypes."""
    x, top = x.detach().numpy().copy(), np.float32(ml_dtypes.finfo(dtype).max)
    for i in range(0, len(x), block[0]):
        for j in range(0, x.shape[1], block[1]):
            part = x[i : i + block[0], j : j + block[1]]
            scale = abs(part).max() / top
            scale = 2 ** np.ceil(np.log2(scale)) if is_power else scale
            part[...] = (part / scale).astype(dtype).astype(np.float32) * scale
    return torch.from_numpy(x).double()


_WHOLE = (999, 999)
PAPERS = {
    "fp8": ([_WHOLE], [_WHOLE], [_WHOLE, ml_dtypes.float8_e5m2]),
    "fp8-block": ([(1, 128)], [(128, 128)], [(1, 128)]),
    "mxfp8": ([(1, 32), ml_dtypes.float8_e4m3fn, True],) * 3,
}


@pytest.mark.parametrize("name", PAPERS)
def test_each_product_rounds_along_its_own_sum(name):
    layer, x, dy = nn.Linear(150, 140), torch.randn(130, 150), torch.randn(130, 140)
    fbt.train_in_(layer, name.upper())
    (inputs, weights, gradients), w = PAPERS[name], layer.weight
    wanted = (
        by_hand(x, *inputs) @ by_hand(w, *weights).T + layer.bias,
        by_hand(dy, *gradients) @ by_hand(w.T, *weights).T,
        by_hand(dy.T, *gradients) @ by_hand(x.T, *inputs).T,
        dy.sum(0),
    )
    for got, right in zip(products(layer, x, dy), wanted, strict=True):
        assert (got - right).norm() < 1e-5 * right.norm()


def test_nvfp4_gradients_are_random_and_right_on_average():
    layer, x, dy = nn.Linear(32, 48), torch.randn(2, 21, 32), torch.randn(2, 21, 48)
    fbt.train_in_(layer, "nvfp4")
    runs = [products(layer, x, dy)[1] for _ in range(64)]
    exact = dy @ fb.fake_quantize(layer.weight.detach(), fbt.Recipe.named("nvfp4").weights)
    assert (sum(runs) / 64 - exact).norm() < 0.25 * (runs[0] - exact).norm()


def test_the_hadamard_transform_cancels_and_spreads_outliers():
    layer, x, dy = nn.Linear(32, 48), torch.randn(43, 32), torch.randn(43, 48)
    exact = products(layer, x, dy)[2]
    fbt.train_in_(layer, fbt.Recipe(None, None, None, hadamard=16))
    torch.testing.assert_close(products(layer, x, dy)[2], exact, rtol=1e-4, atol=1e-4)
    mixed = training._mixed(torch.eye(16), 16)
    assert torch.equal(mixed.abs(), torch.full((16, 16), 0.25))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_model_stays_ordinary(name):
    model, ids = small(name, None), tokens(2, 9)
    dense, keys = model(ids).logits, list(model.state_dict())
    names = fbt.train_in_(model, "mxfp8")
    assert names
    assert "lm_head" not in names
    assert list(model.state_dict()) == keys
    with torch.autocast("cpu"):
        model(ids, labels=ids).loss.backward()
    assert all(p.grad.dtype == p.dtype and p.grad.isfinite().all() for p in model.parameters())
    narrow = model(ids).logits
    assert 0 < (narrow - dense).norm() < 0.2 * dense.norm()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(ids).logits, narrow)
    fbt.quantize_(twin, "q8_0")
    assert (twin(ids).logits - dense).norm() < 0.05 * dense.norm()
    fbt.train_in_(model, None)
    assert torch.equal(model(ids).logits, dense)


def test_a_narrow_layer_compiles():
    pytest.importorskip("torch", minversion="2.13")
    layer, x, dy = nn.Linear(32, 48), torch.randn(20, 32), torch.randn(20, 48)
    fbt.train_in_(layer, "mxfp8")
    ours = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(products(ours, x, dy), products(layer, x, dy), rtol=0, atol=0)


def test_an_encoder_layer_infers_as_it_trains():
    model, x = nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True), torch.randn(2, 3, 32)
    fbt.train_in_(model, "mxfp8")
    trained = model(x)
    with pytest.raises(ValueError, match="no second derivative"):
        torch.autograd.grad(trained.sum(), model.linear2.weight, create_graph=True)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), trained, rtol=1e-4, atol=1e-4)
    fbt.train_in_(model, None)
    assert not model._forward_pre_hooks


def test_bad_recipes_are_refused():
    with pytest.raises(ValueError, match="Use one of fp8"):
        fbt.train_in_(nn.Linear(2, 2), "fp4")
    with pytest.raises(ValueError, match="no plain linear layer"):
        fbt.train_in_(nn.ReLU(), "fp8")
    with pytest.raises(ValueError, match="power of two"):
        fbt.Recipe("fp8", "fp8", "fp8", hadamard=12)


class Fake(nn.Module):
    def forward(self, weight):
        return fb.fake_quantize(weight, "nvfp4")


class FakeLinear(nn.Linear):
    def forward(self, x):
        return functional.linear(x, Fake()(self.weight), self.bias)


def test_what_trained_with_fake_quantize_converts_unchanged():
    model, ids = small("qwen3", None), tokens(2, 9)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.utils.parametrize.register_parametrization(layer, "weight", Fake())
    for network, x in ((model, ids), (FakeLinear(64, 8), torch.randn(1, 3, 64))):
        before = network(x)[0]
        fbt.quantize_(network, "nvfp4")
        assert not any(p.ndim == 2 for name, p in network.named_parameters() if "embed" not in name)
        torch.testing.assert_close(network(x)[0], before, rtol=1e-4, atol=1e-5)


def test_joined_layers_that_round_their_own_weights_keep_their_global_scales():
    model, ids = small("qwen3", None), tokens(2, 9)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.__class__ = FakeLinear
    before = model(ids).logits
    fbt.quantize_(model, "nvfp4")
    torch.testing.assert_close(model(ids).logits, before, rtol=1e-4, atol=1e-5)


def test_a_fake_quantizer_outlasts_a_refusal_and_a_tie_is_told_of():
    model = small("llama", None)
    nn.utils.parametrize.register_parametrization(model.lm_head, "weight", Fake())
    before = model.lm_head.weight
    with pytest.warns(UserWarning, match="is tied"), pytest.raises(ValueError, match="alone takes"):
        fbt.quantize_(model, "nvfp4", bits=2)
    assert torch.equal(model.lm_head.weight, before)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-3)])
def test_the_fused_loss_is_torchs(reduction, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(losses, "_LOGITS", 0)
    x, w = (torch.randn(shape).to(dtype).requires_grad_() for shape in ((3, 50, 24), (4200, 24)))
    target = torch.randint(4200, (3, 50)).masked_fill(torch.rand(3, 50) < 0.1, -100)
    got = fbt.linear_cross_entropy(x, w, target, reduction=reduction)
    wanted = functional.cross_entropy((x.double() @ w.double().T).mT, target, reduction=reduction)
    torch.testing.assert_close(got, wanted.float(), rtol=1e-5, atol=1e-4)
    upstream = torch.rand(got.shape)
    for own, right in zip(
        *(torch.autograd.grad(y, (x, w), upstream.to(y)) for y in (got, wanted)), strict=True
    ):
        assert (own - right).norm() < tolerance * right.norm()


def test_the_fused_loss_takes_a_packed_head_and_keeps_no_logits():
    fbt.quantize_(head := nn.Linear(32, 500, bias=False), "q4_0")
    x, target, saved = torch.randn(40, 32, requires_grad=True), torch.randint(500, (40,)), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.numel()) or x, lambda x: x
    ):
        got = fbt.linear_cross_entropy(x, head.weight, target)
    assert max(saved) <= x.numel()
    wanted = functional.cross_entropy(head(x), target)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, x)) for y in (got, wanted)))
    assert fbt.linear_cross_entropy(x, head.weight, target * 0, ignore_index=0).isnan()
    with pytest.raises(IndexError, match="from 0 to 499"):
        fbt.linear_cross_entropy(x, head.weight, target + 500)
    with pytest.raises(ValueError, match="have the shapes"):
        fbt.linear_cross_entropy(x, head.weight, target[1:])


def test_the_fused_loss_compiles_whole():
    pytest.importorskip("torch", minversion="2.13")
    ours = torch.compile(fbt.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    w = torch.randn(50, 32, requires_grad=True)
    for rows, weight in ((6, w), (9, w), (9, fb.pack(fb.quantize(w.detach(), "q8_0")))):
        x, target = torch.randn(rows, 32, requires_grad=True), torch.randint(50, (rows,))
        target[2] = -100
        found = (f(x, weight, target) for f in (ours, fbt.linear_cross_entropy))
        torch.testing.assert_close(
            *((y, *torch.autograd.grad(y, (x, w), materialize_grads=True)) for y in found)
        )


def stepped(params, steps, optimizer=None, name="AdamW", **options):
    optimizer = optimizer or getattr(fbt.optim, name)(
        params, lr=0.01, **{"state_dtype": "int8"} | options
    )
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in params:
            sizes = 10 ** torch.linspace(-3, 0, p.shape[-1])
            p.grad = ((torch.randn(p.shape, generator=generator) + 0.3) * sizes).to(p.dtype)
        optimizer.step()
    return optimizer


def made(dtype=torch.bfloat16):
    shapes = (5, 70), (4, 3, 3, 3), (40,), (300, 16)
    params = [torch.zeros(shape, dtype=dtype) for shape in shapes]
    params[0] = fb.to_torch(guarded(fb.to_numpy(params[0])))
    return [nn.Parameter(x) for x in (*params, torch.zeros(150, 3, dtype=dtype).T)]


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "update": "kahan"}, {"name": "SGD", "momentum": 0.9}]
)
def test_state_in_bytes_is_the_same_on_every_tier(options, dtype, backend):
    got = stepped(ours := made(dtype), range(3), **options)
    with running_on("reference"):
        wanted = stepped(theirs := made(dtype), range(3), **options)
    torch.testing.assert_close(
        (ours, got.state_dict()["state"]), (theirs, wanted.state_dict()["state"]), rtol=0, atol=0
    )


def test_state_in_bytes_tracks_float32_at_every_size_of_gradient():
    ours, theirs = ([nn.Parameter(torch.zeros(256, 32))] for _ in range(2))
    state = stepped(ours, range(400)).state[ours[0]]
    stepped(theirs, range(400), torch.optim.AdamW(theirs, lr=0.01))
    assert sum(x.nbytes for x in state.values() if torch.is_tensor(x)) == 256 * 32 * 2.125
    torch.testing.assert_close(ours[0].mean(0), theirs[0].mean(0), rtol=0.03, atol=0)
    assert (ours[0] - theirs[0]).norm() < 0.15 * theirs[0].norm()


def test_a_nan_stays_in_the_state():
    (param,) = params = [nn.Parameter(torch.zeros(2, 64, dtype=torch.bfloat16))]
    optimizer, param.grad = fbt.optim.AdamW(params, state_dtype=torch.int8), torch.ones_like(param)
    param.grad.view(torch.int16)[0, 3] = 0x7FFF
    optimizer.step()
    param.data.zero_(), param.grad.fill_(1), optimizer.step()
    assert param.isnan().nonzero().tolist() == [[0, 3]]


def test_state_in_bytes_resumes_and_converts():
    whole = stepped(wanted := made(), range(6))
    torch.save(stepped(params := made(), range(3)).state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert saved["param_groups"][0]["fewbits_version"] == 2
    (resumed := fbt.optim.AdamW(params)).load_state_dict(saved)
    stepped(params, range(3, 6), resumed)
    torch.testing.assert_close(params, wanted, rtol=0, atol=0)
    (wide := fbt.optim.AdamW(params, state_dtype=torch.float32)).load_state_dict(whole.state_dict())
    assert wide.state[params[0]]["exp_avg"].dtype == torch.float32
    (back := fbt.optim.AdamW(params, state_dtype="int8")).load_state_dict(wide.state_dict())
    for key in ("exp_avg_scale", "exp_avg_sq"):
        assert torch.equal(back.state[params[0]][key], whole.state[wanted[0]][key])
    del saved["state"][0]["exp_avg_scale"]
    with pytest.raises(ValueError, match="scales that do not fit"):
        back.load_state_dict(saved)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_fine_tuning_example(tmp_path, monkeypatch):
    monkeypatch.setattr(finetune, "topics", {"": " ".join(f"w{i % 7}" for i in range(400))})
    folder = str(chatting.saved(tmp_path / "model"))
    before, after, loaded = finetune.main(folder, str(tmp_path / "adapter"), steps=8, length=16)
    assert after < before - 0.02
    assert loaded == pytest.approx(after, rel=1e-4)
    assert all("lora" in name for name in fb.load(tmp_path / "adapter/adapter_model.safetensors"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("use_dora", "safe_merge"), [(False, True), (True, False), (True, True)])
def test_an_adapter_merges_in_every_way(use_dora, safe_merge):
    options = {"target_modules": "all-linear", "init_lora_weights": False, "use_dora": use_dora}
    model, ids = peft.get_peft_model(small("qwen3"), peft.LoraConfig(**options)), tokens(2, 9)
    wanted, base = model(ids).logits, small("qwen3")(ids).logits
    merged = model.merge_and_unload(safe_merge=safe_merge)(ids).logits
    assert (merged - wanted).norm() < 0.1 * (base - wanted).norm()
