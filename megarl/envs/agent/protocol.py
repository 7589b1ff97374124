"""Reads requests to OpenAI's chat completions API, and writes its answers and errors.

Answers are built from the `openai` package's types. Its request type would refuse what other
clients send, such as a message's `reasoning_content`, so requests have a small model of their own.
"""

import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic
from openai.types import CompletionUsage, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from megarl.renderers.messages import Message, Messages, as_openai, normalised, tool_schemas

# A client's settings that cannot change what is sampled.
_HARMLESS = frozenset(
    {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
    | {"prompt_cache_key", "prompt_cache_retention"}
)
_StopString = Annotated[str, pydantic.Field(max_length=256)]
_IDS = random.Random()  # the global generator is the user's


class ApiError(Exception):
    """This error rejects an agent's chat request, with an HTTP body in OpenAI's error format."""

    def __init__(self, status: int, message: str, code: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        error = ErrorObject(message=str(self), type="invalid_request_error", code=self.code)
        return {"error": error.model_dump()}


class _Body(pydantic.BaseModel, extra="allow"):
    messages: list[dict[str, Any]] = pydantic.Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    stop: _StopString | Annotated[list[_StopString], pydantic.Field(max_length=16)] | None = None
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


@dataclass(frozen=True)
class ChatRequest:
    """A chat request is an agent's call, with its messages and tools in megarl's own form.

    Attributes:
        reads_calls: tool calls are looked for in the reply.
        wants_usage: a stream ends with a chunk that counts the tokens.
        overruled: the names of its settings that the run's sampling settings replace.
    """

    messages: Messages
    tools: list[dict[str, Any]] | None
    reads_calls: bool
    allows_parallel_calls: bool
    stop: tuple[str, ...]
    max_tokens: int | None
    streams: bool
    wants_usage: bool
    model: Any
    overruled: list[str]

    @classmethod
    def read(cls, raw: bytes) -> "ChatRequest":
        """Parse the body of a request, or raise an ApiError that says what is wrong with it."""
        try:
            body = _Body.model_validate_json(raw)
            messages = normalised(body.messages)
            tools = tool_schemas(body.tools)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"])) or "the body"
            raise ApiError(400, f"{place}: {problem['msg']}", "invalid_value") from None
        except ValueError as error:
            raise ApiError(400, str(error), "invalid_value") from None

        extra = {key: value for key, value in (body.model_extra or {}).items() if value is not None}
        overruled = sorted(extra.keys() - _HARMLESS)
        if body.tool_choice not in (None, "auto", "none"):
            overruled.append("tool_choice")
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        return cls(
            messages,
            tools,
            reads_calls=body.tool_choice != "none",
            allows_parallel_calls=body.parallel_tool_calls is not False,
            stop=tuple(stop for stop in stops if stop),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            streams=bool(body.stream),
            wants_usage=bool((body.stream_options or {}).get("include_usage")),
            model=extra.get("model"),
            overruled=overruled,
        )


@dataclass(frozen=True)
class Answer:
    """Holds the model's reply to an agent's chat request. `finish` is "stop" or "length"."""

    message: Message
    finish: str
    prompt_tokens: int
    completion_tokens: int

    def completion(self, model: str) -> str:
        """Return the model's reply as the JSON of one OpenAI chat completion."""
        choice = {
            "index": 0,
            "message": self._openai_message(),
            "finish_reason": self._finish_reason(),
            "logprobs": None,
        }
        body = {"object": "chat.completion", "choices": [choice], "usage": self._usage()}
        return _as_json(ChatCompletion, _header(model) | body)

    def chunks(self, model: str, wants_usage: bool) -> Iterator[str]:
        """Yield the model's reply as OpenAI streaming chunks, with all the text in the first."""
        header = _header(model) | {"object": "chat.completion.chunk"}
        delta = self._openai_message()
        if "tool_calls" in delta:
            calls = enumerate(delta["tool_calls"])
            delta["tool_calls"] = [call | {"index": index} for index, call in calls]
        for content, finish in ((delta, None), ({}, self._finish_reason())):
            choice = {"index": 0, "delta": content, "finish_reason": finish, "logprobs": None}
            yield _as_json(ChatCompletionChunk, header | {"choices": [choice]})
        if wants_usage:
            yield _as_json(ChatCompletionChunk, header | {"choices": [], "usage": self._usage()})

    def _openai_message(self) -> Message:
        message = dict(as_openai(self.message))
        if "reasoning_content" in message:  # clients differ in which name they read
            message["reasoning"] = message["reasoning_content"]
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return message

    def _finish_reason(self) -> str:
        if self.finish == "stop" and "tool_calls" in self.message:
            return "tool_calls"
        return self.finish

    def _usage(self) -> CompletionUsage:
        return CompletionUsage(
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            total_tokens=self.prompt_tokens + self.completion_tokens,
        )


def model_list(name: str) -> dict[str, Any]:
    """Return the body of `GET /v1/models`, which lists the policy alone."""
    model = Model(id=name, object="model", created=0, owned_by="megarl")
    return {"object": "list", "data": [model.model_dump(exclude_unset=True)]}


def _header(model: str) -> dict[str, Any]:
    id = f"chatcmpl-{_IDS.getrandbits(96):024x}"
    return {"id": id, "created": int(time.time()), "model": model}


def _as_json(kind: type[pydantic.BaseModel], fields: dict[str, Any]) -> str:
    # pydantic's own writer raises on a lone surrogate, which a model's tool call may spell out.
    return json.dumps(kind.model_validate(fields).model_dump(exclude_unset=True))
