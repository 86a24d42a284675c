"""Every loader gives the model that we saved, or an error."""

import copy
import io
import json
import pickle

import fixtures
import numpy as np
import pytest
import torch
import toys
import transformers
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from harness import DATA, run_python
from integer_cases import CASES, K, N
from safetensors.torch import load_file, save_file
from torch import nn

import fewbits as fb
import fewbits.torch as fbt
from fewbits.checkpoints import models

pytestmark = pytest.mark.filterwarnings(
    "ignore:save(_pretrained)?. (only fewbits|vLLM|transformers)"
)
Auto = transformers.AutoModelForCausalLM
LLAMA = {"model_type": "llama"}


def llama(scheme=None, tied=True, **options):
    model = toys.toy("LlamaForCausalLM", tie_word_embeddings=tied)
    if scheme:
        fbt.quantize_(model, scheme, **options)
    return model


def assert_close(a, b):
    torch.testing.assert_close(toys.outputs(a), toys.outputs(b), rtol=1e-4, atol=1e-5)


def test_a_tied_table_is_refused_by_name_or_saved_dense(tmp_path):
    with pytest.warns(UserWarning, match="will refuse the model. With portable=True"):
        (model := llama("fp8")).save_pretrained(tmp_path, portable=False)
    for options in ({}, {"ignore_mismatched_sizes": True}):
        with pytest.raises(ValueError, match=r"only fewbits can read.*model\.embed_tokens\.weight"):
            Auto.from_pretrained(tmp_path, **options)
    with pytest.raises(RuntimeError, match="mismatched"):  # given a configuration of its own
        Auto.from_pretrained(tmp_path, config=llama().config)
    model.save_pretrained(tmp_path, portable=True)
    assert_close(Auto.from_pretrained(tmp_path), model)
    again = fbt.from_pretrained(tmp_path, "fp8")
    assert torch.equal(again.lm_head.weight.dequantize(), model.lm_head.weight.dequantize())


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", ["fp8", "int8", "int4", "uint4", "q4_0", "q5_0", "q8_0"])
def test_transformers_reads_a_tied_model_and_we_get_back_the_same(tmp_path, scheme, dtype):
    llama().save_pretrained(tmp_path / "dense")
    fbt.quantize_(model := Auto.from_pretrained(tmp_path / "dense", dtype=dtype), scheme)
    model.save_pretrained(tmp_path)
    again = fbt.from_pretrained(tmp_path, fuse=False)
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert torch.equal(toys.outputs(again), toys.outputs(model))
    theirs, wanted = (
        Auto.from_pretrained(tmp_path, dtype=torch.float32),
        toys.outputs(model.float()),
    )
    torch.testing.assert_close(
        toys.outputs(theirs), wanted, rtol=0, atol=5e-3 if dtype.itemsize == 2 else 1e-3
    )
    again.load_state_dict(
        load_file(tmp_path / "model.safetensors"), strict=False
    )  # as Trainer does
    assert torch.equal(toys.outputs(again.float()), wanted)


def test_groups_that_do_not_divide_a_row_are_written_shorter(tmp_path, run):
    toys.toy("LlamaForCausalLM", intermediate_size=192).save_pretrained(dense := tmp_path / "dense")
    run("quantize", dense, out := tmp_path / "out", "--scheme", "uint4")
    (group,) = fb.load(out).config["quantization_config"]["config_groups"].values()
    assert (group["weights"]["group_size"], group["format"]) == (64, "pack-quantized")
    wanted = toys.outputs(fbt.from_pretrained(dense, "uint4", exclude="lm_head", fuse=False))
    assert torch.equal(toys.outputs(fbt.from_pretrained(out, fuse=False)), wanted)
    torch.testing.assert_close(toys.outputs(Auto.from_pretrained(out)), wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("case", ["gptq 4, in activation order", "awq", "bnb twice", "bnb int8"])
def test_other_tools_weights_run_fused_and_are_saved_whole(case, tmp_path):
    (tensors, settings, values), name = CASES[case], "model.layers.0.mlp.down_proj"
    model = toys.toy(
        "LlamaForCausalLM", hidden_size=N, intermediate_size=K, tie_word_embeddings=False
    )
    model.get_submodule(name).weight.data = torch.from_numpy(values)
    state = {key: x.numpy() for key, x in model.state_dict().items() if name not in key}
    fixtures.write(tmp_path, state | {name + key[1:]: x for key, x in tensors.items()})
    (tmp_path / "config.json").write_text(
        json.dumps(model.config.to_dict() | {"quantization_config": settings})
    )
    assert_close(ours := fbt.from_pretrained(tmp_path), model)
    assert fbt.fuse_(ours).replays
    assert "project" not in fbt.fuse_(ours).in_torch
    ours.save_pretrained(tmp_path / "again")
    (other := fbt.from_pretrained(tmp_path / "again")).load_state_dict(ours.state_dict())
    assert np.array_equal(other.get_submodule(name).weight.dequantize(), values)


def test_expanding_a_refused_model_makes_it_readable(tmp_path, run):
    (model := llama("mxfp4")).save_pretrained(tmp_path / "packed")
    run("dequantize", tmp_path / "packed", tmp_path / "dense")
    assert_close(Auto.from_pretrained(tmp_path / "dense"), model)


def test_a_dense_model_takes_no_packed_state_dict(tmp_path):
    model, other, dense = (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)) for _ in range(3))
    for packed in (model, other):
        fbt.quantize_(packed, "mxfp4")
    save_file(model.state_dict(), file := tmp_path / "state.safetensors")
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        dense.load_state_dict(load_file(file), strict=False)
    other.load_state_dict(load_file(file))
    assert torch.equal(other(torch.ones(8)), model(torch.ones(8)))


