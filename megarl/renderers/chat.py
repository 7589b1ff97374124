"""The tokenizer and its chat template: the only crossing between text and token ids."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from megarl import images
from megarl.config import DataConfig
from megarl.models.spec import ModelSpec
from megarl.models.tokenizer import load_tokenizer
from megarl.renderers import hermes, pictures, reasoning
from megarl.renderers.messages import RAW, Messages
from megarl.types import PlacedImage

Tools = list[dict[str, Any]] | None  # schemas in OpenAI's form
TemplateKwargs = dict[str, Any] | None  # a row's own, which override data.chat_template_kwargs
_TAG_TOKENS = 40  # enough to hold an opening tag, one byte to a token

# A small conversation, to learn from the template's output what the template does.
MARK = "x7mark7x"
QUESTION: Messages = [{"role": "user", "content": "?"}]
_PARAMETERS = {"city": {"type": "string"}, "days": {"type": "integer"}}
PROBE_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "forecast",
        "description": "Gives the weather.",
        "parameters": {
            "type": "object",
            "properties": {k: v | {"description": "As named."} for k, v in _PARAMETERS.items()},
            "required": list(_PARAMETERS),
        },
    },
}
PROBE_CALL: dict[str, Any] = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "forecast", "arguments": {"city": "Oslo", "days": 3}},
}


class Renderer:
    """A model's tokenizer and chat template.

    Attributes:
        added: the tokenizer's added tokens with their ids.
        control: those of them that text must not contain, since they mark turns and roles.
        tools: the schemas of the run's tools.
    """

    def __init__(self, spec: ModelSpec, data: DataConfig | None = None) -> None:
        self.tokenizer: Any = load_tokenizer(spec.folder, bool(spec.family.tower))
        self.data, self._spec, self._known_ids = data or DataConfig(), spec, len(self.tokenizer)
        self.tools: Tools = None
        self.reasoning = reasoning.marks_of(self.template)
        added = self.tokenizer.added_tokens_decoder.items()
        self.added: dict[str, int] = {token.content: i for i, token in added}
        self.control = {
            t.content: i for i, t in added if t.special and t.content not in reasoning.TAGS
        }
        self._control_ids = frozenset(self.control.values())

    @property
    def template(self) -> str:
        """Its source. Some models have a second one for tools."""
        template = self.tokenizer.chat_template or ""
        return "".join(template.values()) if isinstance(template, dict) else template

    # Messages to text.

    def render(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        tools: Tools = None,
        template_kwargs: TemplateKwargs = None,
    ) -> str:
        """The text that the model reads. `tools` replace the run's own."""
        return self._render(
            messages, tools, add_generation_prompt=add_generation_prompt, **template_kwargs or {}
        )

    def prompt(
        self,
        messages: Messages,
        tools: Tools = None,
        template_kwargs: TemplateKwargs = None,
        *,
        new_turn: bool = False,
    ) -> str:
        """The text that the model goes on from, also where a row has begun the answer."""
        if not messages:  # an environment or an agent will write them
            return ""
        if (len(messages) == 1 and messages[0].get(RAW)) or self._is_rendered(messages, tools):
            return str(messages[0]["content"])
        if messages[-1]["role"] == "assistant" and not new_turn:
            return self._render(
                messages, tools, continue_final_message=True, **template_kwargs or {}
            )
        return self.render(messages, True, tools, template_kwargs)

    def _render(self, messages: Messages, tools: Tools, **ending: bool) -> str:
        if (tools := tools or self.tools) and not self.shows_tools:
            messages, tools = hermes.with_tools_described(messages, tools), None
        if any("tool_calls" in message for message in messages) and not self.writes_calls:
            messages = list(map(hermes.with_calls_in_text, messages))
        return self._apply(messages, tools, **ending)

    def _apply(self, messages: Messages, tools: Tools = None, **ending: bool) -> str:
        if not self.template:
            return "\n\n".join(message["content"] for message in messages)
        options = self.data.chat_template_kwargs | ending
        if self._spec.family.tower:  # SmolVLM's template drops a content that is a plain text
            messages = [
                pictures.with_parts(m) if "images" in m or self._needs_parts else m
                for m in messages
            ]
        return str(
            self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
        )

    def _is_rendered(self, messages: Messages, tools: Tools) -> bool:
        """Whether a row's text has been through the chat template already."""
        text, start, end = messages[-1]["content"], *self._around_a_question
        if len(messages) > 2 or not ((start and text.startswith(start)) or (end and end in text)):
            return False
        if len(messages) > 1 or tools or self.tools or not (end and text.rstrip().endswith(end)):
            raise ValueError(
                "the prompt has been through a chat template already. Give it as plain text or as "
                "messages"
            )
        return True

    # What the template does.

    def probe(self, messages: Messages, tools: Tools = None, **ending: bool) -> str:
        """The template's own output, or nothing if it refuses."""
        try:
            return self._apply(messages, tools, **ending)
        except Exception:  # a template may raise anything, and then lacks what was asked for
            return ""

    @cached_property
    def _needs_parts(self) -> bool:
        question = [{"role": "user", "content": MARK}]
        return MARK not in self.tokenizer.apply_chat_template(question, tokenize=False)

    def split_at_added(self, text: str) -> list[str]:
        """Plain text and added tokens in alternation."""
        return self._added_pattern.split(text)

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.added, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def _around_a_question(self) -> tuple[str, str]:
        """The token that opens a prompt and the text that ends it, if they have control tokens."""
        text = self.probe([{"role": "user", "content": MARK}], add_generation_prompt=True)
        before, _, after = text.partition(MARK)
        start = next((token for token in self.control if before.startswith(token)), "")
        has_token = any(piece in self.control for piece in self.split_at_added(after))
        return start, after.strip() if has_token else ""

    @cached_property
    def shows_tools(self) -> bool:
        return self.probe(QUESTION, [PROBE_TOOL]) != self.probe(QUESTION)

    @cached_property
    def written_call(self) -> str:
        """`PROBE_CALL` as the template writes it into a turn. Empty if it leaves calls out."""
        turns = [{"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}]
        prompt = self.probe(QUESTION, [PROBE_TOOL], add_generation_prompt=True)
        text = self.probe(QUESTION + turns, [PROBE_TOOL])
        shared = next(
            (i for i, (a, b) in enumerate(zip(prompt, text, strict=False)) if a != b), None
        )
        start = len(prompt) if shared is None else shared
        if shared and prompt[shared - 1] == "<":  # as in <think> against <tool_call>
            start -= 1
        text = text[start:].rpartition("</think>")[2]
        for stop in self.tokenizer.convert_ids_to_tokens(list(self.stop_ids)):
            text = text.partition(stop)[0] if stop else text
        return text.strip() if "Oslo" in text else ""

    @property
    def writes_calls(self) -> bool:
        return bool(self.written_call)

    @cached_property
    def end_of_turn(self) -> str:
        """What the template writes after an answer."""
        return self.probe([*QUESTION, {"role": "assistant", "content": MARK}]).partition(MARK)[2]

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The EOS tokens, and the template's end of turn, which a base model's config lacks."""
        spec, file = self._spec, self._spec.folder / "generation_config.json"
        generation = json.loads(file.read_bytes()) if file.exists() else {}
        ids = generation.get("eos_token_id", getattr(spec.hf_config, "eos_token_id", None))
        found = {self.tokenizer.eos_token_id, *(ids if isinstance(ids, list) else [ids])}
        closing = [token for token in self.split_at_added(self.end_of_turn)[1::2] if token.strip()]
        found.update(self.added[token] for token in closing[:1])
        return tuple(sorted(i for i in found if i is not None and i < spec.vocab))

    # Text to tokens and back.

    def encode(self, rendered: list[str]) -> list[list[int]]:
        # A chat template writes its own BOS.
        return list(self.tokenizer(rendered, add_special_tokens=not self.template)["input_ids"])

    @property
    def reads_images(self) -> bool:
        return self._spec.tower is not None

    def with_images(
        self, tokens: list[int], messages: Messages, offset: int = 0
    ) -> tuple[list[int], list[PlacedImage]]:
        """The template writes one token for an image. This puts all of its tokens in that place.

        `offset` is where `tokens` will stand in their sequence. Raises a BadImage.
        """
        if not (sources := pictures.sources_in(messages)):
            return tokens, []
        if not (tower := self._spec.tower):
            raise images.BadImage(f"there is an image, and {self._spec.why_no_images}")
        places = [place for place, token in enumerate(tokens) if token == tower.token]
        if len(places) != len(sources):
            raise images.BadImage(
                f"for {len(sources)} images, the text after the chat template has "
                f"{self.decode([tower.token], False)} {len(places)} times"
            )
        result, placed = tokens[: places[0]], []
        for place, end, source in zip(places, [*places[1:], None], sources, strict=True):
            digest, height, width = images.facts(source)
            block, grid = tower.block(height, width, self.tokenizer)
            placed.append(PlacedImage(offset + len(result), len(block), grid, digest, source))
            result += block + tokens[place + 1 : end]
        return result, placed

    def without_control(self, text: str) -> str:
        return "".join(piece for piece in self.split_at_added(text) if piece not in self.control)

    def opens_reasoning(self, context: Sequence[int]) -> bool:
        """Whether a turn after these tokens starts inside its reasoning."""
        tail = self.decode(context[-_TAG_TOKENS:], skip_special=False)
        return tail.rstrip().endswith(self.reasoning.open)

    def decode(self, tokens: Sequence[int], skip_special: bool = True) -> str:
        """Tags such as <think> stay, even where the tokenizer counts them as special."""
        skipped = self._control_ids if skip_special else ()
        # A model's vocabulary may be padded beyond its tokenizer's, and such ids do get sampled.
        known = [token for token in tokens if token < self._known_ids and token not in skipped]
        return str(self.tokenizer.decode(known))
