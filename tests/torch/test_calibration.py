"""`calibration=` and `bits=`, on small models with random weights."""

import copy
import json

import chatting
import gguf_cases
import pytest
import torch
import transformers
from fusing import assert_close, pair, small, tokens
from torch import nn

import fewbits as fb
import fewbits.torch as fbt
from fewbits.torch.calibration import batches

SEEN, UNSEEN = [tokens(8, 64, seed=i) for i in (1, 2)], tokens(4, 48, seed=3)


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(batches, "_ROWS", 16)
    monkeypatch.setattr(batches, "_LENGTH", 32)


@torch.no_grad()
def loss(dense, scheme, inputs=UNSEEN, **options):
    """The squared error of the outputs, on inputs that calibration has not seen."""
    fbt.quantize_(model := copy.deepcopy(dense), scheme, **options)
    got, wanted = (x(**inputs) if isinstance(inputs, dict) else x(inputs) for x in (model, dense))
    return float((got[0] - wanted[0]).square().sum())


def same(a, b):
    ours, theirs = a.state_dict(), b.state_dict()
    return all(
        torch.equal(x.view(torch.uint8), theirs[k].view(torch.uint8))
        for k, x in ours.items()
        if x.ndim
    )


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("llama", "q4_0"),
        ("gpt2", "nvfp4"),
        ("qwen3_moe", "uint4"),
        ("gpt_oss", "mxfp4"),
        ("bert", "nf4"),
    ],
)
def test_it_beats_plain_rounding_on_other_inputs(name, scheme):
    dense = small(name, None)
    assert loss(dense, scheme, calibration=SEEN) < 0.9 * loss(dense, scheme)


def test_any_module_takes_tuples_and_keeps_its_state():
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(64, 96), nn.Dropout(), nn.ReLU(True), nn.Linear(96, 32)).eval()
    x = torch.randn(2, 600, 8) @ torch.randn(8, 64) + 0.05 * torch.randn(2, 600, 64)
    given = ((rows,) for rows in x[0].split(200))
    assert loss(dense, "q4_0", x[1:], calibration=given) < 0.4 * loss(dense, "q4_0", x[1:])
    dense.train()[0].eval()
    state = torch.get_rng_state()
    fbt.quantize_(dense, "q4_0", calibration=[x[0]])
    assert [layer.training for layer in dense] == [False, True, True, True]
    assert torch.equal(state, torch.get_rng_state())
    assert all("forward" not in vars(layer) for layer in dense)


def test_an_encoder_and_a_decoder_take_dicts():
    dense = small("t5", None)
    given = [{"input_ids": x, "decoder_input_ids": x.flip(1)} for x in (*SEEN, UNSEEN)]
    assert loss(dense, "int4", given[2], calibration=given[:2]) < loss(dense, "int4", given[2])


def test_a_decoder_is_given_its_labels():
    given = [{"input_ids": x, "labels": x.flip(1)} for x in SEEN]
    report = fbt.quantize_(small("t5", None), "q4_0", calibration=given, bits=5.5)
    assert len({layer.scheme for layer in report.layers if layer.scheme}) > 1


def test_a_fused_model_samples_and_stays_fused():
    plain, fused, _ = pair(small("llama", None))
    for model in (plain, fused):
        fbt.quantize_(model, "q4_0", bits=5.5)
    assert same(plain, fused)
    assert type(fused) is not type(plain)
    with torch.no_grad():
        assert_close(fused(UNSEEN).logits, plain(UNSEEN).logits)


def test_a_budget_is_spent_in_inference_mode():
    fbt.quantize_(wanted := small("llama", None), "q4_0", bits=5.5, calibration=SEEN)
    with torch.inference_mode():
        fbt.quantize_(model := small("llama", None), "q4_0", bits=5.5, calibration=SEEN)
        assert same(model, wanted)


