"""A run checks its own rendering before it trains on it."""

import inspect
import re
import unicodedata
from collections.abc import Iterator

from megarl.renderers.chat import Renderer
from megarl.utils.errors import UserError

_SAMPLE_CHARS = 2000


def check_template_kwargs(renderer: Renderer) -> Iterator[str]:
    """Yields a remark for each that the template does not read."""
    taken = set(inspect.signature(renderer.tokenizer.apply_chat_template).parameters)
    for name in renderer.data.chat_template_kwargs:
        if name in (taken | {"messages"}) - {"documents"}:
            raise UserError(f"data.chat_template_kwargs.{name} is megarl's to set. Remove it.")
        if name not in renderer.template:
            yield f"note: data.chat_template_kwargs.{name} is not read by the template"


def check_round_trip(renderer: Renderer, text: str) -> Iterator[str]:
    """Refuses a tokenizer that garbles plain words, and remarks on one that loses other text."""

    def trip(sample: str) -> tuple[bool, str]:
        tokens = renderer.tokenizer.encode(sample, add_special_tokens=False)
        back = renderer.decode(tokens, skip_special=False)
        return _words(back) == _words(sample), f"{sample!r:.200} comes back as {back!r:.200}"

    survives, outcome = trip(" ".join(re.findall("[A-Za-z0-9]+", text[:_SAMPLE_CHARS])))
    if not survives:
        raise UserError(
            f"model.path: text does not survive a trip through the tokenizer: {outcome}. The model "
            "and the reward would read garbled text. Mend its tokenizer.json."
        )
    survives, outcome = trip(text[:_SAMPLE_CHARS].encode(errors="replace").decode())
    if not survives:
        yield f"warning: the tokenizer changes some text: {outcome}"


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().split()


def check_end_of_turn(renderer: Renderer, stop_strings: list[str]) -> Iterator[str]:
    """An end of turn that is a token stops generation by itself. One in plain text does not."""
    ending = renderer.end_of_turn
    tokens = renderer.tokenizer.encode(ending, add_special_tokens=False)
    is_stopped = set(tokens) & set(renderer.stop_ids) or any(s in ending for s in stop_strings)
    if ending.strip() and not is_stopped:
        yield (
            f"warning: the chat template ends a turn with {ending.strip()!r}, which is no token "
            "and so does not stop generation. Add it to rollout.stop."
        )
    elif not renderer.stop_ids and not stop_strings:
        yield "warning: the model has no EOS token, so every answer runs to its limit"


def check_renderer(renderer: Renderer, stop_strings: list[str] | None) -> None:
    """Refuse a tokenizer, template or template argument that would spoil a run.

    Args:
        stop_strings: `rollout.stop`, or None if the run samples nothing.
    """
    problems = [*check_template_kwargs(renderer), *check_round_trip(renderer, "What is 1 and 2")]
    if stop_strings is not None:
        problems += check_end_of_turn(renderer, stop_strings)
    if problems:
        raise UserError(problems[0].partition(": ")[2])
