"""OpenAI's routes for one model.

The model has one thread, on which requests take turns: two at once would each run at half the
speed, and would draw from one random generator. Everything else happens on the event loop.
"""

from __future__ import annotations

import asyncio
import base64
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, TypeVar

import pydantic
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from fewbits.caching import cached_property
from fewbits.cli import requests
from fewbits.cli.running import Loaded
from fewbits.torch import generation
from fewbits.torch.embedding import Embedder
from fewbits.torch.generation import Answer, Conversation, Sampling

_LONGEST_BODY = 1 << 25  # bytes
_DEFAULT_TOKENS = 4096  # for a model that states no context
_Body = TypeVar("_Body", bound=pydantic.BaseModel)
_Handler = Callable[[Request], Awaitable[Response]]


def _failure(status: int, message: str, code: str | None = None) -> Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": kind, "param": None, "code": code}
    return Response(json.dumps({"error": error}), status, media_type="application/json")


def _as_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _failure(error.status_code, error.detail)
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        place = ".".join(str(x) for x in first["loc"] if "[" not in str(x)) or "the body"
        return _failure(400, f"{place}: {first['msg'].removeprefix('Value error, ')}.")
    is_long = isinstance(error, generation.TooLongError)
    status = 400 if isinstance(error, ValueError | ClientDisconnect) else 500
    return _failure(
        status, str(error).removeprefix("serve: "), "context_length_exceeded" if is_long else None
    )


async def _parsed(request: Request, kind: type[_Body]) -> _Body:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LONGEST_BODY:
            raise HTTPException(413, f"the body is over the limit of {_LONGEST_BODY:,} bytes.")
    return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))


async def _while_connected(request: Request, work: Awaitable[Response]) -> Response:
    """Cancel the work if the client hangs up, which is all that is left for it to say."""
    tasks = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return tasks[0].result() if tasks[0].done() else Response(status_code=499)
    finally:
        for task in tasks:
            task.cancel()


class _Reply:
    """One answer to a prompt, in the shapes that the chat route or the completion route gives."""

    def __init__(self, model: str, ids: list[int], is_chat: bool) -> None:
        self.ids, self._is_chat = ids, is_chat
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._header = {"id": name, "created": int(time.time()), "model": model}

    def usage(self, answer: Answer) -> dict[str, Any]:
        counts = {"prompt_tokens": len(self.ids), "completion_tokens": answer.new_tokens}
        details = {"prompt_tokens_details": {"cached_tokens": answer.cached}}
        return {"usage": counts | {"total_tokens": sum(counts.values())} | details}

    def body(self, key: str, text: str, ended: Answer | None, is_first: bool) -> dict[str, Any]:
        """`key` is "message" for the whole answer, and "delta" for a piece of it."""
        reason = ended and ("stop" if ended.is_complete else "length")
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        choice = {key: message} if self._is_chat else {"text": text}
        kind = (
            "chat.completion" + ".chunk" * (key == "delta") if self._is_chat else "text_completion"
        )
        choices = [{"index": 0, **choice, "logprobs": None, "finish_reason": reason}]
        return {**self._header, "object": kind, "choices": choices}


