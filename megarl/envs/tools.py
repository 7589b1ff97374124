"""Makes tool schemas from plain Python functions, and executes the model's tool calls."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, cast

from megarl import images
from megarl.envs.calculator import calculator
from megarl.renderers.messages import Message, content_of, is_image_part
from megarl.utils.errors import UserError
from megarl.utils.user_code import call, load_object

Tools = dict[str, Callable[..., Any]]


class BadCall(Exception):
    """A tool call has gone wrong in a way that the message explains to the model."""


def load(references: Sequence[str], key: str = "rollout.tools") -> Tools:
    """Import the tools that the config names. Each name is of a function or a list of them."""
    tools: Tools = {}
    for reference in references:
        found = calculator if reference == "calculator" else load_object(key, reference)
        for function in found if isinstance(found, list | tuple) and found else [found]:
            if not inspect.isroutine(function):
                raise UserError(f"{key}: {reference} is no function or list of functions")
            if tools.setdefault(function.__name__, function) is not function:
                raise UserError(f"{key}: two tools are named {function.__name__}")
    return tools


def schema(function: Callable[..., Any], key: str = "rollout.tools") -> dict[str, Any]:
    """Build a function's OpenAI tool schema from its signature and its Google-style docstring."""
    # These are slow to import, and the processes that run the tools need neither.
    from pydantic import PydanticUserError, TypeAdapter
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    name = function.__name__
    try:
        parameters = TypeAdapter(cast(Any, function)).json_schema()
    except (PydanticUserError, NameError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"{key}: {name} has types that JSON lacks: {reason}") from None
    if parameters["type"] != "object":
        raise UserError(f"{key}: {name} must take all its arguments by keyword")
    description, notes, _ = parse_google_format_docstring(inspect.getdoc(function) or "")
    parameters.pop("additionalProperties", None)
    for argument, entry in parameters["properties"].items():
        entry.pop("title", None)
        if argument in notes:
            entry["description"] = notes[argument]
    described = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": described}


def answer(tools: Tools, calls: list[dict[str, Any]], example: str) -> tuple[list[Message], int]:
    """Run a turn's tool calls, and return a message for each and the number that went wrong."""
    messages = []
    errors = 0
    for each in calls:
        try:
            content = _run(tools, **each["function"], example=example)
        except Exception as error:
            kind = "" if isinstance(error, BadCall) else f"{type(error).__name__}: "
            content = {"content": f"Error: {kind}{error!s:.300}"}
            errors += 1
        messages.append({"role": "tool"} | content)
    return messages, errors


def _run(tools: Tools, name: str, arguments: dict[str, Any] | None, example: str) -> Message:
    if arguments is None:
        raise BadCall(f"cannot read the call. Write:\n{example}")
    if name not in tools:
        raise BadCall(f"there is no tool {name:.60}. There are: {', '.join(tools)}")
    result = call(tools[name], **arguments)
    parts = result if isinstance(result, list | tuple) else [result]
    if any(map(_is_image, parts)):
        return content_of(parts, images.copy_of)
    is_text = isinstance(result, str)
    return {"content": result if is_text else json.dumps(result, ensure_ascii=False, default=str)}


def _is_image(part: Any) -> bool:
    """Tell whether part of a tool's result holds an image. Its JSON may merely mention one."""
    if not isinstance(part, dict) or not is_image_part(part):
        return images.is_picture(part)
    try:
        return images.source_of(part).startswith("data:")
    except images.BadImage:
        return False
