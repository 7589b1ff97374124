"""Reads what a user brings to each task: its rows, its environment and its rewards.

None of it needs the model, so a mistake here shows before that is even looked for.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from megarl.algorithms.base import Needs
from megarl.checkpoint.migrations.rows import reading_for
from megarl.config import Config, RolloutConfig, key_prefix, task_configs
from megarl.config.tasks import deciding_key
from megarl.data.loading import TRAIN, VALIDATION, Reading, failing_together_if, read_rows
from megarl.data.store import Rows
from megarl.envs.base import Environment
from megarl.envs.registry import open_environment
from megarl.rewards.reward import Reward, open_reward
from megarl.utils.errors import SharedUserError
from megarl.utils.user_code import GIVEN_OBJECT, pickled

if TYPE_CHECKING:
    from megarl.checkpoint.format import Manifest
    from megarl.distributed.world import World

RowUse = Literal["training", "each once"]


@dataclass
class ScriptObjects:
    """Holds the data and functions that a Python script passes in place of files, by config key."""

    records: dict[str, Iterable[Any]] = field(default_factory=dict)
    pickles: dict[str, bytes] = field(default_factory=dict)  # functions, for the worker processes

    @classmethod
    def enter_into(
        cls,
        config: Config,
        records: dict[str, Iterable[Any] | None],
        functions: dict[str, Callable[..., Any] | Sequence[Any] | None],
    ) -> "ScriptObjects":
        """Collect the data and functions that a script passed, and mark their config keys."""
        objects = cls()
        for key, rows in records.items():
            if rows is not None:
                # Several tasks may read them.
                objects.records[key] = list(rows) if isinstance(rows, Iterator) else rows
                _assign(config, key, [GIVEN_OBJECT])
        for key, function in functions.items():
            if function is not None:
                objects.pickles[key] = pickled(key, function)
                is_list = isinstance(function, list | tuple)
                marks = [GIVEN_OBJECT for _ in function] if is_list else GIVEN_OBJECT  # type: ignore[union-attr]
                _assign(config, key, marks)
        return objects

    def used_by(self, task: Config) -> "ScriptObjects":
        """Return only those of a script's data and functions that a task does not override."""
        return ScriptObjects(
            {key: rows for key, rows in self.records.items() if _is_given(task, key)},
            {key: code for key, code in self.pickles.items() if _is_given(task, key)},
        )


def _assign(config: Config, key: str, value: Any) -> None:
    section, name = key.split(".")
    setattr(getattr(config, section), name, value)


def _is_given(config: Config, key: str) -> bool:
    section, name = key.split(".")
    value = getattr(getattr(config, section), name)
    return GIVEN_OBJECT in (value if isinstance(value, list) else [value])


@dataclass
class Split:
    """A task's training rows or its validation rows, with the reward that scores them."""

    key: str  # that names the files
    rows: Rows
    reward: Reward | None
    reading: Reading
    is_for_training: bool = False  # then its rows are shuffled and mixed


@dataclass
class TaskInputs:
    """Everything that a user brings to one task, before any of it is tokenized."""

    name: str
    config: Config  # the run's, with the task's own keys
    prefix: str  # of those keys: "tasks.NAME.", or nothing in a run without `tasks`
    environment: Environment
    training: Split
    validation: Split | None

    @property
    def rewards(self) -> list[Reward]:
        """The rewards of its training rows and of its validation rows."""
        splits = filter(None, (self.training, self.validation))
        return [split.reward for split in splits if split.reward]


def open_task_environment(
    config: Config, needs: Needs, objects: ScriptObjects, prefix: str = ""
) -> Environment:
    """Create a task's environment. For SFT and DPO it only supplies the tool schemas."""
    rollout = config.rollout if needs.engine else RolloutConfig(tools=config.rollout.tools)
    given = objects.pickles.get("rollout.environment") or objects.pickles.get("rollout.agent")
    is_first_rank = os.environ.get("RANK", "0") == "0"
    return open_environment(
        rollout, given, prefix, model_name=config.model.path, speaks=is_first_rank
    )


