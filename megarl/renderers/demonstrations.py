"""Turns a finished conversation into sequences to train on, with their loss mask."""

import itertools
import operator
import re
from collections.abc import Callable

from megarl.renderers import completeness, rewrites
from megarl.renderers.chat import Renderer, TemplateKwargs
from megarl.renderers.completeness import Omission
from megarl.renderers.messages import BEGUN, Message, Messages, is_trained
from megarl.renderers.reasoning import THINK, reasoning_and_text
from megarl.renderers.template import MARK, Tools, shared_length, unique_word
from megarl.types import NOT_SAMPLED, Sequence

Render = Callable[[Messages, bool], str]  # the flag says whether to open the model's turn
_PLACE_OF_REASONING = unique_word()


def demonstration(
    renderer: Renderer,
    messages: Messages,
    tools: Tools = None,
    template_kwargs: TemplateKwargs = None,
) -> list[Sequence]:
    """Return sequences that train each of the assistant's turns once, up to its stop token.

    Each turn stands in the context that the model would see when it generates that turn. That makes
    one sequence, unless the chat template rewrites earlier turns, as Qwen3's does when it drops
    their reasoning. `fields["weight"]` has each token's factor on the loss, [length].

    Raises:
        ValueError: A part of the conversation would be lost.
    """

    def render(messages: Messages, opens_turn: bool) -> str:
        if opens_turn and messages[-1]["role"] == "user":  # whose text may be rendered already
            return renderer.prompt(messages, tools, template_kwargs)
        return renderer.render(messages, opens_turn, tools, template_kwargs)

    if renderer.template.writes_one_call:
        messages = rewrites.one_call_per_turn(messages)
    sequences: list[Sequence] = []
    for index, message in enumerate(messages):
        if not is_trained(messages, index):
            continue
        context, turn = _context_and_turn(renderer, render, messages, index)
        prompt, plain = renderer.encode([context, context + turn])
        # A token that merges across the border belongs to the turn.
        start = max(sum(itertools.takewhile(bool, map(operator.eq, prompt, plain))), 1)
        if plain[-1] not in renderer.stop_ids:
            raise Omission(f"the tokenizer does not end message {index + 1} with a stop token")
        tokens, images = renderer.with_images(plain, messages[:index])
        start += len(tokens) - len(plain)
        _add_turn(sequences, tokens, start, float(message.get("weight", 1)))
        sequences[-1].images = images
    return sequences


def _add_turn(sequences: list[Sequence], tokens: list[int], start: int, weight: float) -> None:
    """Add an assistant's turn, `tokens[start:]`, to a conversation's SFT training sequences.

    It extends the last sequence if `tokens` begins with that, and else starts a new one.
    """
    earlier = sequences[-1].tokens if sequences else None
    if earlier is None or len(earlier) > start or tokens[: len(earlier)] != earlier:
        sequences.append(Sequence([], [], {"weight": []}))
    sequence = sequences[-1]
    context = tokens[len(sequence.tokens) : start]
    turn = tokens[start:]
    sequence.extend(context, [0.0] * len(context), NOT_SAMPLED)
    sequence.extend(turn, [0.0] * len(turn), version=0)
    sequence.fields["weight"] += [1.0] * len(context) + [weight] * len(turn)


def _context_and_turn(
    renderer: Renderer, render: Render, messages: Messages, index: int
) -> tuple[str, str]:
    """Return the text before an assistant's message, and the message's own text to train."""
    history = messages[:index]
    message = messages[index]
    prompt = render(history, True)
    context, turn = _as_the_template_writes(render, prompt, history, message)
    if not completeness.has_whole_turn(renderer.template, message, turn):
        context, turn = _with_reasoning_put_back(renderer, render, prompt, history, message)
    turn = _up_to_stop_token(renderer, turn, message, messages[index + 1 : index + 2])
    if not completeness.has_whole_turn(renderer.template, message, turn):
        raise Omission(
            f"the chat template ends the turn before all of message {index + 1} is written"
        )
    given = _begun_length(message, turn)
    return context + turn[:given], turn[given:]