class Server:
    """`hosts` are the names under which it may be asked, or None for any."""

    def __init__(
        self, name: str, loaded: Loaded, key: str | None, hosts: Collection[str] | None
    ) -> None:
        self._name, self._loaded, self._key, self._hosts = name, loaded, key, hosts
        self._worker, self._started = ThreadPoolExecutor(1), int(time.time())
        if not generation.is_text_to_text(loaded.model):
            _ = self._embedder  # or there would be nothing to serve

    @cached_property
    def _conversation(self) -> Conversation:
        return Conversation("serve", self._loaded.model, self._loaded.tokenizer)

    @cached_property
    def _embedder(self) -> Embedder:
        loaded = self._loaded
        return Embedder("serve", loaded.model, loaded.tokenizer, loaded.source)

    def app(self) -> Starlette:
        posts = {
            "chat/completions": self._chat,
            "completions": self._complete,
            "embeddings": self._embed,
        }
        routes = [
            Route(f"/v1/{path}", self._guarded(x), methods=["POST"]) for path, x in posts.items()
        ]
        routes += [Route(f"/v1/models{x}", self._guarded(self._models)) for x in ("", "/{id:path}")]
        routes.append(Route("/health", self._health))
        handled = (HTTPException, ValueError, ClientDisconnect, Exception)
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _as_response))

    def _guarded(self, handler: _Handler) -> _Handler:
        async def guarded(request: Request) -> Response:
            # A web page can point a name of its own at this machine, and then read the answers.
            if self._hosts and request.url.hostname not in self._hosts:
                raise HTTPException(403, "this server answers only as localhost. See --host.")
            given = request.headers.get("authorization", "").encode()
            if self._key and not secrets.compare_digest(given, f"Bearer {self._key}".encode()):
                raise HTTPException(401, "the API key is missing or wrong.")
            return await handler(request)

        return guarded

    @staticmethod
    async def _health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        model = {
            "id": self._name,
            "object": "model",
            "created": self._started,
            "owned_by": "fewbits",
        }
        is_one = request.path_params.get("id")  # any name means this model, as in the other routes
        return JSONResponse(model if is_one else {"object": "list", "data": [model]})

    async def _chat(self, request: Request) -> Response:
        body, conversation = await _parsed(request, requests.Chat), self._conversation
        if not self._loaded.tokenizer.chat_template:
            raise ValueError("the model has no chat template. /v1/completions continues a text.")
        ids = await asyncio.to_thread(conversation.tokens, [x.plain() for x in body.messages])
        return await self._generate(request, body, _Reply(self._name, ids, is_chat=True))

    async def _complete(self, request: Request) -> Response:
        body = await _parsed(request, requests.Completion)
        ids = await asyncio.to_thread(self._conversation.tokens, "".join(body.prompt))
        return await self._generate(request, body, _Reply(self._name, ids, is_chat=False))

    def _run(self, ids: list[int], sampling: Sampling, seed: int | None, answer: Answer) -> None:
        generation.seed(seed)
        self._conversation.answer(ids, sampling, answer)

    async def _generate(
        self, request: Request, body: requests.Chat | requests.Completion, reply: _Reply
    ) -> Response:
        loop, pieces = asyncio.get_running_loop(), asyncio.Queue[str | None]()
        sampling = body.sampling(generation.context_of(self._loaded.model) or _DEFAULT_TOKENS)

        def write(text: str) -> None:
            if text and body.stream and not loop.is_closed():
                loop.call_soon_threadsafe(pieces.put_nowait, text)

        answer = Answer(self._loaded.tokenizer, sampling.stop, write)
        if (
            isinstance(body, requests.Completion)
            and not self._loaded.model.config.is_encoder_decoder
        ):
            answer.keep_first_space()

        async def texts() -> AsyncGenerator[str]:
            """Once nobody waits for these, the work ends at its next token, or never starts."""
            work = loop.run_in_executor(
                self._worker, self._run, reply.ids, sampling, body.seed, answer
            )
            work.add_done_callback(lambda _: pieces.put_nowait(None))
            try:
                while text := await pieces.get():
                    yield text
                await work
            finally:
                answer.is_over = True
                work.cancel()

        async def whole() -> Response:
            await anext(texts(), None)
            return JSONResponse(
                reply.body("message", answer.text, answer, True) | reply.usage(answer)
            )

        async def events() -> AsyncIterator[str]:
            yield _event(reply.body("delta", "", None, True))
            async with aclosing(texts()) as stream:
                async for text in stream:
                    yield _event(reply.body("delta", text, None, False))
            yield _event(last := reply.body("delta", "", answer, False))
            if (body.stream_options or {}).get("include_usage"):
                yield _event(last | {"choices": []} | reply.usage(answer))
            yield "data: [DONE]\n\n"

        if not body.stream:
            return await _while_connected(request, whole())
        return StreamingResponse(
            events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )

    async def _embed(self, request: Request) -> Response:
        body = await _parsed(request, requests.Embeddings)
        return await _while_connected(request, self._embeddings(body))

    async def _embeddings(self, body: requests.Embeddings) -> Response:
        embedder, loop, data = self._embedder, asyncio.get_running_loop(), {}
        texts = await asyncio.to_thread(lambda: list(map(embedder.tokens, body.texts())))
        for batch in embedder.batches(texts):
            chosen = [texts[i] for i in batch]
            rows = await loop.run_in_executor(self._worker, embedder.embed, chosen, body.dimensions)
            for i, row in zip(batch, rows.numpy(), strict=True):
                is_text = body.encoding_format == "base64"
                vector = base64.b64encode(row.tobytes()).decode() if is_text else row.tolist()
                data[i] = {"object": "embedding", "index": i, "embedding": vector}
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, texts)))
        listed = [data[i] for i in range(len(texts))]
        return JSONResponse({"object": "list", "data": listed, "model": self._name, "usage": usage})


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
