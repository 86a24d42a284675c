import copy
import json
import random
import struct

import fixtures
import numpy as np
import pytest
import torch
from fixtures import CASES, EVERY_CASE, write
from harness import run_python, unlock_files
from oracles import assert_same
from safetensors.torch import save_file

import fewbits as fb


def refused(source, *words, error=ValueError):
    with pytest.raises(error) as caught:
        fb.load(source)
    message = str(caught.value)
    assert "\n" not in message
    assert all(word in message for word in words), message


def split(file):
    content = file.read_bytes()
    (size,) = struct.unpack("<Q", content[:8])
    return json.loads(content[8 : 8 + size]), content[8 + size :]


def join(file, header, data):
    text = json.dumps(header).encode()
    unlock_files()
    file.unlink(missing_ok=True)
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)


@pytest.mark.parametrize(("convention", "variant"), EVERY_CASE)
def test_every_convention(tmp_path, convention, variant):
    tensors, config, metadata, expected = CASES[convention][variant]
    norm = {"norm.scale": np.arange(3).astype("bfloat16")}
    for source in (
        write(tmp_path, tensors | norm, config, metadata),
        tmp_path / "model.safetensors",
    ):
        checkpoint = fb.load(source)
        assert (checkpoint.convention, set(checkpoint)) == (convention, {*expected, *norm})
        assert checkpoint["norm.scale"].tolist() == [0, 1, 2]
        for name, values in expected.items():
            assert_same(fb.dequantize(checkpoint[name]), values)


@pytest.mark.parametrize(("convention", "variant"), EVERY_CASE)
def test_codes_never_come_without_their_scales(tmp_path, convention, variant):
    tensors, config, metadata, expected = CASES[convention][variant]
    for missing in tensors:
        write(
            tmp_path, {name: x for name, x in tensors.items() if name != missing}, config, metadata
        )
        try:
            checkpoint = fb.load(tmp_path)
        except ValueError:
            continue
        assert all(isinstance(checkpoint[name], fb.Quantized) for name in expected), missing
        del checkpoint


def test_older_modelopt_exports_have_their_own_configuration(tmp_path):
    tensors, config, _, expected = CASES["ModelOpt"]["nvfp4"]
    write(tmp_path, tensors)
    refused(tmp_path, "'m.weight'", "unknown convention")
    older = {"quantization": {"quant_algo": config["quant_algo"], "group_size": 16}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(older))
    assert_same(fb.dequantize(fb.load(tmp_path)["m.weight"]), expected["m.weight"])


