"""`generate`, `chat` and `bench`, on a tiny model whose words are w0 to w95."""

import io
import json
import signal
import sys

import pytest
import torch
import transformers
from chatting import continued, saved

import fewbits as fb
from fewbits.cli import running
from fewbits.torch import generation


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), max_position_embeddings=40)


@pytest.fixture
def piped(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_the_default_is_said_and_is_fused(model, run):
    facts = json.loads(
        run("generate", model, "w9 w8", "--max-tokens", 5, "--system", "w7", "--json")
    )
    assert "Using q8_0 weights and int8 activations" in run.error
    assert facts["text"] == continued(model, "w4 w7 w5 w9 w8 w6", 5)
    assert (facts["prompt_tokens"], facts["new_tokens"], facts["unfused_steps"]) == (6, 5, {})
    assert (facts["schemes"], facts["activations"]) == (["q8_0"], "int8")
    facts = json.loads(
        run("generate", model, "w9", "--max-tokens", 3, "--scheme", "BF16", "--json")
    )
    assert (facts["schemes"], facts["unfused_steps"], "Using" in run.error) == ([], {}, False)


def test_a_prompt_on_standard_input(model, run, piped):
    wanted = run("generate", model, "w9\nw8", "--max-tokens", 4)
    for arguments in ([], ["-"]):
        piped(b"\xef\xbb\xbfw9\r\nw8\r\n")
        assert run("generate", model, *arguments, "--max-tokens", 4) == wanted
    for data, message in (
        (b" \n", "is empty"),
        (b"\xff", "not in UTF-8"),
        (b"w9 " * 9999, "characters"),
    ):
        piped(data)
        assert message in run("generate", model, status=1)


def test_sampling_stopping_and_threads(model, run, threads):
    def text(*options):
        return run("generate", model, "w9", "--max-tokens", 12, *options).strip()

    assert text("--top-p", 0.9, "--seed", 1) == text("--top-p", 0.9, "--seed", 1)
    assert text("--top-p", 0.9, "--seed", 1) != text("--top-p", 0.9, "--seed", 2)
    words = text("--repetition-penalty", 100).split()
    assert len(set(words)) == 12
    stop = f"{words[4][-1]} {words[5]} w"
    whole = " ".join(words)
    assert (
        text("--repetition-penalty", 100, "--stop", stop, "--stop", "x")
        == whole[: whole.index(stop)]
    )
    assert "12 out" not in run.error
    before = torch.get_num_threads()
    try:
        assert text("--repetition-penalty", 100, "--threads", 1) == whole
        assert fb.get_num_threads() == torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("generate", "w9", "--stop", ""), "--stop is empty"),
        (("generate", "w9", "--temperature", "inf"), "must be finite"),
        (("generate", "w9", "--raw", "--system", "w1"), "needs a chat template"),
        (("generate", "w9", "--scheme", "bf16", "--activations", "int8"), "needs packed weights"),
        (("chat", "--kv-cache", "nvfp4"), "scaled by itself"),
        (("bench",), "but the model takes 40"),
    ],
)
def test_what_is_refused(model, run, arguments, message):
    assert message in run(arguments[0], model, *arguments[1:], status=1)


def test_a_chat_keeps_its_cache_and_drops_what_does_not_fit(model, run, piped):
    piped(b"w9\n\nw8 w7\n/clear\nw9\n" + b"w3 w3 w3 w3 w3\n" * 4 + b"/exit\nw1\n")
    output = run("chat", model, "--max-tokens", 4, "--system", "w2", "--json")
    first, second, again, *later = map(json.loads, output.splitlines())
    assert first["text"] == again["text"] == continued(model, "w4 w2 w5 w9 w6", 4)
    assert second["text"] == continued(model, f"w4 w2 w5 w9 w6 {first['text']} w5 w8 w7 w6", 4)
    assert [x["cached_tokens"] for x in (first, second, again)] == [0, 8, 4]
    assert (len(later), later[-1]["unfused_steps"]) == (4, {})
    assert "first turn is dropped" in run.error


def test_a_chat_starts_its_cache_again_if_a_window_has_moved_on(tmp_path, run, piped):
    piped(b"w9\nw8\n/clear\nw9\n")
    output = run("chat", saved(tmp_path, "mistral"), "--max-tokens", 6, "--json")
    first, second, again = map(json.loads, output.splitlines())
    assert (again["text"], second["cached_tokens"], again["cached_tokens"]) == (first["text"], 8, 0)


@pytest.mark.parametrize("after", [0, 3])
def test_ctrl_c_stops_the_answer_and_not_the_chat(model, run, piped, monkeypatch, after):
    put, pressed = generation.Answer.put, []

    def interrupted(answer, value):
        put(answer, value)
        if answer.new_tokens == after and not pressed:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(generation.Answer, "put", interrupted)
    piped(b"w9\nw8\n")
    *first, second = map(json.loads, run("chat", model, "--max-tokens", 8, "--json").splitlines())
    said = f"w5 w9 w6 {first[0]['text']} " if after else ""
    assert second["text"] == continued(model, f"{said}w5 w8 w6", 8)
    assert [x["new_tokens"] <= after + 1 for x in first] == [True] * bool(after)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_bench(model, run):
    options = "--prompt-tokens", 20, "--new-tokens", 5, "--context", 9, "--rounds", 2
    facts = json.loads(run("bench", model, *options, "--kv-cache", "q8_0", "--json"))
    assert [len(x) for x in facts["rounds"].values()] == [2, 2]
    assert min(facts["prompt_tokens_per_second"], facts["generating_tokens_per_second"]) > 0
    assert "generating 5, after 9" in run("bench", model, *options)


def test_a_chat_with_a_recurrent_model(tmp_path, run, piped):
    config = transformers.MambaConfig(vocab_size=96, hidden_size=32, num_hidden_layers=1)
    transformers.MambaForCausalLM(config).save_pretrained(saved(tmp_path))
    piped(b"w9\nw8\n/clear\nw9\n")
    output = run("chat", tmp_path, "--max-tokens", 3, "--scheme", "fp32", "--json")
    first, _, again = map(json.loads, output.splitlines())
    assert again["text"] == first["text"]


def test_only_a_terminal_is_spared_control_characters(capsys, monkeypatch):
    write, text = running.writer(as_json=False), "\ta\u200cb\xa0\x1b[0m\n"
    write(text)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    write(text)
    assert capsys.readouterr().out == text + text.replace("\x1b", "?")