def read_inputs(
    config: Config,
    needs: Needs,
    world: "World | None",
    stack: contextlib.ExitStack,
    objects: ScriptObjects | None = None,
    resumed: "Manifest | None" = None,
    use: RowUse = "training",
) -> list[TaskInputs]:
    """Load each task's code and read its rows, on all ranks together.

    Args:
        world: None for a process that works alone.
        stack: gets the closing of the worker processes.
        resumed: the manifest of the checkpoint that the run goes on from.
        use: with "each once", only the validation rows are read, or else the training rows.
    """
    tasks = []
    is_judge_called: dict[str, bool] = {}  # by the key that names a judge
    for name, task in task_configs(config).items():
        prefix = key_prefix(config, name)
        own = (objects or ScriptObjects()).used_by(task)
        with failing_together_if(world):
            environment = open_task_environment(task, needs, own, prefix)
            stack.callback(environment.close)
        reward, val_reward = _open_rewards(task, needs, environment, own, prefix, world, stack)
        if task.reward.judge and _opens_all_rewards(task, needs):
            key = deciding_key(config, name, "reward.judge")
            is_called = any(each.calls_judge for each in (reward, val_reward) if each)
            is_judge_called[key] = is_called or is_judge_called.get(key, False)
        source = name if config.tasks else None

        validation = None
        if task.data.val_files:
            reading = _reading(needs, environment, val_reward, source)
            validation = _read_validation(task, needs, reading, val_reward, own, prefix, world)
        if validation and use == "each once":
            training = validation
            validation = None
        else:
            reading = _reading(needs, environment, reward, source)
            if resumed and not config.tasks:
                reading = reading_for(reading, resumed)
            rows = read_rows(prefix + TRAIN, task.data, reading, world, own.records.get(TRAIN))
            training = Split(prefix + TRAIN, rows, reward, reading, use == "training")
        with failing_together_if(world):
            splits = [training, validation] if validation else [training]
            _show_rows_to_rewards(splits)
            for split in splits:
                environment.check_rows(split.rows)
        tasks.append(TaskInputs(name, task, prefix, environment, training, validation))
    for key, is_called in is_judge_called.items():
        if not is_called:
            raise SharedUserError(
                f"{key} is set, but no reward function asks for it. Give a function the parameter "
                "judge_url, which reward.kwargs must not set, or drop the key."
            )
    return tasks


def _opens_all_rewards(config: Config, needs: Needs) -> bool:
    """Tell whether a task uses every function that it names. Of the others a note tells."""
    validates = needs.engine and bool(config.data.val_files)
    return validates or (needs.rewards and config.reward.val_function is None)


def _open_rewards(
    config: Config,
    needs: Needs,
    environment: Environment,
    objects: ScriptObjects,
    prefix: str,
    world: "World | None",
    stack: contextlib.ExitStack,
) -> tuple[Reward | None, Reward | None]:
    """Load the environment, and return the rewards for training and for validation, if any."""
    settings = config.reward
    given = objects.pickles.get("reward.function")
    reward = None
    val_reward = None
    validates = needs.engine and bool(config.data.val_files)
    with failing_together_if(world):
        environment.check()
        # The default reward gives way to that of an environment or an agent.
        is_wanted = not environment.gives_reward or not settings.is_math or settings.add_math
        has_own_val_reward = settings.val_function is not None
        if is_wanted and (needs.rewards or (validates and not has_own_val_reward)):
            val_reward = open_reward(settings, given, key_prefix=prefix)
            stack.callback(val_reward.close)
            val_reward.check()
            reward = val_reward if needs.rewards else None
        if validates and has_own_val_reward:
            val_reward = open_reward(settings, given, for_validation=True, key_prefix=prefix)
            stack.callback(val_reward.close)
            val_reward.check()
    return reward, val_reward


def _reading(
    needs: Needs, environment: Environment, reward: Reward | None, source: str | None
) -> Reading:
    """Say what each row must hold, from what the algorithm, environment and reward read."""
    reading = Reading(needs.rows, default_source=source)
    if environment.writes_prompt:
        reading = replace(reading, form="columns", passes_columns=True)
    if reward is None:
        return reading
    return replace(
        reading,
        needs_label=reward.needs_label,
        why_unfit=reward.why_unfit,
        named_columns=reward.named_columns,
        passes_columns=reading.passes_columns or reward.passes_columns,
    )


def _read_validation(
    config: Config,
    needs: Needs,
    reading: Reading,
    reward: Reward | None,
    objects: ScriptObjects,
    prefix: str,
    world: "World | None",
) -> Split:
    """Read the validation rows. An algorithm without rewards scores them only if that can work."""
    key = prefix + VALIDATION
    given = objects.records.get(VALIDATION)
    if reward and reward.needs_label and not needs.rewards:
        plain = replace(reading, needs_label=False, why_unfit=None)
        rows = read_rows(key, config.data, plain, world, given)
        why_unfit = reward.why_unfit or (lambda label: None)
        if all(row.ground_truth is None or why_unfit(row.ground_truth) for row in rows):
            return Split(key, rows, None, plain)
    return Split(key, read_rows(key, config.data, reading, world, given), reward, reading)


def _show_rows_to_rewards(splits: list[Split]) -> None:
    """Let each reward refuse rows that lack what it needs."""
    for reward in dict.fromkeys(split.reward for split in splits if split.reward):
        reward.expect_rows(*(split.rows for split in splits if split.reward is reward))
