import importlib
import json
import os
import sys
import weakref
from collections import UserDict
from pathlib import Path

import numpy as np
import pytest
import torch
from fixtures import CASES
from harness import DATA, snapshot
from oracles import FLOATS, INTEGERS, assert_same
from safetensors import safe_open
from safetensors.torch import load_file
from scheme_cases import OWN, parts

import fewbits as fb
from fewbits.checkpoints import container
from fewbits.formats.schemes import SCHEMES

saving = importlib.import_module("fewbits.checkpoints.save")


def assert_identical(a, b):
    assert a.shape == b.shape
    if isinstance(b, fb.Quantized):
        assert (a.scheme, a.global_scale) == (b.scheme, b.global_scale)
        assert a.global_divisor == b.global_divisor
        assert_identical(a.data, b.data)
        assert_identical(a.scale, b.scale)
        assert parts(a) == parts(b)
    else:
        assert (a.dtype, a.tobytes()) == (b.dtype, b.tobytes())


def everything(rng):
    x = rng.uniform(0.5, 3, (5, 96))
    tensors = {name: x.astype(name).T[::-2] for name in [*FLOATS, *INTEGERS, "bool", "complex64"]}
    tensors |= {"scalar": np.array(1.5), "empty": np.ones((0, 3)), 'é "\n': x[0, :1]}
    for i, scheme in enumerate([*SCHEMES, *OWN.values(), fb.Scheme("e3m2", (2, 5), "bf16")]):
        shapes = {"whole.weight": x, "ragged.weight": x[:, :37], "stack": np.stack([x, -x]), "s": 2}
        with fb.use("reference"):  # which has nothing to compile
            tensors |= {f"{i}.{name}": fb.quantize(y, scheme) for name, y in shapes.items()}
    q = fb.quantize(x, "nvfp4")
    for i, factors in enumerate(
        [{"global_divisor": 3.3}, {"global_scale": 3, "global_divisor": 7}]
    ):
        tensors[f"factors.{i}.weight"] = fb.Quantized(q.data, q.scale, "nvfp4", **factors)
    return {
        **tensors,
        "rows.weight": q[::-2],
        "x.weight_scale": x,
        "y.weight": x.astype("float8_e5m2"),
    }


@pytest.mark.parametrize("name", ["one.safetensors", "new/folder", "shards"])
def test_everything_comes_back_bit_for_bit(tmp_path, rng, monkeypatch, name):
    monkeypatch.setattr(saving, "SHARD_BYTES", 9000 if name == "shards" else 1 << 30)
    tensors = everything(rng)
    fb.save(tmp_path / name, tensors)
    loaded = fb.load(tmp_path / name)
    assert set(loaded) == set(tensors)
    for key, value in tensors.items():
        assert_identical(loaded[key], value)
    files = list(tmp_path.rglob("*.safetensors"))
    assert (len(files) > 1) == (name == "shards")
    theirs = {key: value for file in files for key, value in load_file(file).items()}
    assert_same(theirs["bfloat16"].float(), tensors["bfloat16"])
    assert not list(tmp_path.rglob(".*"))


def test_any_library_and_packed_weights(tmp_path, rng):
    x = rng.standard_normal((70, 64), np.float32)
    q = fb.quantize(torch.from_numpy(x), "mxfp4")
    tensors = {
        "t": torch.tensor(x, requires_grad=True).T,
        "j": pytest.importorskip("jax.numpy").asarray(x),
        "b": x.astype(">f4"),
    }
    fb.save(tmp_path, {**tensors, "q": q, "p": fb.pack(q), "plain": fb.pack(x)})
    loaded = fb.load(tmp_path)
    for name in ("j", "b", "plain"):
        assert_identical(loaded[name], x)
    assert_identical(loaded["t"], x.T)
    assert_identical(loaded["p"], fb.to_numpy(q))
    assert_identical(loaded["q"], fb.to_numpy(q))


def test_what_has_no_public_form_cannot_be_taken_for_a_weight(tmp_path):
    x, model = np.ones((4, 32)), torch.nn.Module()
    model.a, model.embed_tokens = torch.nn.Linear(32, 4), torch.nn.Embedding(4, 32)
    tensors = {
        "a.weight": fb.quantize(x, fb.Scheme("e3m2", (1, 32), "e8m0")),
        "embed_tokens.weight": fb.quantize(x, "fp8"),
    }
    fb.save(tmp_path, tensors, config={"quantization_config": {"quant_method": "fp8"}, "n": 1})
    with pytest.raises(RuntimeError, match=r"(?s)mismatch for a.weight.*for embed_tokens.weight"):
        model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["fewbits"])["version"] == 3
    assert fb.load(tmp_path).config == {"n": 1}


def test_a_model_that_others_cannot_read_gets_a_warning(tmp_path):
    tensors = {"h.0.mlp.c_fc.weight": fb.quantize(np.ones((4, 32)), "fp8")}
    with pytest.warns(UserWarning, match="only fewbits can read 1"):
        fb.save(tmp_path, tensors, config={"model_type": "gpt2"})