def test_a_model_may_change_its_input_and_use_autocast():
    seen = []

    class Model(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu"):
                x = self[0](x.mul_(2))
                seen.append(torch.is_autocast_enabled("cpu"))
            seen.append(not torch.is_autocast_enabled("cpu"))
            return self[1](x.float())

    given = torch.ones(2, 4, 32)
    fbt.quantize_(Model(nn.Linear(32, 32), nn.Linear(32, 32)), "q4_0", calibration=list(given))
    assert seen == [True] * 8
    assert not torch.is_autocast_enabled("cpu")
    assert (given == 1).all()


def test_tiny_inputs_in_float16():
    layer = nn.Linear(32, 32).half()
    fbt.quantize_(layer, "q4_0", calibration=[(torch.randn(64, 32) * 1e-6).half()])
    assert layer.weight.dequantize().isfinite().all()


def test_padding_is_left_out():
    mask, models = (torch.arange(64) < 40).long().expand(8, 64), []
    for filling in (0, 7):
        batch = {"input_ids": SEEN[0].masked_fill(mask == 0, filling), "attention_mask": mask}
        fbt.quantize_(model := small("llama", None), "q4_0", calibration=[batch])
        models.append(model)
    assert same(*models)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("batch", [tokens(1, 1), tokens(1, 6), torch.full((2, 64), 5)])
def test_too_little_text_does_no_harm(name, batch):
    """With one token, half of the experts are never reached."""
    dense = small(name, None)
    assert loss(dense, "q4_0", calibration=[batch]) < 1.1 * loss(dense, "q4_0")


def test_dead_inputs_and_a_layer_that_is_never_called():
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 32))
    model[1].spare, dense = nn.Linear(32, 32), model[0].weight.detach().clone()
    report = fbt.quantize_(model, "q4_0", calibration=[torch.zeros(4, 32)])
    assert [layer.scheme for layer in report.layers] == ["q4_0"] * 3
    searched = fb.quantize(dense, "q4_0", scale_rule="search")
    assert torch.equal(model[0].weight.dequantize(), fb.dequantize(searched))


def test_a_failure_leaves_a_model_that_runs():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    with pytest.raises(ValueError, match=r"inputs of 0\.weight are not finite"):
        fbt.quantize_(model, "q4_0", calibration=[torch.full((4, 32), torch.nan)])
    with pytest.raises(ValueError, match="32"):
        fbt.quantize_(model, "q4_0", calibration=[torch.ones(4, 32), torch.ones(4, 31)])
    with pytest.raises(ValueError, match=r"Sequential\(tensor\[4, 32\], tensor\[4\]\).*no labels"):
        fbt.quantize_(model, "q4_0", calibration=[[torch.ones(4, 32), torch.ones(4)]])
    assert model(torch.ones(32)).isfinite().all()


