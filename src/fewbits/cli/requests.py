"""The bodies of OpenAI's requests. What would change an answer and is not done here is refused."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fewbits.torch.generation import Sampling

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
# The options that we lack, each with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(
        ("presence_penalty", "frequency_penalty", "logprobs", "top_logprobs", "echo"), (0,)
    ),
    **dict.fromkeys(("tools", "functions", "logit_bias", "suffix"), ([], {}, "")),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "tool_choice": ("none", "auto"),
}


class _Generating(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # other servers take -1 or 0 for no limit
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_unsupported(cls, given: Any) -> Any:
        for key, neutral in _NEUTRAL.items() if isinstance(given, dict) else ():
            if given.get(key) not in (None, *neutral):
                raise ValueError(f"{key} is not supported. Leave it out")
        return given

    def sampling(self, most_tokens: int) -> Sampling:
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        tokens = self.max_completion_tokens or self.max_tokens or most_tokens
        temperature = 1.0 if self.temperature is None else self.temperature
        top_k = self.top_k and max(self.top_k, 0)
        return Sampling(
            tokens, temperature, self.top_p, self.repetition_penalty, stop, top_k, self.min_p
        )


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Text] | str

    @model_validator(mode="before")
    @classmethod
    def _refuse_calls(cls, given: Any) -> Any:
        for key in ("tool_calls", "function_call") if isinstance(given, dict) else ():
            if given.get(key):
                raise ValueError(f"{key} is not supported. Leave it out")
        return given

    def plain(self) -> dict[str, str]:
        text = (
            self.content
            if isinstance(self.content, str)
            else "\n".join(x.text for x in self.content)
        )
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class Chat(_Generating):
    messages: list[_Message] = Field(min_length=1)


class Completion(_Generating):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]


class Embeddings(BaseModel):
    input: str | list[int] | Annotated[list[str] | list[list[int]], Field(max_length=2048)]
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = Field(None, ge=1)

    def texts(self) -> list[Any]:
        is_one = isinstance(self.input, str) or all(isinstance(x, int) for x in self.input)
        return [self.input] if is_one else list(self.input)
