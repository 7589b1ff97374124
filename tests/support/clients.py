"""One way to talk to the policy through each protocol, with its makers' own client.

Each client keeps a conversation as its protocol has it, and sends back what it has received.
"""

import contextlib
import copy
import functools
import itertools
import json
from dataclasses import dataclass

from tests.support.agents import variety

PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer"}}}


@dataclass
class Said:
    text: str
    reasoning: str
    calls: list  # names and arguments
    finish: str
    tokens: tuple  # of the prompt and of the reply


@functools.cache
def _client(package):
    """One for the process, which refuses any reply that does not match its types."""
    module = __import__(package)
    kind = module.OpenAI if package == "openai" else module.Anthropic
    options = {"api_key": "any", "max_retries": 0, "_strict_response_validation": True}
    return kind(base_url="http://127.0.0.1", **options)


class Conversation:
    """`deltas` are the latest stream's pieces, as pairs of "reasoning" or "text" and a text."""

    package = "openai"

    def __init__(self, base_url, tools=(), streams=False):
        self.client = _client(self.package).with_options(base_url=base_url)
        self.options = {"model": "any"}
        if tools:
            self.options["tools"] = [self.tool(name) for name in tools]
        self.streams = streams
        self.items = []
        self.call_ids = []
        self.deltas = []
        self.on_delta = lambda: None

    def fork(self):
        other = copy.copy(self)
        other.items = list(self.items)
        return other

    def say(self, content, **options):
        self.items.append({"role": "user", "content": content})
        return self.ask(**options)

    def answer_calls(self, text, **options):
        self.items += self.results(text)
        return self.ask(**options)

    def ask(self, max_tokens=999, force=None, schema=None, **options):
        self.deltas = []
        return self.send(self.options | self.translated(max_tokens, force, schema) | options)

    def note(self, kind, text):
        if text:
            self.deltas.append((kind, text))
            self.on_delta()


class Chat(Conversation):
    def tool(self, name):
        return {"type": "function", "function": {"name": name, "parameters": PARAMETERS}}

    def results(self, text):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id in self.call_ids]

    def translated(self, max_tokens, force, schema):
        options = {"max_completion_tokens": max_tokens}
        if force:
            named = {"type": "function", "function": {"name": force}}
            options["tool_choice"] = "required" if force is True else named
        if schema:
            described = {"name": "Answer", "schema": schema}
            options["response_format"] = {"type": "json_schema", "json_schema": described}
        return options

    def send(self, options):
        create = functools.partial(self.client.chat.completions.create, messages=self.items)
        if self.streams:
            from openai.lib.streaming.chat import ChatCompletionStreamState

            state = ChatCompletionStreamState()
            with create(stream=True, stream_options={"include_usage": True}, **options) as stream:
                for chunk in stream:
                    state.handle_chunk(chunk)
                    for choice in chunk.choices:
                        self.note("reasoning", getattr(choice.delta, "reasoning_content", ""))
                        self.note("text", choice.delta.content)
            reply = state.current_completion_snapshot
        else:
            reply = create(**options)
        (choice,) = reply.choices
        message = choice.message
        self.items.append(message.model_dump(exclude_none=True))
        self.call_ids = [call.id for call in message.tool_calls or ()]
        functions = [call.function for call in message.tool_calls or ()]
        return Said(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [(each.name, json.loads(each.arguments)) for each in functions],
            choice.finish_reason,
            (reply.usage.prompt_tokens, reply.usage.completion_tokens),
        )


