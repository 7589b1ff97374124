"""All of a row reaches the model, or the row is refused, or it is left out and counted."""

import base64
import io
import json
import re

import pytest
from PIL import Image

from megarl.config import DataConfig, load_config
from megarl.data.loading import VALIDATION, Reading, read_rows
from megarl.data.selection import remarks_on, usable_numbers
from megarl.data.template import PromptTemplate
from megarl.models.files import find_model
from megarl.renderers.chat import Renderer
from megarl.renderers.pictures import tagged
from megarl.rewards.forms import adapt
from megarl.utils.errors import UserError
from tests.support.rows import LABELLED, prompts_of, read_files, read_records

SFT = Reading("demonstrations")
DPO = Reading("preferences")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def renderer(model_folder):
    return Renderer(find_model(str(model_folder("llama"))))


def marked(sequences, renderer):
    """Return the text of the one sequence, with brackets around what is trained."""
    (sequence,) = sequences
    texts = [renderer.decode([token], skip_special=False) for token in sequence.tokens]
    pairs = zip(texts, sequence.loss_mask, strict=True)
    return "".join(f"[{text}]" if on else text for text, on in pairs).replace("][", "")


ALPACA = {"instruction": "Add.", "input": "2 and 3", "output": "5", "history": [["Hi", "Hello"]]}


@pytest.mark.parametrize("keys", [{}, {"prompt_key": "instruction", "answer_key": "output"}])
def test_alpaca(keys):
    asked = [user("Hi"), assistant("Hello"), user("Add.\n\n2 and 3")]
    (row,) = read_records([ALPACA], LABELLED, **keys)
    assert (row.messages, row.ground_truth) == (asked, "5")
    full, bare = read_records([ALPACA, ALPACA | {"input": "", "history": []}], SFT, **keys)
    assert full.messages == [*asked, assistant("5")]
    assert bare.messages == [user("Add."), assistant("5")]


BESIDE = [
    ({"context": "Ann is 7."}, "Ann is 7.\n\nHow old, 12?"),
    ({"Passage": "Ann is 7.", "choices": ["1", "2"]}, "Ann is 7.\n\nHow old, 12?\nA. 1\nB. 2"),
    ({"choices": {"text": ["x", "y"], "label": ["1", "2"]}}, "How old, 12?\n1. x\n2. y"),
    ({"options": ["A) x", "B) y"]}, "How old, 12?\nA) x\nB) y"),
    ({"A": 7, "B": 12}, "How old, 12?\nA. 7\nB. 12"),
    ({"option1": "x", "option2": "y"}, "How old, 12?\nA. x\nB. y"),
    ({"starter_code": "def age():\n    ..."}, "How old, 12?\ndef age():\n    ..."),
    ({"body": "In years."}, "How old, 12?\nIn years."),
    ({"mc1_targets": {"choices": ["x", "y"], "labels": [1, 0]}}, "How old, 12?\nA. x\nB. y"),
    ({"instruction": "Be exact."}, "Be exact.\n\nHow old, 12?"),
]


@pytest.mark.parametrize("reading", [LABELLED, SFT], ids=["rl", "sft"])
@pytest.mark.parametrize(("columns", "expected"), BESIDE, ids=lambda case: str(case)[:20])
def test_an_unread_part_is_refused_with_a_template_that_works(reading, columns, expected):
    records = [{"question": "How old, 12?", "answer": "7", "id": "q1"} | columns]
    with pytest.raises(UserError, match=rf"train_data\[0\]: .* without {min(columns)}") as refusal:
        read_records(records, reading)
    advice = re.search(r"(data.prompt_template=)'(.*)'", str(refusal.value))
    template = load_config(None, [advice[1] + advice[2]]).data.prompt_template
    assert read_records(records, reading, prompt_template=template)[0].messages[0] == user(expected)


