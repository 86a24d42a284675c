"""`fewbits serve` on a tiny model, through the openai client."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest
import torch
import transformers
import uvicorn
from chatting import continued, saved

from fewbits.cli import main
from fewbits.torch.generation import Conversation


@contextmanager
def serving(folder, *options, key="any"):
    """A client of the command, which runs on a thread of this process."""
    started, run = [], uvicorn.Server.run

    def noted(server, sockets):
        started.append((server, sockets[0].getsockname()[1]))
        run(server, sockets)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uvicorn.Server, "run", noted)
        thread = threading.Thread(
            target=main, args=(["serve", str(folder), "--port", "0", *options],)
        )
        thread.start()
        while not started and thread.is_alive():
            time.sleep(0.01)
    ((server, port),) = started
    direct = openai.DefaultHttpxClient(trust_env=False)
    try:
        yield openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=direct
        )
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), max_position_embeddings=400)


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as client:
        yield client


def ask(client, text, **options):
    options = {"temperature": 0, "max_tokens": 5} | options
    return client.chat.completions.create(
        model="x", messages=[{"role": "user", "content": text}], **options
    )


def test_whole_streamed_and_stopped(client, model):
    wanted = continued(model, "w5 w9 w8 w6", 5)
    whole = ask(client, [{"type": "text", "text": "w9 w8"}])
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (wanted, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 5)
    *chunks, last = ask(client, "w9 w8", stream=True, stream_options={"include_usage": True})
    assert "".join(x.choices[0].delta.content for x in chunks) == wanted
    assert [x.choices[0].finish_reason for x in chunks[-2:]] == [None, "length"]
    assert (last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == (9, 3)
    (stopped,) = ask(client, "w9 w8", stop=(word := wanted.split()[2])).choices
    assert (stopped.message.content, stopped.finish_reason) == (wanted.partition(word)[0], "stop")
    plain = client.completions.create(model="x", prompt="w5 w9 w8 w6", temperature=0, max_tokens=5)
    assert plain.choices[0].text == f" {wanted}"
    assert client.models.retrieve(str(model)).id == str(model)
    assert [x.id for x in client.models.list()] == [str(model)]


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_k": -1, "min_p": 1}])
def test_sampling_can_be_narrowed_to_one_token(client, option):
    narrowed = ask(client, "w9", temperature=2, seed=0, extra_body=option)
    assert narrowed.choices == ask(client, "w9").choices


def test_requests_at_once_get_the_answers_that_they_get_alone(client):
    def answer(i):
        chunks = ask(client, f"w{10 + i % 3}", temperature=1, seed=i, stream=True, max_tokens=12)
        return "".join(x.choices[0].delta.content for x in chunks)

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(answer, range(6)))
    assert together == list(map(answer, range(6)))
    assert len(set(together)) == 6


@pytest.mark.parametrize("stream", [False, True])
def test_the_work_ends_when_the_client_hangs_up(client, monkeypatch, stream):
    answers, answer = [], Conversation.answer

    def held(self, ids, sampling, own):
        answers.append(own)
        deadline = time.monotonic() + 20
        while len(answers) == 1 and not own.is_over and time.monotonic() < deadline:
            time.sleep(0.01)
        answer(self, ids, sampling, own)

    monkeypatch.setattr(Conversation, "answer", held)
    body = json.dumps({"prompt": "w9", "max_tokens": 300, "stream": stream})
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as line:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        line.sendall(f"{head}\r\n\r\n{body}".encode())
        while not answers:
            time.sleep(0.01)
    assert ask(client, "w9").usage.completion_tokens == 5
    assert answers[0].new_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context(client, stream):
    with pytest.raises(
        openai.BadRequestError, match="402 tokens, but the model takes 1 to 399"
    ) as error:
        ask(client, "w9 " * 400, stream=stream)
    assert error.value.code == "context_length_exceeded"
    assert ask(client, "w9 " * 395, max_tokens=99).usage.total_tokens == 400


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"n": 2}, "n is not supported"),
        ({"tools": [{"type": "function"}]}, "tools is not supported"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        (
            {
                "extra_body": {
                    "messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]
                }
            },
            "tool_calls is not supported",
        ),
        ({"temperature": -1}, "temperature"),
        ({"stop": [""]}, "stop"),
        ({"extra_body": {"messages": []}}, "messages"),
        (
            {"extra_body": {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}},
            "'text'",
        ),
    ],
)
def test_a_bad_request_is_told_why(client, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        ask(client, "w9", **options)


def test_it_answers_only_as_localhost(client):
    with pytest.raises(openai.PermissionDeniedError):
        ask(client, "w9", extra_headers={"Host": "example.test"})


def test_a_busy_port_fails_at_once(client, run):
    assert "cannot listen" in run("serve", "absent", "--port", client.base_url.port, status=1)


def test_embeddings_are_pooled_as_the_model_says(tmp_path):
    saved(tmp_path, "bert")
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    (tmp_path / "modules.json").write_text('[{"type": "models.Pooling", "path": "1_Pooling"}]')
    texts, dense = [[7, 8, 9, 10], [11], [12, 13]], transformers.AutoModel.from_pretrained(tmp_path)
    wanted = torch.stack([dense(torch.tensor([ids]))[0][0, 0].detach() for ids in texts])
    words = [" ".join(f"w{i}" for i in ids) for ids in texts]
    with serving(tmp_path, "--scheme", "fp32", "--api-key", "k", key="k") as client:
        for options in ({"input": words}, {"input": texts, "encoding_format": "float"}):
            got = [x.embedding for x in client.embeddings.create(model="x", **options).data]
            np.testing.assert_allclose(got, wanted / wanted.norm(dim=1, keepdim=True), atol=1e-5)
        for given in ("w9 " * 600, [96], "", []):
            with pytest.raises(openai.BadRequestError):
                client.embeddings.create(model="x", input=given)
        with pytest.raises(openai.BadRequestError, match="text to text"):
            ask(client, "w9")
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()


def test_stopping_during_an_answer_prints_no_traceback(model, monkeypatch, capfd):
    def endless(self, ids, sampling, answer):
        while not answer.is_over:
            time.sleep(0.01)

    monkeypatch.setattr(Conversation, "answer", endless)
    with serving(model) as client:
        stream = ask(client, "w9", stream=True)
    stream.close()
    assert "Traceback" not in capfd.readouterr().err