class Responses(Conversation):
    def tool(self, name):
        return {"type": "function", "name": name, "parameters": PARAMETERS}

    def results(self, text):
        result = {"type": "function_call_output", "output": text}
        return [result | {"call_id": id} for id in self.call_ids]

    def translated(self, max_tokens, force, schema):
        options = {"max_output_tokens": max_tokens}
        if force:
            named = {"type": "function", "name": force}
            options["tool_choice"] = "required" if force is True else named
        if schema:
            output = {"type": "json_schema", "name": "Answer", "schema": schema}
            options["text"] = {"format": output}
        return options

    def send(self, options):
        if self.streams:
            kinds = {"response.reasoning_text.delta": "reasoning"}
            kinds["response.output_text.delta"] = "text"
            with self.client.responses.stream(input=self.items, **options) as stream:
                for event in stream:
                    if event.type in kinds:
                        self.note(kinds[event.type], event.delta)
            reply = event.response
        else:
            reply = self.client.responses.create(input=self.items, **options)
        self.keep(reply)
        calls = [item for item in reply.output if item.type == "function_call"]
        self.call_ids = [call.call_id for call in calls]
        return Said(
            reply.output_text,
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            [(call.name, json.loads(call.arguments)) for call in calls],
            {"completed": "tool_calls" if calls else "stop", "incomplete": "length"}[reply.status],
            (reply.usage.input_tokens, reply.usage.output_tokens),
        )

    def keep(self, reply):
        self.items += [item.model_dump(exclude_none=True) for item in reply.output]


class StoredResponses(Responses):
    def keep(self, reply):
        self.items = []
        self.options = self.options | {"previous_response_id": reply.id}


class ReferencedResponses(Responses):
    def keep(self, reply):
        self.items += [{"type": "item_reference", "id": item.id} for item in reply.output]


class Messages(Conversation):
    package = "anthropic"

    def tool(self, name):
        return {"name": name, "input_schema": PARAMETERS}

    def results(self, text):
        result = {"type": "tool_result", "content": text}
        return [{"role": "user", "content": [result | {"tool_use_id": i} for i in self.call_ids]}]

    def translated(self, max_tokens, force, schema):
        options = {"max_tokens": max_tokens}
        if force:
            named = {"type": "tool", "name": force}
            options["tool_choice"] = {"type": "any"} if force is True else named
        if schema:
            options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return options

    def send(self, options):
        if self.streams:
            with self.client.messages.stream(messages=self.items, **options) as stream:
                for event in stream:
                    if event.type == "thinking":
                        self.note("reasoning", event.thinking)
                    elif event.type == "text":
                        self.note("text", event.text)
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(messages=self.items, **options)
        self.reply = reply
        self.items.append({"role": "assistant", "content": reply.content})
        calls = [block for block in reply.content if block.type == "tool_use"]
        self.call_ids = [call.id for call in calls]
        return Said(
            "".join(block.text for block in reply.content if block.type == "text"),
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            [(call.name, call.input) for call in calls],
            {"tool_use": "tool_calls", "max_tokens": "length"}.get(reply.stop_reason, "stop"),
            (reply.usage.input_tokens, reply.usage.output_tokens),
        )


PROTOCOLS = [Chat, Responses, Messages]
WAYS = [
    *itertools.product(PROTOCOLS, [False]),
    *itertools.product([Chat, StoredResponses, Messages], [True]),
]
_NUMBERS = itertools.count()


class HungUp(Exception):
    pass


def hang_up():
    raise HungUp


def forks(row, base_url):
    """Continues one conversation, forks it after the first answer, and then starts afresh.

    Episodes take the `WAYS` in turn, unless the row names one. One that streams leaves its last
    reply at the first words.
    """
    way = row.get("way", next(_NUMBERS) % len(WAYS))
    kind, streams = WAYS[way]
    conversation = kind(base_url, streams=streams)
    texts = [
        conversation.say(f"way {row.get('shown', way)}, row {row['seed']}", max_tokens=14).text
    ]
    for each, question in ((conversation, "go on"), (conversation.fork(), "or else")):
        texts.append(each.say(question, max_tokens=14).text)
        assert not streams or "".join(text for _, text in each.deltas) == texts[-1]
    afresh = kind(base_url, streams=streams)
    afresh.on_delta = hang_up
    with contextlib.suppress(HungUp):
        afresh.say("in short", max_tokens=14)
    return {"score": variety("".join(texts)), "is_in_pieces": len(conversation.deltas) > 1}
