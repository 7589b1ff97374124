"""Translates OpenAI's chat completions API: `POST /v1/chat/completions`."""

import json
import time
from typing import Any, Literal

import pydantic
from openai.types import ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from megarl.envs.agent.protocols.base import (
    Answer,
    ApiError,
    ChatRequest,
    Exchange,
    Fields,
    Json,
    Kind,
    OutputFormat,
    StopStrings,
    checked,
    invalid,
    is_set,
    new_id,
    unserved_tool,
)
from megarl.renderers.messages import as_openai, normalised, tool_schemas

_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")


class _Schema(Fields):
    name: str | None = None
    description: str | None = None
    value: Json | None = pydantic.Field(default=None, alias="schema")


class _Format(Fields):
    type: str = "text"
    json_schema: _Schema | None = None


class _Name(Fields):
    name: str


class _NamedTool(Fields):
    type: Literal["function"]
    function: _Name


class _Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: list[_NamedTool] = pydantic.Field(min_length=1)


class _AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _StreamOptions(Fields):
    include_usage: bool | None = None


class _Body(Fields):
    model: Any = None
    messages: list[Json] = pydantic.Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required", "any"] | _NamedTool | _AllowedTools | None = (
        None
    )
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    stop: StopStrings | None = None
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class ChatExchange(Exchange):
    """Reads a request for a chat completion, and writes the reply."""

    def __init__(self, raw: bytes, model_name: str) -> None:
        body = _Body.read(raw)
        self.request = _request(body)
        self._wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        model = body.model if isinstance(body.model, str) else model_name
        self._header = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": model}

    def whole(self, answer: Answer) -> Json:
        message = dict(as_openai(answer.message))
        if "reasoning_content" in message:  # clients differ in which name they read
            message["reasoning"] = message["reasoning_content"]
        if not answer.has_text:
            message["content"] = None
        choice = _choice({"message": message}, _finish_reason(answer))
        body = {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)}
        return checked(ChatCompletion, self._header | body)

    def opening(self, prompt_tokens: int) -> str:
        return self._chunk({"role": "assistant"})

    def delta(self, kind: Kind, text: str) -> str:
        if kind == "reasoning":
            return self._chunk({"reasoning_content": text, "reasoning": text})
        return self._chunk({"content": text})

    def closing(self, answer: Answer) -> str:
        events = ""
        if answer.calls:
            calls = enumerate(as_openai(answer.message)["tool_calls"])
            events += self._chunk({"tool_calls": [call | {"index": at} for at, call in calls]})
        elif not answer.message["content"]:
            events += self._chunk({"content": ""})
        events += self._chunk({}, _finish_reason(answer))
        if self._wants_usage:
            events += self._event({"choices": [], "usage": _usage(answer)})
        return events + "data: [DONE]\n\n"

    @staticmethod
    def error_body(error: ApiError) -> Json:
        fields = ErrorObject(message=str(error), type="invalid_request_error", code=error.code)
        return {"error": fields.model_dump()}

    def error_event(self, error: ApiError) -> str:
        return f"data: {json.dumps(self.error_body(error))}\n\n"

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> str:
        return self._event({"choices": [_choice({"delta": delta}, finish_reason)]})

    def _event(self, fields: Json) -> str:
        chunk = self._header | {"object": "chat.completion.chunk"} | fields
        return f"data: {json.dumps(checked(ChatCompletionChunk, chunk))}\n\n"


def model_list(name: str) -> Json:
    """Return the body of `GET /v1/models`, which lists the policy alone."""
    model = {"id": name, "object": "model", "created": 0, "owned_by": "megarl"}
    return {"object": "list", "data": [checked(Model, model)]}


def _request(body: _Body) -> ChatRequest:
    ignored = {*body.unread(), *_take_hints(body)}
    for tool in body.tools or ():
        if tool.get("type", "function") != "function":
            raise unserved_tool(tool["type"])
    try:
        messages = normalised(body.messages)
        tools = tool_schemas(body.tools)
    except ValueError as error:
        raise invalid(str(error)) from None
    if any(tool["function"].get("strict") for tool in tools or ()):
        ignored.add("tools.strict")

    output_format = None
    output = body.response_format or _Format()
    if output.type in ("json_object", "json_schema"):
        schema = output.json_schema or _Schema()
        output_format = OutputFormat(schema.value, schema.name, schema.description)
    elif output.type != "text":  # other servers have more types
        ignored.add("response_format")
    mode, chosen = _tool_choice(body)
    return ChatRequest(
        messages,
        tools,
        tool_choice=mode,
        chosen_tools=tuple(tool.function.name for tool in chosen),
        allows_parallel_calls=body.parallel_tool_calls is not False,
        output_format=output_format,
        stop=tuple(filter(None, body.stop or ())),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        streams=bool(body.stream),
        ignored=ignored,
    )


def _tool_choice(body: _Body) -> tuple[Literal["auto", "none", "required"], list[_NamedTool]]:
    choice = body.tool_choice
    if isinstance(choice, _NamedTool):
        return "required", [choice]
    if isinstance(choice, _AllowedTools):
        return choice.allowed_tools.mode, choice.allowed_tools.tools
    if choice == "any":  # Mistral's word
        return "required", []
    return choice or "auto", []


def _take_hints(body: _Body) -> set[str]:
    """Take caching hints out of the messages and tools, and name them and any image's `detail`.

    Clients move such hints from call to call, which must not look like a change of history.
    """
    lists = [message["content"] for message in body.messages if _has_parts(message)]
    parts = [part for each in lists for part in each if isinstance(part, dict)]
    names: set[str] = set()
    for holder in (*body.messages, *parts, *(body.tools or ())):
        names.update(hint for hint in _CACHE_HINTS if holder.pop(hint, None))
    for part in parts:
        if isinstance(part.get("image_url"), dict) and is_set(part["image_url"].get("detail")):
            names.add("image_url.detail")
    return names


def _has_parts(message: Json) -> bool:
    return isinstance(message.get("content"), list)


def _choice(content: Json, finish_reason: str | None) -> Json:
    return {"index": 0, **content, "finish_reason": finish_reason, "logprobs": None}


def _finish_reason(answer: Answer) -> str:
    return "tool_calls" if answer.finish == "stop" and answer.calls else answer.finish


def _usage(answer: Answer) -> Json:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }
