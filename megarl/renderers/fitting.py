"""Writes a conversation through a chat template so that nothing is lost, or refuses.

Templates silently drop what they do not know, such as a tool's result or a second system message.
So a conversation first goes through the template as it is. If `completeness` misses a part, it goes
through again with the fewest `rewrites` that keep everything.
"""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence

from megarl.renderers import completeness, rewrites
from megarl.renderers.completeness import Omission
from megarl.renderers.messages import Message, Messages
from megarl.renderers.template import (
    PROBE_TOOL,
    QUESTION,
    ChatTemplate,
    Options,
    Tools,
    unique_word,
)

Rewrite = Callable[[Messages], Messages]
_END_OF_STAND_IN = unique_word()
_REMEMBERED_STRUCTURES = 256


class Fitter:
    """Applies one chat template without loss, and caches the message rewrites which that needs."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._plan = functools.lru_cache(_REMEMBERED_STRUCTURES)(self._find_plan)
        # They are applied in this order, and earlier ones are preferred.
        self._rewrites: tuple[Rewrite, ...] = (
            rewrites.calls_numbered,
            functools.partial(rewrites.calls_in_text, template=template),
            rewrites.text_before_calls,
            rewrites.text_in_reasoning,
            rewrites.results_as_user,
            rewrites.one_system_message,
            rewrites.system_as_user,
            rewrites.alternating,
        )

    def write(self, messages: Messages, tools: Tools, options: Options) -> str:
        """Return the chat template's text for a conversation, or raise if it would omit a part."""
        return self._write([], messages, tools, options)

    def write_after_turn(
        self, calls: Sequence[Message], messages: Messages, tools: Tools, options: Options
    ) -> str:
        """Return the chat template's text from the end of a sampled turn to the start of the next.

        The sampled turn itself is never rendered again: a stand-in takes its place.

        Args:
            calls: The tool calls of the sampled turn. Some templates name them in the results.
            messages: What follows the turn.
        """
        options = options | {"add_generation_prompt": True}
        if calls and messages and self._template.written_call:
            shown = calls[-1:] if self._template.writes_one_call else calls
            arguments = {"arguments": {"x": _END_OF_STAND_IN}}
            marked = [call | {"function": call["function"] | arguments} for call in shown]
            turn = {"role": "assistant", "content": "", "tool_calls": marked}
            try:
                return self._write([*QUESTION, turn], messages, tools, options)
            except Omission:
                pass  # the template may still take the results after a turn of plain text
        turn = {"role": "assistant", "content": _END_OF_STAND_IN}
        return self._write([*QUESTION, turn], messages, tools, options)

    def _write(self, stand_in: Messages, messages: Messages, tools: Tools, options: Options) -> str:
        completeness.check_characters(self._template, messages)
        structure = [stand_in, completeness.with_unique_words(messages), bool(tools), options]
        try:
            plan = self._plan(json.dumps(structure, default=str))
            return self._attempt(plan, stand_in, messages, tools, options)
        except Omission as omission:
            roles = ", ".join(message["role"] for message in messages)
            raise Omission(
                f"the chat template cannot show a conversation with the roles {roles:.200}: "
                f"{omission}"
            ) from None

    def _find_plan(self, structure: str) -> tuple[Rewrite, ...]:
        """Find the fewest message rewrites with which the chat template drops no part of a chat."""
        stand_in, messages, has_tools, options = json.loads(structure)
        tools = [PROBE_TOOL] if has_tools else None
        failures = []
        for plan in self._plans(self._prepared(stand_in + messages, tools, options)):
            try:
                self._attempt(plan, stand_in, messages, tools, options)
            except Omission as omission:
                failures.append(omission)
            else:
                return plan
        raise failures[0]

    def _plans(self, messages: Messages) -> Iterator[tuple[Rewrite, ...]]:
        """Yield each set of message rewrites that all have an effect, the smallest first."""
        results: dict[tuple[Rewrite, ...], Messages] = {(): messages}
        yield ()
        for size in range(1, len(self._rewrites) + 1):
            for plan in itertools.combinations(self._rewrites, size):
                before = results.get(plan[:-1])
                after = plan[-1](before) if before else None
                if after and after != before:
                    results[plan] = after
                    yield plan

    def _prepared(self, messages: Messages, tools: Tools, options: Options) -> Messages:
        """Rewrite tool schemas and tool calls into a form that the chat template can show."""
        template = self._template
        if tools and not template.shows_tools:
            messages = rewrites.tools_described(messages, tools, template)
        if any("tool_calls" in message for message in messages):
            if not template.written_call:
                messages = rewrites.calls_in_text(messages, template)
            elif template.writes_one_call:
                messages = rewrites.one_call_per_turn(messages)
        follows_answer = (
            options.get("add_generation_prompt") and messages[-1]["role"] == "assistant"
        )
        if follows_answer and not template.opens_turn_after_answer:
            messages = [*messages, rewrites.EMPTY_QUESTION]
        return messages

    def _attempt(
        self,
        plan: tuple[Rewrite, ...],
        stand_in: Messages,
        messages: Messages,
        tools: Tools,
        options: Options,
    ) -> str:
        """Rewrite a conversation, render it, and check the text against the original messages."""
        template = self._template
        fitted = self._prepared(stand_in + messages, tools, options)
        for rewrite in plan:
            fitted = rewrite(fitted)
        try:
            text = template.apply(
                fitted, tools if tools and template.shows_tools else None, options
            )
        except Exception as error:  # a template may raise anything
            raise Omission(f"it says: {error!s:.300}") from None
        if stand_in:
            text = self._after(stand_in[-1], text)
        completeness.check_conversation(template, messages, None if stand_in else tools, text)
        return text

    def _after(self, stand_in: Message, text: str) -> str:
        """Return the part of a rendered chat that follows the dummy message for a sampled turn."""
        _, found, rest = text.rpartition(_END_OF_STAND_IN)
        if not found:
            raise Omission("it leaves out the model's own turn")
        if "tool_calls" not in stand_in:
            return rest
        starts = [rest.index(stop) for stop in self._template.stop_tokens if stop in rest]
        if not starts:
            raise Omission("no token ends a turn that calls a tool")
        return rest[min(starts) :]
