"""Refuses, before a run starts, a tokenizer or chat template that would spoil training."""

from megarl.renderers.chat import Renderer
from megarl.utils.errors import UserError

_SAMPLE = "What is 12 and 30"


def check_renderer(renderer: Renderer, stop_strings: list[str] | None) -> None:
    """Refuse an unread template argument, a garbling tokenizer, and turns that cannot end.

    Args:
        stop_strings: `rollout.stop`, or None if the run samples nothing.
    """
    for name, value in renderer.data.chat_template_kwargs.items():
        try:
            renderer.check_template_kwarg(f"data.chat_template_kwargs.{name}", name, value)
        except ValueError as error:
            raise UserError(str(error)) from None
    _check_round_trip(renderer)
    if stop_strings is not None:
        _check_end_of_turn(renderer, stop_strings)


def _check_round_trip(renderer: Renderer) -> None:
    # Rows that hold a character which the vocabulary lacks are refused on their own.
    sample = " ".join(word for word in _SAMPLE.split() if _has_tokens(renderer, word))
    if not renderer.survives(sample):
        tokens = renderer.tokenizer.encode(sample, add_special_tokens=False)
        raise UserError(
            f"model.path: text does not survive a trip through the tokenizer: {sample!r} comes "
            f"back as {renderer.decode(tokens, skip_special=False)!r:.200}. The model and the "
            "reward would read garbled text. Fix its tokenizer.json."
        )


def _has_tokens(renderer: Renderer, word: str) -> bool:
    return all(map(renderer.survives, word))


def _check_end_of_turn(renderer: Renderer, stop_strings: list[str]) -> None:
    """Refuse a run in which nothing would stop generation where the template ends a turn."""
    ending = renderer.template.end_of_turn
    tokens = renderer.tokenizer.encode(ending, add_special_tokens=False)
    is_stopped = set(tokens) & set(renderer.stop_ids) or any(s in ending for s in stop_strings)
    if ending.strip() and not is_stopped:
        raise UserError(
            f"the chat template ends a turn with {ending.strip()!r}, which is no token and so does "
            "not stop generation. Add it to rollout.stop."
        )
    if not renderer.stop_ids and not stop_strings:
        raise UserError(
            "the model has no EOS token, so every answer would run to its limit. Name one in its "
            "tokenizer_config.json, or set rollout.stop."
        )
