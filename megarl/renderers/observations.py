"""Tokenizes what an environment or an agent says, without touching sampled tokens.

Only the special tokens that the template writes count as such, so a message cannot forge a turn.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from megarl.renderers.chat import Renderer, TemplateKwargs
from megarl.renderers.messages import Message, Messages, is_message
from megarl.renderers.template import Tools, unique_word
from megarl.utils.errors import UserError

MOST_CHARS_PER_TOKEN = 256  # a text with more, over a limit in tokens, is too long unseen
_HIDDEN = unique_word()  # opens the spelling in letters of a special token that a text holds


class ObservationEncoder:
    """An observation encoder gives the tokens that stand before and between the model's turns.

    Its methods raise a UserError where a part of the messages would not reach the model.
    """

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self.with_images = renderer.with_images

    def exceeds(self, messages: Messages, limit: int) -> bool:
        """Return whether messages are well over `limit` tokens, without tokenizing them whole."""
        text = "".join(message["content"].strip() for message in messages)
        if len(text) > MOST_CHARS_PER_TOKEN * limit:
            return True
        size = 8 * limit + 256
        while size < len(text):
            if len(self._renderer.encode([_valid(text[:size])])[0]) > limit + 32:
                return True
            size *= 2
        return False

    def opening(
        self,
        messages: Messages,
        tools: Tools = None,
        template_kwargs: TemplateKwargs = None,
        *,
        new_turn: bool = False,
    ) -> list[int]:
        """Return the tokens of a whole conversation, up to where the model starts to generate.

        Args:
            new_turn: A last message of the assistant is finished, and is not to be continued.
        """
        hidden = [self._hidden(m, every_added=m["role"] == "tool") for m in messages]
        try:
            rendered = self._renderer.prompt(
                hidden, self._hidden(tools), template_kwargs, new_turn=new_turn
            )
        except ValueError as error:
            raise UserError(str(error)) from None
        if _HIDDEN in rendered:
            return list(self._encode_hidden(rendered))
        return self._renderer.encode([_valid(rendered)])[0]

    def observation(
        self,
        messages: Messages,
        last_token: int,
        calls: Sequence[Message] = (),
        tools: Tools = None,
        template_kwargs: TemplateKwargs = None,
    ) -> list[int]:
        """Return the tokens from the end of a sampled turn to the start of the next one.

        Args:
            messages: What is said between the two turns, perhaps nothing.
            last_token: The sampled turn's last token.
            calls: The sampled turn's tool calls.
        """
        renderer = self._renderer
        hidden = [self._hidden(m, every_added=m["role"] != "assistant") for m in messages]
        try:
            rendered = renderer.render_after_turn(
                self._hidden(list(calls)), hidden, self._hidden(tools), template_kwargs
            )
        except ValueError as error:
            raise UserError(f"in a reply to the model: {error}") from None
        if not renderer.template.source:
            rendered += "\n\n"
        rendered = self._without_sampled_text(rendered, last_token)
        tokens = self._encode_part(rendered)
        if tokens and self._closes_turn(last_token, tokens[0]):
            del tokens[0]
        if not tokens:
            raise UserError("the chat template puts nothing between two turns of the model")
        return tokens

    def begun_turn(self, written: str, said: str = "") -> list[int]:
        """Return the tokens with which a turn is begun for the model.

        Args:
            written: Text from the chat template, whose special tokens count as such.
            said: Text from a message, which follows it.
        """
        return self._encode_part(written + self._hidden(said))

    def _encode_part(self, rendered: str) -> list[int]:
        if _HIDDEN in rendered:
            return list(self._encode_hidden(rendered))
        return list(self._renderer.tokenizer.encode(_valid(rendered), add_special_tokens=False))

    def _without_sampled_text(self, rendered: str, last_token: int) -> str:
        """Strip from an observation's start the end-of-turn text that the model has sampled.

        That is all before its stop token, or the plain text that `rollout.stop` has matched.
        """
        template = self._renderer.template
        sampled = self._renderer.decode([last_token], skip_special=False).strip()
        if not sampled:
            return rendered
        if last_token in template.stop_ids:
            before, found, after = rendered.partition(sampled)
            is_closing = not before.strip() or template.end_of_turn.startswith(before + found)
            return found + after if found and is_closing else rendered
        ending = template.end_of_turn.rstrip()
        if not template.closing_token and ending.endswith(sampled):
            return rendered.removeprefix(ending)
        return rendered

    def _closes_turn(self, sampled: int, written: int) -> bool:
        """Return whether a sampled stop token can replace the chat template's end-of-turn token.

        The two need not be equal, since Llama 3 and gpt-oss have several ways to end a turn.
        """
        renderer = self._renderer
        template = renderer.template
        if sampled not in template.stop_ids:
            return False
        if sampled == written:
            return True
        own, theirs = renderer.tokenizer.convert_ids_to_tokens([sampled, written])
        is_templates = own in template.stop_tokens and own in template.source
        return bool(template.closing_token) and is_templates and theirs in renderer.control

    def _hidden(self, value: Any, every_added: bool = False) -> Any:
        """Escape special tokens in a message's texts, so that they are tokenized as plain text."""
        if isinstance(value, dict):
            hidden = {}
            for key, item in value.items():
                holds_sources = key == "images" and is_message(value)
                hidden[self._hidden(key)] = (
                    item if holds_sources else self._hidden(item, every_added)
                )
            return hidden
        if isinstance(value, list):
            return [self._hidden(item, every_added) for item in value]
        if not isinstance(value, str):
            return value
        pieces = self._renderer.split_at_added(value)
        for index in range(1, len(pieces), 2):
            if pieces[index] in self._renderer.control or (every_added and pieces[index].strip()):
                pieces[index] = f"{_HIDDEN}y{pieces[index].encode().hex()}y"
        return "".join(pieces)

    @cached_property
    def _plain(self) -> Tokenizer:
        """Give a copy of the tokenizer without added tokens, which reads those as plain text."""
        description = json.loads(self._renderer.tokenizer.backend_tokenizer.to_str())
        bare: dict[str, object] = {"added_tokens": [], "truncation": None, "padding": None}
        return Tokenizer.from_str(json.dumps(description | bare))

    def _encode_hidden(self, rendered: str) -> Iterator[int]:
        renderer = self._renderer
        control = set(renderer.control.values()) - {renderer.tokenizer.unk_token_id}
        for number, piece in enumerate(renderer.split_at_added(rendered)):
            if number % 2:
                yield renderer.added[piece]
                continue
            piece = re.sub(f"{_HIDDEN}y(\\w+?)y", lambda m: bytes.fromhex(m[1]).decode(), piece)
            ids = self._plain.encode(_valid(piece), add_special_tokens=False).ids
            yield from (id for id in ids if id not in control)  # some vocabularies hold them too


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()  # a lone surrogate is no text
