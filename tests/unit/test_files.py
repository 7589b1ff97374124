"""Data files as people have them."""

import csv
import gzip
import io
import json
import re
import tracemalloc
from unittest import mock

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl.config import DataConfig
from megarl.data import json_file, limits
from megarl.data.loading import Reading, read_rows
from megarl.data.selection import remarks_on, usable_numbers
from megarl.utils.errors import UserError
from tests.support.rows import LABELLED, read_files

PAIRS = [("Café: 1, 2; or “3”?", "007"), ('Two\nlines, "quoted"', "1, 5"), ("{x} costs €4", "0")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(header=("question", "answer"), rows=PAIRS, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_files(tmp_path / name, **settings))

    return write_and_read


def pairs(rows):
    return [(row.messages[0]["content"], row.ground_truth) for row in rows]


LAYOUTS = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS, ensure_ascii=False),
    "pretty.JSON": json.dumps(RECORDS, indent=2),
    "pretty.jsonl": "\n\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "case.jsonl": JSONL.replace('"question"', '"Question"'),
    "plain.csv": table(),
    "semicolons.csv": table(separator=";"),
    "tabs.tsv": table(separator="\t"),
    "case.csv": table((" QUESTION", "Answer ")),
    "title.csv": "Sums, by question\n,\n" + table(),
    "excel.csv": "sep=;\n" + table(separator=";") + ";\n\n",
    "index.csv": table(("", "question", "answer", ""), [(7, *pair, "") for pair in PAIRS]),
    "joined.csv": table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_way_of_saving_gives_the_same_rows(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        for line_end in ("\n", "\r\n"):
            content = LAYOUTS[name].replace("\n", line_end).encode(encoding)
            assert pairs(read(name, content)) == PAIRS
    zipped = read(f"{name}.gz", gzip.compress(content))
    assert (pairs(zipped), zipped[0].data_source) == (PAIRS, name.partition(".")[0])


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "pretty.JSON"])
def test_a_row_may_lie_across_blocks(read, monkeypatch, name):
    for block in range(1, 40):
        monkeypatch.setattr(json_file, "_BLOCK", block)
        assert pairs(read(name, LAYOUTS[name])) == PAIRS


@pytest.mark.parametrize("write", [json.dumps, repr, lambda x: repr(x).replace("}, {", "}\n {")])
def test_verl_rows_saved_as_a_table(read, write):
    messages = [{"role": "system", "content": "It's a sum."}, {"role": "user", "content": "1+1"}]
    cells = [write(x) for x in (messages, {"ground_truth": "02"}, {"index": 0})]
    (row,) = read("verl.csv", table(("prompt", "reward_model", "extra_info"), [cells]))
    assert (row.messages, row.ground_truth, row.extra_info) == (messages, "02", {"index": 0})


