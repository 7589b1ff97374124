"""Plain functions as tools, called in the Hermes format that Qwen's models use."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, cast

from megarl.envs.calculator import calculator
from megarl.utils.errors import UserError
from megarl.utils.user_code import call, load_object

Tools = dict[str, Callable[..., Any]]
OPEN, CLOSE = "<tool_call>", "</tool_call>"
CALL_FORMAT = f'{OPEN}\n{{"name": NAME, "arguments": {{...}}}}\n{CLOSE}'


class _BadCall(Exception):
    """Says to the model what was wrong."""


def load(references: Sequence[str]) -> Tools:
    """Each reference names a function, or a list of them."""
    tools: Tools = {}
    for reference in references:
        found = calculator if reference == "calculator" else load_object("rollout.tools", reference)
        for function in found if isinstance(found, list | tuple) and found else [found]:
            if not inspect.isroutine(function):
                raise UserError(f"rollout.tools: {reference} is no function or list of functions")
            if tools.setdefault(function.__name__, function) is not function:
                raise UserError(f"rollout.tools: two tools are named {function.__name__}")
    return tools


def schema(function: Callable[..., Any]) -> dict[str, Any]:
    """From the signature, and from a docstring that may have Google's `Args:` section."""
    # These are slow to import, and the processes that run the tools need neither.
    from pydantic import PydanticUserError, TypeAdapter
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    name = function.__name__
    try:
        parameters = TypeAdapter(cast(Any, function)).json_schema()
    except (PydanticUserError, NameError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"rollout.tools: {name} has types that JSON lacks: {reason}") from None
    if parameters["type"] != "object":
        raise UserError(f"rollout.tools: {name} must take all its arguments by keyword")
    description, notes, _ = parse_google_format_docstring(inspect.getdoc(function) or "")
    parameters.pop("additionalProperties", None)
    for argument, entry in parameters["properties"].items():
        entry.pop("title", None)
        if argument in notes:
            entry["description"] = notes[argument]
    described = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": described}


def describe(schemas: Sequence[dict[str, Any]]) -> str:
    """For the system message of a model whose chat template knows no tools."""
    listed = "\n".join(map(json.dumps, schemas))
    return f"You have these tools:\n<tools>\n{listed}\n</tools>\nTo call one:\n{CALL_FORMAT}"


def answer(tools: Tools, turn: str) -> tuple[list[dict[str, str]] | None, int]:
    """A message for each call in the model's turn, or None without any; and how many went wrong."""
    messages, errors = [], 0
    for text in turn.rpartition("</think>")[2].split(OPEN)[1:]:  # a call in <think> is not run
        try:
            content = _run(tools, text)
        except Exception as error:
            kind = "" if isinstance(error, _BadCall) else f"{type(error).__name__}: "
            content, errors = f"Error: {kind}{error!s:.300}", errors + 1
        messages.append({"role": "tool", "content": content})
    return messages or None, errors


def _run(tools: Tools, text: str) -> str:
    try:
        request, end = json.JSONDecoder().raw_decode(text.lstrip())
        name, arguments = request["name"], request.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        is_whole = text.lstrip()[end:].lstrip().startswith(CLOSE)
    except (ValueError, TypeError, KeyError, RecursionError):
        is_whole = False
    if not is_whole or not isinstance(name, str) or not isinstance(arguments, dict):
        raise _BadCall(f"cannot read the call. Write:\n{CALL_FORMAT}")
    if name not in tools:
        raise _BadCall(f"there is no tool {name:.60}. There are: {', '.join(tools)}")
    result = call(tools[name], **arguments)
    return (
        result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    )
