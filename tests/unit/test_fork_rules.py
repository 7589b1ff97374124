"""What a fork keeps and drops, and how `data.skip_rows` leaves rows out, without any model."""

import itertools
from types import SimpleNamespace

import pytest

from megarl.algorithms import find_algorithm
from megarl.batch_sources import planned_steps
from megarl.checkpoint import identity
from megarl.checkpoint.fork import Fork
from megarl.checkpoint.format import Manifest
from megarl.checkpoint.origin import Origin
from megarl.config import DataConfig, load_config, task_configs, to_yaml
from megarl.config.checks import check_training
from megarl.data.loading import TRAIN, make_prompts
from megarl.types import CarriedGroup, StreamState, TaskProgress
from megarl.utils.errors import UserError
from tests.support.rows import prompts_of, read_records
from tests.unit.test_mixing import CHARACTERS

# A "file" has a row for each letter of its name.
KEYS = ["model.path=m", "data.train_files=abcdefghij", "data.batch_size=2"]
TWO_TASKS = [
    *("tasks.a.data.shuffle=true", "tasks.b.data.train_files=uvwxyz"),
    *("tasks.a.weight=1", "tasks.b.weight=1"),
]


def letters(text, seed=None, **settings):
    rows = read_records([{"prompt": letter} for letter in text], **settings)
    return prompts_of(rows, CHARACTERS, seed=seed)


def job_of(*overrides, ranks=1):
    config = load_config(None, [*KEYS, *overrides])
    tasks = []
    for name, own in task_configs(config).items():
        seed = config.trainer.seed if own.data.shuffle else None
        prompts = letters(own.data.train_files[0], seed, skip_rows=own.data.skip_rows)
        tasks.append(SimpleNamespace(name=name, prompts=prompts))
    return SimpleNamespace(
        config=config,
        tasks=tasks,
        needs=find_algorithm(config.algorithm.name).needs(config),
        world=SimpleNamespace(size=ranks),
        actor_spec=SimpleNamespace(lora_start=None),
        dtype="float32",
    )


def saved_by(job, carried=(3, 5), **fields):
    """Each task has come to position 6, and the groups with these ids are carried."""
    run = identity.identity_of(job)
    tasks = [TaskProgress(task.name, 6, 4, streaks="seen") for task in job.tasks]
    pool = StreamState(tasks, 1, [CarriedGroup(id, 1, False, 0) for id in carried])
    return Manifest(2, 2, 0, "", "", run.data, run.settings, {"a": 1}, pool, columns={}, **fields)


def forked(saved, *overrides, done=None, ranks=1):
    job = job_of(*overrides, ranks=ranks)
    origin = Origin("/run", "/run/checkpoints/step_2", 2, "run", done=done or {})
    return Fork(job, identity.identity_of(job), saved, origin)


def places(fork):
    return [(task.cursor, task.trained) for task in fork.manifest.pool.tasks]


def carried(fork):
    return [group.id for group in fork.manifest.pool.groups]


@pytest.mark.parametrize(
    "change",
    ["trainer.steps=9", "actor.lr=1", "rollout.tensor_parallel=2", "algorithm.name=rloo"],
)
def test_keys_that_do_not_bear_on_sampling_keep_all(change):
    saved = saved_by(job_of(), states=[{"a": 1}])
    fork = forked(saved, change)
    assert vars(fork.manifest) == vars(saved) | {"metrics": {}}
    assert fork.origin.kept == ["weights", "optimizer"] and not fork.origin.done


@pytest.mark.parametrize(
    "change",
    ["rollout.n=2", "rollout.temperature=0.5", "data.batch_size=1", "data.system_prompt=Be brief"],
)
def test_groups_that_were_sampled_otherwise_start_again_and_no_prompt_is_lost_or_repeated(change):
    fork = forked(saved_by(job_of()), change)
    assert (places(fork), carried(fork), fork.origin.done) == ([(3, 4)], [], {"default": [4]})
    assert change.partition("=")[0] in fork.origin.notes[-1]

    saved = saved_by(job_of(), carried=())
    assert forked(saved, done={"default": [4, 7]}).origin.done == {"default": [7]}
    assert not forked(saved, "trainer.seed=1", done={"default": [7]}).origin.done


@pytest.mark.parametrize(
    "change", ["trainer.seed=1", "data.shuffle=false", "data.train_files=abcdefghiJ"]
)
def test_other_rows_or_another_order_start_at_the_beginning(change):
    fork = forked(saved_by(job_of()), change)
    assert (places(fork), carried(fork), fork.origin.done) == ([(0, 0)], [], {})


