"""Translates Anthropic's Messages API: `POST /v1/messages`."""

import itertools
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from anthropic import types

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
    as_parts,
    checked,
    function_tool,
    invalid,
    named_event,
    new_id,
    unserved_tool,
)
from megarl.renderers.messages import Message, Messages, normalised

# Clients drop a thinking block that has no signature. It is never checked.
_SIGNATURE = "unsigned"
# Claude Code starts its system prompt with a block that changes from call to call.
_BILLING_HEADER = "x-anthropic-billing-header"
_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large"}


class _Text(Fields):
    type: Literal["text"]
    text: str


class _Source(Fields):
    type: Literal["base64", "url", "text"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Image(Fields):
    type: Literal["image"]
    source: _Source


class _Document(Fields):
    type: Literal["document"]
    source: _Source
    title: str | None = None
    context: str | None = None


class _Thinking(Fields):
    type: Literal["thinking"]
    thinking: str
    signature: str | None = None


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


_Part = Annotated[_Text | _Image | _Document, pydantic.Discriminator("type")]


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_Part] | None, as_parts("text")] = None
    is_error: bool | None = None


_AnyBlock = _Text | _Image | _Document | _Thinking | _ToolUse | _ToolResult


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[_AnyBlock, pydantic.Discriminator("type")]], as_parts("text")]


class _Tool(Fields):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(Fields):
    type: Literal["json_schema"]
    value: Json = pydantic.Field(alias="schema")


class _OutputConfig(Fields):
    format: _Format | None = None


class _Body(Fields):
    model: Any = None
    system: Annotated[list[_Text] | None, as_parts("text")] = None
    messages: list[_Message] = pydantic.Field(min_length=1)
    tools: list[_Tool] | None = None
    mcp_servers: list[Any] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the earlier place of `output_config.format`
    stop_sequences: StopStrings | None = None
    max_tokens: pydantic.PositiveInt | None = None
    stream: bool | None = None


class AnthropicExchange(Exchange):
    """Reads a request for a message, and writes the reply."""

    heartbeat = named_event({"type": "ping"})

    def __init__(self, raw: bytes, model_name: str) -> None:
        body = _Body.read(raw)
        self.request = _request(body)
        model = body.model if isinstance(body.model, str) else model_name
        self._header = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._index = -1  # of the stream's latest block
        self._open_type: str | None = None

    def whole(self, answer: Answer) -> Json:
        blocks = []
        thought = answer.message.get("reasoning_content")
        if thought:
            blocks.append({"type": "thinking", "thinking": thought, "signature": _SIGNATURE})
        if answer.has_text:
            blocks.append({"type": "text", "text": answer.message["content"]})
        blocks += map(_tool_use, answer.calls)
        fields = {"content": blocks, "usage": _usage(answer)} | _ending(answer)
        return checked(types.Message, self._header | fields)

    def opening(self, prompt_tokens: int) -> str:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        fields = {"type": "message_start", "message": self._header | empty}
        return named_event(checked(types.RawMessageStartEvent, fields))

    def delta(self, kind: Kind, text: str) -> str:
        name = "thinking" if kind == "reasoning" else "text"
        events = ""
        if self._open_type != name:
            unsigned = {"signature": ""} if kind == "reasoning" else {}
            events = self._start_block({"type": name, name: ""} | unsigned)
        return events + self._add_to_block({"type": f"{name}_delta", name: text})

    def closing(self, answer: Answer) -> str:
        events = ""
        if answer.has_text and self._open_type != "text":
            events += self._start_block({"type": "text", "text": ""})
        for block in map(_tool_use, answer.calls):
            events += self._start_block(block | {"input": {}})
            arguments = json.dumps(block["input"], ensure_ascii=False)
            events += self._add_to_block({"type": "input_json_delta", "partial_json": arguments})
        events += self._stop_block()
        fields = {"type": "message_delta", "delta": _ending(answer), "usage": _usage(answer)}
        events += named_event(checked(types.RawMessageDeltaEvent, fields))
        return events + named_event({"type": "message_stop"})

    @staticmethod
    def error_body(error: ApiError) -> Json:
        message = str(error)
        if error.code == "context_length_exceeded":  # clients shorten their history on these words
            message = f"prompt is too long: {message}"
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def error_event(self, error: ApiError) -> str:
        return named_event(self.error_body(error))

    def _start_block(self, block: Json) -> str:
        events = self._stop_block()
        self._index += 1
        self._open_type = block["type"]
        fields = {"type": "content_block_start", "index": self._index, "content_block": block}
        return events + named_event(checked(types.RawContentBlockStartEvent, fields))

    def _add_to_block(self, delta: Json) -> str:
        fields = {"type": "content_block_delta", "index": self._index, "delta": delta}
        return named_event(checked(types.RawContentBlockDeltaEvent, fields))

    def _stop_block(self) -> str:
        if self._open_type is None:
            return ""
        events = ""
        if self._open_type == "thinking":
            events = self._add_to_block({"type": "signature_delta", "signature": _SIGNATURE})
        return events + named_event({"type": "content_block_stop", "index": self._index})