def test_what_is_held_read_or_no_part_of_the_question_refuses_nothing():
    record = {"prompt": "Ann is 7. Is she (A) six or (B) seven?", "id": "a-1", "level": 3}
    held = record | {"context": "Ann  is\n7.", "choices": ["six", "seven"], "passage": ""}
    assert remarks_on("key", read_records([held])) == [
        "note: key: nothing reads the columns id, level"
    ]
    other = [record | {"context": "Bob is 9."}]
    named = Reading("prompts", named_columns=frozenset({"context"}))
    assert list(read_records(other, named).unread) == ["id", "level"]
    assert not remarks_on("key", read_records(other, Reading("columns", passes_columns=True)))
    with pytest.raises(UserError, match="without context"):  # a reward's **kwargs read nothing
        read_records(other, Reading("prompts", passes_columns=True))
    assert "context" in read_records(other, prompt_template="{prompt}").unread


def test_a_prompt_may_hold_a_part_in_a_layout_of_its_own():
    context = {"title": ["Ann"], "sentences": [["Ann is 7.", " She sings."]]}
    passages = [{"id": "12", "score": 0.5, "text": "Ann is 7."}]
    prompt = "[1] Ann is 7. She sings.\nHow old?\nA. six\nB. seven"
    columns = {"context": context, "ctxs": passages, "options": ["A)six", "B)seven"]}
    assert not read_records([{"prompt": prompt} | columns]).unread


def test_a_column_of_any_name_that_the_question_points_at_is_refused():
    letter = "Dear Ann, please send me the keys."
    for question in ("Who wrote this letter?", "According to the letter, who has the keys?"):
        with pytest.raises(UserError, match=re.escape(r"'{letter}\n\n{question}'")):
            read_records([{"question": question, "letter": letter}])
    records = [
        {"question": "Write a letter.", "letter": letter},
        {"question": "Answer this letter: Hello Bob", "letter": letter},
        {"question": "Shorten this text.", "text": f"Shorten this text. Response: {letter}"},
        {"question": "What is the area of the level ground?", "level": "Level 5"},
    ]
    assert len(read_records(records)) == len(records)


def test_a_reward_may_read_a_column_through_its_copy_in_extra_info():
    def score(data_source, solution_str, ground_truth, extra_info):
        return float(solution_str in extra_info["context"])

    named = adapt("reward.function", "score", score, {}).description.named_columns
    reading = Reading("prompts", named_columns=named)
    record = {"prompt": "Who?", "context": "Ann."}
    assert not read_records([record | {"extra_info": {"context": "Ann."}}], reading).unread
    with pytest.raises(UserError, match="without context"):  # the reward never gets this one
        read_records([record], reading)


def test_a_label_that_is_a_position_becomes_the_letter_that_the_model_sees():
    def labels(answers, choices=("0", "4", "2", "6")):
        records = [{"question": "?", "choices": list(choices), "answer": a} for a in answers]
        rows = read_records(records, LABELLED, prompt_template="{question}\n{choices}")
        return [row.ground_truth for row in rows]

    assert labels([2, 0, 3]) == ["C", "A", "D"]
    assert labels(["B", "4"]) == ["B", "4"]
    assert labels([2, 7], choices=[2, 7, 9]) == [2, 7]
    for answers in ([1, 2], [0, 4]):
        with pytest.raises(UserError, match=r"may be a position.*data\.answer_key"):
            labels(answers)
    for first, second, answer, letter in [("option1", "option2", "2", "B"), ("opa", "opb", 0, "A")]:
        record = {"question": "?", first: "Ann", second: "Bo", "answer": answer}
        template = f"{{question}}\nA. {{{first}}}\nB. {{{second}}}"
        assert read_records([record], LABELLED, prompt_template=template)[0].ground_truth == letter


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (r"{q} Use \boxed{}.\nIs x \neq y?", "{a} \\n Use \\boxed{}.\nIs x \\neq y?"),
        (r"{q} \boxed{{x}} {{{n}}}", r"{a} \n \boxed{x} {0}"),
        ('{empty}\n\n{n} {"a": {"b": 1}}', '0 {"a": {"b": 1}}'),
    ],
)
def test_a_template_leaves_other_braces_and_the_values_alone(template, expected):
    assert PromptTemplate(template).fill({"q": r"{a} \n", "n": 0, "empty": None}) == expected


