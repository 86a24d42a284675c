"""`fewbits evaluate`, beside the same sums in plain torch."""

import json

import chatting
import pytest
import torch
import transformers
from fusing import tokens

import fewbits.torch as fbt
from fewbits.torch.evaluation import Estimate

IDS = tokens(1, 200)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{i}" for i in IDS[0].tolist()), encoding="utf-8-sig")
    return chatting.saved(tmp_path / "model")


def test_the_figures_are_those_of_their_definitions(folder, run, without_gradients):
    given = "evaluate", folder, "--text", folder.parent / "text", "--scheme", "q4_0"
    report = json.loads(run(*given, "--json", "--plot", chart := folder.parent / "chart.svg"))
    dense = transformers.AutoModelForCausalLM.from_pretrained(folder)
    a, b = (x(IDS, labels=IDS) for x in (fbt.from_pretrained(folder, "q4_0", fuse=False), dense))
    ours, theirs = (x.logits[0, :-1].log_softmax(-1) for x in (a, b))
    wanted = {
        "perplexity": a.loss.exp(),
        "perplexity_ratio": (a.loss - b.loss).exp(),
        "kl_divergence": torch.nn.functional.kl_div(
            ours, theirs, reduction="batchmean", log_target=True
        ),
        "top1_agreement": (ours.argmax(-1) == theirs.argmax(-1)).float().mean(),
    }
    (row,) = report["models"]
    assert {key: row[key] for key in wanted} == pytest.approx(
        {k: float(x) for k, x in wanted.items()}, rel=1e-3
    )
    assert report["tokens"] == 199
    assert all(row[f"{key}_error"] > 0 for key in wanted)
    assert chart.stat().st_size
    assert f"{row['kl_divergence']:.5f}" in run(*given)


def test_a_model_is_no_distance_from_itself(folder, run):
    report = json.loads(run("evaluate", folder, "--against", folder, "--tokens", 64, "--json"))
    assert [report["models"][0][x] for x in ("kl_divergence", "top1_agreement")] == [0, 1]
    assert "KL" not in run("evaluate", folder, "--tokens", 64)


def test_the_standard_error_allows_for_neighbours_that_are_alike():
    distinct = torch.randn(400, generator=torch.Generator().manual_seed(0))
    assert Estimate.of(distinct.repeat_interleave(64)).error == pytest.approx(1 / 20, rel=0.15)


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "is empty"), ("w1 w2".encode("utf-16"), "UTF-8"), (b"w1", "too short")],
)
def test_a_bad_text_is_refused(content, words, folder, run):
    (file := folder.parent / "bad").write_bytes(content)
    assert words in run("evaluate", folder, "--text", file, status=1)


def test_models_that_cannot_be_compared_are_refused(folder, run):
    other, encoder = (
        chatting.saved(folder.parent / "b", vocab_size=128),
        chatting.saved(folder.parent / "c", "bert"),
    )
    assert "has 128 tokens" in run("evaluate", other, "--against", folder, status=1)
    assert "not a causal" in run("evaluate", encoder, status=1)
    assert "is not quantized" in run("evaluate", folder, "--activations", "int8", status=1)
    (file := folder.parent / "words").write_text("w1 w90 w2")
    short = chatting.saved(folder.parent / "d", vocab_size=64)
    assert "gives number 90" in run("evaluate", short, "--text", file, status=1)