def test_a_model_around_the_packed_one_is_not_misread(tmp_path):
    fbt.quantize_((model := llama(tied=False)).model.layers[0], "fp8")
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatched"):
        Auto.from_pretrained(tmp_path)


@pytest.mark.slow
def test_diffusers_refuses_a_packed_model_and_a_packed_model_loads_it(tmp_path):
    from diffusers import DiTTransformer2DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 4}
    model, other = (DiTTransformer2DModel(**sizes).eval() for _ in range(2))
    for packed in (model, other):
        fbt.quantize_(packed, "fp8")
    model.save_pretrained(tmp_path)
    for is_lazy in (True, False):
        with pytest.raises((ValueError, RuntimeError), match=r"shape|size mismatch"):
            DiTTransformer2DModel.from_pretrained(tmp_path, low_cpu_mem_usage=is_lazy)
    other.load_state_dict(load_file(tmp_path / "diffusion_pytorch_model.safetensors"))
    given = torch.randn(1, 4, 4, 4), torch.tensor([3]), torch.tensor([1])
    assert torch.equal(other(*given).sample, model(*given).sample)


def test_a_lone_file_is_not_read_with_the_dense_configuration(tmp_path, run):
    llama().save_pretrained(source := tmp_path / "dense")
    llama().config.save_pretrained(folder := tmp_path / "mine")
    run("quantize", source, folder / "model.safetensors", "--scheme", "fp8")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="mismatched"):
            Auto.from_pretrained(folder)
        assert_close(fbt.from_pretrained(folder), llama("fp8", exclude="lm_head"))
        fb.save(folder / "model.safetensors", dict(fb.load(folder)))


def test_a_converted_file_is_not_taken_for_dense_weights(tmp_path, run):
    save_file((dense := nn.Sequential(nn.Linear(8, 8))).state_dict(), tmp_path / "a.safetensors")
    run("quantize", tmp_path / "a.safetensors", tmp_path / "b.safetensors", "--scheme", "fp8")
    with pytest.raises(RuntimeError, match="size mismatch"):
        dense.load_state_dict(load_file(tmp_path / "b.safetensors"), strict=False)


@pytest.mark.parametrize("scheme", ["fp8", "fp8-tensor", "mxfp8", "nvfp4"])
def test_a_packed_model_loads_its_saved_file_as_the_trainer_does(tmp_path, scheme):
    (model := llama(scheme, tied=False)).save_pretrained(tmp_path)
    other, state = copy.deepcopy(model), load_file(tmp_path / "model.safetensors")
    other.load_state_dict({name: 2 * x for name, x in llama(tied=False).state_dict().items()})
    other.load_state_dict(state)
    assert_close(other, model)
    before = toys.outputs(model)
    model.load_state_dict(state)
    assert torch.equal(toys.outputs(model), before)
    with pytest.raises(RuntimeError, match="does not fit"):
        llama("mxfp4", tied=False).load_state_dict(state, strict=False)


def test_a_configuration_that_is_saved_afterwards_is_still_true(tmp_path):
    fbt.quantize_(experts := toys.toy("MixtralForCausalLM"), "nvfp4")
    for name, x in (("llama", model := llama("fp8", tied=False)), ("experts", experts)):
        x.save_pretrained(tmp_path / name)
        x.config.save_pretrained(tmp_path / name)
        assert_close(fbt.from_pretrained(tmp_path / name), x)
    assert_close(Auto.from_pretrained(tmp_path / "llama"), model)
    with pytest.raises(ValueError, match="quant_method"):
        Auto.from_pretrained(tmp_path / "experts")


