"""Which tokens SFT trains, under templates that behave like those of real models."""

import numpy as np
import pytest

from megarl.config import DataConfig
from megarl.data.loading import TRAIN, Reading, read_rows
from megarl.models.files import find_model
from megarl.renderers.chat import Renderer
from megarl.renderers.demonstrations import demonstration
from megarl.renderers.messages import normalised, with_completion
from tests.support.rigged import CHATML, real_template, renderer_of
from tests.support.templates import Model, bracketed

# Like Mistral's: the system prompt joins a user's message only if that is the last.
MOVES_SYSTEM = (
    "<s>{% for m in messages[1:] if messages[0].role == 'system' %}{% if m.role == 'user' %}"
    "U:{{ messages[0].content + '.' if loop.last }}{{ m.content }}A:"
    "{% else %}{{ m.content }}<end>{% endif %}{% else %}{% for m in messages %}"
    "{{ 'U:' + m.content + 'A:' if m.role == 'user' else m.content + '<end>' }}"
    "{% endfor %}{% endfor %}"
)
TURNS = "<s>{% for m in messages %}{{ m.role[0] }}:MARK{{ m.content }}<end>\n{% endfor %}"
# Like Qwen3's, which marks the last turn, and DeepSeek-R1's, whose prompt opens the thinking.
MARKS_LAST = TURNS.replace("MARK", "{{ '#' if loop.last and m.role == 'assistant' }}")
MARKS_LAST += "{{ 'a:' if add_generation_prompt }}"
OPENS_THINKING = TURNS.replace("MARK", "") + "{{ 'a:#' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("template", "turns", "expected"),
    [
        (MOVES_SYSTEM, "sS uq a1", ["<s>U:S.qA:[1<end>]"]),
        (MOVES_SYSTEM, "sS uq a1 ur a2", ["<s>U:S.qA:[1<end>]", "<s>U:qA:1<end>U:S.rA:[2<end>]"]),
        (MARKS_LAST, "uq a1 a2", ["<s>u:q<end>\na:[#1<end>]\na:[#2<end>]"]),
        (
            MARKS_LAST,
            "uq a1 ur a2",
            ["<s>u:q<end>\na:[#1<end>]", "<s>u:q<end>\na:1<end>\nu:r<end>\na:[#2<end>]"],
        ),
        (OPENS_THINKING, "uq a1 ur a2", ["<s>u:q<end>\na:[1<end>]\nu:r<end>\na:[2<end>]"]),
    ],
)
def test_each_turn_is_trained_once_in_the_context_of_its_prompt(
    model_folder, template, turns, expected
):
    renderer = Renderer(find_model(str(model_folder("llama"))))
    renderer.tokenizer.chat_template = template
    roles = {"s": "system", "u": "user", "a": "assistant"}
    messages = [{"role": roles[turn[0]], "content": turn[1:]} for turn in turns.split()]
    found = []
    for sequence in demonstration(renderer, messages):
        texts = renderer.tokenizer.convert_ids_to_tokens(sequence.tokens)
        pairs = zip(texts, sequence.loss_mask, strict=True)
        found.append("".join(f"[{text}]" if on else text for text, on in pairs).replace("][", ""))
    assert found == expected


def test_rows_from_pandas_hold_arrays():
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    given = [{"messages": np.array(messages), "id": np.int64(1)}]
    (row,) = read_rows(TRAIN, DataConfig(), Reading("demonstrations"), None, given)
    assert row.messages == messages


ASK = {"role": "user", "content": "2+2?"}
CALL = {"function": {"name": "add", "arguments": {"a": 2}}}
DEEPSEEK_TURN = "<\uff5cAssistant\uff5c>"
DEEPSEEK_END = "<\uff5cend▁of▁sentence\uff5c>"


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def trained(renderer, messages):
    return [bracketed(renderer, each) for each in demonstration(renderer, normalised(messages))]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen2_5", "assistant\n⟦<think>\nAdd.\n</think>\n\n4<|im_end|>⟧"),
        ("qwen3", "assistant\n⟦<think>\nAdd.\n</think>\n\n4<|im_end|>⟧"),
        ("qwen3_5_think", "assistant\n<think>\n⟦Add.\n</think>\n\n4<|im_end|>⟧"),
        ("glm4moe", "<|assistant|>⟦\n<think>Add.</think>\n4<|user|>⟧"),
        ("deepseekv3", f"{DEEPSEEK_TURN}<think>\n⟦Add.\n</think>\n\n4{DEEPSEEK_END}⟧"),
        (
            "gptoss",
            "assistant⟦<|channel|>analysis<|message|>Add.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>4<|return|>⟧",
        ),
    ],
)
def test_a_trained_turn_keeps_its_reasoning_in_every_spelling(tmp_path, name, ending):
    renderer = Model(real_template(name)).renderer(tmp_path)
    turns = [answer("4", **{key: "Add."}) for key in ("thinking", "reasoning", "reasoning_content")]
    for turn in [*turns, answer("<think>\nAdd.\n</think>\n\n4")]:
        (text,) = trained(renderer, [ASK, turn])
        assert text.endswith(ending)


