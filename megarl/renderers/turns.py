"""Reads a sampled turn as a message: its reasoning, its text and its tool calls."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from megarl.renderers import harmony, hermes
from megarl.renderers.chat import Renderer
from megarl.renderers.messages import Message
from megarl.renderers.template import PROBE_CALL, PROBE_TOOL, QUESTION, Tools
from megarl.utils.errors import UserError

_OWN_PARSERS = {"hermes": hermes.parse, "openai": harmony.parse}
# Llama's parser takes any JSON that it finds, so it comes after those that need a mark.
_TRIED_FIRST = (
    "hermes",
    "openai",
    "mistral",
    "qwen3_xml",
    "glm45",
    "deepseek_v3",
    "deepseek_v31",
    "llama3_json",
)
# Mistral's templates want ids of nine characters, and some of its models write their own.
_MISTRAL_ID = re.compile(r'(?:"id": ?"|\[CALL_ID\])([A-Za-z0-9]{9})\b')
_START_OF_CALL = re.compile(r'<[^>]+>|\[[^]]+\]|\{"name"')
_TAG = re.compile(r"<[^<>=]+[>=]|\[[A-Z_]+\]")  # such as <function= or [TOOL_CALLS]


@dataclass
class Turn:
    """A turn is one reply of the model, parsed into reasoning, text and tool calls.

    `calls` have the form of a message's `tool_calls`. An unreadable call has None as arguments.
    """

    content: str
    reasoning: str = ""
    calls: list[Message] = field(default_factory=list)

    @property
    def message(self) -> Message:
        """Give the model's turn as an assistant message, without its malformed tool calls."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        readable = [call for call in self.calls if call["function"]["arguments"] is not None]
        if readable:
            message["tool_calls"] = readable
        return message


class TurnParser:
    """A turn parser reads a model's turns in the tool format that `rollout.tool_format` names."""

    def __init__(self, renderer: Renderer, tool_format: str = "auto") -> None:
        self.renderer = renderer
        self._template = renderer.template
        self._chosen = tool_format

    def text(self, tokens: Sequence[int]) -> str:
        """Decode a turn without its stop token. Other special tokens, as in tool calls, stay."""
        ends_in_stop = bool(tokens) and tokens[-1] in self.renderer.stop_ids
        return self.renderer.decode(tokens[:-1] if ends_in_stop else tokens, skip_special=False)

    def parse(self, context: Sequence[int], text: str, tools: Tools = None, salt: int = 0) -> Turn:
        """Split the text of a sampled turn into reasoning, content and tool calls.

        Args:
            context: The tokens before the turn.
            tools: The schemas of the available tools. Without any, no calls are read.
            salt: Goes into the tool calls' ids, which are deterministic so that a run can repeat.
        """
        renderer = self.renderer
        reasoning, answer = renderer.reasoning.split(text, renderer.opens_reasoning(context))
        return self.parse_answer(reasoning, answer, tools, (len(context), salt, text))

    def parse_answer(
        self, reasoning: str, answer: str, tools: Tools, id_seed: tuple[int, int, str]
    ) -> Turn:
        """Read the tool calls in a turn whose reasoning has been split off.

        Args:
            id_seed: The context's length, a salt and the turn's text, which make the calls' ids.
        """
        renderer = self.renderer
        length, salt, text = id_seed
        content, found = self._calls(answer, tools) if tools else (answer, [])
        if any(found):
            content = renderer.without_control(content.strip())
        else:
            content = renderer.plain_text(answer)
        own_ids = _MISTRAL_ID.findall(answer) if found and self.format == "mistral" else []
        calls = []
        for number, call in enumerate(found):
            digest = hashlib.blake2b(ascii((length, salt, number, text)).encode())
            id = own_ids[number] if len(own_ids) == len(found) else digest.hexdigest()[:9]
            function = call or {"name": "unknown", "arguments": None}
            calls.append({"id": id, "type": "function", "function": function})
        return Turn(content, renderer.without_control(reasoning), calls)

    @property
    def example(self) -> str:
        """Give an example of a tool call, to show to a model that has written an unreadable one."""
        if self.format == "hermes":
            return hermes.EXAMPLE
        return self.renderer.without_control(self._template.written_call)

    @cached_property
    def reads_templates_calls(self) -> bool:
        """Tell whether the tool format is the one in which the chat template writes a call."""
        return self.format != "none" and self._reads_templates_calls(self.format)

    def _reads_templates_calls(self, name: str) -> bool:
        _, calls = self._read(name, self._template.written_call, [PROBE_TOOL])
        return calls == [PROBE_CALL["function"]]

    @cached_property
    def call_markers(self) -> tuple[str, ...]:
        """Give the texts with which a tool call may start. An empty one says that any text may."""
        if self.format == "hermes":
            return (hermes.OPEN,)
        if self.format in ("none", "openai"):  # gpt-oss's calls are told by their headers
            return ()
        if not self.reads_templates_calls:
            return ("",)
        written = self._template.written_call
        tags = _TAG.findall(written.partition(PROBE_CALL["function"]["name"])[0])
        return tuple(tags) or (written[0],)

    @cached_property
    def format(self) -> str:
        """Give the tool parser's name: `rollout.tool_format`, or one detected from the template."""
        if self._chosen == "auto":
            return self._detected_format()
        if self._chosen in ("none", *_OWN_PARSERS) or self._chosen in _vllm_formats():
            return self._chosen
        known = ", ".join(["auto", "none", *_vllm_formats()])
        raise UserError(f"rollout.tool_format must be one of {known}, not {self._chosen!r}")

    def _detected_format(self) -> str:
        template = self._template
        problem = "the model's tool format cannot be told from its chat template"
        if template.written_call:
            for name in _formats_to_try():
                if self._reads_templates_calls(name):
                    return name
            problem += f", which writes a call as {template.written_call!r:.300}"
        elif not template.shows_tools or hermes.is_shown_in(template.probe(QUESTION, [PROBE_TOOL])):
            return "hermes"  # which either megarl or the template tells the model to write
        raise UserError(
            f"{problem}. Set rollout.tool_format to the name of one of vLLM's tool parsers, or to "
            "none if no tool is ever called."
        )

    def _calls(self, text: str, tools: list[Message]) -> tuple[str, list[Message | None]]:
        if self.format == "none":
            return text, []
        content, calls = self._read(self.format, text, tools)
        start = _START_OF_CALL.match(self._template.written_call)
        if not calls and start and start[0] in text:
            return content, [None]  # the model has begun a call that the parser cannot read
        return content, calls

    def _read(self, name: str, text: str, tools: list[Message]) -> tuple[str, list[Message | None]]:
        if name in _OWN_PARSERS:
            return _OWN_PARSERS[name](text)
        from megarl.compat import vllm_parsers

        try:
            content, calls = vllm_parsers.parse(name, self.renderer.tokenizer, text, tools)
        except Exception:  # a parser may raise anything on text that is not in its format
            return text, []
        return content, [call if isinstance(call["arguments"], dict) else None for call in calls]


def _formats_to_try() -> Iterator[str]:
    yield from _TRIED_FIRST
    yield from _vllm_formats()


def _vllm_formats() -> list[str]:
    from megarl.compat import vllm_parsers  # only now, since vLLM takes seconds to import

    return vllm_parsers.names()
