"""Runs a model's chat template, and probes what it supports with small test conversations."""

import json
import os
import re
import secrets
from functools import cached_property
from typing import Any

from megarl.models.spec import ModelSpec
from megarl.renderers import pictures, reasoning
from megarl.renderers.messages import REASONING_KEYS, Message, Messages, as_openai
from megarl.renderers.reasoning import THINK, reasoning_and_text
from megarl.renderers.vocabulary import Vocabulary

Tools = list[dict[str, Any]] | None  # schemas in OpenAI's form
Options = dict[str, Any]  # keywords of transformers' apply_chat_template

MARK = "x7mark7x"  # a text to look for in the template's output
QUESTION: Messages = [{"role": "user", "content": "?"}]
_ANSWERED: Messages = [*QUESTION, {"role": "assistant", "content": MARK}]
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
_EMPTY_REASONING = re.compile(r"\s*(<think>)?\s*</think>")


def unique_word() -> str:
    """Return a unique placeholder word, which can be found again in a chat template's output."""
    return f"x{secrets.token_hex(12)}"


def shared_length(first: str, second: str) -> int:
    """Return the length of two texts' common prefix, shortened so that it splits no <tag>."""
    shared = os.path.commonprefix([first, second])  # noqa: RUF071
    half_tag = re.search(r"<[^<>\s]*\Z", shared)
    return half_tag.start() if half_tag else len(shared)


