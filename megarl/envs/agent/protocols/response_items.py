"""Reads the input items of OpenAI's Responses API as messages, and keeps an episode's responses."""

from typing import Annotated, Any, Literal

import pydantic

from megarl.envs.agent.history import digest_of
from megarl.envs.agent.protocols.base import ApiError, Fields, Json, as_parts, invalid
from megarl.renderers.messages import Message, Messages, normalised
from megarl.renderers.reasoning import reasoning_and_text


class _Text(Fields):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Image(Fields):
    type: Literal["input_image"]
    image_url: str


_Parts = Annotated[
    list[Annotated[_Text | _Image, pydantic.Discriminator("type")]], as_parts("input_text")
]


class _Item(Fields):
    type: str | None = None
    id: str | None = None
    status: str | None = None


class _Message(_Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Parts


class _Reasoning(_Item):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None


class _Call(_Item):
    call_id: str
    name: str
    arguments: str


class _Result(_Item):
    call_id: str | None = None
    output: _Parts


class _Reference(_Item):
    id: str


def _type_of(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    return str(item.get("type") or ("message" if "role" in item else "item_reference"))


Item = Annotated[
    Annotated[_Message, pydantic.Tag("message")]
    | Annotated[_Reasoning, pydantic.Tag("reasoning")]
    | Annotated[_Call, pydantic.Tag("function_call")]
    | Annotated[_Result, pydantic.Tag("function_call_output")]
    | Annotated[_Reference, pydantic.Tag("item_reference")],
    pydantic.Discriminator(_type_of),
]
_ITEM: pydantic.TypeAdapter[Item] = pydantic.TypeAdapter(Item)


class ResponseStore:
    """Keeps one episode's responses, for `previous_response_id` and for references to items.

    A message is stored once, however many requests have sent it.
    """

    def __init__(self) -> None:
        self._conversations: dict[str, Messages] = {}  # by the id of the response that ends each
        self._items: dict[str | None, Json] = {}  # by id
        self._messages: dict[bytes, Message] = {}  # by digest

    def add(self, response_id: str, conversation: Messages, items: list[Json]) -> None:
        """Keep a response's output items, and the conversation that ends with it."""
        shared = [self._messages.setdefault(digest_of(each), each) for each in conversation]
        self._conversations[response_id] = shared
        self._items |= {item["id"]: item for item in items}

    def conversation(self, previous_id: str | None, items: list[Item]) -> Messages:
        """Return the conversation of an earlier response, if one is named, and then new items."""
        if previous_id and previous_id not in self._conversations:
            text = f"previous_response_id: this episode has stored no response {previous_id!r:.60}."
            raise ApiError(400, text, "previous_response_not_found")
        messages: Messages = []
        for item in items:
            try:
                (message,) = normalised([self._message(item)])
            except ValueError as error:
                raise invalid(str(error)) from None
            if messages and _is_same_turn(messages[-1], message):
                message = _joined(messages.pop(), message)
            messages.append(message)
        return self._conversations[previous_id] + messages if previous_id else messages

    def _message(self, item: Item) -> Message:
        if isinstance(item, _Message):
            return {"role": item.role, "content": _content(item.content)}
        if isinstance(item, _Result):
            return {"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)}
        if isinstance(item, _Call):
            call = {"id": item.call_id, "name": item.name, "arguments": item.arguments}
            return {"role": "assistant", "tool_calls": [call]}
        if isinstance(item, _Reasoning) and (item.content or item.id not in self._items):
            thought = "\n\n".join(part.text for part in item.content or item.summary or ())
            return {"role": "assistant", "reasoning_content": thought}
        if item.id not in self._items:
            raise ApiError(404, f"This episode has stored no item {item.id!r:.60}.", "not_found")
        return self._message(_ITEM.validate_python(self._items[item.id]))


def _content(parts: list[_Text | _Image]) -> list[Json]:
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, _Text)
        else {"type": "image", "url": part.image_url}
        for part in parts
    ]


def _is_same_turn(earlier: Message, later: Message) -> bool:
    """Tell whether an item goes on with a turn, which has one reasoning, one text and any calls."""
    if not earlier["role"] == later["role"] == "assistant" or "reasoning_content" in later:
        return False
    _, text = reasoning_and_text(earlier)  # some clients send reasoning back as <think> text
    return not (text.strip() and later["content"])


def _joined(earlier: Message, later: Message) -> Message:
    joined = earlier | {"content": earlier["content"] + later["content"]}
    if "tool_calls" in later:
        joined["tool_calls"] = [*earlier.get("tool_calls", ()), *later["tool_calls"]]
    return joined