def model_list(name: str) -> Json:
    """Return the body of `GET /v1/models`, which lists the policy alone."""
    model = {"id": name, "type": "model", "display_name": name, "lifecycle": "active"}
    model = checked(types.ModelInfo, model | {"created_at": "1970-01-01T00:00:00Z"})
    return {"data": [model], "has_more": False, "first_id": name, "last_id": name}


def token_count(tokens: int) -> Json:
    """Return the body of `POST /v1/messages/count_tokens`."""
    return checked(types.MessageTokensCount, {"input_tokens": tokens})


# From a request to megarl's form.


def _request(body: _Body) -> ChatRequest:
    ignored = set(body.unread())
    system = [block.text for block in body.system or ()]
    if system and system[0].startswith(_BILLING_HEADER):
        ignored.add(_BILLING_HEADER)
        system[0] = system[0].partition("\n")[2]
    items = (
        [{"role": "system", "content": "\n\n".join(filter(None, system))}] if any(system) else []
    )
    # As in Anthropic's API, messages of one role in a row are one turn.
    for role, turn in itertools.groupby(body.messages, lambda message: message.role):
        blocks = [block for message in turn for block in message.content]
        items += [_assistant(blocks)] if role == "assistant" else _others(role, blocks)
    try:
        messages = normalised(items)
    except ValueError as error:
        raise invalid(str(error)) from None

    prefill = messages.pop() if body.messages[-1].role == "assistant" else {}
    if "tool_calls" in prefill:
        raise invalid("The last message has a tool_use block, but no tool_result follows it.")
    choice = body.tool_choice or _ToolChoice(type="auto")
    output = (body.output_config and body.output_config.format) or body.output_format
    return ChatRequest(
        messages,
        _tools(body),
        prefill=prefill if prefill.get("content") or "reasoning_content" in prefill else None,
        tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
        chosen_tools=(choice.name,) if choice.type == "tool" else (),
        allows_parallel_calls=not choice.disable_parallel_tool_use,
        output_format=OutputFormat(output.value) if output else None,
        stop=tuple(filter(None, body.stop_sequences or ())),
        max_tokens=body.max_tokens,
        streams=bool(body.stream),
        ignored=ignored,
    )


def _tools(body: _Body) -> list[Json] | None:
    if body.mcp_servers:
        raise unserved_tool("mcp_servers")
    tools = []
    for tool in body.tools or ():
        if tool.type not in (None, "custom"):
            raise unserved_tool(tool.type)
        if not tool.name:
            raise invalid("tools: each tool needs a name.")
        tools.append(function_tool(tool.name, tool.description, tool.input_schema))
    return tools or None


def _assistant(blocks: list[_AnyBlock]) -> Message:
    parts = []
    calls = []
    for block in blocks:
        if isinstance(block, _ToolUse):
            calls.append({"id": block.id, "name": block.name, "arguments": block.input})
        elif isinstance(block, _Thinking):
            parts.append({"type": "thinking", "thinking": block.thinking})
        else:
            parts.append(_part(block))
    return {"role": "assistant", "content": parts, "tool_calls": calls}


def _others(role: str, blocks: list[_AnyBlock]) -> Messages:
    """Return a user's turn as messages: one for each tool result, and one for what is between."""
    messages = []
    for is_result, run in itertools.groupby(blocks, lambda block: isinstance(block, _ToolResult)):
        if is_result:
            messages += [_result(block) for block in run if isinstance(block, _ToolResult)]
        else:
            messages.append({"role": role, "content": list(_parts(list(run)))})
    return messages


def _result(block: _ToolResult) -> Message:
    parts = list(_parts(list(block.content or ())))
    if block.is_error:  # no chat template has a field for it
        parts.insert(0, {"type": "text", "text": "Error: "})
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": parts}


def _parts(blocks: list[_AnyBlock]) -> Iterator[Json]:
    """Yield blocks as content parts, with an empty line between two texts."""
    follows_text = False
    for part in map(_part, blocks):
        if follows_text and part["type"] == "text":
            yield {"type": "text", "text": "\n\n"}
        follows_text = part["type"] == "text"
        yield part


def _part(block: _AnyBlock) -> Json:
    if isinstance(block, _Text):
        return {"type": "text", "text": block.text}
    if isinstance(block, _Image):
        source = block.source
        return {
            "type": "image",
            "url": source.url or f"data:{source.media_type};base64,{source.data}",
        }
    if not isinstance(block, _Document):
        raise invalid(f"A {block.type} block cannot stand in a message of this role.")
    if block.source.type != "text":
        raise invalid("A document block must have plain text as its source.")
    texts = (block.title, block.context, block.source.data)
    return {"type": "text", "text": "\n\n".join(filter(None, texts))}


# From an answer to a reply.


def _tool_use(call: Json) -> Json:
    function = call["function"]
    block = {"type": "tool_use", "id": call["id"], "name": function["name"]}
    return block | {"input": function["arguments"]}


def _ending(answer: Answer) -> Json:
    if answer.finish == "length":
        reason = "max_tokens"
    elif answer.calls:
        reason = "tool_use"
    else:
        reason = "stop_sequence" if answer.stop_string else "end_turn"
    stop_sequence = answer.stop_string if reason == "stop_sequence" else None
    return {"stop_reason": reason, "stop_sequence": stop_sequence}


def _usage(answer: Answer) -> Json:
    return {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens}