def test_ordinary_configurations_just_work(tmp_path):
    tensors, config, _, _ = CASES["fine-grained FP8"]["float32"]
    nested = {"note": "é", "text_config": {"quantization_config": {**config, "extra": [None]}}}
    text = json.dumps(nested, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (write(tmp_path, tensors) / "config.json").write_bytes(text.encode(encoding))
        checkpoint = fb.load(tmp_path)
        assert (checkpoint["m.weight"].scheme.name, checkpoint.config) == ("fp8-block", nested)
        del checkpoint


def test_plain_narrow_tensors(tmp_path):
    pairs = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file({"a": pairs, "b.weight": torch.ones(2, 2).to(torch.float8_e5m2)}, tmp_path / "x")
    checkpoint = fb.load(tmp_path / "x")
    assert checkpoint["a"].tolist() == [[0.5, 1, 6, -6]]
    assert (checkpoint["b.weight"].dtype, checkpoint.convention) == ("float8_e5m2", None)


def test_loading_is_lazy_and_needs_no_torch(tmp_path):
    entry = {"dtype": "BF16", "shape": [1 << 15, 1 << 15], "data_offsets": [0, 1 << 31]}
    join(file := tmp_path / "model.safetensors", {"w": entry}, b"")
    with file.open("r+b") as sparse:
        sparse.truncate(file.stat().st_size + (1 << 31))
    script = f"""
        import sys, fewbits as fb, harness
        sys.modules["torch"] = None
        print(float(fb.load({str(tmp_path)!r})["w"][-1, -1]), harness.peak_memory() < 300e6)
    """
    assert run_python(script) == "0.0 True"


def test_writing_to_an_array_leaves_the_file_alone(tmp_path):
    fb.to_torch(fb.load(write(tmp_path, {"w": np.ones(9)}))["w"]).zero_()
    assert fb.load(tmp_path)["w"].all()


@pytest.fixture
def sharded(tmp_path):
    tensors, config, _, _ = CASES["compressed-tensors"]["nvfp4"]
    names = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(names.values()):
        write(tmp_path, {n: x for n, x in tensors.items() if names[n] == file}, config, name=file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": names}))
    return index


def test_a_weight_may_span_shards(sharded):
    expected = CASES["compressed-tensors"]["nvfp4"][3]["m.weight"]
    for source in (sharded, sharded.parent):
        assert_same(fb.dequantize(fb.load(source)["m.weight"]), expected)
    refused(sharded.parent / "model-00001-of-00002.safetensors", "'m.weight_packed'", "no scale")


def test_a_missing_shard(sharded):
    (sharded.parent / "model-00002-of-00002.safetensors").unlink()
    refused(sharded.parent, "'m.weight_scale'", "missing", error=FileNotFoundError)
    sharded.unlink()
    refused(sharded.parent, "missing", error=FileNotFoundError)


@pytest.mark.parametrize("shard", ["../x.safetensors", "/x", "a/../../x", "..\\x", "C:x", ""])
def test_a_shard_outside_the_folder(sharded, shard):
    sharded.write_text(json.dumps({"weight_map": {"w": shard}}))
    refused(sharded, "'w'", "outside its folder")


def test_an_index_that_does_not_match_its_shards(sharded):
    sharded.write_text(json.dumps({"weight_map": {"w": "model-00001-of-00002.safetensors"}}))
    refused(sharded, "'w'", "lacks")


def test_hub_names_fetch_only_what_is_needed(sharded, monkeypatch):
    asked = []

    def download(name, allow_patterns, **_):
        asked.append(allow_patterns)
        if name != "someone/model":
            raise RuntimeError("404 Not Found\nand a page of advice")
        return str(sharded.parent)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert fb.load("someone/model").convention == "compressed-tensors"
    assert sorted(asked[-1]) == sorted(path.name for path in sharded.parent.glob("model-*"))
    refused("someone/else", "404 Not Found", error=OSError)
    refused("folder/absent.safetensors", "does not exist", error=FileNotFoundError)


@pytest.mark.parametrize(
    ("case", "tensors", "config", "words"),
    [
        ("float32", {}, {"quant_method": "hqq"}, ["'m.weight'", "unknown convention", "hqq"]),
        ("float32", {}, {"weight_block_size": [64, 64]}, ["'m.weight_scale_inv'", "[3, 4]"]),
        ("float32", {}, {"weight_block_size": None}, ["'m.weight_scale_inv'", "does not fit"]),
        ("float32", {}, {"weight_block_size": [0, 1]}, ["weight_block_size", "positive"]),
        ("float32", {"x.weight_scale_inv": np.ones(1)}, {}, ["'x.weight_scale_inv'", "no quant"]),
        ("float32", {"m.weight": np.ones((9, 9))}, {}, ["'m.weight_scale_inv'", "no quantized"]),
        ("float32", {"x.weight": fixtures.fp8()}, {}, ["'x.weight'", "no scale"]),
        ("float32", {"m.weight_scale_inv": np.ones((2, 2), int)}, {}, ["cannot hold"]),
        ("channel", {}, {"transform_config": {"u": {}}}, ["'m.weight'", "transform_config"]),
        ("channel", {}, {"config_groups": {}}, ["'m.weight'", "no group"]),
        ("channel", {"m.weight_zero_point": np.ones(1)}, {}, ["zero_point", "symmetric"]),
        ("mxfp4", {}, fixtures.ct_config(1, "group", type="int"), ["1-bit 'int'"]),
        ("nvfp4", {"m.weight_global_scale": np.ones(2)}, {}, ["global_scale", "one float"]),
    ],
)
def test_what_does_not_add_up(tmp_path, case, tensors, config, words):
    original = {**CASES["fine-grained FP8"], **CASES["compressed-tensors"]}[case]
    refused(write(tmp_path, original[0] | tensors, original[1] | config), *words)


@pytest.mark.parametrize("scale", ["l.weight.scale", "l_scale", "l.scales", "l.w_scale", None])
def test_any_hint_of_a_scale_stops_codes_from_passing_as_values(tmp_path, scale):
    name = "x.safetensors" if scale else "x-00001-of-00002.safetensors"
    write(tmp_path, {"l.weight": fixtures.fp8(), scale or "bias": np.ones(1)}, name=name)
    refused(tmp_path / name, "'l.weight'", "unknown convention")


def test_parameters_named_like_activation_scales_stay(tmp_path):
    tensors, config, _, _ = CASES["fine-grained FP8"]["float32"]
    write(tmp_path, {**tensors, "encoder.output_scale": np.ones(64)}, config)
    assert set(fb.load(tmp_path)) == {"m.weight", "encoder.output_scale"}


def test_groups_that_target_different_classes(tmp_path):
    tensors, config, _, _ = copy.deepcopy(CASES["compressed-tensors"]["block"])
    group = fixtures.ct_config(8, "channel")["config_groups"]["g"]
    config["config_groups"]["h"] = {**group, "targets": ["Embedding"]}
    tensors |= {"embed.weight": fixtures.fp8(), "embed.weight_scale": np.ones((fixtures.N, 1))}
    checkpoint = fb.load(write(tmp_path, tensors, config))
    assert [q.scheme.name for q in checkpoint.values()] == ["fp8", "fp8-block"]


def test_stacked_experts_with_a_scale_each(tmp_path):
    codes, scale = fixtures.fp8((2, 3, 4)), fixtures.scales((2, 1, 1))
    write(tmp_path, {"experts.up": codes, "experts.up_scale_inv": scale}, {"quant_method": "fp8"})
    assert_same(fb.dequantize(fb.load(tmp_path)["experts.up"]), codes.astype("f4") * scale)


def test_awq_factors_are_not_dropped(tmp_path):
    tensors, config, _, _ = CASES["ModelOpt"]["nvfp4"]
    write(tmp_path, {**tensors, "m.pre_quant_scale": np.ones(fixtures.K)}, config)
    refused(tmp_path, "'m.weight'", "pre_quant_scale")


def test_damaged_files(tmp_path):
    file = write(tmp_path, {"a": np.ones(4), "b\n": np.ones(4)}) / "model.safetensors"
    header, data = split(file)
    for change, words in [
        ({"data_offsets": [64, 96]}, ["outside the file"]),
        ({"data_offsets": [8, 40]}, ["overlap"]),
        ({"shape": [5]}, ["40 bytes apart"]),
        ({"shape": [-4]}, ["shape"]),
        ({"shape": [0, 2**60, 2**60], "data_offsets": [0, 0]}, ["shape"]),
        ({"dtype": "F7"}, ["dtype"]),
    ]:
        join(file, {**header, "b\n": header["b\n"] | change}, data)
        refused(file, r"'b\n'", *words)
    join(file, header, data[:-1])
    refused(file, r"'b\n'", "truncated")
    for content, word in [
        (file.read_bytes()[:30], "truncated"),
        (b"", "truncated"),
        (struct.pack("<Q", 10**8 + 1) + b"{}", "limit is 100,000,000"),
        (struct.pack("<Q", 15) + b'{"a":{},"a":{}}', "twice"),
        (b"GGML" * 9, "not a safetensors"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ]:
        unlock_files()
        file.write_bytes(content)
        refused(file, word)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickles_are_not_read(tmp_path, zipped):
    file = tmp_path / "pytorch_model.bin"
    torch.save({"w": torch.ones(2)}, file, _use_new_zipfile_serialization=zipped)
    refused(file, "pickle")
    refused(tmp_path, "pickle", file.name)


JUNK = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**70,
    0.5,
    "",
    "re:(",
    "U8",
    "F4",
    [],
    [0],
    [1, 1],
    [[]],
    {},
    {"": 1},
]


def mutated(value, rng):
    """With one node replaced, removed or nudged. JSON inside a string is entered too."""
    if isinstance(value, str) and value.startswith('{"') and rng.random() < 0.9:
        return json.dumps(mutated(json.loads(value), rng))
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        value = copy.copy(value)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.1:
            del value[key]
        else:
            value[key] = mutated(value[key], rng)
        return value
    if isinstance(value, list) and rng.random() < 0.7:
        return rng.choice([value[::-1], [*value, 1], [1, *value]])
    return rng.choice(JUNK)


def fuzz(folder, rounds, rng):
    file, settings = folder / "model.safetensors", folder / "config.json"
    (header, data), config = split(file), settings.exists() and json.loads(settings.read_text())
    opened = 0
    for _ in range(rounds):
        in_config = config and rng.random() < 0.5
        join(file, header if in_config else mutated(header, rng), data)
        if config:
            settings.write_text(json.dumps(mutated(config, rng) if in_config else config))
        if rng.random() < 0.1:
            content = bytearray(file.read_bytes())
            content[rng.randrange(len(content) - len(data))] = rng.randrange(256)
            file.write_bytes(content)
        try:
            checkpoint = fb.load(folder)
        except ValueError as error:
            assert "\n" not in str(error)  # noqa: PT017
            continue
        opened += 1
        assert all(  # what opens must also read
            isinstance(value, np.ndarray) or fb.dequantize(value).shape == value.shape
            for value in checkpoint.values()
        )
        del checkpoint
    return opened


@pytest.mark.parametrize(("convention", "variant"), EVERY_CASE)
def test_fuzzed_headers_and_configurations(tmp_path, convention, variant):
    write(tmp_path, *CASES[convention][variant][:3])
    assert fuzz(tmp_path, 150, random.Random(0)) < 150


def test_fuzzed_files_of_our_own(tmp_path):
    x = np.ones((3, 32))
    tensors = {"a.weight": fb.quantize(x, "nvfp4"), "b": fb.quantize(x, "mxfp6")}
    fb.save(tmp_path, {**tensors, "c": x.astype("float8_e3m4")})
    assert 0 < fuzz(tmp_path, 1500, random.Random(0)) < 1500
