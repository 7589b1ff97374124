"""Weighted files, cut prompts, and a Hub data set without the Hub."""

import json
from collections import Counter
from types import SimpleNamespace

import huggingface_hub.constants
import pytest

from megarl.config import DataConfig
from megarl.data import hub
from megarl.data.loading import TRAIN, VALIDATION, Reading, make_prompts
from megarl.utils.errors import UserError
from tests.support.rows import prompts_of, read_files

CHARACTERS = SimpleNamespace(
    prompt=lambda messages, *_: messages[0]["content"],
    encode=lambda texts: [list(map(ord, text)) for text in texts],
)


def rows_in(folder, *files):
    for number, prompts in enumerate(files):
        (folder / f"{number}.jsonl").write_text(
            "\n".join(json.dumps({"prompt": p}) for p in prompts)
        )
    names = [str(folder / f"{number}.jsonl") for number in range(len(files))]
    return read_files(*names, reading=Reading("prompts"))


@pytest.mark.parametrize("seed", [None, 5])
def test_each_file_has_its_share_and_is_used_up_before_it_repeats(tmp_path, seed):
    rows = rows_in(tmp_path, ["a", "too long", "b"], "cdefghijk", "xyz")
    prompts = prompts_of(rows, CHARACTERS, 3, seed, train_weights=[6, 3, 1])
    drawn = [prompts.row(position) for position in range(200)]
    for start in range(0, 200, 10):
        assert Counter(row.data_source for row in drawn[start : start + 10]) == {
            "0": 6,
            "1": 3,
            "2": 1,
        }
    second = [row.messages[0]["content"] for row in drawn if row.data_source == "1"]
    assert all(sorted(second[i : i + 9]) == list("cdefghijk") for i in range(0, 54, 9))
    assert (second[:9] == second[9:18]) == (seed is None)
    with pytest.raises(UserError, match=f"entry 1 of {TRAIN} has no row"):
        prompts_of(rows_in(tmp_path, ["too long"], "a"), CHARACTERS, 3, seed, train_weights=[1, 1])


def test_outside_training_each_row_comes_once_and_in_order(tmp_path):
    rows = rows_in(tmp_path, "ab", "cdef")
    data = DataConfig(train_weights=[9, 1])
    prompts = make_prompts(VALIDATION, rows, data, CHARACTERS, 3, None, is_training=False, seed=5)
    assert [prompts.row(position).number for position in range(6)] == list(range(6))


@pytest.mark.parametrize(("side", "kept"), [("left", "efg"), ("right", "abc"), ("middle", "afg")])
def test_truncation(tmp_path, side, kept):
    prompts = prompts_of(rows_in(tmp_path, ["abcdefg", "xy"]), CHARACTERS, 3, overlong_prompts=side)
    assert ["".join(map(chr, prompts.tokens(i))) for i in range(2)] == [kept, "xy"]
    assert prompts.longest == 3 and prompts.remarks == [f"{TRAIN}: cut 1 of 2 prompts to 3 tokens"]


def test_a_hub_data_set_starts_from_the_cache(tmp_path, monkeypatch):
    repo = tmp_path / "datasets--lab--sums"
    (repo / "refs" / "refs" / "convert").mkdir(parents=True)
    (repo / "refs" / "refs" / "convert" / "parquet").write_text("a" * 40)
    listed = ["main/train/0.parquet", "main/train/1.parquet", "main/test/0.parquet"]

    def fetch(name, file, **where):
        (repo / "snapshots" / ("a" * 40) / file).parent.mkdir(parents=True, exist_ok=True)
        (repo / "snapshots" / ("a" * 40) / file).touch()
        return huggingface_hub.try_to_load_from_cache(name, file, tmp_path, **where)

    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: listed)
    files = hub.download("data.train_files", "lab/sums")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    assert hub.download("data.train_files", "lab/sums") == files and len(files) == 2
    (repo / "snapshots" / ("a" * 40) / listed[1]).unlink()
    for key in ("data.train_files", "data.val_files"):  # in part, and never fetched
        with pytest.raises(UserError, match=r"no network.*nor is all of it in the cache"):
            hub.download(key, "lab/sums")
