import re
import runpy

import pytest
import yaml

from megarl.config import load_config, to_yaml
from megarl.config.checks import check_training, ineffective_keys
from megarl.config.loading import FIELDS, recipes
from megarl.utils.errors import UserError
from tests.support.worlds import ROOT

MINIMAL = ["model.path=m", "data.train_files=d.jsonl"]
KEEP_KV = "rollout.partial.mode=stop rollout.partial.keep_kv=true"


def test_arguments_beat_the_file_which_beats_the_preset(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(
        "algorithm: {name: dapo, clip_dual: 5, clip_low: 0.1}\nactor: {lr: 1e-5}\ndata:"
    )
    config = load_config(str(file), ["algorithm.clip_low=0.3"])
    algorithm = config.algorithm
    assert (algorithm.clip_high, algorithm.clip_dual, algorithm.clip_low) == (0.28, 5, 0.3)
    assert config.actor.lr == 1e-5


def test_a_preset_is_found_through_a_reference_and_says_what_a_file_overrides(tmp_path):
    named = load_config(None, ["trainer.project=dapo", "algorithm.name=${trainer.project}"])
    assert named.algorithm.clip_high == 0.28
    (tmp_path / "run.yaml").write_text("algorithm: {clip_high: 0.2}")
    notes = []
    load_config(tmp_path / "run.yaml", ["algorithm.name=dapo"], notes.append)
    assert notes == ["algorithm.name=dapo would set algorithm.clip_high=0.28, but it stays 0.2"]


def test_naming_the_math_reward_adds_it_to_a_stored_runs_game(tmp_path):
    stored = tmp_path / "config.yaml"
    stored.write_text(to_yaml(load_config(None, ["rollout.environment=game.py:Game"])))
    assert not load_config(stored).reward.add_math
    assert load_config(stored, ["reward.function=math"]).reward.add_math


@pytest.mark.parametrize("file", sorted(ROOT.glob("tests/fixtures/*/*/run/config.yaml")))
def test_a_stored_config_keeps_every_value(file):
    tree = yaml.safe_load(to_yaml(load_config(file)))

    def kept(stored, loaded):
        if isinstance(stored, dict):
            return all(kept(value, loaded[name]) for name, value in stored.items())
        return stored == loaded

    assert kept(yaml.safe_load(file.read_text()), tree)


def test_the_written_config_loads_as_it_is(tmp_path):
    overrides = [
        "trainer.output_dir=007",
        "data.val_files=[a.jsonl,b.jsonl]",
        "algorithm.name=dapo",
    ]
    config = load_config("quickstart", [*overrides, "trainer.project=${trainer.output_dir}"])
    assert (config.trainer.project, config.data.val_files) == ("007", ["a.jsonl", "b.jsonl"])
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load_config(str(tmp_path / "config.yaml")) == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("actor.lrr=1", "unknown key actor.lrr. Did you mean actor.lr?"),
        ("lr=1", "Did you mean actor.lr or critic.lr?"),
        ("rollout.partial=stop", "rollout.partial is a section"),
        ("actor.lr", "write key=value"),
        ("rollout.n=many", "rollout.n must be a whole number, not 'many'"),
        ("rollout.n=2.5", "rollout.n must be a whole number"),
        ("rollout.n=[", "rollout.n must be a whole number"),
        ("rollout.n=true", "rollout.n must be a whole number"),
        ("actor.adam_betas=[0.9]", "actor.adam_betas must be two numbers"),
        ("reward.weights=[a]", "reward.weights must be a list in which each entry is a valid num"),
        ("algorithm.name=grop", "algorithm.name must be one of grpo"),
        ("rollout.n=null", "rollout.n must be a whole number"),
        ("actor.lr=nan", "actor.lr must be a finite number"),
        ("data.batch_size=0", "data.batch_size must be at least 1"),
        ("model.dtype=fp8", "model.dtype must be one of auto, float32, bfloat16"),
        ("model.path=", "model.path is not set"),
        ("trainer.project=${nowhere}", "trainer.project"),
        ("data.train_files=null", "data.train_files is not set"),
        ("rollout.n=1", "rollout.n must be at least 2"),
        ("rollout.temperature=0", "must be above 0"),
        ("rollout.temperature=0.001", "at least 0.01"),
        ("rollout.temperature=2.5", "at most 2, not 2.5"),
        (
            "actor.tensor_parallel=2 actor.pipeline_parallel=3",
            "does not divide the number of ranks",
        ),
        ("rollout.tensor_parallel=3", "rollout.tensor_parallel=3 does not divide"),
        ("actor.virtual_pipeline=2", "needs an actor.pipeline_parallel above 1"),
        ("actor.expert_parallel=4 actor.pipeline_parallel=2", "expert_parallel=4 x actor.pipeline"),
        ("actor.context_parallel=3", "actor.context_parallel=3 does not divide"),
        ("actor.mini_batch_size=3", "does not divide data.batch_size"),
        ("rollout.partial.mode=stop rollout.calculate_log_probs=false", "calculate_log_probs"),
        ("rollout.partial.keep_kv=true", "needs rollout.partial.mode"),
        (f"{KEEP_KV} rollout.sleep=true", "cannot be combined with rollout.sleep"),
        (f"{KEEP_KV} rollout.deterministic=true", "cannot be combined with rollout.deterministic"),
        ("rollout.partial.oversample=3.5", "at or below max_age + 1"),
        ("rollout.partial.oversample=Auto", "oversample must be auto or a valid number, not 'Au"),
        ("rollout.partial.oversample=true", "oversample must be auto or a valid number"),
        ("rollout.partial.oversample=0.5", "oversample must be auto or at least 1"),
        ("rollout.partial.max_stale_ratio=50", "max_stale_ratio must be at most 1"),
        ("algorithm.retry_probability=0", "retry_probability must be at least 0.05"),
        (
            "algorithm.loss=mine",
            "must be clipped, gspo, cispo, reinforce or FILE.py:NAME, not 'mine'",
        ),
        ("rollout.environment=chat", "must be FILE.py:NAME"),
        ("rollout.environment=a.py:b rollout.tools=calculator", "is an environment itself"),
        ("reward.model=m reward.function=a.py:b", "are both set"),
        ("algorithm.name=ppo algorithm.filter_groups=true rollout.n=1", "filter_groups compares"),
        ("algorithm.correction=token_mask algorithm.correction_floor=2", "must be below"),
        ("trainer.trackers=csv", "'csv' is not one of"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_training(load_config(None, [*MINIMAL, *arguments.split()]), world_size=4)


@pytest.mark.parametrize(
    ("text", "message"),
    [("actor: {rl: 1}", "unknown key actor.rl in"), ("a: [", "as YAML"), ("- 1", "sections")],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "bad.yaml"))


def test_a_missing_file_lists_the_recipes():
    with pytest.raises(UserError, match=r"Recipes: .*quickstart"):
        load_config("quikstart")


def test_a_key_without_effect_gets_a_note():
    notes = ineffective_keys(
        load_config(None, ["trainer.eval_every=2", "rollout.partial.max_age=5"])
    )
    assert [note.split()[0] for note in notes] == ["rollout.partial.max_age", "trainer.eval_every"]


@pytest.mark.parametrize(
    "argument",
    [
        "rollout.partial.oversample=auto",
        "rollout.partial.max_stale_ratio=0.3",
        "algorithm.skip_constant_prompts=true",
        "algorithm.retry_probability=0.2",
    ],
)
def test_tuning_and_skipping_name_what_they_need(argument):
    (note,) = ineffective_keys(load_config(None, [argument]))
    assert note.startswith(f"{argument.partition('=')[0]} has no effect without")


@pytest.mark.parametrize("name", recipes())
def test_recipes_are_valid(name):
    config = load_config(name)
    if not config.tasks:
        config = load_config(name, ["data.train_files=d.jsonl", "data.val_files=v.jsonl"])
    check_training(config, world_size=64)
    assert ineffective_keys(config) == []


def test_the_manual_is_made_from_the_dataclasses():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    assert manual == runpy.run_path(str(ROOT / "docs" / "make_configuration.py"))["page"]()
    assert set(re.findall(r"^\| `([a-z_]+\.[a-z_.]+)`", manual, re.MULTILINE)) == set(FIELDS)
