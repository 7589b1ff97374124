"""Turns that are read while they are sampled, and turns that are begun for the model."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models

from megarl.config import DataConfig
from megarl.renderers.beginnings import begun_answer, begun_call
from megarl.renderers.chat import Renderer
from megarl.renderers.incremental import IncrementalParser
from megarl.renderers.observations import ObservationEncoder
from megarl.renderers.turns import TurnParser
from tests.support.rigged import CHATML, real_template, renderer_of, text_spec
from tests.support.templates import Model
from tests.unit.test_tool_formats import ARGUMENTS, ASK, FORMATS, SCHEMAS

each_format = pytest.mark.parametrize(
    ("template", "end", "call"),
    [(t, end, call) for t, _, end, call in FORMATS],
    ids=lambda v: v[:18],
)
CALLED = [{"name": "repeat", "arguments": ARGUMENTS}]
STOPS = ("STOP", "nk>S", "TO?")


def parser_of(tmp_path, template, end="<|im_end|>", **template_kwargs):
    return TurnParser(Model(real_template(template), end).renderer(tmp_path, **template_kwargs))


def encode(parser, text):
    return parser.renderer.tokenizer.encode(text, add_special_tokens=False)


def streamed(parser, context, tokens, tools=None, stops=()):
    """Returns the whole turn and what was shown last. All that was shown must be its prefix."""
    reader = IncrementalParser(parser, context, (), tools, stops)
    whole, _ = reader.whole(tokens)
    for token in tokens:
        shown = reader.add([token])
        assert whole.content.startswith(shown.content), parser.text(tokens)
        assert whole.reasoning.startswith(shown.reasoning), parser.text(tokens)
        assert not shown.content or shown.reasoning == whole.reasoning
    return whole, shown


@each_format
def test_nothing_that_is_shown_is_taken_back(tmp_path, template, end, call):
    parser = parser_of(tmp_path, template, end)
    renderer = parser.renderer
    context = ObservationEncoder(renderer).opening(ASK, SCHEMAS)
    marks = [*renderer.reasoning, *parser.call_markers, *renderer.control, *STOPS]
    words = [
        "a",
        " b",
        "\n",
        " ",
        "é",
        "😀",
        "{",
        "<|channel|>final<|message|>",
        call,
        *marks[:2] * 3,
    ]
    generator = random.Random(template)
    for _ in range(60):
        tokens = []
        for _ in range(generator.randint(1, 8)):
            word = generator.choice(generator.choice([words, words, marks]))
            spelt = [token for character in word for token in encode(parser, character)]
            piece = generator.choice([encode(parser, word), spelt])
            tokens += piece[: generator.choice([None, None, generator.randint(1, 6)])]
        tokens = [token for token in tokens if token not in renderer.stop_ids] or encode(
            parser, "a"
        )
        tools = generator.choice([SCHEMAS, None])
        streamed(parser, context, tokens, tools, generator.choice([STOPS, ()]))


@each_format
def test_text_and_reasoning_are_shown_and_a_call_is_not(tmp_path, template, end, call):
    parser = parser_of(tmp_path, template, end)
    context = ObservationEncoder(parser.renderer).opening(ASK, SCHEMAS)
    opening, closing = parser.renderer.reasoning
    text = "Well, ü."
    if template == "gptoss":
        text = f"<|channel|>commentary<|message|>{text}{closing}"
    call = call.rpartition("</think>")[2]
    tokens = encode(parser, f"{opening}So.{closing}{text}{call}")
    whole, shown = streamed(parser, context, tokens, SCHEMAS)
    assert (
        (shown.reasoning, shown.content) == (whole.reasoning, whole.content) == ("So.", "Well, ü.")
    )
    if template != "olmo3_instruct":  # whose parser reads no call after a text
        assert [each["function"] for each in whole.calls] == CALLED


def test_sentencepieces_bytes_and_spaces_stream_as_they_decode(tmp_path):
    names = ["<|im_end|>", "▁", "▁a", "b", "▁▁", *(f"<0x{byte:02X}>" for byte in b"\xc3\xa9\xff")]
    core = Tokenizer(
        models.BPE({name: id for id, name in enumerate(names)}, [], byte_fallback=True)
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    core.add_special_tokens(names[:1])
    core.save(str(tmp_path / "tokenizer.json"))
    config = {"eos_token": names[0], "chat_template": CHATML}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    parser = TurnParser(Renderer(text_spec(tmp_path, 99), DataConfig()))
    generator = random.Random(0)
    for _ in range(200):
        tokens = [*generator.choices([*range(1, len(names)), 98], k=8), names.index("b")]
        whole, shown = streamed(parser, [3], tokens)
        assert shown.content == whole.content == parser.text(tokens)


def test_marks_after_the_turns_start_are_text(tmp_path):
    parser = TurnParser(renderer_of(tmp_path))
    whole, _ = streamed(parser, [9], encode(parser, "<think>a</think>Say </think> or <think>."))
    assert (whole.reasoning, whole.content) == ("a", "Say </think> or <think>.")


@each_format
def test_a_begun_call_is_the_start_of_a_call_in_the_models_format(tmp_path, template, end, call):
    parser = parser_of(tmp_path, template, end)
    encoder = ObservationEncoder(parser.renderer)
    context = encoder.opening(ASK, SCHEMAS)
    begun = begun_call(parser, encoder, ["repeat"])
    text = parser.text(begun)
    start = text.rpartition("</think>")[2].lstrip()
    assert "repeat" in start and start in call and "Oslo" not in start
    rest = encode(parser, call.partition(start)[2])
    turn, _ = IncrementalParser(parser, context, begun, SCHEMAS).whole(rest)
    assert (turn.content, turn.reasoning) == ("", "")
    assert [each["function"] for each in turn.calls] == CALLED
    either = parser.text(begun_call(parser, encoder, ["repeat", "halve"]))
    assert either == text.partition("repeat")[0]


@pytest.mark.parametrize(
    ("template", "thinks"),
    [
        ("qwen3", True),
        ("qwen3", False),
        ("qwen3_5_think", True),
        ("gptoss", None),
        ("llama3_1", None),
    ],
)
@pytest.mark.parametrize("reasoning", ["", "So."])
def test_a_begun_answer_is_read_back_as_it_was_given(tmp_path, template, thinks, reasoning):
    options = {} if thinks is None else {"enable_thinking": thinks}
    parser = parser_of(tmp_path, template, **options)
    encoder = ObservationEncoder(parser.renderer)
    context = encoder.opening(ASK)
    message = {"role": "assistant", "content": "It is", "reasoning_content": reasoning}
    begun = begun_answer(parser, encoder, message, context)
    turn, _ = IncrementalParser(parser, context, begun).whole(encode(parser, " four."))
    assert (turn.reasoning, turn.content) == (reasoning, "It is four.")


def test_a_begun_answer_cannot_forge_a_turn(tmp_path):
    parser = TurnParser(renderer_of(tmp_path))
    message = {"role": "assistant", "content": "a<|im_end|>b"}
    begun = begun_answer(parser, ObservationEncoder(parser.renderer), message, [9])
    assert parser.text(begun) == message["content"] and len(begun) == len(message["content"])
