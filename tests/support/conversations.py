"""Random conversations in which every part has words of its own, and a judge that looks for them.

The judge reads only tokens and loss masks, and knows what each message holds from how it was made.
"""

import base64
import io
import itertools
import json
import re
from collections import Counter
from dataclasses import dataclass, field

from PIL import Image

from megarl.renderers.demonstrations import demonstration
from megarl.renderers.messages import answering, normalised
from megarl.renderers.observations import ObservationEncoder
from tests.support.templates import IMAGE_LENGTH

WORD = re.compile(r"w\d+z")
_BETWEEN = [" ", " ", "\n", "\n\n  ", ' "é" ', " it's 数 ", " \\frac{1}{2} ", " <b> & ", "\t"]
_FIELDS = {"text": {"type": "string", "description": "Any."}}
_FIELDS |= {"count": {"type": "integer", "description": "Any."}}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": ["text"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Acts.", "parameters": _SCHEMA}}
    for name in ("lookup", "jot")
]
_png = io.BytesIO()
Image.new("RGB", (4, 4)).save(_png, "PNG")
_IMAGE = f"data:image/png;base64,{base64.b64encode(_png.getvalue()).decode()}"


@dataclass
class Said:
    """One message as a data set writes it, and the words that must come out of it."""

    role: str
    written: dict
    words: list[str]
    thoughts: list[str] = field(default_factory=list)
    weight: float = 0
    images: int = 0


class Conversation:
    """An ordinary one has turns in their usual order. Any other may have any message anywhere."""

    def __init__(self, random, has_images, is_ordinary):
        self._random = random
        self._numbers = itertools.count()
        self._has_images = has_images
        self._has_ids = random.random() < 0.5
        self.is_ordinary = is_ordinary
        self.tools = TOOLS if random.random() < 0.6 else None
        self.said = []
        if random.random() < 0.5:
            self._say("system")
        for _ in range(random.randint(1, 2)):
            self._stray()
            self._say("user")
            for _ in range(random.randint(0, 2) if self.tools else 0):
                for id in self._answer(calls=random.choice([1, 1, 2])):
                    self._say("tool", {"tool_call_id": id} if self._has_ids else {})
            self._stray()
            self._answer(calls=0)

    def messages(self, start=0, end=None):
        return normalised([said.written for said in self.said[start:end]])

    def _text(self):
        words = [f"w{next(self._numbers)}z" for _ in range(2)]
        return self._random.choice(_BETWEEN).join(words), words

    def _stray(self):
        if self.is_ordinary or self._random.random() < 0.4:
            return
        role = self._random.choice(["system", "user", "tool", "assistant", "narrator"])
        if role == "assistant":
            self._answer(calls=self._random.randint(0, 1))
        else:
            self._say(role)

    def _say(self, role, more=None):
        spellings = {
            "system": ["system", "developer"],
            "user": ["user", "human", "User"],
            "tool": ["tool", "function", "tool_response"],
        }
        content, words = self._text()
        images = 0
        if self._has_images and role in ("user", "tool") and self._random.random() < 0.4:
            content = [{"type": "image", "image": _IMAGE}, {"type": "text", "text": content}]
            images = 1
        written = {"role": self._random.choice(spellings.get(role, [role])), "content": content}
        self.said.append(Said(role, written | (more or {}), words, images=images))

    def _answer(self, calls):
        """Returns the ids of its calls."""
        random = self._random
        content, words = self._text() if not calls or random.random() < 0.4 else ("", [])
        written = {"role": "assistant", "content": content}
        thoughts = []
        if random.random() < 0.5:
            thought, thoughts = self._text()
            key = random.choice(["thinking", "reasoning", "reasoning_content", "content"])
            is_inline = key == "content"
            written[key] = f"<think>\n{thought}\n</think>\n\n{content}" if is_inline else thought
        ids = [f"call_{next(self._numbers)}" for _ in range(calls)]
        for id in ids:
            text, own = self._text()
            words = words + own
            arguments = {"text": text, "count": 2}
            arguments = random.choice([arguments, json.dumps(arguments)])
            key = random.choice(["arguments", "parameters"])
            call = {"function": {"name": random.choice(["lookup", "jot"]), key: arguments}}
            written.setdefault("tool_calls", []).append(
                call | {"id": id} if self._has_ids else call
            )
        flags = [({}, 1)] * 4 + [({"loss": False}, 0), ({"train": 0}, 0), ({"weight": 0.25}, 0.25)]
        flag, weight = random.choice(flags)
        weight = weight if self.said else 0  # nothing comes before an opening message
        self.said.append(Said("assistant", written | flag, words, thoughts, weight))
        return ids


