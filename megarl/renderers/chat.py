"""The tokenizer and its chat template: the only crossing between text and token ids."""

import json
from collections.abc import Sequence
from typing import Any

from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError

Messages = list[dict[str, Any]]


class Renderer:
    """A model's tokenizer and chat template. `stop_ids` are the tokens that end its turn."""

    def __init__(self, spec: ModelSpec) -> None:
        from transformers import AutoTokenizer

        if not any(spec.folder.glob("tokenizer*")):
            raise UserError(f"model.path: {spec.folder} has no tokenizer files")
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(spec.folder)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise UserError(f"model.path: cannot load the tokenizer: {error}") from None
        self._known_ids = len(self.tokenizer)
        self.stop_ids = self._stop_ids(spec)
        self._tools: list[dict[str, Any]] | None = None
        self._note = ""

    def present_tools(self, schemas: list[dict[str, Any]], note: str) -> None:
        """Through the chat template, or if that ignores tools, as a note in the system message."""
        probe = [{"role": "user", "content": "?"}]
        without, self._tools = self.render(probe), schemas
        if self.render(probe) == without:
            self._tools, self._note = None, note

    def _stop_ids(self, spec: ModelSpec) -> tuple[int, ...]:
        file = spec.folder / "generation_config.json"
        generation = json.loads(file.read_bytes()) if file.exists() else {}
        ids = generation.get("eos_token_id", spec.hf_config.eos_token_id)
        found = {self.tokenizer.eos_token_id, *(ids if isinstance(ids, list) else [ids])}
        return tuple(sorted(i for i in found if i is not None and i < spec.vocab))

    def render(
        self, messages: Messages, add_generation_prompt: bool = True, tools: Any = None
    ) -> str:
        """The text that the model reads. `tools` are schemas that replace the run's own."""
        if self._note:
            own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
            system = {"role": "system", "content": "\n\n".join([*own, self._note])}
            messages = [system, *messages[len(own) :]]
        if not self.tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        return str(
            self.tokenizer.apply_chat_template(
                messages,
                tools=tools or self._tools,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
            )
        )

    def encode(self, rendered: list[str]) -> list[list[int]]:
        # A chat template writes its own BOS.
        add_special = not self.tokenizer.chat_template
        return list(self.tokenizer(rendered, add_special_tokens=add_special)["input_ids"])

    def decode(self, tokens: Sequence[int], skip_special: bool = True) -> str:
        # A model's vocabulary may be padded beyond its tokenizer's, and such ids do get sampled.
        known = [token for token in tokens if token < self._known_ids]
        return str(self.tokenizer.decode(known, skip_special_tokens=skip_special))