def _calling(calls: list[Message]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _without_empty_reasoning(text: str) -> str:
    empty_reasoning = _EMPTY_REASONING.match(text)
    return text[empty_reasoning.end() :] if empty_reasoning else text


# These stand for <think> and </think> in the text of an answer, while the template runs.
_SHIELDED_OPEN = unique_word()
_SHIELDED_CLOSE = unique_word()


class ChatTemplate:
    """A chat template writes messages as the text that its model reads.

    Nothing here checks the result: `fitting.Fitter` does.
    """

    def __init__(self, vocabulary: Vocabulary, spec: ModelSpec, kwargs: Options) -> None:
        self.vocabulary = vocabulary
        self._spec = spec
        self._kwargs = kwargs
        self.reasoning = reasoning.marks_of(self.source)

    @property
    def source(self) -> str:
        """Give the Jinja source of the model's chat templates, or an empty text if it has none."""
        source = self.vocabulary.tokenizer.chat_template or ""
        return "".join(source.values()) if isinstance(source, dict) else source

    def apply(self, messages: Messages, tools: Tools, options: Options) -> str:
        """Return the chat template's text for messages. A template may raise any exception."""
        if not self.source:
            return "\n\n".join(message["content"] for message in messages)
        messages = [self._with_own_reasoning(message) for message in messages]
        if any("tool_calls" in message for message in messages) and self._takes_json_text:
            messages = list(map(as_openai, messages))
        text = self._run(messages, tools, options)
        return text.replace(_SHIELDED_OPEN, THINK.open).replace(_SHIELDED_CLOSE, THINK.close)

    def probe(self, messages: Messages, tools: Tools = None, **options: Any) -> str:
        """Return the chat template's text for messages, or an empty text if it refuses them."""
        try:
            return self.apply(messages, tools, options)
        except Exception:
            return ""

    def _run(self, messages: Messages, tools: Tools, options: Options) -> str:
        has_tower = bool(self._spec.family.tower)
        messages = [
            pictures.with_parts(m) if self._needs_parts or (has_tower and "images" in m) else m
            for m in messages
        ]
        return self._run_jinja(messages, tools, options)

    def _run_jinja(self, messages: Messages, tools: Tools, options: Options) -> str:
        apply = self.vocabulary.tokenizer.apply_chat_template
        return str(apply(messages, tools=tools, tokenize=False, **self._kwargs | options))

    def _with_own_reasoning(self, message: Message) -> Message:
        """Put an assistant message's reasoning where the chat template looks for it."""
        if message["role"] != "assistant":
            return message
        thought, text = reasoning_and_text(message)
        block = message["content"].removesuffix(text)
        if block and self._has_other_marks:
            block = ""
            text = text.lstrip()
        # Templates cut a text at these tags, also where the answer only quotes them.
        text = text.replace(THINK.close, _SHIELDED_CLOSE)
        if not text.lstrip().startswith(THINK.open):
            text = text.replace(THINK.open, _SHIELDED_OPEN)
        message = message | {"content": block + text}
        if thought and not block:
            message |= dict.fromkeys(REASONING_KEYS, thought)
        return message

    @property
    def knows_reasoning(self) -> bool:
        """Tell whether the chat template is that of a model which may reason before it answers."""
        return any(mark in self.source for mark in THINK) or self._has_other_marks

    def shows_field(self, key: str) -> bool:
        """Tell whether the chat template writes out a message's field, such as its `name`."""
        if key not in self.source:
            return False
        return MARK in self.probe([message | {"content": "?", key: MARK} for message in _ANSWERED])

    # How the template wants its input.

    @cached_property
    def _needs_parts(self) -> bool:
        """Tell whether the chat template needs content as a list of parts, as SmolVLM's does."""
        question = {"role": "user", "content": MARK}
        for message, has_parts in ((question, False), (pictures.with_parts(question), True)):
            try:
                if MARK in self._run_jinja([message], None, {}):
                    return has_parts
            except Exception:
                continue
        return False

    @cached_property
    def _takes_json_text(self) -> bool:
        """Tell whether the chat template needs a tool call's arguments as JSON text."""
        try:
            return "{'city'" in self._run([*QUESTION, _calling([PROBE_CALL])], None, {})
        except Exception as error:
            return isinstance(error, TypeError)  # it has added the dict to a text

    @cached_property
    def _has_other_marks(self) -> bool:
        """Tell whether the chat template marks reasoning other than by <think>, as for gpt-oss."""
        if self.reasoning != THINK:
            return True
        return THINK.close not in self.source and bool(self.after_reasoning)

    @cached_property
    def after_reasoning(self) -> str:
        """Give the text that the chat template writes between a turn's reasoning and its answer."""
        turn = {"role": "assistant", "content": MARK, "reasoning_content": "x7thought7x"}
        return self.probe([*QUESTION, turn]).partition("x7thought7x")[2].partition(MARK)[0]

    # What the template does with tools.

    @cached_property
    def shows_tools(self) -> bool:
        """Tell whether the chat template describes the available tools to the model."""
        return PROBE_TOOL["function"]["name"] in self.probe(QUESTION, [PROBE_TOOL])

    def written(self, calls: list[Message]) -> str:
        """Return tool calls as the chat template writes them, without the end-of-turn token."""
        prompt = self.probe(QUESTION, [PROBE_TOOL], add_generation_prompt=True)
        text = self.probe([*QUESTION, _calling(calls)], [PROBE_TOOL])
        text = _without_empty_reasoning(text[shared_length(prompt, text) :])
        for stop in self.stop_tokens:
            text = text.partition(stop)[0]
        return text.strip()

    @cached_property
    def written_call(self) -> str:
        """Give a sample tool call as the chat template writes it, or "" if it omits tool calls."""
        text = self.written([PROBE_CALL])
        return text if "Oslo" in text else ""

    @cached_property
    def writes_one_call(self) -> bool:
        """Tell whether the chat template allows only one tool call in a turn, as Llama 3's does."""
        function = PROBE_CALL["function"] | {"arguments": {"city": "Rome"}}
        other = PROBE_CALL | {"id": "call00002", "function": function}
        text = self.written([PROBE_CALL, other])
        return bool(self.written_call) and not ("Oslo" in text and "Rome" in text)

    @cached_property
    def has_header_before_text(self) -> bool:
        """Tell whether the chat template gives answers a header, such as gpt-oss's `final`."""
        prompt = self.probe(QUESTION, add_generation_prompt=True)
        before = self.probe(_ANSWERED).partition(MARK)[0]
        header = before[shared_length(prompt, before) :]
        return header != self.vocabulary.without_control(header)

    # How turns begin and end.

    def after_prompt(self, message: Message, options: Options) -> str:
        """Return an assistant's message as the text that follows the generation prompt."""
        tools = [PROBE_TOOL] if "tool_calls" in message else None
        prompt = self.probe(QUESTION, tools, add_generation_prompt=True, **options)
        text = self.probe([*QUESTION, message], tools, **options)
        if text.startswith(prompt):
            return text.removeprefix(prompt)
        # The prompt opens or skips the reasoning, which the template leaves out of a whole turn.
        text = _without_empty_reasoning(text[shared_length(prompt, text) :])
        is_open = prompt.rstrip().endswith(self.reasoning.open)
        return self.reasoning.close + text if is_open and self.reasoning.close not in text else text

    @cached_property
    def opens_turn_after_answer(self) -> bool:
        """Tell whether the chat template allows two assistant turns in a row."""
        opened = self.probe(_ANSWERED, add_generation_prompt=True)
        return not self.source or opened not in ("", self.probe(_ANSWERED))

    @cached_property
    def end_of_turn(self) -> str:
        """Give the text that the chat template writes after a conversation's last answer."""
        return self.probe(_ANSWERED).partition(MARK)[2]

    @cached_property
    def closing_token(self) -> str | None:
        """Give the token with which the chat template closes an answer, if there is one."""
        # One that also closes the reasoning stands in the middle of turns.
        inner = self.vocabulary.added_in(self.after_reasoning)
        closing = self.vocabulary.added_in(self.end_of_turn)
        return next((token for token in closing if token not in inner), None)

    def token_before(self, role: str) -> str | None:
        """Return the token that opens a role's message right after an answer, if there is one.

        In GLM's template such a token is all that ends the model's turn.
        """
        text = self.probe([*_ANSWERED, {"role": role, "content": "?"}]).partition(MARK)[2]
        return next(
            (t for t in self.vocabulary.added_in(text) if text.lstrip().startswith(t)), None
        )

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Give the ids that end a turn: the model's EOS tokens and the template's ends of turns.

        The configs of base models lack the latter, and gpt-oss's first one lacked <|call|>.
        """
        added = self.vocabulary.added
        if self.closing_token:
            ends = [self.closing_token]
        else:
            ends = [token for token in map(self.token_before, ("user", "tool")) if token]
        ids = self._eos_ids() | {added[token] for token in ends}
        after_call = self.probe([*QUESTION, _calling([PROBE_CALL])]).partition("Oslo")[2]
        closing = self.vocabulary.added_in(after_call)
        is_open = not any(added[token] in ids for token in closing)
        if self.closing_token and closing and is_open and closing[-1] in self.vocabulary.control:
            ids.add(added[closing[-1]])
        return tuple(sorted(id for id in ids if id < self._spec.vocab))

    @cached_property
    def stop_tokens(self) -> list[str]:
        """Give the texts of the added tokens that end a turn."""
        return [token for token, id in self.vocabulary.added.items() if id in self.stop_ids]

    def _eos_ids(self) -> set[int]:
        file = self._spec.folder / "generation_config.json"
        generation = json.loads(file.read_bytes()) if file.exists() else {}
        ids = generation.get("eos_token_id", getattr(self._spec.hf_config, "eos_token_id", None))
        listed = ids if isinstance(ids, list) else [ids]
        return {id for id in (self.vocabulary.tokenizer.eos_token_id, *listed) if id is not None}

    @property
    def image_token(self) -> str | None:
        """Give the token that stands for an image, or None if the model reads no images."""
        tower = self._spec.tower
        return self.vocabulary.decode([tower.token], skip_special=False) if tower else None