def test_the_seed_decides_and_loading_gives_what_converting_does(tmp_path):
    folder = chatting.saved(tmp_path)
    first, other = (
        fbt.from_pretrained(folder, "nvfp4", calibration="self", seed=i) for i in (1, 2)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    fbt.quantize_(model, "nvfp4", calibration="self", seed=1)
    assert same(first, model)
    assert not same(first, other)


@pytest.mark.parametrize("scheme", ["q4_0", "nvfp4"])
def test_a_calibrated_table_is_saved_for_others_and_comes_back(scheme, tmp_path):
    fbt.quantize_(model := small("llama", None), scheme, calibration=SEEN)
    assert not torch.equal(
        *(x.lm_head.weight.dequantize() for x in (model, small("llama", scheme)))
    )
    model.save_pretrained(tmp_path)
    again = fbt.from_pretrained(tmp_path, fuse=False)
    assert torch.equal(again(UNSEEN).logits, model(UNSEEN).logits)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(theirs.lm_head.weight, model.lm_head.weight.dequantize())


def test_a_budget_goes_to_the_layer_that_matters():
    class Sum(nn.ModuleList):
        def forward(self, x):
            return sum(gain * layer(x) for gain, layer in zip((1, 1, 30, 1), self, strict=True))

    model = Sum(nn.Linear(64, 64, bias=False) for _ in range(4))
    report = fbt.quantize_(model, "q4_0", bits=5.5, calibration=[torch.randn(256, 64)])
    assert [layer.scheme for layer in report.layers] == ["q4_0", "q4_0", "q8_0", "q4_0"]
    assert "q8_0" in str(report)


@pytest.mark.quick("llama")
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_budget_is_kept_and_pays(name):
    dense = small(name, None)
    report = fbt.quantize_(copy.deepcopy(dense), "q4_0", bits=5.5)
    layers = [x for x in report.layers if x.scheme and not x.tied]
    values = sum(x.bytes_before for x in layers) / 4
    assert (
        5
        < sum(fb.Scheme.named(x.scheme).element.bits * x.bytes_before / 4 for x in layers) / values
        + 0.5
        <= 5.5
    )
    assert loss(dense, "q4_0", bits=5.5, calibration=SEEN) < 0.8 * loss(
        dense, "q4_0", calibration=SEEN
    )


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"calibration": "some text"}, ValueError, "Put a single one in a list"),
        ({"calibration": torch.ones(2, 32)}, TypeError, "Put a single one in a list"),
        ({"calibration": []}, ValueError, "at least one"),
        ({"calibration": [1]}, TypeError, "a batch is a tensor"),
        ({"calibration": iter(lambda: (), None)}, ValueError, "over 1024 items"),
        ({"calibration": [torch.ones(2, 31)]}, ValueError, "takes rows of 32"),
        ({"calibration": ["text"]}, ValueError, "tokenizer"),
        ({"calibration": "self"}, ValueError, "cannot sample text"),
        ({"bits": "4"}, TypeError, "mean number of bits"),
        ({"bits": 4, "calibration": [torch.ones(2, 32)]}, ValueError, "alone takes 4.5"),
        ({"seed": -1}, ValueError, "seed"),
    ],
)
def test_bad_arguments_change_nothing(options, error, words):
    with pytest.raises(error, match=words):
        fbt.quantize_(model := nn.Linear(32, 32), "q4_0", **options)
    assert type(model.weight) is nn.Parameter


@pytest.mark.quick("llama")
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe"])
def test_the_command_writes_the_calibrated_model(name, tmp_path, run):
    folder = chatting.saved(tmp_path / "dense", name)
    words = " ".join(f"w{i}" for i in SEEN[0].flatten().tolist())
    (text := tmp_path / "my text.txt").write_text(words, encoding="utf-8-sig")
    for out in ("a", "b"):
        run("quantize", folder, tmp_path / out, "--scheme", "q4_0", "--calibration", text)
    assert len({(tmp_path / x / "model.safetensors").read_bytes() for x in "ab"}) == 1
    wanted = fbt.from_pretrained(folder, "q4_0", exclude="lm_head", calibration=[words])
    assert torch.equal(fbt.from_pretrained(tmp_path / "a")(UNSEEN).logits, wanted(UNSEEN).logits)


@pytest.mark.slow
def test_the_command_spends_bits_in_a_gguf_file(tmp_path, run):
    gguf_cases.save(folder := tmp_path / "dense", *gguf_cases.MODELS["llama"])
    run("quantize", folder, plain := tmp_path / "plain.gguf", "--scheme", "q4_k")
    run("quantize", folder, file := tmp_path / "m.gguf", "--scheme", "q4_k", "--bits", 5.5)
    assert "2 layers whose rows" in run.error
    assert {"q4_k", "q5_k"} <= {x.scheme.name for x in fb.load(file).values() if len(x.shape) > 1}
    report = json.loads(
        run("evaluate", plain, file, "--against", folder, "--tokens", 200, "--json")
    )
    before, after = (row["kl_divergence"] for row in report["models"])
    assert after < 0.7 * before
    assert "must be self or a file" in run(
        "quantize", folder, file, "--scheme", "q4_k", "--calibration", "sefl", status=1
    )
    assert "Use q4_k" in run("quantize", folder, file, "--scheme", "Q4_K_M", status=1)