def test_joined_files_have_byte_order_marks_inside(read):
    assert pairs(read("joined.csv", table().encode("utf-8-sig") * 2)) == PAIRS * 2


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "mały"),
        ("cp1252", "café"),
        ("shift_jis", "二足す二"),
        ("utf-16-le", "plain"),
        ("utf-16-be", "plain"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(read, encoding, text):
    line = json.dumps({"question": text, "answer": "1"}, ensure_ascii=False)
    rows = [(text, "1")]
    for name, content in {"a.csv": table(rows=rows), "a.jsonl": line}.items():
        with pytest.raises(UserError, match=rf"{name} is not valid utf-8 .* set data\.encoding"):
            read(name, content.encode(encoding))
        assert pairs(read(name, content.encode(encoding), encoding=encoding)) == rows
        assert pairs(read(name, content.encode("utf-8-sig"), encoding=encoding)) == rows


@pytest.mark.parametrize("encoding", ["klingon", "hex", ""])
def test_an_unknown_encoding_is_refused(read, encoding):
    with pytest.raises(UserError, match=f"data.encoding: '{encoding}' is not a text encoding"):
        read("a.jsonl", JSONL, encoding=encoding)


MIXED = "question,answer\né,1\n".encode() + "é,2\n".encode("cp1252")


def test_a_stray_byte_is_shown(read):
    with pytest.raises(UserError, match=r"a\.csv is not valid utf-8 .*,1\\n\\xe9'"):
        read("a.csv", MIXED, encoding="utf-8")
    with pytest.raises(UserError, match=r"a\.csv is not valid utf-8 .*late \\xe9'"):
        read("a.csv", table(rows=[("é" * 10**5, "1")]).encode() + b"late \xe9,1\n")


def test_files_with_different_schemas(tmp_path):
    (tmp_path / "a.csv").write_text("problem,solution\np,1\n")
    (tmp_path / "b.json").write_text(
        '[{"messages": [{"role": "user", "content": "m"}], "answer": 2}]'
    )
    pq.write_table(pa.table({"prompt": ["q"], "ground_truth": [[3.0]]}), tmp_path / "c.parquet")
    rows = read_files(tmp_path / "*")
    assert repr(pairs(rows)) == repr([("p", "1"), ("m", 2), ("q", [3.0])])


def test_files_of_one_name_are_different_sources(tmp_path):
    names = ["x/gsm/test.jsonl", "x/aime/test.jsonl", "y/aime/test.jsonl", "y/aime/dev.jsonl"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(RECORDS[0]))
    files = [tmp_path / name for name in [*names, names[0]]]
    sources = [row.data_source for row in read_files(*files)]
    assert sources == ["gsm/test", "x/aime/test", "y/aime/test", "dev", "gsm/test"]
    of_task = read_files(*files, reading=Reading("prompts", default_source="math"))
    assert of_task.sources == {"math"}


def test_decimal_commas_are_read_for_the_math_reward_alone(read, tmp_path):
    labels = {"0,375": "0.375", "-2,5": "-2.5", "1.234,5": "1234.5", "1, 2": "1, 2", "7": "7"}
    for name, separator in (("a.csv", ";"), ("a.tsv", "\t")):
        rows = read(name, table(rows=[("q", label) for label in labels], separator=separator))
        assert [row.ground_truth for row in rows] == list(labels.values())
        assert read_files(tmp_path / name, reading=Reading("prompts"))[0].ground_truth == "0,375"
    rows = [("q", "1,250"), ("r", "1,2"), ("s", "1.250")]
    assert pairs(read("commas.csv", table(rows=rows))) == rows


@pytest.mark.parametrize("last", ["Total,12,", "TOTAL:,,", ",12.5,Grand total", "Sum,3,\nMean,1,"])
def test_totals_under_a_table_are_left_out(tmp_path, last):
    (tmp_path / "a.csv").write_text(
        f"question,answer,id\nTotal,5,\nTotal of 3 and 4?,7,Total\n{last}"
    )
    rows = read_files(tmp_path / "a.csv")
    assert usable_numbers(rows).tolist() == [0, 1]
    assert re.search(r"totals\. The first is .*a\.csv, line 4", remarks_on("key", rows)[0])


NESTED = '{"question": "q", "answer": %s}'
REFUSED = [
    ("a.csv", "question,answer\nq,1\n1, 2 or 3?,2\n", "line 3: 3 cells under a header of 2"),
    ("a.csv", 'question,answer\nq,1\n"open,2\nq,3\n', "line 3: a quote is not closed"),
    ("a.csv", "question,answer\nq,\n", "line 2: no value under"),
    ("a.csv", "question,answer,answer\nq,1,2\n", "line 2: two columns are named answer"),
    ("a.csv", "Question,QUESTION,answer\nq,r,1\n", "Question and QUESTION could both be"),
    ("a.csv", "What is 1 + 1?,2\n", "no header with a column prompt or question"),
    ("a.csv", "question;answer\nq;1,250\n", "line 2: the label 1,250 is ambiguous"),
    ("a.csv", "question;answer\nq;1.250\nr;2,5\n", "line 2: the label 1.250 is ambiguous"),
    ("a.tsv", "question\tanswer\nq\t2,5\nr\t0,75\n", "line 2: the label 2,5 is ambiguous"),
    ("a.csv", "", "there are no rows"),
    ("a.csv", table().encode("utf-16")[:-1], "is not valid utf-16"),
    ("a.csv", bytes(range(256)), "is not valid utf-8"),
    ("a.csv", MIXED, "or set data.encoding"),
    ("a.csv", "question,answer\n" + "x" * 2 * limits.ROW_SIZE, "line 2: a row may have at most"),
    ("a.json", json.dumps(RECORDS)[:-1], "followed by neither , nor ]"),
    ("a.jsonl", JSONL + "{'question': 1}\n" + JSONL, "line 4: not valid JSON"),
    ("a.jsonl", '{"question": "q", "answer": 1, "answer": 2}', "the key 'answer' stands twice"),
    ("a.jsonl", '{"question": "\\ud83d", "answer": 1}', "line 1: the prompt is not valid Unicode"),
    ("a.jsonl", NESTED % "NaN", "line 1: no value under"),
    ("a.jsonl", NESTED % ("[" * 40 + "]" * 40), "nested at most 32 deep"),
    ("a.jsonl", NESTED % ("[" * 10**6), "nested at most 32 deep"),
    ("a.jsonl", '{"question": "' + "x" * 3 * limits.ROW_SIZE, "a row may have at most"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot read"),
    ("a.xlsx", "", "Use .parquet, .jsonl"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_is_ambiguous_or_broken_is_named(read, name, content, message):
    with pytest.raises(UserError, match=re.escape(message)) as refusal:
        read(name, content)
    assert name in str(refusal.value)


def test_rows_are_not_kept_in_memory(tmp_path):
    count, file = 5000, tmp_path / "many.json"
    file.write_text(json.dumps([{"question": f"{i} " * 400, "answer": i} for i in range(count)]))
    tracemalloc.start()
    rows = read_files(file)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(rows), rows[4321].ground_truth) == (count, 4321)
    assert held < 40 * count and peak < file.stat().st_size / 2


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A data set whose rows name the file that they are in."""
    parts = ["main/train/0", "main/train/1", "main/test/0", "hard/train/0", "big/partial-train/0"]
    parts += ["big/partial/validation/0", "big/test-part0/0", "big/test-part1/0"]

    def download(repo_id, filename, **_):
        file = tmp_path / filename.replace("/", "-")
        pq.write_table(pa.table({"question": [filename[:-8]], "answer": [1]}), file)
        return str(file)

    listing = {"return_value": [".gitattributes", *(f"{part}.parquet" for part in parts)]}
    for name, behaviour in {
        "list_repo_files": listing,
        "hf_hub_download": {"side_effect": download},
    }.items():
        stand_in = mock.create_autospec(getattr(huggingface_hub, name), **behaviour)
        monkeypatch.setattr(huggingface_hub, name, stand_in)

    def read(split, *names):
        data = DataConfig(train_files=list(names), val_files=list(names))
        return list(read_rows(f"tasks.t.data.{split}_files", data, LABELLED, None))

    return read


def test_a_data_set_by_name(hub):
    assert pairs(hub("train", "lab/sums")) == [("main/train/0", 1), ("main/train/1", 1)]
    assert pairs(hub("val", "lab/sums")) == [("main/test/0", 1)]
    assert pairs(hub("train", "lab/sums:hard")) == pairs(hub("val", "lab/sums:hard:train"))
    assert hub("train", "lab/sums:test")[0].data_source == "lab/sums"
    both = ["lab/sums:hard:train", "lab/sums:test"]
    assert [row.data_source for row in hub("val", *both)] == both
    assert len(hub("val", "lab/sums:big:test")) == 2
    with pytest.raises(UserError, match="It has: lab/sums:big:partial-train, lab/sums:big:part"):
        hub("train", "lab/sums:small")
    for split, name in (("train", "big"), ("train", "big:train"), ("val", "big")):
        with pytest.raises(UserError, match=r"only the start .* name lab/sums:big:partial-"):
            hub(split, f"lab/sums:{name}")
    assert pairs(hub("train", "lab/sums:big:partial-train")) == [("big/partial-train/0", 1)]
    huggingface_hub.list_repo_files.side_effect = OSError("no network")
    with pytest.raises(UserError, match=r"is not a file, and Hugging Face .*no network"):
        hub("train", "lab/sums")