@pytest.mark.filterwarnings("ignore:save")
@pytest.mark.parametrize("factor", ["global_scale", "global_divisor"])
def test_gpt_oss_experts_keep_a_global_factor_of_zero(tmp_path, factor):
    q, name = fb.quantize(np.ones((2, 3, 32)), "mxfp4"), "mlp.experts.down_proj"
    q = fb.Quantized(q.data, q.scale, "mxfp4", **{factor: 0})
    fb.save(tmp_path, {name: q}, config={"model_type": "gpt_oss"})
    assert_identical(fb.load(tmp_path)[name], q)


def test_a_convention_laid_out_by_hand_is_kept(tmp_path):
    tensors, config, _, expected = CASES["compressed-tensors"]["channel"]
    fb.save(tmp_path, tensors, config={"quantization_config": config})
    assert_same(fb.dequantize(fb.load(tmp_path)["m.weight"]), expected["m.weight"])
    fb.save(tmp_path, tensors, config={"quantization_config": {"quant_method": "other"}})
    with pytest.raises(ValueError, match="unknown convention"):
        fb.load(tmp_path)


def test_files_of_format_version_1():
    stored = fb.load(DATA / "version1.safetensors")
    assert len(stored) == 5
    for value in stored.values():
        values = fb.dequantize(value) if isinstance(value, fb.Quantized) else value
        assert_same(values, np.tile([0.5, -1, 6, 0], (2, 8)))
    assert stored["nvfp4.weight"].global_scale == 0.5


def test_a_newer_format_is_refused(tmp_path):
    fb.save(file := tmp_path / "x.safetensors", {})
    file.write_bytes(file.read_bytes().replace(b'version\\":1', b'version\\":6'))
    with pytest.raises(ValueError, match="Upgrade fewbits"):
        fb.load(file)


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be replaced")
def test_a_checkpoint_can_be_saved_over_itself(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saving, "SHARD_BYTES", 1)
        fb.save(tmp_path, {"a": np.ones(9), "b": np.zeros(9)}, config={"n": 1})
    (tmp_path / "notes.txt").write_text("mine")
    old = fb.load(tmp_path)
    fb.save(tmp_path, {**old, "b": old["a"] + 1})
    assert set(os.listdir(tmp_path)) == {"config.json", "model.safetensors", "notes.txt"}
    assert (old["b"][0], fb.load(tmp_path)["b"][0], fb.load(tmp_path).config) == (0, 2, {"n": 1})


@pytest.fixture
def locking(monkeypatch):
    """As on Windows, a file cannot be renamed while it is mapped. Elsewhere that is simulated."""
    if sys.platform == "win32":
        return
    maps, mapped, rename = weakref.WeakKeyDictionary(), container.mapped, os.rename

    def recorded(path):
        maps[memory := mapped(path)] = Path(path)
        return memory

    def guarded(source, target):
        if {Path(source), Path(target)} & set(maps.values()):
            raise PermissionError(13, "The file is being used by another process")
        rename(source, target)

    monkeypatch.setattr(container, "mapped", recorded)
    monkeypatch.setattr(os, "rename", guarded)


@pytest.mark.usefixtures("locking")
@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_locked_file_is_refused_until_its_arrays_are_dropped(tmp_path, name):
    fb.save(path := tmp_path / name, {"a": np.ones(9)}, config={"n": 1})
    before, old = snapshot(tmp_path), fb.load(path)["a"]
    with pytest.raises(PermissionError, match=r"safetensors, because it is in use.*another path"):
        fb.save(path, Failing(a=old + 1, b=old + 2), config={"n": 2})  # so no weight is written
    assert snapshot(tmp_path) == before
    assert (old == 1).all()
    new = old + 1
    del old
    fb.save(path, {"a": new})
    assert (fb.load(path)["a"] == 2).all()


class Failing(UserDict):
    """Its last value can be read once, for the plan, but not again."""

    reads = 0

    def __getitem__(self, name):
        self.reads += 1
        if self.reads == 2 * len(self):
            raise KeyboardInterrupt
        return super().__getitem__(name)


@pytest.mark.parametrize("name", ["old", "old/model.safetensors", "new/a", "new/a.safetensors"])
def test_a_failure_changes_nothing(tmp_path, name):
    fb.save(tmp_path / "old", {"w": np.ones(3)}, config={"n": 1})
    before, q = snapshot(tmp_path), fb.quantize(np.ones((1, 1)), "fp8")
    for tensors, error in [
        (Failing(a=np.ones(9), b=np.ones(9)), KeyboardInterrupt),
        ({"a": np.ones(1), "b": "text"}, TypeError),
        ({1: np.ones(1)}, TypeError),
        ({"a.weight": q, "a.weight_scale": np.ones(1)}, ValueError),
        ({"__metadata__": np.ones(1)}, ValueError),
    ]:
        with pytest.raises(error):
            fb.save(tmp_path / name, tensors)
        assert snapshot(tmp_path) == before


@pytest.mark.parametrize("failing", range(4))
def test_a_failed_rename_is_undone(tmp_path, monkeypatch, failing):
    fb.save(tmp_path / "old", {"w": np.ones(3)}, config={"n": 1})
    before, rename, calls = snapshot(tmp_path), Path.rename, iter(range(99))

    def unreliable(path, target):
        if next(calls) == failing:
            raise OSError("no room")
        rename(path, target)

    monkeypatch.setattr(Path, "rename", unreliable)
    with pytest.raises(OSError, match="no room"):
        fb.save(tmp_path / "old", {"w": np.zeros(3)}, config={"n": 2})
    assert snapshot(tmp_path) == before
