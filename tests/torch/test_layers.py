"""`quantize_` and its layers, beside the same layers with the dequantized weights."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from harness import DATA
from oracles import dequantized
from torch import nn

import fewbits as fb
import fewbits.torch as fbt
from fewbits.formats.schemes import SCHEMES

IDS = torch.tensor([[3, 69, 0], [64, 3, 7]])


class Doubled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class ByHand(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Tied(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table, self.up, self.down = Doubled(70, 48), nn.Linear(48, 33), ByHand(33, 48, False)
        self.head = nn.Linear(48, 70, False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.down(self.up(self.table(ids)).tanh()))


def rounded(model, others):
    for param in model.parameters():
        if param.ndim == 2:
            tied = fb.Scheme("e3m4", (1, None), "e8m0") if "fp" in others else "q8_0"
            scheme = tied if param is model.head.weight else others
            param.data = torch.from_numpy(
                dequantized(fb.quantize(param.detach().numpy(), scheme))
            ).float()
    return model


def packed(scheme="nvfp4", seed=0):
    fbt.quantize_(model := Tied(seed), scheme)
    return model


@pytest.mark.quick("fp8", "fp8-block", "mxfp6", "nvfp4", "uint4", "nf4", "q2_k")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_results_and_gradients(scheme):
    ours, theirs = packed(scheme), rounded(Tied(), scheme)
    for model in (ours, theirs):
        model(IDS).square().mean().backward()
    torch.testing.assert_close(ours(IDS), theirs(IDS), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.up.bias.grad, theirs.up.bias.grad, rtol=1e-4, atol=1e-4)
    assert torch.equal(ours.head.weight.dequantize(), theirs.head.weight)
    assert [name for name, _ in ours.named_parameters()] == ["up.bias"]
    assert isinstance(ours.down, ByHand)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [*SCHEMES, "bfloat16"])
def test_rows_of_a_packed_weight(kind, tier, rng):
    dense = rng.standard_normal((150, 70))
    weight = fb.quantize(dense, kind) if kind in SCHEMES else dense.astype(kind)
    values = dequantized if kind in SCHEMES else np.asarray
    for rows in (149, -1, [[130, 0], [64, 64]], slice(60, 70), np.zeros(0, int)):
        np.testing.assert_array_equal(values(fb.pack(weight)[rows]), values(weight)[rows])
    with pytest.raises(IndexError):
        fb.pack(weight)[150]


def rounds_its_input(model):
    layers = model.up, model.down, model.head
    return ["activations=int8" in repr(layer) for layer in layers]


def test_int8_activations_stay_with_the_model():
    exact, ours = packed("q4_k"), Tied()
    report = fbt.quantize_(ours, "q4_k", activations="int8")
    assert [x.scheme for x in report.layers] == ["q8_0", "q4_k", "q4_k"]
    wanted = ours(IDS)
    assert not torch.equal(wanted, exact(IDS))
    assert (wanted - exact(IDS)).norm() < 0.02 * wanted.norm()
    wanted.square().mean().backward()
    assert ours.up.bias.grad.abs().sum() > 0
    fbt.quantize_(other := Tied(1), "q4_k", activations="int8")
    other.load_state_dict(exact.state_dict())
    fbt.quantize_(exact, "q4_k", activations="int8")  # which keeps its codes
    for model in (other, exact, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)).float()):
        assert all(rounds_its_input(model))
        assert torch.equal(model(IDS), wanted)


def test_int8_activations_need_codes_that_fit():
    with pytest.raises(ValueError, match="quantize_: activations is 'int8', but the codes of fp8"):
        fbt.quantize_(model := Tied(), "fp8", activations="int8")
    assert type(model.up) is nn.Linear
    fbt.quantize_(model, "mxfp4", activations="int8", tied_scheme="fp8")
    assert rounds_its_input(model) == [True, True, False]


@pytest.mark.parametrize("scheme", ["uint4", "q2_k", "q6_k", "mxint8"])
def test_a_state_dict_holds_every_grid(scheme):
    ours, other = packed(scheme), packed(scheme, seed=1)
    other.load_state_dict(state := ours.state_dict())
    assert torch.equal(other(IDS), ours(IDS))
    del state[[key for key in state if key.startswith("up.weight.")][-1]]
    with pytest.raises(RuntimeError, match="Missing key"):
        other.load_state_dict(state)


def test_a_tied_table_takes_the_scheme_that_is_asked_for():
    report = fbt.quantize_(model := Tied(), "mxfp4", scale_rule="floor", tied_scheme="nvfp4")
    wanted = dequantized(fb.quantize(Tied().head.weight.detach().numpy(), "nvfp4"))
    np.testing.assert_allclose(model.table.weight.dequantize(), wanted, rtol=1e-6)
    assert [x.scheme for x in report.layers] == ["nvfp4", "mxfp4", "mxfp4"]
    assert "now mxfp4 or nvfp4" in str(report)
    assert fbt.quantize_(model, "nvfp4").skipped == {"table.weight": "it is already nvfp4"}
    with pytest.raises(ValueError, match="unknown scheme 'fp7'"):
        fbt.quantize_(model, "fp8", tied_scheme="fp7")


def test_a_constant_column_of_a_tied_table_does_not_reach_the_probabilities():
    model, hidden = Tied(), torch.randn(48)
    model.head.weight.data[:, 0], hidden[0] = 1.3, 1000
    exact = model.head(hidden).log_softmax(-1)
    fbt.quantize_(model, "fp8")
    assert (model.head(hidden).log_softmax(-1) - exact).std() < 0.2


def test_the_report():
    model = nn.Sequential(
        Tied(), nn.Embedding(9, 8), nn.Conv1d(2, 2, 3), nn.MultiheadAttention(8, 2)
    )
    before, exact = sum(p.nbytes for p in model.parameters()), model[0].up.weight.detach()
    report = fbt.quantize_(model, "fp8", exclude="down")
    table, up, *_ = report.layers
    assert (table.tied, up.kernel[:4], report.bytes_before) == (("0.head.weight",), "cpu.", before)
    assert up.error == pytest.approx(
        ((model[0].up.weight.dequantize() - exact).norm() / exact.norm()).item(), rel=1e-4
    )
    assert report.bytes_after == sum(
        x.nbytes for x in (*model.parameters(), model[0].up.weight, model[0].head.weight)
    )
    assert list(report.skipped.values()) == [
        "excluded",
        "it is only looked up",
        "Conv1d is not a linear layer",
        "MultiheadAttention is not a linear layer",
        "its parent reads the weight itself",
    ]
    assert "skipped: excluded" in str(report)
    assert "2 of 7 weights are now fp8" in str(report)
    again = fbt.quantize_(
        model, "mxfp4", tied_scheme="mxfp4", filter=lambda name, _: name in ("1", "0.up", "0.head")
    )
    assert [x.name for x in again.layers if not x.skipped] == ["0.up.weight", "1.weight"]
    assert again.skipped["0.table.weight"] == "0.table.weight: left out by the filter"


def test_nothing_to_convert_is_an_error():
    for model, why in [
        (nn.ReLU(), "no matrix"),
        (packed(), "already nvfp4"),
        (nn.Linear(2, 2, device="meta"), "meta"),
    ]:
        with pytest.raises(ValueError, match=f"no layer can be converted.*{why}"):
            fbt.quantize_(model, "nvfp4")


def test_a_failure_leaves_a_model_that_runs(monkeypatch):
    model, results = Tied(), iter([fb.quantize, None])
    monkeypatch.setattr("fewbits.torch.converting.quantize", lambda *a, **k: next(results)(*a, **k))
    with pytest.raises(TypeError):
        fbt.quantize_(model, "fp8")
    assert isinstance(model.head.weight, fbt.PackedWeight)
    assert (model(IDS) - Tied()(IDS)).norm() < 0.1 * Tied()(IDS).norm()


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "mxfp6"])
def test_a_state_dict_is_portable(scheme):
    model, other, file = packed(scheme), packed(scheme, seed=1), io.BytesIO()
    state, q = model.state_dict(), fb.quantize(Tied().up.weight.detach(), scheme)
    assert torch.equal(state["up.weight.codes"].view(torch.uint8), q.data.view(torch.uint8))
    torch.save(state, file)
    file.seek(0)
    other.load_state_dict(torch.load(file))
    assert torch.equal(other(IDS), model(IDS))
    other.load_state_dict(Tied(2).state_dict())
    assert torch.equal(other(IDS), packed(scheme, seed=2)(IDS))
    with pytest.raises(RuntimeError, match="does not fit"):
        packed("mxfp8").load_state_dict(state)
    del state["up.weight.scales"]
    assert other.load_state_dict(state, strict=False).missing_keys == ["up.weight.scales"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_whole_tied_and_apart(duplicate):
    model = packed()
    other, wanted = duplicate(model), model(IDS)
    model.load_state_dict(Tied(1).state_dict())
    assert torch.equal(other(IDS), wanted)
    assert other.head.weight is other.table.weight


@pytest.mark.parametrize(("element", "copied"), [("e4m3fn", dict), ("e4m3", copy.copy)])
def test_codes_of_another_format_are_not_loaded(element, copied):
    """A plain dict has lost the metadata."""
    fbt.quantize_(model := Tied(), "fp8", tied_scheme=fb.Scheme(element, (1, None), "e8m0"))
    before = model(IDS)
    with pytest.raises(RuntimeError, match="same scheme and tied_scheme"):
        model.load_state_dict(copied(packed("fp8").state_dict()))
    assert torch.equal(model(IDS), before)


def test_state_dicts_name_their_schemes_as_version_1_did():
    notes = packed("fp8").state_dict()._metadata
    assert notes["up"]["fewbits_schemes"] == ["fp8"]
    assert notes["table"]["fewbits_schemes"] == [
        "Scheme('float8_e3m4', (1, None), 'float8_e8m0fnu')"
    ]


def test_layers_of_version_1_open():
    folder = DATA
    model, layer = Tied(seed=1), pickle.loads((folder / "layer1.pickle").read_bytes())
    fbt.quantize_(model, "nvfp4", tied_scheme="nvfp4")
    model.load_state_dict(torch.load(folder / "state1.pt"))
    assert torch.equal(model.up.weight.dequantize(), layer.weight.dequantize())
    assert torch.equal(model.up(torch.ones(48)), layer(torch.ones(48)))
    assert (model(IDS) - Tied()(IDS)).norm() < 0.4 * Tied()(IDS).norm()


def test_another_dtype_changes_no_code_or_scale():
    model = packed("fp8")
    state, wanted = model.state_dict(), model(IDS)
    with torch.autocast("cpu"):
        assert model.up(torch.ones(48)).dtype == model(IDS).dtype == torch.bfloat16
    result = model.to(torch.bfloat16)(IDS)
    assert (result.dtype, model.head.weight.dtype) == (torch.bfloat16,) * 2
    assert (result - wanted).norm() < 0.02 * wanted.norm()
    assert all(
        torch.equal(x, state[name]) for name, x in model.state_dict().items() if "weight" in name
    )


def test_it_compiles_to_one_graph():
    model = packed()
    model.down = nn.Linear(33, 48)
    fbt.quantize_(model, "nvfp4")
    results = [
        run(IDS) for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager"))
    ]
    assert torch.equal(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), list(model.parameters())) for x in results)
    )


def test_lora_trains_on_a_frozen_model():
    torch.manual_seed(0)
    frozen, down, up = (
        nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 8)),
        nn.Linear(16, 2),
        nn.Linear(2, 16),
    )
    fbt.quantize_(frozen.requires_grad_(False), "fp8")
    x, optimizer = torch.randn(64, 16), fbt.optim.Adam([*down.parameters(), *up.parameters()], 0.03)
    wanted = frozen[1](frozen[0](x) + x[:, :1])
    for _ in range(150):
        optimizer.zero_grad()
        (loss := (frozen[1](frozen[0](x) + up(down(x))) - wanted).square().mean()).backward()
        optimizer.step()
    assert loss < 1e-3


def test_no_change_to_a_weight_is_lost_in_silence():
    model = packed()
    with pytest.warns(UserWarning, match="quantized again"):
        model.up.weight.data = Tied(1).up.weight.data
    assert torch.equal(model.up.weight, packed(seed=1).up.weight)
    with pytest.raises(TypeError, match="frozen"):
        model.table.weight.data = torch.ones(71, 48)
    with pytest.raises(RuntimeError, match="global_scale"):
        model.load_state_dict({k: x for k, x in model.state_dict().items() if "global" not in k})
    model.down.requires_grad_()
    model(IDS).sum().backward()
    assert model.down.weight.grad.any()
    adapted = nn.ModuleDict({"base": nn.Linear(4, 4), "lora_A": nn.Linear(4, 2)})
    with pytest.warns(UserWarning, match="matches no weight"):
        assert fbt.quantize_(adapted, "fp8", exclude="bsae").skipped == {
            "lora_A.weight": "it is an adapter"
        }


def test_other_uses_of_the_weight():
    model = packed()
    weight, dense, x = model.up.weight, model.up.weight.dequantize(), torch.randn(48, 5)
    torch.testing.assert_close(weight @ x, dense @ x)
    with pytest.warns(fb.PerformanceWarning, match="dense copy"):
        assert torch.equal(weight + 1, dense + 1)
    for change in (
        lambda: weight.mul_(2),
        lambda: weight.copy_(dense),
        lambda: weight.__setitem__(0, 1),
    ):
        with pytest.raises(TypeError, match="frozen"):
            change()
    with pytest.raises(IndexError, match="from 0 to 69"):
        model(IDS - 1)
    model.up.weight = nn.Parameter(dense)
    assert type(model.up) is nn.Linear
    assert torch.equal(model.up(x.T), nn.functional.linear(x.T, dense, model.up.bias))
