"""Which tokens SFT trains, under templates that behave like those of real models."""

import numpy as np
import pytest

from megarl.config import DataConfig
from megarl.data.rows import read_rows
from megarl.models.files import find_model
from megarl.renderers.chat import Renderer
from megarl.renderers.demonstrations import demonstration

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
    (row,) = read_rows("data.train_files", [], DataConfig(), "demonstration", given)
    assert row.messages == messages
