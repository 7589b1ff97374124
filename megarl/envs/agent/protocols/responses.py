"""Translates OpenAI's Responses API: `POST /v1/responses`. Its items are in response_items.py."""

import time
from typing import Annotated, Any, Literal

import pydantic
from openai.types import responses as types

from megarl.envs.agent.protocols.base import (
    Answer,
    ApiError,
    ChatRequest,
    Exchange,
    Fields,
    Json,
    Kind,
    OutputFormat,
    checked,
    function_tool,
    invalid,
    named_event,
    new_id,
    unserved_tool,
)
from megarl.envs.agent.protocols.chat import ChatExchange
from megarl.envs.agent.protocols.response_items import Item, ResponseStore
from megarl.renderers.messages import as_openai

_EVENTS: dict[str, type[pydantic.BaseModel]] = {
    "response.created": types.ResponseCreatedEvent,
    "response.in_progress": types.ResponseInProgressEvent,
    "response.completed": types.ResponseCompletedEvent,
    "response.incomplete": types.ResponseIncompleteEvent,
    "response.output_item.added": types.ResponseOutputItemAddedEvent,
    "response.output_item.done": types.ResponseOutputItemDoneEvent,
    "response.content_part.added": types.ResponseContentPartAddedEvent,
    "response.content_part.done": types.ResponseContentPartDoneEvent,
    "response.output_text.delta": types.ResponseTextDeltaEvent,
    "response.output_text.done": types.ResponseTextDoneEvent,
    "response.reasoning_text.delta": types.ResponseReasoningTextDeltaEvent,
    "response.reasoning_text.done": types.ResponseReasoningTextDoneEvent,
    "response.function_call_arguments.delta": types.ResponseFunctionCallArgumentsDeltaEvent,
    "response.function_call_arguments.done": types.ResponseFunctionCallArgumentsDoneEvent,
    "error": types.ResponseErrorEvent,
}
_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


class _Tool(Fields):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None


class _ToolChoice(Fields):
    type: str
    name: str = ""
    mode: Literal["auto", "required"] = "required"
    tools: list[_Tool] = pydantic.Field(default_factory=list)


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    value: Json | None = pydantic.Field(default=None, alias="schema")


class _TextOptions(Fields):
    format: _Format | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _Body(Fields):
    model: Any = None
    instructions: str | None = None
    input: Annotated[list[Item] | None, pydantic.BeforeValidator(_as_items)] = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    max_output_tokens: pydantic.PositiveInt | None = None
    stream: bool | None = None
    # These stand for messages that only OpenAI has, or for a reply that is fetched later.
    conversation: Any = None
    prompt: Any = None
    background: bool | None = None


