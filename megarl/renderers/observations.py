"""Tokenises what an environment or an agent says to the model, without touching history.

Only the template's own special tokens count as such: a message cannot forge a turn.
"""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from megarl.renderers.chat import QUESTION, Renderer, TemplateKwargs, Tools
from megarl.renderers.messages import Message, Messages, is_message
from megarl.utils.errors import UserError

MOST_CHARS_PER_TOKEN = 256  # a text with more, over a limit in tokens, is too long unseen


class ObservationEncoder:
    """Renders messages through the chat template, and tokenizes only what is new."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._nonce = renderer, f"x{secrets.token_hex(12)}"
        self.with_images = renderer.with_images
        self._stops = [t for t, id in renderer.added.items() if id in renderer.stop_ids]

    def exceeds(self, messages: Messages, limit: int) -> bool:
        """Whether the texts alone have well over `limit` tokens. It reads little more than that."""
        text, size = "".join(message["content"].strip() for message in messages), 8 * limit + 256
        if len(text) > MOST_CHARS_PER_TOKEN * limit:
            return True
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
        """The tokens of a whole conversation, up to the model's turn."""
        hidden = [self._hidden(m, every_added=m["role"] == "tool") for m in messages]
        try:
            rendered = self._renderer.prompt(
                hidden, self._hidden(tools), template_kwargs, new_turn=new_turn
            )
        except Exception as error:  # a template may raise anything
            raise _refusal("a conversation", messages, error) from None
        if self._nonce in rendered:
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
        """The tokens from the end of a turn, which made these `calls`, to the start of the next."""
        renderer = self._renderer
        hidden = [self._hidden(m, every_added=m["role"] != "assistant") for m in messages]
        try:
            rendered = self._after_turn(hidden, calls, tools, template_kwargs)
        except Exception as error:
            raise _refusal("a reply", messages, error) from None
        rendered += "" if renderer.template else "\n\n"
        if self._nonce in rendered:
            tokens = list(self._encode_hidden(rendered))
        else:
            tokens = renderer.tokenizer.encode(_valid(rendered), add_special_tokens=False)
        if tokens and self._closes_turn(last_token, tokens[0]):
            del tokens[0]
        if not tokens:
            raise UserError("the chat template puts nothing between two turns of the model")
        return tokens

    def _closes_turn(self, sampled: int, written: int) -> bool:
        """Whether the model has closed its turn itself. Llama 3 and gpt-oss have two ways to."""
        renderer = self._renderer
        if sampled not in renderer.stop_ids or sampled == written:
            return sampled in renderer.stop_ids
        own, theirs = renderer.tokenizer.convert_ids_to_tokens([sampled, written])
        has_closing = any(stop in renderer.end_of_turn for stop in self._stops)
        return (
            has_closing
            and own in self._stops
            and own in renderer.template
            and (theirs in renderer.control)
        )

    def _after_turn(
        self,
        messages: Messages,
        calls: Sequence[Message],
        tools: Tools,
        template_kwargs: TemplateKwargs,
    ) -> str:
        """What the template writes after a stand-in for the model's turn."""
        renderer, end = self._renderer, self._nonce + "z"
        # Some templates name the tool in its reply. Others allow only one call in a turn.
        for shown in (calls, calls[-1:]) if calls and renderer.writes_calls else ():
            marked = [c | {"function": c["function"] | {"arguments": {"x": end}}} for c in shown]
            turn = {"role": "assistant", "content": "", "tool_calls": self._hidden(marked)}
            try:
                rest = renderer.render(
                    [*QUESTION, turn, *messages], True, tools, template_kwargs
                ).rpartition(end)[2]
            except Exception:
                continue
            if starts := [rest.index(stop) for stop in self._stops if stop in rest]:
                return rest[min(starts) :]
        turn = {"role": "assistant", "content": end}
        return renderer.render(
            [*QUESTION, turn, *messages], True, tools, template_kwargs
        ).partition(end)[2]

    def _hidden(self, value: Any, every_added: bool = False) -> Any:
        """With each special token in its texts replaced by letters that `_encode_hidden` reads."""
        if isinstance(value, dict):
            return {
                self._hidden(k): v
                if k == "images" and is_message(value)
                else self._hidden(v, every_added)
                for k, v in value.items()
            }
        if isinstance(value, list):
            return [self._hidden(item, every_added) for item in value]
        if not isinstance(value, str):
            return value
        pieces = self._renderer.split_at_added(value)
        for index in range(1, len(pieces), 2):
            if pieces[index] in self._renderer.control or (every_added and pieces[index].strip()):
                pieces[index] = f"{self._nonce}y{pieces[index].encode().hex()}y"
        return "".join(pieces)

    @cached_property
    def _plain(self) -> Tokenizer:
        """A copy without the added tokens, which spells them out like any other text."""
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
            piece = re.sub(f"{self._nonce}y(\\w+?)y", lambda m: bytes.fromhex(m[1]).decode(), piece)
            ids = self._plain.encode(_valid(piece), add_special_tokens=False).ids
            yield from (i for i in ids if i not in control)  # some vocabularies hold them too


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()  # a lone surrogate is no text


def _refusal(what: str, messages: Messages, error: Exception) -> UserError:
    roles = ", ".join(message["role"] for message in messages)
    return UserError(f"the chat template refuses {what} with the roles {roles:.200}: {error}")