def test_a_template_on_a_table_and_on_messages(tmp_path):
    (tmp_path / "a.csv").write_text("Quiz\nTitle,hint,picks,answer\nWhich?,,\"['x', 'y']\",B\n")
    (row,) = read_files(tmp_path / "a.csv", prompt_template="{hint}\n{title}\n{picks}")
    assert row.messages == [user("Which?\nA. x\nB. y")]
    record = {"prompt": [user("Hi"), assistant("Yes?"), user("Who?")], "context": "Ann."}
    (row,) = read_records([record], prompt_template="{context} {prompt}")
    assert row.messages == [user("Hi"), assistant("Yes?"), user("Ann. Who?")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt_template": "{qeustion}"}, "no value under qeustion. The row has: question"),
        ({"prompt_template": "Solve it."}, "names no column"),
        ({"prompt_template": r"{question} \boxed{answer}"}, "would show the model its label"),
        ({"prompt_template": "{question}", "prompt_key": "id"}, "does not show data.prompt_key"),
        ({"image_key": "photo"}, "data.image_key=photo: no row has an image"),
    ],
)
def test_a_key_that_does_not_fit_the_rows_is_refused(settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_records([{"question": "q", "answer": 1, "id": 2}], **settings)


def test_tools_or_a_system_prompt_that_the_model_would_not_see():
    with pytest.raises(UserError, match="tools must be a list of schemas"):
        read_records([{"prompt": "?", "tools": [{"description": "Adds."}]}])
    own = [{"role": "system", "content": "a"}, user("?")]
    assert not read_records([{"prompt": "?", "system": "b"}, {"prompt": own, "system": "a"}]).unread
    assert list(read_records([{"prompt": own, "system": "b"}]).unread) == ["system"]


def picture(color):
    buffer = io.BytesIO()
    Image.new("RGB", (2, 2), color).save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def test_numbered_images_stand_at_their_marks():
    red, blue, green = map(picture, ("red", "blue", "green"))
    columns = {"image_1": red, "image_2": blue, "image_3": None}
    records = [
        columns | {"question": "<image 2> or <image 1>?"},
        columns | {"question": "Which?"},
        columns | {"question": "Is it <image 1>?", "image_3": green},
    ]
    messages = [row.messages[0] for row in read_records(records)]
    assert [(tagged(message)["content"], message["images"]) for message in messages] == [
        ("<image> or <image>?", [blue, red]),
        ("<image><image>Which?", [red, blue]),
        ("<image><image>Is it <image>?", [blue, green, red]),
    ]
    with pytest.raises(UserError, match="<image 3>, and no image_3"):
        read_records([columns | {"question": "<image 3>?"}])


def test_an_image_in_another_column_is_refused_until_it_is_named():
    for column, value in {"scan": picture("red"), "img_path": "a.png"}.items():
        with pytest.raises(UserError, match=f"Set data.image_key={column}"):
            read_records([{"question": "?", column: value}])
    (row,) = read_records([{"question": "?", "scan": picture("red")}], image_key="scan")
    assert row.messages[0]["images"] == [picture("red")]
    data = DataConfig(train_files=["rows.jsonl"], image_key="scan")
    assert len(read_rows(VALIDATION, data, Reading("prompts"), None, [{"question": "?"}])) == 1


def test_a_rows_template_variables_reach_the_template(model_folder):
    renderer = Renderer(find_model(str(model_folder("llama"))))
    renderer.tokenizer.chat_template = "{{ mood }}" + renderer.tokenizer.chat_template
    variables = [{"mood": "glad"}, '{"mood": "sad"}', None]
    rows = read_records([{"prompt": "?", "chat_template_kwargs": each} for each in variables])
    prompts = prompts_of(rows, renderer)
    texts = [renderer.decode(prompts.tokens(position)) for position in range(3)]
    assert [text.partition("user")[0] for text in texts] == ["glad", "sad", ""]


ROUTE = json.dumps([{"from": "Oslo", "to": "Rome"}])
STAFF = json.dumps([{"role": "user", "content": "Ann"}])
HISTORY = [user("a"), assistant("b"), user("c")]
COMPLETIONS = [
    ({"prompt": HISTORY, "completion": [assistant("d")]}, "b<end>user: c<end>assistant: [d<end>]"),
    ({"prompt": HISTORY[:2], "completion": [assistant(" d")]}, "b[ d<end>]"),
    ({"prompt": HISTORY[:2], "completion": " d"}, "b[ d<end>]"),
    ({"messages": HISTORY[:2], "completion": "b", "answer": "e"}, "[b<end>]"),
    ({"messages": [*HISTORY, assistant("d")]}, "[b<end>]user: c<end>assistant: [d<end>]"),
]


@pytest.mark.parametrize(("record", "ending"), COMPLETIONS)
def test_the_completion_alone_is_trained(renderer, record, ending):
    sequences = prompts_of(read_records([record], SFT), renderer).sequences(0)
    assert marked(sequences, renderer) == "<s>user: a<end>assistant: " + ending


@pytest.mark.parametrize("text", [ROUTE, STAFF, ROUTE[:-5], '{"content": 1}', "[1, 2]"])
def test_a_completion_that_is_json_stays_text(text):
    (row,) = read_records([{"prompt": ROUTE, "completion": text}], SFT)
    assert row.messages == [user(ROUTE), assistant(text)]


def test_empty_and_bad_demonstrations_are_left_out_and_counted(tmp_path):
    records = [
        {"prompt": "a", "completion": "good", "label": True},
        {"prompt": "b", "completion": "bad", "label": False},
        {"prompt": "c", "completion": " \n"},
        {"prompt": "d", "completion": None},
        {"messages": [user("e"), assistant("")]},
        {"prompt": "f", "completion": 0, "label": 0},
    ]
    rows = read_records(records, SFT)
    assert usable_numbers(rows).tolist() == [0, 5]
    empty, bad, _ = remarks_on("key", rows)
    assert re.search(r"left out 1 of 6 .*label: false.*train_data\[1\]", bad)
    assert re.search(r"left out 3 of 6 rows whose answer is empty.*train_data\[2\]", empty)
    (tmp_path / "a.csv").write_text("prompt,completion,label\na,,\nb,x,FALSE\nc,y,TRUE\n")
    assert usable_numbers(read_files(tmp_path / "a.csv", reading=SFT)).tolist() == [2]
    with pytest.raises(UserError, match="left out 1 of 1"):
        read_records(records[1:2], SFT)
    with pytest.raises(UserError, match="nothing to learn"):
        read_records([{"prompt": "a", "reply": "b"}], SFT)


def rows_kept(key, *pairs):
    records = [{"prompt": "?", "completion": answer, key: value} for answer, value in pairs]
    return usable_numbers(read_records(records, SFT)).tolist()


def test_a_verdict_is_told_from_a_class():
    assert rows_kept("kto_tag", ("4", 1), ("5", 0)) == [0]
    assert rows_kept("is_correct", ("4", "1.0"), ("No", "0.0")) == [0]
    assert rows_kept("label", ("4", "good"), ("5", "bad")) == [0]
    assert rows_kept("label", ("4", True), ("5", False), ("No", False)) == [0]
    assert rows_kept("label", ("Yes.", True), ("No.", False)) == [0, 1]
    assert rows_kept("label", ("positive", 1), ("negative", 0)) == [0, 1]
    assert rows_kept("label", ("World", 0), ("Sports", 1), ("Business", 2)) == [0, 1, 2]
    with pytest.raises(UserError, match=r"train_data\[1\]: label is 0, which may mark a bad"):
        rows_kept("label", ("4", 1), ("5", 0))


@pytest.mark.parametrize("column", ["reasoning", "thinking", "Complex_CoT"])
def test_reasoning_in_a_column_is_trained(renderer, column):
    records = [
        {"question": "a", "response": "b", column: "so it is"},
        {"messages": HISTORY[:2], column: "<think>so it is</think>"},
        {"question": "a", "response": "so it is b", column: "so it is"},
    ]
    prompts = prompts_of(read_records(records, SFT), renderer)
    for position in range(len(records)):
        trained = marked(prompts.sequences(position), renderer).partition("[")[2]
        assert trained.count("so it is") == 1
    (row,) = read_records([records[0] | {column: "off"}], SFT)
    assert row.messages == HISTORY[:2]
    with pytest.raises(UserError, match="would not be trained"):
        read_records([{"messages": [*HISTORY, assistant("d")], column: "so it is"}], SFT)


def test_labels_that_no_answer_matches_are_left_out_and_counted(renderer):
    records = [
        {"prompt": f"q{i}", "answer": label} for i, label in enumerate(["proof", "7", "n/a"])
    ]
    prompts = prompts_of(read_records(records, LABELLED), renderer)
    assert [row.number for row in prompts.rows] == [1]
    assert sum(int(re.search(r"left out (\d)", remark)[1]) for remark in prompts.remarks) == 2
    assert len(prompts_of(read_records(records), renderer)) == 3


GOOD = [user("sky is"), assistant(" blue")]
BAD = [user("sky is"), assistant(" black")]
PREFERENCES = {
    "text": {"prompt": "sky is", "chosen": " blue", "rejected": " black"},
    "Orca": {"system": "", "input": "sky is", "chosen": " blue", "rejected": " black"},
    "implicit text": {"chosen": "sky is blue", "rejected": "sky is black"},
    "messages": {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
    "implicit messages": {"chosen": GOOD, "rejected": BAD},
    "UltraFeedback": {"prompt": "sky is", "chosen": GOOD, "rejected": BAD, "messages": GOOD},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "sky is"}],
        "chosen": {"from": "gpt", "value": " blue"},
        "rejected": {"from": "gpt", "value": " black"},
    },
    "hh-rlhf": {
        "chosen": "\n\nHuman: sky is\n\nAssistant:  blue",
        "rejected": "\n\nHuman: sky is\n\nAssistant:  black",
    },
}


