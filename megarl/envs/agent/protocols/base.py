"""Defines what the protocols share: a request, its answer, an error, and the `Exchange` between."""

import json
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import pydantic

from megarl.renderers.messages import Message, Messages

Json = dict[str, Any]
Kind = Literal["reasoning", "text"]  # of a piece of a reply that streams
StopStrings = Annotated[
    list[Annotated[str, pydantic.Field(max_length=256)]], pydantic.Field(max_length=16)
]
_IDS = random.Random()  # the global generator is the user's


class ApiError(Exception):
    """This error rejects an agent's request. Each protocol writes it in its own shape."""

    def __init__(self, status: int, message: str, code: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def invalid(message: str) -> ApiError:
    return ApiError(400, message, "invalid_value")


def unserved_tool(kind: Any) -> ApiError:
    return invalid(
        f"The tool type {kind!r:.60} is not served. Give the tool as a function with a JSON "
        "schema, which the agent runs itself."
    )


@dataclass(frozen=True)
class OutputFormat:
    """Says that the answer should be JSON: any object, or a value that matches a schema."""

    schema: Json | None = None
    name: str | None = None
    description: str | None = None


@dataclass(frozen=True)
class ChatRequest:
    """A chat request is an agent's call in any protocol, in megarl's own form.

    Attributes:
        prefill: an assistant's unfinished message after `messages`, which the reply continues.
        tool_choice: with "none" no calls are read, and with "required" one is begun for the model.
        chosen_tools: the names of the tools that may be called. If empty, all may.
        ignored: the names of its fields that have no effect.
    """

    messages: Messages
    tools: list[Json] | None = None
    prefill: Message | None = None
    tool_choice: Literal["auto", "none", "required"] = "auto"
    chosen_tools: tuple[str, ...] = ()
    allows_parallel_calls: bool = True
    output_format: OutputFormat | None = None
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    streams: bool = False
    ignored: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if not self.messages:
            raise invalid("The request has no messages.")
        for name in self.chosen_tools:
            if name not in self.tool_names:
                raise invalid(f"tool_choice names {name!r:.60}, which is not among the tools.")
        if self.tool_choice == "required" and not self.tools:
            raise invalid("tool_choice forces a call, but the request has no tools.")
        if self.tool_choice == "required" and self.prefill:
            raise invalid("tool_choice forces a call, so the assistant's turn cannot be prefilled.")

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools or ()]


@dataclass(frozen=True)
class Answer:
    """Holds the model's reply to a chat request, without any part that the request has prefilled.

    Attributes:
        finish: "stop" or "length".
        stop_string: the one of the request's own that has ended the turn, if any.
        count_reasoning: tokenizes the reasoning again, for a protocol that reports its length.
    """

    message: Message
    finish: str
    stop_string: str | None
    prompt_tokens: int
    completion_tokens: int
    count_reasoning: Callable[[], int]

    @property
    def calls(self) -> list[Json]:
        return list(self.message.get("tool_calls", ()))

    @property
    def has_text(self) -> bool:
        """Tell whether the reply gets a text part. An empty one stands in for a silent turn."""
        return bool(self.message["content"] or not self.calls)


class Exchange(ABC):
    """An exchange is one request and its reply in one protocol. A subclass reads the request.

    A stream is the `opening`, any number of `delta`s with the reasoning's first, and the `closing`.
    Each of those methods returns server-sent events.
    """

    request: ChatRequest
    heartbeat = ": waiting\n\n"  # of a stream

    @abstractmethod
    def whole(self, answer: Answer) -> Json:
        """Return the body of a reply that does not stream."""

    @abstractmethod
    def opening(self, prompt_tokens: int) -> str: ...

    @abstractmethod
    def delta(self, kind: Kind, text: str) -> str: ...

    @abstractmethod
    def closing(self, answer: Answer) -> str:
        """End a stream whose reasoning and text have been sent, with its tool calls and usage."""

    @staticmethod
    @abstractmethod
    def error_body(error: ApiError) -> Json: ...

    @abstractmethod
    def error_event(self, error: ApiError) -> str: ...


class Fields(pydantic.BaseModel, extra="allow"):
    """A subclass lists the fields of a part of a request that are read. Any others are named."""

    @classmethod
    def read(cls, raw: bytes) -> Self:
        """Parse the body of a request, or raise an ApiError that says what is wrong with it."""
        try:
            return cls.model_validate_json(raw)
        except pydantic.ValidationError as error:
            problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
            place = ".".join(map(str, problem["loc"])) or "the body"
            raise invalid(f"{place:.200}: {problem['msg']:.400}") from None

    def unread(self) -> Iterator[str]:
        """Yield the names of the fields here and below that ask for something, but are not read."""
        for name, value in (self.model_extra or {}).items():
            if is_set(value):
                yield name
        for name, value in vars(self).items():
            for part in value if isinstance(value, list) else [value]:
                if isinstance(part, Fields):
                    yield from (f"{name}.{inner}" for inner in part.unread())


def is_set(value: Any) -> bool:
    """Tell whether a field's value asks for anything. A temperature of 0 does."""
    return value is not None and value is not False and value not in ("", "auto", [], {})


def as_parts(part_type: str) -> pydantic.BeforeValidator:
    """Return a validator that reads a plain text as a list with one part of the given type."""
    return pydantic.BeforeValidator(
        lambda value: [{"type": part_type, "text": value}] if isinstance(value, str) else value
    )


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    """Return a tool's schema in the form that chat templates read."""
    function = {"name": name, "description": description, "parameters": parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def new_id(prefix: str) -> str:
    return f"{prefix}{_IDS.getrandbits(96):024x}"


def checked(kind: type[pydantic.BaseModel], fields: Json) -> Json:
    """Return the fields of a reply, after checking them against its maker's type."""
    kind.model_validate(fields)
    return fields


def named_event(fields: Json) -> str:
    """Return a server-sent event whose name is its `type`."""
    return f"event: {fields['type']}\ndata: {json.dumps(fields)}\n\n"
