import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl.config import DataConfig
from megarl.data import arithmetic
from megarl.data.prompts import Prompts, measure
from megarl.data.rows import read_rows
from megarl.models.files import find_model
from megarl.renderers.chat import Renderer
from megarl.utils.errors import UserError
from tests.support.models import BOS, END, EOS, VOCAB


@pytest.fixture
def read(tmp_path):
    def write_and_read(records, **settings):
        file = tmp_path / "rows.jsonl"
        file.write_text(
            records if isinstance(records, str) else "\n".join(map(json.dumps, records))
        )
        return read_rows("data.train_files", [str(file)], DataConfig(**settings), "label")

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
    rows = read_rows("key", [str(tmp_path / "*.parquet")], DataConfig(), "label")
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
    (row,) = read_rows("key", [str(file)], DataConfig(), "label")
    assert row.messages[0]["content"] == "é\u2028"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"question": "q", "answer": 1}\n{"question": ', "line 2: not valid JSON"),
        (
            '{"text": "q", "answer": 1}',
            "The row has: text, answer. Mend the row, or set data.prompt",
        ),
        ('{"question": "q", "answer": null}', "line 1: no value under reward_model.ground_truth"),
        ('{"question": 5, "answer": 1}', "a prompt is text, or a list of messages"),
        ('{"prompt": [{"role": "user"}], "answer": 1}', "a prompt is text, or a list of messages"),
        ('{"question": "q", "answer": ""}', "line 1: no value under"),
        ('{"messages": [{"role": "assistant", "content": "2"}], "answer": 2}', "read the answer"),
        ('{"prompt": "[{\'role\': \'user", "answer": 2}', "a prompt is text, or a list"),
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
        read_rows("key", [str(tmp_path / "x.parquet")], DataConfig(), "label")


def test_the_length_filter_counts_the_final_ids(read, text):
    rows = read([{"question": "x" * n, "answer": 1} for n in (5, 3, 4)])
    limit = len(text.encode([text.render(rows[2].messages)])[0])
    prompts = Prompts("key", rows, text, limit, None)
    assert ([row.number for row in prompts.rows], prompts.too_long) == ([1, 2], 1)
    assert len(prompts.tokens(1)) == prompts.longest == limit
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: the prompt has {limit + 1} tokens"):
        Prompts("key", rows, text, limit, None, may_drop=False)
    assert [n for i in range(5) for n in measure(rows, text, i, 5)] == [limit + 1, limit - 1, limit]
    with pytest.raises(UserError, match=f"all 3 prompts .* shortest has {limit - 1}"):
        Prompts("key", rows, text, limit - 2, None)


def test_the_stream_is_a_function_of_seed_and_position(read, text):
    rows = read([{"question": "q", "answer": i} for i in range(20)])

    def stream(seed, positions):
        prompts = Prompts("key", rows, text, 100, seed)
        return [prompts.row(position).number for position in positions]

    first, second = stream(0, range(20)), stream(0, range(20, 40))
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