def test_a_skipped_row_loses_its_carried_group_and_its_place_in_the_epoch():
    job = job_of()
    prompts = job.tasks[0].prompts
    skipping = f"data.skip_rows=[{prompts.number(0)},{prompts.number(3)},{prompts.number(8)}]"
    fork = forked(saved_by(job), skipping)
    assert (places(fork), carried(fork)) == ([(6, 3)], [5])
    # The positions 5, 6, 7 and 9 are left.
    assert planned_steps(job_of(skipping), 2, fork.manifest.pool.trained) == 4


def test_tasks_are_found_by_their_rows_and_new_shares_count_from_the_fork():
    assert places(forked(saved_by(job_of(), carried=()), *TWO_TASKS)) == [(6, 0), (0, 0)]
    saved = saved_by(job_of(*TWO_TASKS), carried=(7, 10))
    alike = forked(saved, *TWO_TASKS, "tasks.a.weight=2", "tasks.b.weight=2")
    assert (places(alike), carried(alike)) == ([(6, 4), (6, 4)], [7, 10])
    other = forked(saved, *TWO_TASKS, "tasks.a.weight=3")
    assert (places(other), carried(other)) == ([(5, 0), (3, 0)], [])
    assert other.origin.done == {"b": [4, 5]}
    assert places(forked(saved, "data.train_files=uvwxyz")) == [(3, 0)]

    row = job_of(*TWO_TASKS).tasks[1].prompts.number(3)
    assert carried(forked(saved, *TWO_TASKS, f"tasks.b.data.skip_rows=[{row}]")) == [10]


def test_adams_state_the_critic_and_the_loops_state():
    saved = saved_by(job_of("algorithm.name=ppo"), critic={"adam_steps": 2}, states=[{}, {"a": 1}])
    same = forked(saved, "algorithm.name=ppo", ranks=2)
    assert same.origin.kept == ["weights", "optimizer", "critic"]
    assert same.manifest.states == saved.states
    assert forked(saved).origin.kept == ["weights", "optimizer"]
    other = forked(saved, "algorithm.name=sft")
    assert (other.origin.kept, other.manifest.adam_steps) == (["weights"], 0)
    assert other.manifest.states == [{}] and not carried(other)
    rewarded = forked(saved_by(job_of()), "reward.function=a.py:b")
    assert carried(rewarded) == [3, 5] and rewarded.manifest.pool.tasks[0].streaks is None


def test_a_forks_algorithm_name_wins_over_what_the_originals_name_had_selected(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(to_yaml(load_config(None, ["algorithm.name=dapo", "algorithm.clip_dual=7"])))
    found = load_config(file, ["trainer.fork_from=run", "algorithm.name=ppo"]).algorithm
    assert found == load_config(None, ["algorithm.name=ppo", "algorithm.clip_dual=7"]).algorithm


@pytest.mark.parametrize("seed", [None, 3])
def test_other_rows_keep_their_numbers_and_positions(seed):
    whole = letters("abcde", seed)
    prompts = letters("abcde", seed, skip_rows=[3, 0, 3])
    positions = list(itertools.islice(prompts.positions_from(0), 9))
    assert positions == [p for p in range(15) if whole.number(p) not in (0, 3)]
    assert all(prompts.row(position) == whole.row(position) for position in positions)
    assert (prompts.epoch_size, prompts.fingerprint) == (3, whole.fingerprint)
    assert [row.number for row in prompts.rows] == [1, 2, 4]
    assert "left out 2 of 5 rows that data.skip_rows names" in prompts.remarks[0]
    rows = prompts.all_rows
    once = make_prompts(TRAIN, rows, DataConfig(), CHARACTERS, 9, None, is_training=False, seed=0)
    assert [once.number(position) for position in range(len(once))] == [1, 2, 4]


def test_mistakes_in_skip_rows_are_refused():
    with pytest.raises(UserError, match=r"data.skip_rows: there is no row 3\..* 0 to 2"):
        letters("abc", skip_rows=[3])
    with pytest.raises(UserError, match="leaves no row"):
        letters("ab", skip_rows=[0, 1])
    with pytest.raises(UserError, match="leaves no row"):
        prompts_of(
            read_records([{"prompt": "a"}, {"prompt": "long"}], skip_rows=[0]), CHARACTERS, 2
        )
    for value in ("[-1]", "[1.5]", "[true]", "a"):
        with pytest.raises(UserError, match="skip_rows must be a list"):
            load_config(None, [f"data.skip_rows={value}"])

    config = load_config(None, [*KEYS, *TWO_TASKS, "data.skip_rows=1"])
    assert [task.data.skip_rows for task in task_configs(config).values()] == [[1], []]
    config.tasks["a"].data.train_files = ["other"]
    with pytest.raises(UserError, match=r"Set tasks\.NAME\.data\.skip_rows"):
        check_training(config, 1)