# Like DeepSeek-V3.1's: a turn opens with one of the two tags, and reasoning is always dropped.
HYBRID = (
    "{% for m in messages %}{% if m.role == 'user' %}U:{{ m.content }}{% else %}"
    "A:</think>{{ m.content.split('</think>')[-1] }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}A:{{ '<think>' if thinking else '</think>' }}{% endif %}"
)


@pytest.mark.parametrize(
    ("thinking", "expected"),
    [
        (True, "U:2+2?A:<think>⟦Add.</think>4<|end|>⟧"),
        (False, "U:2+2?A:⟦<think>Add.</think>4<|end|>⟧"),
    ],
)
def test_reasoning_replaces_an_empty_block(tmp_path, thinking, expected):
    renderer = Model(HYBRID).renderer(tmp_path, thinking=thinking)
    assert trained(renderer, [ASK, answer("4", reasoning="Add.")]) == [expected]


def test_glm_trains_the_next_roles_token_as_its_stop(tmp_path):
    renderer = Model(real_template("glm4moe")).renderer(tmp_path)
    result = {"role": "tool", "content": "4"}
    (text,) = trained(renderer, [ASK, answer("", tool_calls=[CALL]), result, answer("4"), ASK])
    assert "</tool_call><|observation|>⟧\n<tool_response>" in text
    assert text.endswith("\n4<|user|>⟧")


def test_a_turn_that_ends_in_plain_text_gets_eos_or_is_refused(tmp_path):
    template = CHATML.replace("<|im_end|>", " END")
    (text,) = trained(renderer_of(tmp_path / "a", template, "</s>"), [ASK, answer("4")])
    assert text.endswith("⟦4 END\n</s>⟧")
    with pytest.raises(ValueError, match="no EOS token"):
        trained(renderer_of(tmp_path / "b", template, eos_token=None), [ASK, answer("4")])


def test_weights(tmp_path):
    turns = [ASK, answer("5", loss=False), ASK, answer("3", weight=0.25), ASK, answer("4")]
    renderer = renderer_of(tmp_path)
    (sequence,) = demonstration(renderer, normalised(turns))
    columns = zip(sequence.tokens, sequence.loss_mask, sequence.fields["weight"], strict=True)
    found = [(renderer.decode([token], False), weight) for token, on, weight in columns if on]
    assert found == [("3", 0.25), ("<|im_end|>", 0.25), ("4", 1), ("<|im_end|>", 1)]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "gptoss", "glm4moe"])
def test_only_the_completion_is_trained(tmp_path, name):
    renderer = Model(real_template(name)).renderer(tmp_path)
    prompt = [ASK, answer("5"), ASK, answer("The answer is")]
    (text,) = trained(renderer, with_completion(prompt, [answer(" 4")]))
    assert text.count("⟦") == 1 and "The answer is⟦ 4<" in text


def test_a_completion_goes_on_from_begun_reasoning(tmp_path):
    renderer = Model(real_template("deepseekv3")).renderer(tmp_path)
    messages = with_completion([ASK, answer("<think>First,")], [answer(" add.</think>4")])
    (text,) = trained(renderer, messages)
    assert text.endswith(f"<think>\nFirst,⟦ add.\n</think>\n\n4{DEEPSEEK_END}⟧")


def test_a_prompt_that_is_rendered_already_is_not_rendered_again(tmp_path):
    renderer = renderer_of(tmp_path)
    rendered = ASK | {"content": renderer.prompt([ASK])}
    assert trained(renderer, [rendered, answer("4")]) == trained(renderer, [ASK, answer("4")])
