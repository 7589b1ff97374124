"""From records to rows and prompts."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl.cli import data as data_command
from megarl.config import DataConfig, load_config
from megarl.data import arithmetic
from megarl.data.loading import TRAIN, Reading, listed_prompts, make_prompts, read_rows
from megarl.models.files import find_model
from megarl.renderers.chat import Renderer
from megarl.utils.errors import UserError
from tests.support.models import BOS, END, EOS, VOCAB
from tests.support.rows import prompts_of, read_files, read_records


@pytest.fixture
def read(tmp_path):
    def write_and_read(records, **settings):
        file = tmp_path / "rows.jsonl"
        file.write_text(
            records if isinstance(records, str) else "\n".join(map(json.dumps, records))
        )
        return read_files(file, **settings)

    return write_and_read


@pytest.fixture(scope="module")
def text(model_folder):
    return Renderer(find_model(str(model_folder("llama"))))


def test_verl_rows_from_several_parquet_files(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}]
    for name, extra in {"a": {"index": 3}, "b": None}.items():
        row = {
            "data_source": f"set/{name}",
            "prompt": messages,
            "reward_model": {"style": "rule", "ground_truth": "007"},
            "extra_info": extra,
        }
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / f"{name}.parquet")
    rows = read_files(tmp_path / "*.parquet")
    assert [(r.number, r.messages, r.ground_truth, r.data_source, r.extra_info) for r in rows] == [
        (0, messages, "007", "set/a", {"index": 3}),
        (1, messages, "007", "set/b", None),
    ]


def test_labels_keep_their_types_and_zero_is_a_label(read):
    labels = ["007", 42, 42.0, 0, ["a", 1], False, "work\n#### 5"]
    rows = read([{"question": "q", "answer": label} for label in labels])
    assert [repr(row.ground_truth) for row in rows] == list(map(repr, labels))
    assert (rows[0].data_source, rows[0].messages) == ("rows", [{"role": "user", "content": "q"}])


def test_chosen_keys_win(read):
    record = {"question": "no", "answer": "no", "task": "yes", "gold": {"value": 1}}
    (row,) = read([record], prompt_key="task", answer_key="gold.value")
    assert (row.messages[0]["content"], row.ground_truth) == ("yes", 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_line_ends_and_empty_lines(tmp_path, encoding):
    file = tmp_path / "rows.jsonl"
    file.write_bytes('{"question": "é\u2028", "answer": 1}\r\n\r\n'.encode(encoding))
    (row,) = read_files(file)
    assert row.messages[0]["content"] == "é\u2028"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"question": "q", "answer": 1}\n{"question": ', "line 2: not valid JSON"),
        (
            '{"text": "q", "answer": 1}',
            "The row has: text, answer. Fix the row, or set data.prompt",
        ),
        ('{"question": "q", "answer": null}', "line 1: no value under reward_model.ground_truth"),
        ('{"question": 5, "answer": 1}', "a prompt is text, or a list of messages"),
        ('{"prompt": [{"role": "user"}], "answer": 1}', "a prompt is text, or a list of messages"),
        ('{"question": "q", "answer": ""}', "line 1: no value under"),
        ('{"messages": [{"role": "assistant", "content": "2"}], "answer": 2}', "read the answer"),
        ('{"prompt": "[{\'role\': \'user", "answer": 2}', "a prompt is text, or a list"),
        ('{"prompt": [{"role": "user", "content": " "}], "answer": 2}', "message is empty"),
        ('{"prompt": "q", "answer": 2, "chat_template_kwargs": "on"}', "must be an object"),
        ("[1]", "row 1 at line 1: expected an object"),
        ("\n", "there are no rows"),
    ],
)
def test_a_bad_row_is_named(read, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(content)


def test_a_broken_parquet_file_is_named(tmp_path):
    (tmp_path / "x.parquet").write_text("not parquet")
    with pytest.raises(UserError, match=r"x\.parquet as parquet"):
        read_files(tmp_path / "x.parquet")


def test_the_length_filter_counts_the_final_ids(read, text):
    rows = read([{"question": "x" * n, "answer": 1} for n in (5, 3, 4)])
    limit = len(text.encode([text.render(rows[2].messages)])[0])
    prompts = prompts_of(rows, text, limit)
    assert [row.number for row in prompts.rows] == [1, 2]
    assert prompts.lengths.tolist() == [limit - 1, limit]
    assert prompts.remarks == [f"{TRAIN}: dropped 1 of 3 prompts over {limit} tokens"]
    assert len(prompts.tokens(1)) == prompts.longest == limit
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: the prompt has {limit + 1} tokens"):
        prompts_of(rows, text, limit, overlong_prompts="error")
    with pytest.raises(UserError, match=f"all 3 prompts .* shortest has {limit - 1}"):
        prompts_of(rows, text, limit - 2)


def test_the_stream_is_a_function_of_seed_and_position(read, text):
    rows = read([{"question": "q", "answer": i} for i in range(20)])

    def stream(seed, positions):
        prompts = prompts_of(rows, text, 100, seed)
        return [prompts.row(position).number for position in positions]

    first = stream(0, range(20))
    second = stream(0, range(20, 40))
    assert sorted(first) == sorted(second) == stream(None, range(20, 40)) == list(range(20))
    assert len({tuple(first), tuple(second), tuple(stream(1, range(20)))}) == 3
    assert stream(0, [39, 3]) == [second[-1], first[3]]


def test_one_bos_with_and_without_a_template(model_folder):
    text = Renderer(find_model(str(model_folder("llama"))))
    for _ in range(2):
        (tokens,) = text.encode([text.render([{"role": "user", "content": "hi"}])])
        assert tokens[0] == BOS and tokens.count(BOS) == 1
        text.tokenizer.chat_template = None


def test_stop_ids_and_ids_beyond_the_tokenizer(text):
    assert text.stop_ids == (EOS, END)
    assert text.decode([3, VOCAB - 1, 4, END]) == "ab"


def test_arithmetic_keeps_validation_apart():
    train, val = arithmetic.training_rows(), arithmetic.validation_rows()
    assert len({row["question"] for row in train + val}) == len(train + val) == 48 * 48
    for row in val:
        assert sum(map(int, re.findall(r"\d+", row["question"]))) == int(row["answer"])


def test_counting_overlong_rows_hands_the_tokenizer_little_at_once(text, monkeypatch):
    sizes = []
    encode = text.encode

    def noting_encode(texts):
        sizes.append(sum(map(len, texts)))
        return encode(texts)

    monkeypatch.setattr(text, "encode", noting_encode)
    questions = ["short", *["ab " * 7000] * 16, "ab " * 10**6]
    for form in ("prompts", "demonstrations"):
        rows = read_records([{"question": q, "answer": "1"} for q in questions], Reading(form))
        assert [row.number for row in prompts_of(rows, text, 50).rows] == [0]
    assert max(sizes) < 200_000 and sum(sizes) < 2_000_000


def test_a_script_may_list_texts_messages_rows_and_token_ids(text):
    data = DataConfig(prompt_template="{title}: {body}", answer_key="gold")
    question = [{"role": "user", "content": "a: b"}]
    items = ["a: b", question, {"title": "a", "body": "b", "id": 7}, [3, 4, VOCAB - 1]]
    prompts = listed_prompts(items, data, text, 99)
    (expected,) = text.encode([text.prompt(question)])
    assert [prompts.tokens(i) for i in range(4)] == [expected] * 3 + [items[3]]
    assert prompts.row(2).record == items[2]
    assert prompts.fingerprint != listed_prompts([*items[:3], [3, 4]], data, text, 99).fingerprint
    assert listed_prompts([], data, text, 99) is None
    refused = {"token ids must be": [[VOCAB]], "over the limit": [[3] * 100], "is empty": [{}]}
    for message, bad in refused.items():
        with pytest.raises(UserError, match=rf"prompts\[0\].* {message}"):
            listed_prompts(bad, data, text, 99)


def test_repeated_prompts_are_counted(text):
    rows = read_records([{"prompt": f"q{i % 2}", "answer": i} for i in range(10)])
    (remark,) = prompts_of(rows, text).remarks
    assert "10 rows have only 2 distinct prompts" in remark


def test_training_rows_are_chosen_by_their_source(text):
    records = [{"prompt": name, "data_source": name} for name in "abc"]
    rows = read_records(records, train_sources=["b"], skip_sources=["a", "c"])
    assert [row.data_source for row in prompts_of(rows, text).rows] == ["b"]
    with pytest.raises(UserError, match=r"train_data\[2\]: the data_source 'c' is in neither"):
        read_records(records, train_sources=["b"], skip_sources=["a"])


def _load(world, folder, records, limit):
    """Read and measure rows on all ranks, and return what they make of them."""
    consumed = []
    given = (consumed.append(record) or record for record in records)
    reading = Reading("prompts", passes_columns=True)
    try:
        rows = read_rows(TRAIN, DataConfig(), reading, world, given)
        renderer = Renderer(find_model(folder))
        prompts = make_prompts(
            TRAIN, rows, DataConfig(), renderer, limit, world, is_training=True, seed=1
        )
    except UserError as error:
        return type(error).__name__, str(error)
    seen = [prompts.row(position).record for position in range(len(prompts))]
    return len(consumed), (seen, prompts.fingerprint, prompts.column_fingerprints, prompts.remarks)


def test_a_node_reads_once_and_its_ranks_agree_with_one_process(ranks, model_folder):
    folder = str(model_folder("llama"))
    records = [
        {"prompt": "x" * (i * 7 % 30 + 1), "answer": i, "id": i % 3 or None} for i in range(9)
    ]
    _, alone = _load(None, folder, records, 40)
    assert 2 < len(alone[0]) < 9
    assert ranks(2).run(_load, folder, records, 40) == [(9, alone), (0, alone)]

    # The first rank finds a row without a prompt, and the second an image for a text model.
    for bad in ({"text": "?"}, {"prompt": "?", "image": "data:image/png;base64,"}):
        first, second = ranks(2).run(_load, folder, [*records, bad], 40)
        assert first == second
        assert first[0] == "SharedUserError" and first[1].startswith("train_data[9]: ")


def test_the_command_shows_every_task(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("question;answer\nq;0,5\nq;1\nr;n/a\n")
    (tmp_path / "b.jsonl").write_text('{"instruction": "i", "input": "j", "output": 2}')
    files = {"a.data.train": "a.csv", "a.data.val": "b.jsonl", "b.data.train": "b.jsonl"}
    keys = [f"tasks.{key}_files={tmp_path / name}" for key, name in files.items()]
    data_command.run(load_config(None, keys))
    lines, summary = capsys.readouterr()
    shown = [(row["task"], row["ground_truth"]) for row in map(json.loads, lines.splitlines())]
    assert shown == [("a", "0.5"), ("a", "1"), ("b", 2)]
    assert "tasks.a.data.train_files: 2 rows, 1 distinct prompts" in summary
    assert "left out 1 of 3 rows" in summary and "tasks.a.data.val_files: 1 rows" in summary
