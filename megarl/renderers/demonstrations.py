"""Turns a finished conversation into sequences for supervised fine-tuning, with their loss mask."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from megarl.renderers.chat import Renderer, TemplateKwargs
from megarl.renderers.messages import Messages, is_trained
from megarl.types import NOT_SAMPLED, Sequence


def demonstration(
    renderer: Renderer,
    messages: Messages,
    tools: Any = None,
    template_kwargs: TemplateKwargs = None,
) -> list[Sequence]:
    """Each trained turn, with its end-of-turn token, in the context that the model would see.

    That is one sequence, unless the chat template rewrites earlier turns, as Qwen3's does when it
    drops their reasoning. A turn that later ones do not extend then ends a sequence of its own.
    """
    sequences: list[Sequence] = []
    for index in filter(lambda i: is_trained(messages, i), range(len(messages))):
        tokens, start = _up_to_end_of_turn(renderer, messages[: index + 1], tools, template_kwargs)
        plain = len(tokens)
        tokens, images = renderer.with_images(tokens, messages[:index])
        start += len(tokens) - plain
        earlier = sequences[-1].tokens if sequences else None
        if earlier is None or len(earlier) > start or tokens[: len(earlier)] != earlier:
            sequences.append(Sequence([], []))
        context = tokens[len(sequences[-1].tokens) : start]
        sequences[-1].extend(context, [0.0] * len(context), NOT_SAMPLED)
        sequences[-1].extend(tokens[start:], [0.0] * (len(tokens) - start), version=0)
        sequences[-1].images = images
        weights = sequences[-1].fields.setdefault("weight", [])
        weights += [1.0] * len(context)
        weights += [float(messages[index].get("weight", 1))] * (len(tokens) - start)
    return sequences


def _up_to_end_of_turn(
    renderer: Renderer, messages: Messages, tools: Any, template_kwargs: TemplateKwargs
) -> tuple[list[int], int]:
    """The conversation's tokens, and where those of its last message start."""
    context = renderer.render(messages[:-1], True, tools, template_kwargs)
    text = renderer.render(messages, False, tools, template_kwargs)
    if not text.startswith(context):
        context, text = _joined_anew(renderer, context, messages[-1], tools)
    prompt, whole, content = renderer.encode([context, text, messages[-1]["content"]])
    start = max(_common_length(prompt, whole), 1)  # tokens may merge across the border
    if not renderer.tokenizer.chat_template:
        eos = renderer.tokenizer.eos_token_id
        return whole + [eos] * (eos is not None and whole[-1] != eos), start
    # Whatever the template writes after the stop token, such as a newline, no model ever samples.
    stops = (i + 1 for i in range(start, len(whole)) if whole[i] in renderer.stop_ids)
    quoted = sum(token in renderer.stop_ids for token in content)
    return whole[: next(itertools.islice(stops, quoted, None), None)], start


def _joined_anew(
    renderer: Renderer, context: str, message: dict[str, Any], tools: Any
) -> tuple[str, str]:
    """The context and the whole text, where adding a turn changes how earlier ones are written.

    Mistral's template, for one, drops the system prompt unless a user's message is the last. The
    turn's own text is taken from a conversation that has nothing to change.
    """
    opening = [{"role": "user", "content": "?"}]
    before = renderer.render(opening, tools=tools)
    after = renderer.render([*opening, message], add_generation_prompt=False, tools=tools)
    shared = _common_length(before, after)
    if len(before) - shared > len(before.rpartition("?")[2]):
        raise ValueError("it writes a prompt differently once an answer follows")
    context = context.removesuffix(before[shared:])  # such as a <think> that only prompts get
    return context, context + after[shared:]


def _common_length(first: Iterable[Any], second: Iterable[Any]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
