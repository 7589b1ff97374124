"""A run of release 0.1 goes on with its rows in their order, however rows are read today.

tests/fixtures/release_0_1_rows.json has what that release computed for each of these cases.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from megarl.checkpoint.migrations.rows import continued, reading_for
from megarl.config import DataConfig
from megarl.data.loading import Reading
from megarl.models.files import find_model
from megarl.renderers.chat import Renderer
from megarl.utils.errors import UserError
from tests.support.rows import LABELLED, prompts_of, read_records

LIMIT = 60
SEED = 3
NO_GROUPS = SimpleNamespace(groups=[])
STORED = json.loads((Path(__file__).parents[1] / "fixtures/release_0_1_rows.json").read_text())
READINGS = {
    "label": LABELLED,
    "demonstration": Reading("demonstrations"),
    "columns": Reading("columns", passes_columns=True),
}


def chat(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def sums(*others):
    """Return these records between plain ones, of which one is over the limit."""
    questions = ["a", "b" * 99, "c", "d"]
    plain = [{"question": q, "answer": "1", "data_source": "s"} for q in questions]
    return [*plain[:3], *others, plain[3]]


THOUGHT = {"role": "assistant", "content": "b", "thinking": "t" * 99}
CASES = {
    "unchanged": ("label", sums({"prompt": chat(("human", "e")), "answer": 2, "system": "s"}), {}),
    "columns": (
        "columns",
        [{"word": "a", "size": None}, {"prompt": "b", "extra_info": {"k": 1}}],
        {},
    ),
    "now refused": ("label", sums({"question": "e", "answer": "2", "context": "f"}), {}),
    "now left out": ("label", sums({"question": "e", "answer": "n/a"}), {}),
    "not renderable": ("label", sums({"question": "ë", "answer": "2"}), {}),
    "now let in": ("label", sums({"question": "e", "answer": {"target": ["Ann Lee"]}}), {}),
    "alpaca": (
        "label",
        [{"instruction": text, "input": "i", "output": "1"} for text in ("a", "b" * 99, "c")],
        {"prompt_key": "instruction", "answer_key": "output"},
    ),
    "bad answers": (
        "demonstration",
        sums(
            {"prompt": "e", "completion": "f", "label": False},
            {"messages": chat(("human", "g"), ("gpt", ""))},
        ),
        {},
    ),
    "now too long": (
        "demonstration",
        sums({"messages": [{"role": "user", "content": "e"}, THOUGHT]}),
        {},
    ),
}
NOTES = {
    "unchanged": None,
    "columns": None,
    "now refused": "a new run would be refused: train_data[3]",
    "now left out": "The 1 rows that are now left out stay",
    "not renderable": "Other rows take the places of the 1",
    "now let in": "The 1 rows that it left out stay out",
    "alpaca": "The reading of 2 of its rows has changed",
    "bad answers": "Other rows take the places of the 2",
    "now too long": "Other rows take the places of the 1",
}


@pytest.fixture
def resume(model_folder):
    def go_on(manifest, need, records, settings):
        renderer = Renderer(find_model(str(model_folder("llama"))), DataConfig(**settings))
        rows = read_records(records, reading_for(READINGS[need], manifest), **settings)
        notes = []
        return continued(prompts_of(rows, renderer, LIMIT, SEED), manifest, notes.append), notes

    return go_on


def stored_manifest(name):
    stored = STORED[name]
    return SimpleNamespace(
        format=2, data=stored["data"], columns=dict(stored["columns"]), pool=NO_GROUPS
    )


@pytest.mark.parametrize("name", CASES)
def test_a_stored_run_keeps_its_order_and_says_once_what_has_changed(resume, name):
    manifest = stored_manifest(name)
    prompts, notes = resume(manifest, *CASES[name])
    assert prompts.fingerprint == manifest.data
    assert prompts.column_fingerprints == STORED[name]["columns"]
    assert any(NOTES[name] in note for note in notes) if NOTES[name] else not notes

    order = [prompts.row(position).number for position in range(len(STORED[name]["order"]))]
    untrainable = {"bad answers": (3, 4), "now too long": (3,), "not renderable": (3,)}.get(
        name, ()
    )
    for now, then in zip(order, STORED[name]["order"], strict=True):
        assert now not in untrainable if then in untrainable else now == then

    later = SimpleNamespace(format=3, data=prompts.fingerprint, pool=NO_GROUPS)
    again, notes = resume(later, *CASES[name])
    assert (again.fingerprint, notes) == (prompts.fingerprint, [])
    assert again.kept.tolist() == prompts.kept.tolist()


@pytest.mark.parametrize("name", CASES)
def test_other_data_is_not_taken_for_the_stored_runs(resume, name):
    need, records, settings = CASES[name]
    manifest = stored_manifest(name)
    prompts, notes = resume(manifest, need, records[::-1], settings)
    assert prompts.fingerprint != manifest.data == STORED[name]["data"]
    assert not notes


def test_a_stored_run_may_take_up_the_advised_template(resume):
    need, records, _ = CASES["now refused"]
    records = [{"context": None} | record for record in records]
    manifest = stored_manifest("now refused")
    prompts, (note,) = resume(manifest, need, records, {"prompt_template": "{context}\n{question}"})
    assert prompts.fingerprint == manifest.data and "The reading of 1 of its rows" in note
    with pytest.raises(UserError, match=r"train_data\[3\]: .* raise data.max_prompt_length"):
        template = "{context}" * LIMIT + "{question}"
        resume(stored_manifest("now refused"), need, records, {"prompt_template": template})


def test_no_other_row_gets_the_answers_that_a_checkpoint_holds(resume):
    manifest = stored_manifest("not renderable")
    position = STORED["not renderable"]["order"].index(3)
    manifest.pool = SimpleNamespace(groups=[SimpleNamespace(id=position)])
    with pytest.raises(UserError, match=r"unfinished answers to train_data\[3\]: .*no token"):
        resume(manifest, *CASES["not renderable"])


def test_a_later_run_gets_no_exception():
    manifest = SimpleNamespace(format=3, data=STORED["now refused"]["data"])
    assert reading_for(LABELLED, manifest) == LABELLED