def assert_holds(renderer, tokens, said):
    """Each word of the messages stands once in the tokens. Only reasoning may be missing."""
    text = renderer.decode(tokens, False)
    thoughts = {word for each in said for word in each.thoughts}
    found = [word for word in WORD.findall(text) if word not in thoughts]
    assert Counter(found) == Counter(word for each in said for word in each.words), text
    questions = [word for each in said if each.role == "user" for word in each.words]
    assert [word for word in found if word in questions] == questions, text
    assert not re.search("x[0-9a-f]{24}|x7|\ufffc", text), text  # none of megarl's stand-ins
    if renderer.reads_images:
        images = tokens.count(renderer._spec.tower.token)
        assert images == IMAGE_LENGTH * sum(each.images for each in said), text


def judge_prompt(renderer, conversation):
    messages = conversation.messages(0, -1)
    text = renderer.prompt(messages, conversation.tools, new_turn=True)
    tokens, _ = renderer.with_images(renderer.encode([text])[0], messages)
    assert_holds(renderer, tokens, conversation.said[:-1])
    assert not conversation.tools or ("lookup" in text and "jot" in text), text
    return tokens


def judge_demonstration(renderer, conversation):
    said = conversation.said
    owners = {word: each for each in said for word in each.thoughts + each.words}
    sequences = demonstration(renderer, conversation.messages(), conversation.tools)
    trained = []
    for sequence in sequences:
        assert len(sequence.fields["weight"]) == len(sequence.tokens)
        stops = [i + 1 for i, token in enumerate(sequence.tokens) if token in renderer.stop_ids]
        for first, last in sequence.turn_spans:
            whole = renderer.decode(sequence.tokens[:last], False)
            assert last in stops, whole
            # A mask may join two turns that have nothing between them.
            for start, end in itertools.pairwise([first, *(i for i in stops if first < i <= last)]):
                words = WORD.findall(renderer.decode(sequence.tokens[start:end], False))
                assert words, whole
                owner = owners[words[0]]
                assert set(words) <= {*owner.thoughts, *owner.words}, whole
                assert set(words) & set(owner.words), whole  # no stop before the answer
                assert set(sequence.fields["weight"][start:end]) == {owner.weight}
                context = WORD.findall(renderer.decode(sequence.tokens[:start], False))
                earlier = [word for each in said[: said.index(owner)] for word in each.words]
                assert set(earlier) <= set(context), whole
                trained += words
    expected = [word for each in said if each.weight for word in each.thoughts + each.words]
    assert Counter(trained) == Counter(expected), [
        renderer.decode(s.tokens, False) for s in sequences
    ]
    return [(sequence.tokens, sequence.loss_mask) for sequence in sequences]


def judge_replies(renderer, conversation):
    """The assistant's messages count as sampled, and all between two of them as one reply."""
    encoder = ObservationEncoder(renderer)
    said = conversation.said
    turns = [index for index, each in enumerate(said) if each.role == "assistant" and index]
    messages = conversation.messages(0, turns[0])
    tokens = encoder.opening(messages, conversation.tools, new_turn=True)
    assert_holds(renderer, encoder.with_images(tokens, messages)[0], said[: turns[0]])
    observations = [tokens]
    for turn, following in itertools.pairwise(turns):
        (message,) = conversation.messages(turn, turn + 1)
        calls = [
            {"id": f"sampled0{n}"} | call for n, call in enumerate(message.get("tool_calls", ()))
        ]
        stop = _stop_token(renderer, bool(calls), conversation.tools)
        messages = answering(calls, conversation.messages(turn + 1, following))
        tokens = encoder.observation(messages, stop, calls, conversation.tools)
        assert tokens[0] != stop, renderer.decode(tokens, False)
        assert_holds(renderer, encoder.with_images(tokens, messages)[0], said[turn + 1 : following])
        observations.append(tokens)
    return observations


def _stop_token(renderer, has_call, tools):
    """The token with which a model that has learnt from demonstrations ends such a turn."""
    call = {"id": "sampled00", "function": {"name": "jot", "arguments": {"text": "a"}}}
    turn = {"tool_calls": [call]} if has_call else {"content": "a"}
    messages = normalised([{"role": "user", "content": "a"}, {"role": "assistant"} | turn])
    return demonstration(renderer, messages, tools)[0].tokens[-1]


JUDGES = (judge_prompt, judge_demonstration, judge_replies)
