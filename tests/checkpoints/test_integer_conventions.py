"""Reading GPTQ, AWQ, compressed-tensors' integers and bitsandbytes."""

import json
import pickle

import numpy as np
import pytest
from fixtures import draw, scales, write
from integer_cases import CASES, K, N, awq, gptq
from oracles import assert_same

import fewbits as fb


@pytest.mark.sweep(at_most=10)
@pytest.mark.parametrize("case", CASES)
def test_values_are_the_owners_and_stay_so(case, tmp_path):
    tensors, config, values = CASES[case]
    (name, q), *others = fb.load(write(tmp_path, tensors, config)).items()
    assert (name, others) == ("m.weight", [])
    assert_same(fb.dequantize(q), values)
    assert_same(fb.dequantize(q[[3, 1]], "bf16"), values[[3, 1]].astype("bfloat16"))
    fb.save(tmp_path / "again", {name: (packed := fb.pack(q))})
    for copy in (fb.load(tmp_path / "again")[name], pickle.loads(pickle.dumps(packed))):
        assert copy.scheme == q.scheme
        assert_same(fb.dequantize(copy), values)
    x = draw(8).standard_normal((3, values.shape[1])).astype("f4")
    bound = abs(x) @ abs(values.T)
    assert (abs(fb.linear(x, packed) - x.astype(float) @ values.T) <= 1e-5 * bound).all()
    if "odd" not in case:
        rounding = fb.pack(q, activations="int8")
        assert (abs(fb.linear(x, rounding) - x.astype(float) @ values.T) <= 1e-2 * bound).all()


def test_layers_with_settings_of_their_own(tmp_path):
    tensors, config, values = gptq(8, 32)
    config |= {"bits": 4, "group_size": 128, "dynamic": {"+:.*m": {"bits": 8, "group_size": 32}}}
    assert_same(fb.dequantize(fb.load(write(tmp_path, tensors, config))["m.weight"]), values)


def test_older_folders_keep_their_settings_apart(tmp_path):
    older = {
        "quantize_config.json": (gptq(3), {"bits": 3, "group_size": 32, "sym": False}),
        "quant_config.json": (awq(), {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    }
    for name, ((tensors, _, values), settings) in older.items():
        (folder := tmp_path / name).mkdir()
        (write(folder, tensors) / name).write_text(json.dumps(settings))
        assert_same(fb.dequantize(fb.load(folder)["m.weight"]), values)


def test_a_conv1d_is_turned_back(tmp_path):
    tensors, config, values = awq()
    write(tmp_path, {name.replace("m.", "h.0.c_fc."): x for name, x in tensors.items()})
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gpt2", "quantization_config": config})
    )
    assert_same(fb.dequantize(fb.load(tmp_path)["h.0.c_fc.weight"]), values.T)


@pytest.mark.parametrize(
    ("case", "tensors", "settings", "words"),
    [
        ("gptq 4", {}, {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq 4", {}, {"is_marlin_format": True}, "Marlin"),
        ("gptq 4", {}, {"bits": 5}, "5 bits"),
        ("gptq 4", {}, {"bits": 8}, "does not fit"),
        ("gptq 4", {}, {"group_size": 64}, "m.scales"),
        ("gptq 4", {"m.qzeros": None}, {}, "m.qzeros"),
        ("gptq 4", {"m.g_idx": None}, {"desc_act": True}, "m.g_idx"),
        ("gptq 4", {"m.g_idx": np.full(K, 99, "i4")}, {}, "groups of 32"),
        ("gptq 8", {"m.qzeros": np.full((5, N // 4), -1, "i4")}, {}, "256"),
        ("awq", {}, {"version": "gemv"}, "gemv"),
        ("awq", {}, {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {}, {"bits": 3}, "bits"),
        ("awq", {"mlp.act.scales": scales(N)}, {}, "mlp"),
        ("ct 4", {}, {"format": "marlin-24"}, "marlin-24"),
        ("ct 4", {"m.weight_shape": np.array([N - 1, 2**40])}, {}, "m.weight_packed"),
        ("ct 4, asymmetric", {"m.weight_zero_point": None}, {}, "zero_point"),
        ("ct int4 in bytes", {"m.weight": np.full((N - 1, K), 8, "i1")}, {}, "4 bits"),
        ("bnb", {"m.weight.absmax": scales(3)}, {}, "absmax"),
        ("bnb", {"m.weight": np.zeros((3, 1), "u1")}, {}, "shape"),
        ("bnb", {"m.weight.quant_state.bitsandbytes__nf4": None}, {}, "m.weight"),
        ("bnb int8", {"m.weight_format": np.uint8(2)}, {}, "tiled"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(case, tensors, settings, words, tmp_path):
    good, config, _ = CASES[case]
    write(
        tmp_path,
        {name: x for name, x in (good | tensors).items() if x is not None},
        config | settings,
    )
    with pytest.raises(ValueError, match=words):
        dict(fb.load(tmp_path))
