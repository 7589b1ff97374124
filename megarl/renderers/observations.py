"""Tokenises what an environment says between two turns of the model, without touching history."""

import json
import re
import secrets
from collections.abc import Iterator

from tokenizers import Tokenizer

from megarl.renderers.chat import Messages, Renderer
from megarl.utils.errors import UserError


class ObservationEncoder:
    """Renders replies through the chat template, and tokenizes only what is new."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer, tokenizer = renderer, renderer.tokenizer
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        longest_first = sorted(self._added, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # A copy without the added tokens spells them out like any other text.
        description = json.loads(tokenizer.backend_tokenizer.to_str())
        bare: dict[str, object] = {"added_tokens": [], "truncation": None, "padding": None}
        self._plain = Tokenizer.from_str(json.dumps(description | bare))
        self._control = {self._added[token] for token in tokenizer.all_special_tokens} - {
            tokenizer.unk_token_id
        }
        self._nonce = f"x{secrets.token_hex(12)}"

    def decode_turn(self, tokens: list[int]) -> str:
        """The text of a model's turn. Some models mark their tool calls with special tokens."""
        ends_in_stop = bool(tokens) and tokens[-1] in self._renderer.stop_ids
        return self._renderer.decode(tokens[:-1] if ends_in_stop else tokens, skip_special=False)

    def observation(self, messages: Messages, last_token: int) -> list[int]:
        """The tokens from the end of a turn to the start of the next.

        Only the template's own special tokens count as such: a message cannot forge a turn.
        """
        nonce = self._nonce
        hidden = [m | {"content": self._marker.sub(self._hide, m["content"])} for m in messages]
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": nonce + "z"}]
        try:
            rendered = self._renderer.render(before + hidden).partition(nonce + "z")[2]
        except Exception as error:  # a template may raise anything
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(
                f"the chat template refuses a reply with the roles {roles}: {error}"
            ) from None
        if not self._renderer.tokenizer.chat_template:
            rendered += "\n\n"
        tokens = list(self._encode(rendered))
        if tokens[:1] == [last_token] and last_token in self._renderer.stop_ids:
            del tokens[0]  # the model has closed its turn itself
        if not tokens:
            raise UserError("the chat template puts nothing between two turns of the model")
        return tokens

    def _hide(self, match: re.Match[str]) -> str:
        return f"{self._nonce}y{match[0].encode().hex()}y"

    def _encode(self, rendered: str) -> Iterator[int]:
        for number, piece in enumerate(self._marker.split(rendered)):
            if number % 2:
                yield self._added[piece]
                continue
            piece = re.sub(f"{self._nonce}y(\\w+?)y", lambda m: bytes.fromhex(m[1]).decode(), piece)
            piece = piece.encode(errors="replace").decode()  # a lone surrogate is no text
            ids = self._plain.encode(piece, add_special_tokens=False).ids
            yield from (i for i in ids if i not in self._control)  # some vocabularies hold them too