def _as_the_template_writes(
    render: Render, prompt: str, history: Messages, message: Message
) -> tuple[str, str]:
    """Return an assistant turn's context and its own text, as the chat template renders them.

    `prompt` is the rendered `history`.
    """
    whole = render([*history, message], False)
    if whole.startswith(prompt):
        return prompt, whole.removeprefix(prompt)
    # Adding the turn has changed how earlier ones are written: Mistral's template, for one, drops
    # the system prompt. So its text is taken from a conversation that has nothing to change.
    question = [{"role": "user", "content": MARK}]
    opening = render(question, True).partition(MARK)[2]
    answered = render([*question, message], False).partition(MARK)[2]
    shared = shared_length(opening, answered)
    # A <think> that only prompts get is no part of this turn's context.
    return prompt.removesuffix(opening[shared:]), answered[shared:]


def _with_reasoning_put_back(
    renderer: Renderer, render: Render, prompt: str, history: Messages, message: Message
) -> tuple[str, str]:
    """Return an assistant turn's context and text, for a chat template that drops its reasoning."""
    thought, text = reasoning_and_text(message)
    stand_in = message | {"content": _PLACE_OF_REASONING + text.lstrip(), "reasoning_content": ""}
    context, turn = _as_the_template_writes(render, prompt, history, stand_in)
    before, _, after = turn.partition(_PLACE_OF_REASONING)
    if any(call["function"]["name"] in before for call in message.get("tool_calls", ())):
        after = before + after  # the template writes calls before text, and reasoning leads both
        before = ""
    marks = renderer.reasoning
    empty_block = rf"({re.escape(marks.open)}\s*)?({re.escape(marks.close)}\s*)?\Z"
    head = re.sub(empty_block, "", context + before)
    if prompt.endswith(marks):  # DeepSeek-V3.1 writes no line breaks around its marks
        block = f"{marks.open}{thought.strip()}{marks.close}"
    else:
        block = f"{marks.open}\n{thought.strip()}\n{marks.close}"
        if marks == THINK:
            block += "\n\n"
    whole = head + block + after
    start = len(prompt) if whole.startswith(prompt) else min(len(context), len(head))
    return whole[:start], whole[start:]


def _up_to_stop_token(renderer: Renderer, turn: str, message: Message, following: Messages) -> str:
    """Cut a turn's text after the token that stops generation, or append one if it has none."""
    template = renderer.template
    stops = template.stop_tokens
    quoted = sum(token in stops for token in renderer.added_in(completeness.all_text(message)))
    pieces = renderer.split_at_added(turn)
    ends = [place for place in range(1, len(pieces), 2) if pieces[place] in stops]
    if len(ends) > quoted:
        # No model ever samples what the template writes after it, such as a line break.
        return "".join(pieces[: ends[quoted] + 1])
    if turn.endswith(tuple(stops)):
        return turn
    awaits_result = following[0]["role"] == "tool" if following else "tool_calls" in message
    candidates = [
        template.token_before("tool" if awaits_result else "user"),
        renderer.tokenizer.eos_token,
        *stops,
    ]
    for token in candidates:
        if token in stops:
            return turn + token
    raise Omission(
        "the model has no EOS token with which to end an answer. Name one in its "
        "tokenizer_config.json"
    )


def _begun_length(message: Message, turn: str) -> int:
    """Return how many characters of an assistant's turn the row's prompt has already prefilled."""
    if BEGUN not in message:
        return 0
    # The template lays out reasoning in its own way, so only the part where they meet is sought.
    content = message["content"]
    thought, text = reasoning_and_text(message)
    start_of_text = len(content) - len(text)
    if message[BEGUN] >= start_of_text:
        begun = content[start_of_text : message[BEGUN]].lstrip()
        start = turn.rfind(text.strip()) if text.strip() else 0
    else:
        begun = content[: message[BEGUN]].lstrip().removeprefix(THINK.open).lstrip()[: len(thought)]
        start = turn.find(thought)
    if start < 0:
        raise Omission(
            "the chat template rewrites the answer that the prompt has begun. Move that beginning "
            "into the completion"
        )
    return start + len(begun)