@pytest.mark.parametrize("record", PREFERENCES.values(), ids=PREFERENCES)
def test_every_form_of_preference_gives_the_same_pair(renderer, record):
    pair = prompts_of(read_records([record], DPO), renderer).pair(0)
    opening = "<s>user: sky is<end>assistant: "
    expected = [f"{opening}[ blue<end>]", f"{opening}[ black<end>]"]
    assert [marked(side, renderer) for side in pair] == expected


def test_a_preference_trains_what_follows_the_shared_turns(renderer):
    records = [
        {"chosen": [*HISTORY, assistant("d")], "rejected": [*HISTORY, assistant("eeee")]},
        {"chosen": GOOD, "rejected": GOOD},
        {"prompt": "a", "chosen": "b", "rejected": ""},
    ]
    prompts = prompts_of(read_records(records, DPO, system_prompt="s"), renderer)
    chosen, rejected = prompts.pair(0)
    opening = "<s>system: s<end>user: a<end>assistant: b<end>user: c<end>assistant: "
    assert marked(chosen, renderer) == opening + "[d<end>]"
    assert marked(rejected, renderer) == opening + "[eeee<end>]"
    assert prompts.lengths.tolist() == [len(rejected[0].tokens)]
    assert len(prompts.remarks) == 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "needs the columns chosen and rejected"),
        ({"chosen": "blue", "rejected": "black"}, "has no prompt"),
        ({"chosen": GOOD, "rejected": HISTORY[:2]}, "the same prompt"),
        ({"prompt": "sea is", "chosen": GOOD, "rejected": BAD}, "the same prompt"),
    ],
)
def test_a_preference_without_one_prompt_and_two_answers_is_refused(record, message):
    with pytest.raises(UserError, match=message):
        read_records([record], DPO)