def test_any_entry_to_a_model_finds_it_expanded(tmp_path):
    """An encoder-decoder's `generate` goes round the top module's hooks."""
    model = toys.toy("T5ForConditionalGeneration", decoder_start_token_id=0)
    fbt.quantize_(model, "fp8")
    model.save_pretrained(tmp_path, portable=True)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    torch.testing.assert_close(
        *(x.generate(toys.IDS, **options).logits for x in (theirs, model)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("is_mixed", [False, True])
def test_another_head_gets_the_same_body(tmp_path, is_mixed):
    model = llama("fp8", tied=False, exclude="lm_head")
    if is_mixed:
        fbt.quantize_(model, "fp8-tensor", filter=lambda name, _: "mlp" in name)
    model.save_pretrained(tmp_path)
    assert_close(transformers.AutoModel.from_pretrained(tmp_path), model.model)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    scores = toys.outputs(classifier)
    torch.testing.assert_close(scores, classifier.score(toys.outputs(model.model)[:, -1]))


def test_a_renamed_router_is_ignored_even_if_the_model_is_left_compressed(tmp_path, run):
    toys.toy("PhimoeForCausalLM").save_pretrained(tmp_path / "dense")
    run("quantize", tmp_path / "dense", tmp_path / "fp8", "--scheme", "fp8")
    with pytest.warns(UserWarning, match="quantization_config"):
        theirs = Auto.from_pretrained(
            tmp_path / "fp8", quantization_config=transformers.CompressedTensorsConfig()
        )
    assert_close(theirs, fbt.from_pretrained(tmp_path / "fp8"))


def test_several_schemes_in_layers_that_may_be_renamed_are_refused(tmp_path):
    fbt.quantize_(model := toys.toy("PhimoeForCausalLM"), "fp8")
    fbt.quantize_(model, "mxfp4", filter=lambda name, _: "self_attn" in name)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="by names that it may change"):
        Auto.from_pretrained(tmp_path)


def test_llama_4_with_stacked_experts_is_refused(tmp_path):
    toys.toy("Llama4ForCausalLM").save_pretrained(tmp_path)
    dense, name = fb.load(tmp_path), "model.layers.0.self_attn.o_proj.weight"
    fb.save(tmp_path, {**dense, name: fb.quantize(dense[name], "fp8")})
    with pytest.raises(ValueError, match="would not find Llama 4's experts"):
        Auto.from_pretrained(tmp_path)


def test_llama_4s_experts_are_packed_and_multiplied_narrow():
    report = fbt.quantize_(model := toys.toy("Llama4ForCausalLM"), "mxfp4")
    assert not [name for name in report.skipped if "experts" in name]
    assert_close(model, copy.deepcopy(model).dequantize())


def global_scales(folder):
    return {
        name: x.item()
        for name, x in load_file(folder / "model.safetensors").items()
        if "global" in name
    }


def test_joined_layers_share_a_global_scale_however_they_are_quantized(tmp_path, run):
    (dense := llama(tied=False)).save_pretrained(tmp_path / "dense")
    run("quantize", tmp_path / "dense", tmp_path / "command", "--scheme", "nvfp4")
    llama("nvfp4", tied=False, exclude="lm_head").save_pretrained(tmp_path / "in place")
    loaded = fbt.from_pretrained(tmp_path / "dense", "nvfp4", exclude="lm_head")
    loaded.save_pretrained(tmp_path / "loaded")
    found = global_scales(tmp_path / "command")
    assert found == global_scales(tmp_path / "in place") == global_scales(tmp_path / "loaded")
    for layers in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        names = [f"model.layers.1.{layer}_proj.weight" for layer in layers]
        absmax = max(dense.get_parameter(name).abs().max().item() for name in names)
        (divisor,) = {found[f"{name}_global_scale"] for name in names}
        assert divisor == pytest.approx(6 * 448 / absmax)


@pytest.mark.parametrize(
    "layers", ["query key value", "in_proj_qkv in_proj_z", "wq wk wv", "w1 w3", "wq_a wkv"]
)
def test_other_names_that_vllm_joins(layers):
    model = nn.ModuleDict({name: nn.Linear(16, 4) for name in [*layers.split(), "out"]})
    fbt.quantize_(model, "nvfp4")
    *joined, alone = (x.item() for key, x in model.state_dict().items() if "global" in key)
    assert len(set(joined)) == 1
    assert alone != joined[0]


def test_only_siblings_are_joined():
    names = ["a.k_proj.weight", "b.v_proj.weight", "a.q_proj.weight", "a.o_proj.weight", "a.v_proj"]
    assert models.joined(names) == [["a.q_proj.weight", "a.k_proj.weight"]]


def test_unequal_global_scales_stop_vllm_alone(tmp_path):
    llama().save_pretrained(tmp_path)
    tensors = {
        n: fb.quantize(x, "nvfp4") if "_proj" in n else x for n, x in fb.load(tmp_path).items()
    }
    with pytest.warns(UserWarning, match="vLLM will refuse the model.*same global_scale"):
        fb.save(tmp_path, tensors)
    assert "joined_layers_have_unequal_global_scales" in load_file(tmp_path / "model.safetensors")
    assert fb.load(tmp_path).keys() == tensors.keys()
    theirs, ours = (
        toys.outputs(load(tmp_path)) for load in (Auto.from_pretrained, fbt.from_pretrained)
    )
    assert (theirs - ours).norm() < 0.01 * ours.norm()


@pytest.mark.parametrize(("rows", "is_refused"), [((128, 192), False), ((192, 128), True)])
def test_blocks_that_straddle_joined_layers(tmp_path, recwarn, rows, is_refused):
    pairs = zip(("gate_proj.weight", "up_proj.weight"), rows, strict=True)
    fb.save(
        tmp_path,
        {name: fb.quantize(np.ones((n, 8)), "fp8-block") for name, n in pairs},
        config=LLAMA,
    )
    assert ["do not divide its 192 rows" in str(x.message) for x in recwarn] == [True] * is_refused


@pytest.mark.parametrize(
    ("scheme", "preset"), [("fp8", "FP8_DYNAMIC"), ("fp8-block", "FP8_BLOCK"), ("mxfp6", "MXFP6A8")]
)
def test_declared_activations_are_those_of_the_conventions_own_presets(tmp_path, scheme, preset):
    fb.save(tmp_path, {"a.weight": fb.quantize(np.ones((2, 128)), scheme)}, activations="fp8")
    described = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (ours,) = QuantizationConfig.model_validate(described).config_groups.values()
    theirs = preset_name_to_scheme(preset, ["Linear"])
    for field in ("num_bits", "type", "strategy", "group_size", "dynamic", "scale_dtype"):
        assert getattr(ours.input_activations, field) == getattr(theirs.input_activations, field)
        assert getattr(ours.weights, field) == getattr(theirs.weights, field)


def test_activations_that_cannot_be_declared(tmp_path):
    x = np.ones((2, 32))
    for path, value, kind, message in [
        ("a", fb.quantize(x, "fp8"), "int3", "must be 'fp8'"),
        ("a", fb.quantize(x, "nvfp4"), "fp8", "no nvfp4 weight"),
        ("a", x, "fp8", "linear layers"),
        ("a.safetensors", fb.quantize(x, "fp8"), "fp8", "Save to a folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            fb.save(tmp_path / path, {"a.weight": value}, activations=kind)
    assert not list(tmp_path.iterdir())


def exported(seed):
    torch.manual_seed(seed)
    fbt.quantize_(model := nn.Sequential(nn.Linear(8, 4)), "fp8")
    torch.export.save(torch.export.export(model, (torch.ones(8),)), file := io.BytesIO())
    return model, file.getvalue()


def test_an_exported_graph_finds_its_own_weights_or_none():
    (model, file), (other, _), x = exported(0), exported(1), torch.ones(8)
    graph = torch.export.load(io.BytesIO(file)).module()
    assert torch.equal(graph(x), model(x))
    model.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="have changed since"):
        graph(x)


@pytest.mark.slow
def test_an_exported_graph_takes_no_model_of_another_process(tmp_path):
    start = "import pathlib, sys, torch; sys.path.append('../torch')"
    start += "; from test_other_loaders import exported"
    file = f"pathlib.Path({str(tmp_path / 'model.pt2')!r})"
    run_python(f"{start}; {file}.write_bytes(exported(0)[1])")
    with pytest.raises(AssertionError, match="not in this process"):
        run_python(f"{start}; m = exported(1); torch.export.load({file}).module()(torch.ones(8))")


def test_a_model_pickled_by_the_first_release_is_saved_rightly(tmp_path):
    model = pickle.loads((DATA / "model1.pickle").read_bytes())
    for _ in range(2):
        model.save_pretrained(tmp_path)
        assert_close(fbt.from_pretrained(tmp_path), model)
    with pytest.raises(ValueError, match="quant_method"):
        Auto.from_pretrained(tmp_path)
