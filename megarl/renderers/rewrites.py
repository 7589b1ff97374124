"""Rewrites a conversation into forms that more chat templates can render.

No rewrite drops anything. Each returns an equal list where it has nothing to do.
"""

import json

from megarl.renderers import hermes
from megarl.renderers.messages import Message, Messages, call_of
from megarl.renderers.reasoning import reasoning_and_text
from megarl.renderers.template import PROBE_CALL, ChatTemplate

EMPTY_QUESTION: Message = {"role": "user", "content": ""}


def tools_described(messages: Messages, tools: list[Message], template: ChatTemplate) -> Messages:
    """List the tools in the system message, with an example tool call in the model's format."""
    example = hermes.EXAMPLE
    if template.written_call and not hermes.is_shown_in(template.written_call):
        function = {"name": "NAME", "arguments": {"KEY": "VALUE"}}
        example = template.written([PROBE_CALL | {"function": function}])
    listed = "\n".join(map(json.dumps, tools))
    note = f"You have these tools:\n<tools>\n{listed}\n</tools>\nTo call one:\n{example}"
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": note}, *messages]
    return [_joined(messages[0], {"content": note}), *messages[1:]]


def one_call_per_turn(messages: Messages) -> Messages:
    """Split each turn that has several tool calls, so that each call is followed by its result."""
    result: Messages = []
    turn: Message = {}  # what is left of the turn that is being split
    for message in [*messages, None]:
        is_result = message is not None and message["role"] == "tool"
        while turn.get("tool_calls"):
            calls = list(turn["tool_calls"])
            call = call_of(message, calls) if message and is_result else calls[0]
            calls.remove(call)
            result.append(turn | {"tool_calls": [call]})
            turn = _bare_calls(turn, calls)
            if is_result:
                break
        if message and len(message.get("tool_calls", ())) > 1:
            turn = message
        elif message:
            result.append(message)
    return result


def calls_numbered(messages: Messages) -> Messages:
    """Give each tool call an id of nine characters, and each result that id and the tool's name."""
    result = []
    unanswered: Messages = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            calls = message["tool_calls"]
            ids = [f"call{count + number:05d}" for number in range(len(calls))]
            count += len(calls)
            unanswered = [call | {"new_id": id} for call, id in zip(calls, ids, strict=True)]
            renamed = [call | {"id": id} for call, id in zip(calls, ids, strict=True)]
            message = message | {"tool_calls": renamed}
        elif message["role"] == "tool" and unanswered:
            call = call_of(message, unanswered)
            unanswered.remove(call)
            message = message | {"tool_call_id": call["new_id"], "name": call["function"]["name"]}
        result.append(message)
    return result


def calls_in_text(messages: Messages, template: ChatTemplate) -> Messages:
    """Write tool calls after their message's text, in the template's format or else in Hermes's."""
    if template.written_call and template.has_header_before_text:
        return messages  # under the header of a text they would not be read as calls
    write = template.written if template.written_call else hermes.written
    result = []
    for message in messages:
        if "tool_calls" in message:
            texts = [message["content"], write(message["tool_calls"])]
            message = _without(message, "tool_calls") | {"content": "\n".join(filter(None, texts))}
        result.append(message)
    return result


def text_before_calls(messages: Messages) -> Messages:
    """Make the text beside tool calls a message of its own, except in the last message."""
    result = []
    for message in messages[:-1]:
        if "tool_calls" in message and reasoning_and_text(message)[1].strip():
            result.append(_without(message, "tool_calls"))
            message = _bare_calls(message, message["tool_calls"])
        result.append(message)
    return result + messages[-1:]


def text_in_reasoning(messages: Messages) -> Messages:
    """Append the text beside tool calls to the reasoning, as gpt-oss's template reads it."""
    result = []
    for message in messages:
        thought, text = reasoning_and_text(message)
        if "tool_calls" in message and text.strip():
            both = f"{thought}\n\n{text.strip()}".lstrip()
            message = message | {"content": "", "reasoning_content": both}
        result.append(message)
    return result


def results_as_user(messages: Messages) -> Messages:
    """Turn each run of consecutive tool results into one user message."""
    result: Messages = []
    previous_role = None
    for message in messages:
        if message["role"] != "tool":
            result.append(message)
        elif previous_role == "tool":
            result[-1] = _joined(result[-1], message)
        else:
            result.append(_without(message, "tool_call_id", "name") | {"role": "user"})
        previous_role = message["role"]
    return result


def one_system_message(messages: Messages) -> Messages:
    """Merge a conversation's leading system messages, and turn later ones into user messages."""
    result = messages[:1]
    for message in messages[1:]:
        if message["role"] != "system":
            result.append(message)
        elif result[-1]["role"] == "system":
            result[-1] = _joined(result[-1], message)
        else:
            result.append(message | {"role": "user"})
    return result


def system_as_user(messages: Messages) -> Messages:
    """Move a conversation's opening system message to the start of the first user message."""
    first, *rest = messages
    if first["role"] != "system":
        return messages
    first = first | {"role": "user"}
    if rest and rest[0]["role"] == "user":
        return [_joined(first, rest[0]), *rest[1:]]
    return [first, *rest]


def alternating(messages: Messages) -> Messages:
    """Make roles alternate: merge consecutive user messages, and insert empty ones where needed."""
    result: Messages = []
    for message in messages:
        previous_role = result[-1]["role"] if result else "system"
        if message["role"] == previous_role == "user":
            result[-1] = _joined(result[-1], message)
            continue
        if message["role"] == "assistant" and previous_role in ("system", "assistant"):
            result.append(EMPTY_QUESTION)
        result.append(message)
    return result


def _joined(first: Message, second: Message) -> Message:
    joined = first | {"content": f"{first['content']}\n\n{second['content']}"}
    images = [*first.get("images", ()), *second.get("images", ())]
    return joined | {"images": images} if images else joined


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _bare_calls(message: Message, calls: Messages) -> Message:
    weight = message.get("weight", 1)
    return {"role": "assistant", "content": "", "tool_calls": calls, "weight": weight}
