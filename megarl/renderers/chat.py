"""Defines the renderer, through which all conversion between messages and token ids goes."""

import contextlib
import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jinja2

from megarl import images
from megarl.config import DataConfig
from megarl.models.spec import ModelSpec
from megarl.models.tokenizer import load_tokenizer
from megarl.renderers import completeness, harmony, pictures, reasoning
from megarl.renderers.fitting import Fitter
from megarl.renderers.messages import RAW, Message, Messages
from megarl.renderers.template import MARK, QUESTION, ChatTemplate, Options, Tools
from megarl.renderers.vocabulary import Vocabulary
from megarl.types import PlacedImage

__all__ = ["QUESTION", "Renderer", "TemplateKwargs", "Tools"]

TemplateKwargs = dict[str, Any] | None  # a row's own, which override data.chat_template_kwargs
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_TAG_TOKENS = 40  # enough to hold an opening tag, one byte to a token


class Renderer(Vocabulary):
    """A renderer turns messages into the tokens that one model reads, and its tokens into text.

    Each method that takes messages raises a ValueError if a part of them would be lost.

    Attributes:
        tools: The schemas of the task's tools. They are shown where a row has none of its own.
        reasoning: The marks around the model's reasoning.
        vocab_size: The number of token ids that the model has.
    """

    def __init__(self, spec: ModelSpec, data: DataConfig | None = None) -> None:
        super().__init__(load_tokenizer(spec.folder, bool(spec.family.tower)))
        self.data = data or DataConfig()
        self.tools: Tools = None
        self.template = ChatTemplate(self, spec, self.data.chat_template_kwargs)
        self.reasoning = self.template.reasoning
        self._fitter = Fitter(self.template)
        self._spec = spec
        self.vocab_size = spec.vocab

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Give the ids of the tokens at which generation stops."""
        return self.template.stop_ids

    @property
    def reads_images(self) -> bool:
        return self._spec.tower is not None

    def prompt(
        self,
        messages: Messages,
        tools: Tools = None,
        template_kwargs: TemplateKwargs = None,
        *,
        new_turn: bool = False,
    ) -> str:
        """Return the text from which the model generates its answer to a conversation.

        Args:
            new_turn: The messages are finished turns. Otherwise a last message of the assistant
                is a begun answer, and a text that is rendered already stays as it is.
        """
        if not messages:  # an environment or an agent will write them
            return ""
        if new_turn:
            return self.render(messages, True, tools, template_kwargs)
        if (len(messages) == 1 and messages[0].get(RAW)) or self._is_rendered(messages, tools):
            completeness.check_characters(self.template, messages)
            return str(messages[0]["content"])
        if messages[-1]["role"] != "assistant":
            return self.render(messages, True, tools, template_kwargs)
        options = self._options(template_kwargs) | {"continue_final_message": True}
        text = self._fitter.write(messages, tools or self.tools, options)
        if not completeness.has_whole_turn(self.template, messages[-1], text):
            raise completeness.Omission(
                "the chat template leaves out the reasoning of the begun answer. Give the prompt "
                "as text that you have rendered yourself"
            )
        return text

    def render(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        tools: Tools = None,
        template_kwargs: TemplateKwargs = None,
    ) -> str:
        """Return the text of a conversation of finished turns, as the model reads it."""
        options = self._options(template_kwargs) | {"add_generation_prompt": add_generation_prompt}
        return self._fitter.write(messages, tools or self.tools, options)

    def render_after_turn(
        self,
        calls: Sequence[dict[str, Any]],
        messages: Messages,
        tools: Tools = None,
        template_kwargs: TemplateKwargs = None,
    ) -> str:
        """Return the text between a sampled turn, which made the tool `calls`, and the next."""
        options = self._options(template_kwargs)
        return self._fitter.write_after_turn(calls, messages, tools or self.tools, options)

    def render_turn(self, message: Message, template_kwargs: TemplateKwargs = None) -> str:
        """Return the text that the model would write after a prompt, to say a given message."""
        return self.template.after_prompt(message, self._options(template_kwargs))

    def _options(self, template_kwargs: TemplateKwargs) -> Options:
        """Check a row's `chat_template_kwargs`, and drop those that are empty and never read."""
        options = {}
        for name, value in (template_kwargs or {}).items():
            is_empty = value in (None, "", [], {})
            if value is None or (is_empty and name not in self._variables):
                continue
            self.check_template_kwarg(f"chat_template_kwargs.{name}", name, value)
            options[name] = value
        return options

    def check_template_kwarg(self, key: str, name: str, value: Any) -> None:
        """Raise a ValueError that names `key` if the chat template never reads a given variable."""
        if name in self._reserved_names:
            raise ValueError(f"{key} is megarl's to set. Remove it.")
        if name in _THINKING_SWITCHES and value is False and not self.template.knows_reasoning:
            return  # the model does what is asked without the switch
        if name not in self._variables:
            raise ValueError(
                f"{key} would have no effect, since the model's chat template does not read it. "
                "Remove it."
            )

    @cached_property
    def _reserved_names(self) -> set[str]:
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters
        return {*parameters, "messages"} - {"documents"}

    @cached_property
    def _variables(self) -> set[str]:
        """Give the variable names that the chat template's Jinja source uses."""
        names = set()
        previous = ""
        with contextlib.suppress(jinja2.TemplateSyntaxError):  # rendering will report it
            for _, kind, text in jinja2.Environment().lex(self.template.source):
                if kind == "name" and previous != ".":
                    names.add(text)
                previous = text
        return names

    def _is_rendered(self, messages: Messages, tools: Tools) -> bool:
        """Return whether a row's text has been through the chat template already."""
        text = messages[-1]["content"]
        start, end = self._around_a_question
        has_marks = (start and text.startswith(start)) or (end and end in text)
        if len(messages) > 2 or not has_marks:
            return False
        if len(messages) > 1 or tools or self.tools or not (end and text.rstrip().endswith(end)):
            raise ValueError(
                "the prompt has been through a chat template already. Give it as plain text or as "
                "messages"
            )
        return True

    @cached_property
    def _around_a_question(self) -> tuple[str, str]:
        """Give the special token that starts a templated prompt, and the text that ends one."""
        text = self.template.probe([{"role": "user", "content": MARK}], add_generation_prompt=True)
        before, _, after = text.partition(MARK)
        start = next((token for token in self.control if before.startswith(token)), "")
        has_token = after != self.without_control(after)
        return start, after.strip() if has_token else ""

    def with_images(
        self, tokens: list[int], messages: Messages, offset: int = 0
    ) -> tuple[list[int], list[PlacedImage]]:
        """Expand the chat template's one placeholder for each image into that image's tokens.

        Args:
            offset: Where `tokens` will stand in their sequence.

        Raises:
            BadImage: The model cannot read one of the messages' images.
        """
        sources = pictures.sources_in(messages)
        if not sources:
            return tokens, []
        tower = self._spec.tower
        if not tower:
            raise images.BadImage(f"there is an image, and {self._spec.why_no_images}")
        places = [place for place, token in enumerate(tokens) if token == tower.token]
        if len(places) != len(sources):
            raise images.BadImage(
                f"for {len(sources)} images, the text after the chat template has "
                f"{self.template.image_token} {len(places)} times"
            )
        result = tokens[: places[0]]
        placed = []
        for place, end, source in zip(places, [*places[1:], None], sources, strict=True):
            digest, height, width = images.facts(source)
            block, grid = tower.block(height, width, self.tokenizer)
            placed.append(PlacedImage(offset + len(result), len(block), grid, digest, source))
            result += block + tokens[place + 1 : end]
        return result, placed

    def opens_reasoning(self, context: Sequence[int]) -> bool:
        """Return whether a turn that follows the tokens `context` starts inside its reasoning."""
        tail = self.decode(context[-_TAG_TOKENS:], skip_special=False)
        return tail.rstrip().endswith(self.reasoning.open)

    def answer_of(self, context: Sequence[int], text: str) -> str:
        """Return what a sampled turn says to the user: no reasoning, headers or special tokens.

        Args:
            context: The tokens before the turn.
            text: The turn, decoded with its special tokens.
        """
        _, answer = self.reasoning.split(text, self.opens_reasoning(context))
        return self.plain_text(answer)

    def plain_text(self, answer: str) -> str:
        """Return the part of a turn after its reasoning, without headers or special tokens."""
        if self.reasoning == reasoning.HARMONY:
            answer, _ = harmony.parse(answer)
        return self.without_control(answer)
