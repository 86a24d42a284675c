"""After a write, a folder is the old model whole or the new one whole, with the user's files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
import transformers
from harness import snapshot
from safetensors.numpy import save_file

import fewbits as fb
import fewbits.torch as fbt

FP8 = ("--scheme", "fp8")


def packed(factor):
    model = toys.toy("LlamaForCausalLM")
    model.lm_head.weight.data *= factor
    fbt.quantize_(model, "fp8")
    return model


def folder_of(path, width=4, **others):
    """A small dense model, and files whose names have `_` for their last dot."""
    config = {"model_type": "llama", "hidden_size": width}
    fb.save(path, {"up.weight": np.ones((2, width))}, config=config)
    add(path, **others)
    return path


def add(path, **files):
    path.mkdir(exist_ok=True)
    for name, text in files.items():
        (path / ".".join(name.rsplit("_", 1))).write_text(text)


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("sizes", [("1GB", "40KB"), ("40KB", "1GB"), ("40KB", "90KB")])
def test_save_pretrained_leaves_no_old_weights(tmp_path, sizes):
    packed(1).save_pretrained(tmp_path / "both", max_shard_size=sizes[0])
    add(tmp_path / "both", notes_txt="mine", tokenizer_json="{}")
    for name in ("both", "fresh"):
        (new := packed(2)).save_pretrained(tmp_path / name, max_shard_size=sizes[1])
    assert names(tmp_path / "both") == names(tmp_path / "fresh") | {"notes.txt", "tokenizer.json"}
    assert torch.equal(
        toys.outputs(fbt.from_pretrained(tmp_path / "both", fuse=False)), toys.outputs(new)
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_unfinished_save_pretrained_changes_nothing(tmp_path, monkeypatch, error):
    packed(1).save_pretrained(tmp_path / "model", max_shard_size="40KB")
    before, write = snapshot(tmp_path), transformers.modeling_utils.safe_save_file

    def write_one(tensors, name, **options):
        if "00002-of" in name:
            raise error
        write(tensors, name, **options)

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", write_one)
    for size in ("40KB", "90KB"):
        with pytest.raises(error):
            packed(2).save_pretrained(tmp_path / "model", max_shard_size=size)
        assert snapshot(tmp_path) == before


def test_save_pretrained_with_its_other_options(tmp_path, monkeypatch):
    (model := packed(1)).save_pretrained(tmp_path / "model")
    before = snapshot(tmp_path)
    packed(2).save_pretrained(tmp_path / "model", False)  # not the main process
    with pytest.raises(FileExistsError, match="variant"):
        model.save_pretrained(tmp_path / "model", variant="fp8")
    with pytest.raises(ValueError, match="state_dict has others"):
        model.save_pretrained(tmp_path / "model", state_dict=packed(2).state_dict())
    with pytest.raises(NotADirectoryError):
        model.save_pretrained(tmp_path / "model" / "config.json")
    assert snapshot(tmp_path) == before

    class Hub:
        def __init__(self, token):
            self.repo_id = token

        def create_repo(self, name, **_):
            return Hub(f"{self.repo_id}/{name}")

        def upload_folder(self, repo_id, folder_path, allow_patterns, **_):
            uploads[repo_id] = {name: (folder_path / name).read_bytes() for name in allow_patterns}

    uploads = {}
    monkeypatch.setattr("huggingface_hub.HfApi", Hub)
    add(tmp_path / "model", notes_txt="mine")
    model.save_pretrained(
        tmp_path / "model", push_to_hub=True, token="me", state_dict=model.state_dict()
    )
    saved = {path.name: path.read_bytes() for path, x in before.items() if x}
    assert uploads == {"me/model": saved}


@pytest.mark.parametrize("old_was_converted", [False, True])
def test_nothing_of_the_old_model_stays(tmp_path, run, old_was_converted):
    old = {"chat_template_jinja": "old", "merges_txt": "old", "generation_config_json": "{}"}
    if old_was_converted:
        source = folder_of(tmp_path / "a", **old, LICENSE="old", NOTICE="old", modeling_py="old")
        run("quantize", source, tmp_path / "out", *FP8)
    else:
        folder_of(tmp_path / "out", **old)
    mine = {"notes_txt": "mine", "train_py": "mine", "results_json": "{}", "README_md": "mine"}
    add(tmp_path / "out", **mine, **{"model-best-of-3_safetensors": "mine"})
    new = folder_of(tmp_path / "b", tokenizer_config_json='{"chat_template": "new"}', LICENSE="new")
    run("quantize", new, tmp_path / "out", *FP8)
    kept = {"notes.txt", "train.py", "results.json", "README.md", "model-best-of-3.safetensors"}
    assert names(tmp_path / "out") == names(new) | kept
    assert (tmp_path / "out" / "LICENSE").read_text() == "new"


def test_a_tokenizer_that_was_added_to_the_same_model_stays(tmp_path, run):
    run("quantize", source := folder_of(tmp_path / "a"), out := tmp_path / "out", *FP8)
    add(out, tokenizer_json="{}")
    run("quantize", source, out, "--scheme", "fp8-tensor")
    assert "tokenizer.json" in names(out)
    other = folder_of(tmp_path / "b", width=8)
    assert "tokenizer.json would be removed" in run("quantize", other, out, *FP8, status=1)


def test_copied_files_are_still_known_after_other_weights_were_saved(tmp_path, run):
    source = folder_of(tmp_path / "a", LICENSE="old", tokenizer_json="{}")
    run("quantize", source, out := tmp_path / "out", *FP8)
    with pytest.warns(UserWarning, match="held another model. Its tokenizer.json stay"):
        packed(1).save_pretrained(out)
    (out / "generation_config.json").unlink()
    fb.save(out, fb.load(out))
    run("quantize", folder_of(tmp_path / "b"), out, *FP8)
    assert names(out) == {"config.json", "model.safetensors"}


def test_shards_of_any_name_go_with_their_index(tmp_path):
    folder = folder_of(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "part1.safetensors")
    index = {"weight_map": {"up.weight": "part1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    fb.save(folder, {"w": np.ones(1)})
    assert names(folder) == {"config.json", "model.safetensors"}


def test_a_file_that_may_be_the_users_own_is_never_replaced(tmp_path, run):
    source = folder_of(tmp_path / "source", LICENSE="theirs")
    add(tmp_path / "a", config_json='{"model_type": "cnn", "port": 80}')
    add(tmp_path / "b", LICENSE="mine")
    add(tmp_path / "c", config_json="not JSON")
    run("quantize", source, tmp_path / "d", *FP8)
    add(tmp_path / "d", LICENSE="theirs, with my own terms")
    folder_of(tmp_path / "e", pytorch_model_bin="of the old model")
    add(tmp_path / "f", adapter_model_safetensors="of another model")
    add(tmp_path / "g", config_json='{"lr": 3}')
    save_file({"w": np.ones(1)}, tmp_path / "g" / "model.safetensors")
    before = snapshot(tmp_path)
    files = "config.json LICENSE config.json LICENSE pytorch_model.bin adapter_model.safetensors"
    for name, file in zip("abcdefg", [*files.split(), "config.json"], strict=True):
        assert str(tmp_path / name / file) in run(
            "quantize", source, tmp_path / name, *FP8, status=1
        )
    with pytest.raises(FileExistsError, match=r"config\.json would be replaced"):
        fb.save(tmp_path / "a", fb.load(source))
    with pytest.raises(FileExistsError, match=r"config\.json would be replaced"):
        packed(1).save_pretrained(tmp_path / "a")
    assert snapshot(tmp_path) == before


def test_a_model_may_join_its_own_configuration_and_pickle(tmp_path):
    (model := packed(1)).config.save_pretrained(tmp_path)
    add(tmp_path, pytorch_model_bin="the same model")
    model.save_pretrained(tmp_path)
    assert names(tmp_path) >= {"pytorch_model.bin", "model.safetensors"}


@pytest.mark.parametrize("name", ["model.safetensors", "MODEL.SAFETENSORS"])
def test_a_new_file_does_not_take_the_sources_place(tmp_path, run, name):
    toys.toy("LlamaForCausalLM").save_pretrained(sharded := tmp_path / "a", max_shard_size="200KB")
    fb.save(tmp_path / "b" / "unet.safetensors", {"up.weight": np.ones((2, 2))})
    (tmp_path / "link").symlink_to(sharded)
    before = snapshot(tmp_path)
    for source, file in [("a", f"a/{name}"), ("a", f"link/{name}"), ("b", "b/fp8.safetensors")]:
        assert "holds the source" in run(
            "quantize", tmp_path / source, tmp_path / file, *FP8, status=1
        )
    with pytest.raises(FileExistsError, match="hide the shards"):
        fb.save(sharded / name, {})
    assert snapshot(tmp_path) == before
    run("quantize", tmp_path / "b" / "unet.safetensors", tmp_path / "b" / "FP8.SAFETENSORS", *FP8)
    assert (tmp_path / "b" / "FP8.SAFETENSORS").is_file()


def test_a_link_is_followed(tmp_path):
    for link, target in [("a.safetensors", "blob"), ("folder", "elsewhere")]:
        (tmp_path / link).symlink_to(target)
        for value in (1, 2):  # at first the target does not exist
            fb.save(tmp_path / link, {"w": np.full(1, value)})
            assert (tmp_path / link).is_symlink()
            assert fb.load(tmp_path / target)["w"] == value


def test_weights_that_a_folder_only_links_to_are_left_alone(tmp_path):
    """As in the hub's cache, where several revisions share a file."""
    folder = folder_of(tmp_path / "model")
    shutil.move(folder / "model.safetensors", blob := tmp_path / "blob")
    (folder / "model.safetensors").symlink_to(blob)
    fb.save(folder, {"w": np.ones(1)})
    assert (list(fb.load(folder)), list(fb.load(blob))) == (["w"], ["up.weight"])


def test_at_no_moment_does_a_mixture_load(tmp_path, run, monkeypatch):
    """As if the process were killed after any one rename."""
    run("quantize", folder_of(tmp_path / "a", tokenizer_json="4"), out := tmp_path / "out", *FP8)
    new, rename, seen = folder_of(tmp_path / "b", width=8, tokenizer_json="8"), Path.rename, []

    def watched(path, target):
        rename(path, target)
        if (out / "model.safetensors").exists():
            model, tokenizer = fb.load(out), int((out / "tokenizer.json").read_text())
            seen.append({model["up.weight"].shape[1], model.config["hidden_size"], tokenizer})

    monkeypatch.setattr(Path, "rename", watched)
    run("quantize", new, out, *FP8)
    assert seen == [{8}]


def test_old_files_that_cannot_be_put_back_are_not_deleted(tmp_path, monkeypatch):
    old = (folder_of(tmp_path / "model") / "model.safetensors").read_bytes()
    rename, calls = Path.rename, iter(range(99))

    def failing(path, target):
        if next(calls):
            raise OSError("the disk has gone")
        rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(OSError, match="has gone"):
        fb.save(tmp_path / "model", {"w": np.ones(1)})
    assert old in snapshot(tmp_path).values()