class ResponsesExchange(Exchange):
    """Reads a request for a response, and writes the reply.

    Args:
        store: the episode's earlier responses. This one is added once it is whole.
    """

    def __init__(self, raw: bytes, model_name: str, store: ResponseStore) -> None:
        body = _Body.read(raw)
        for name in ("conversation", "prompt", "background"):
            if getattr(body, name):
                raise invalid(f"`{name}` is not served. Send `input` or `previous_response_id`.")
        self._store = store
        self._is_stored = body.store is not False
        self._conversation = store.conversation(body.previous_response_id, body.input or [])
        self.request = self._request(body)
        self._id = new_id("resp_")
        self._header = self._echo(body, model_name)
        self._item_ids = {"reasoning": new_id("rs_"), "text": new_id("msg_")}
        self._events = 0  # of the stream so far
        self._index = -1  # of its latest item
        self._open_kind: Kind | None = None
        self._open_text = ""

    def _request(self, body: _Body) -> ChatRequest:
        # As in OpenAI's API, a later response does not inherit the instructions.
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        tools = [
            function_tool(_name(tool), tool.description, tool.parameters)
            for tool in body.tools or ()
        ]
        output_format = None
        output = body.text.format if body.text else None
        if output and output.type != "text":
            output_format = OutputFormat(output.value, output.name, output.description)
        choice = body.tool_choice or "auto"
        chosen: list[_Tool | _ToolChoice] = []
        if isinstance(choice, _ToolChoice):
            chosen += choice.tools or [choice]
            choice = choice.mode
        return ChatRequest(
            system + self._conversation,
            tools or None,
            tool_choice=choice,
            chosen_tools=tuple(map(_name, chosen)),
            allows_parallel_calls=body.parallel_tool_calls is not False,
            output_format=output_format,
            max_tokens=body.max_output_tokens,
            streams=bool(body.stream),
            ignored=set(body.unread()),
        )

    def _echo(self, body: _Body, model_name: str) -> Json:
        """Return the fields of a response that repeat its request."""
        tools = [{"type": "function"} | tool["function"] for tool in self.request.tools or ()]
        choice = body.tool_choice or "auto"
        return {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model if isinstance(body.model, str) else model_name,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "max_output_tokens": body.max_output_tokens,
            "tools": tools,
            "tool_choice": choice if isinstance(choice, str) else _echoed(choice),
            "parallel_tool_calls": self.request.allows_parallel_calls,
            "error": None,
            "incomplete_details": None,
        }

    def whole(self, answer: Answer) -> Json:
        status = _status(answer)
        items = []
        if "reasoning_content" in answer.message:
            items.append(self._item("reasoning", answer.message["reasoning_content"], "completed"))
        if answer.has_text:
            items.append(self._item("text", answer.message["content"], status))
        items += map(_call_item, as_openai(answer.message).get("tool_calls", ()))
        if self._is_stored:
            self._store.add(self._id, [*self._conversation, answer.message], items)
        fields = {"status": status, "output": items, "usage": _usage(answer)}
        if status == "incomplete":
            fields["incomplete_details"] = {"reason": "max_output_tokens"}
        return checked(types.Response, self._header | fields)

    def opening(self, prompt_tokens: int) -> str:
        fields = {"response": self._header | {"status": "in_progress", "output": []}}
        return self._event("response.created", fields) + self._event("response.in_progress", fields)

    def delta(self, kind: Kind, text: str) -> str:
        events = "" if self._open_kind == kind else self._start_item(kind)
        self._open_text += text
        return events + self._text_event(kind, "delta", {"delta": text})

    def closing(self, answer: Answer) -> str:
        response = self.whole(answer)
        events = ""
        if answer.has_text and self._open_kind != "text":
            events += self._start_item("text")
        events += self._end_item(_status(answer) if answer.has_text else "completed")
        for item in response["output"][self._index + 1 :]:
            events += self._call_events(item)
        return events + self._event(f"response.{_status(answer)}", {"response": response})

    error_body = staticmethod(ChatExchange.error_body)

    def error_event(self, error: ApiError) -> str:
        # The API has the fields at the top, but OpenAI's client raises only on a key `error`.
        fields = {"code": error.code, "message": str(error), "param": None}
        return self._event("error", fields | self.error_body(error))

    def _item(self, kind: Kind, text: str, status: str) -> Json:
        item = {"id": self._item_ids[kind], "status": status, "content": [_part(kind, text)]}
        if kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _start_item(self, kind: Kind) -> str:
        events = self._end_item("completed")
        self._index += 1
        self._open_kind = kind
        self._open_text = ""
        events += self._item_event("added", self._item(kind, "", "in_progress") | {"content": []})
        return events + self._part_event(kind, "content_part.added", {"part": _part(kind, "")})

    def _end_item(self, status: str) -> str:
        kind = self._open_kind
        if kind is None:
            return ""
        text = self._open_text
        events = self._text_event(kind, "done", {"text": text})
        events += self._part_event(kind, "content_part.done", {"part": _part(kind, text)})
        return events + self._item_event("done", self._item(kind, text, status))

    def _call_events(self, item: Json) -> str:
        self._index += 1
        place = {"item_id": item["id"], "output_index": self._index}
        name = "response.function_call_arguments"
        events = self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        events += self._event(f"{name}.delta", place | {"delta": item["arguments"]})
        done = {"name": item["name"], "arguments": item["arguments"]}
        return events + self._event(f"{name}.done", place | done) + self._item_event("done", item)

    def _text_event(self, kind: Kind, stage: str, fields: Json) -> str:
        if kind == "text":
            fields = fields | {"logprobs": []}
        return self._part_event(kind, f"{_PART_TYPES[kind]}.{stage}", fields)

    def _part_event(self, kind: Kind, name: str, fields: Json) -> str:
        place = {"item_id": self._item_ids[kind], "output_index": self._index, "content_index": 0}
        return self._event(f"response.{name}", place | fields)

    def _item_event(self, stage: str, item: Json) -> str:
        fields = {"output_index": self._index, "item": item}
        return self._event(f"response.output_item.{stage}", fields)

    def _event(self, name: str, fields: Json) -> str:
        event = {"type": name, "sequence_number": self._events} | fields
        self._events += 1
        return named_event(checked(_EVENTS[name], event))


def token_count(tokens: int) -> Json:
    """Return the body of `POST /v1/responses/input_tokens`."""
    fields = {"object": "response.input_tokens", "input_tokens": tokens}
    return checked(types.InputTokenCountResponse, fields)


def _name(tool: _Tool | _ToolChoice) -> str:
    """Return the name of a function tool, and refuse any other tool."""
    if tool.type != "function":
        raise unserved_tool(tool.type)
    if not tool.name:
        raise invalid("A function tool needs a `name` beside its `type`.")
    return tool.name


def _echoed(choice: _ToolChoice) -> Json:
    if not choice.tools:
        return {"type": "function", "name": choice.name}
    tools = [{"type": "function", "name": tool.name} for tool in choice.tools]
    return {"type": "allowed_tools", "mode": choice.mode, "tools": tools}


def _part(kind: Kind, text: str) -> Json:
    part = {"type": _PART_TYPES[kind], "text": text}
    return part | {"annotations": []} if kind == "text" else part


def _call_item(call: Json) -> Json:
    ids = {"id": new_id("fc_"), "call_id": call["id"]}
    return {"type": "function_call", **ids, **call["function"], "status": "completed"}


def _status(answer: Answer) -> str:
    return "incomplete" if answer.finish == "length" else "completed"


def _usage(answer: Answer) -> Json:
    return {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": answer.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": answer.count_reasoning()},
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }
