"""Writes the first tokens of a turn for the model: a forced tool call's, or a given answer's.

They belong to the prompt, so they are not trained.
"""

import os
from collections.abc import Sequence

from megarl.renderers import completeness, hermes
from megarl.renderers.chat import TemplateKwargs
from megarl.renderers.messages import Message
from megarl.renderers.observations import ObservationEncoder
from megarl.renderers.template import MARK, PROBE_CALL
from megarl.renderers.turns import TurnParser


def begun_call(
    parser: TurnParser,
    encoder: ObservationEncoder,
    names: Sequence[str],
    template_kwargs: TemplateKwargs = None,
) -> list[int]:
    """Return the tokens with which every call of the named tools starts, in the model's format.

    They are those that two calls share which differ in all else, so they end where a token would
    end if the model wrote the call itself. There are none if the format cannot be written.
    """
    renderer = parser.renderer
    if not (parser.reads_templates_calls or parser.format == "hermes"):
        return []
    if any(map(renderer.added_in, names)):
        return []
    first = PROBE_CALL | {"function": PROBE_CALL["function"] | {"name": min(names)}}
    last = PROBE_CALL | {"id": "other0002", "function": {"name": max(names), "arguments": {}}}
    written = []
    for call in (first, last):
        message: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        if not parser.reads_templates_calls:
            message = {"role": "assistant", "content": hermes.written([call])}
        written.append(encoder.begun_turn(renderer.render_turn(message, template_kwargs)))
    return list(os.path.commonprefix(written))  # noqa: RUF071


def begun_answer(
    parser: TurnParser,
    encoder: ObservationEncoder,
    message: Message,
    context: Sequence[int],
    template_kwargs: TemplateKwargs = None,
) -> list[int]:
    """Return the tokens of an assistant's unfinished message, which follow those of `context`.

    Raises:
        ValueError: A part of the message would not reach the model.
    """
    renderer = parser.renderer
    marks = renderer.reasoning
    completeness.check_characters(renderer.template, [message])
    text = message["content"]
    thought = message.get("reasoning_content", "").strip()
    is_open = renderer.opens_reasoning(context)
    if text.lstrip().startswith(marks.open) and not thought:  # it begins the reasoning itself
        return encoder.begun_turn("", text.lstrip().removeprefix(marks.open) if is_open else text)
    if not thought:
        turn = renderer.render_turn({"role": "assistant", "content": MARK}, template_kwargs)
        return encoder.begun_turn(turn.partition(MARK)[0], text)
    tokens = encoder.begun_turn("" if is_open else marks.open, thought)
    if not text:
        return tokens
    header = renderer.template.after_reasoning
    return tokens + encoder.begun_turn(header if marks.close in header else marks.close, text)
