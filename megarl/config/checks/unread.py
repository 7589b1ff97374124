"""Names each key that the user has changed and that nothing would read.

A key is unread if no task takes its value, if the algorithm has no use for it, or if the
`Condition` that stands beside it in the schema is not met.
"""

from collections.abc import Iterator

from megarl.config.algorithms import find_algorithm
from megarl.config.keys import FIELDS, flatten, split_task_key
from megarl.config.schema import Config
from megarl.config.schema.fields import Condition
from megarl.config.tasks import changed_keys, inherited_keys, task_configs, task_settings
from megarl.utils.errors import UserError

# Each of these lists the beginnings of keys. A command that trains nothing, or that does not run
# the built-in training loop, passes them to `unused_keys`.
RUN_CONTROL_KEYS = (
    "rollout.val_",
    "trainer.save_every",
    "trainer.keep_checkpoints",
    "trainer.keep_best",
    "trainer.max_epochs",
    "trainer.resume",
    "trainer.fork_from",
    "trainer.time_limit_s",
    "trainer.eval_",
    "trainer.epochs",
    "trainer.dump_samples",
    "trainer.profile_steps",
    "trainer.record.",
    "trainer.trackers",
    "trainer.project",
)
TRAINING_ONLY = (
    "model.lora.rank",
    "model.lora.alpha",
    "model.lora.experts",
    "actor.",
    "critic.",
    "algorithm.",
    "rollout.sleep",
    *RUN_CONTROL_KEYS,
)
_TRAINING_LOOP_ONLY = (
    *("data.", "critic.", "algorithm.", "reward.", "trainer.", "rollout.partial.", "rollout.val_"),
    *("actor.mini_batch_size", "actor.epochs", "actor.skip_zero_advantage", "tasks."),
)
_READ_BY_POLICY = (
    *("data.max_prompt_length", "data.system_prompt", "data.chat_template_kwargs"),
    *("data.continue_final_message", "data.raw_text_prompts", "data.prompt_key"),
    *("data.prompt_template", "data.image_key", "data.fetch_images", "algorithm.aggregation"),
    *("trainer.seed", "trainer.steps", "trainer.timeout_s"),
)


def _readers(config: Config) -> dict[str, dict[str, Config]]:
    """Return each config key that the user has changed, with the tasks that use its value."""
    defaults = flatten(Config())
    readers: dict[str, dict[str, Config]] = {key: {} for key in changed_keys(config)}
    run = flatten(config)
    for name, task in task_configs(config).items():
        for key in inherited_keys(config, name):
            readers[key][name] = task
        own = task_settings(config, name) if config.tasks else {}
        for key, value in own.items():
            if key == "weight" or value == defaults[key]:
                continue
            readers[f"tasks.{name}.{key}"] = {name: task}
            if value == run[key]:  # as with `${...}`, which reads the run's value
                readers[key][name] = task
    return readers


def _unmet_conditions(key: str, tasks: dict[str, Config]) -> Iterator[Condition]:
    for condition in FIELDS[split_task_key(key)[1]].marked(Condition):
        if not any(condition.is_met(task) for task in tasks.values()):
            yield condition


def refuse_unread_keys(config: Config) -> None:
    """Raise a UserError if the user has set a key that is invalid without another setting."""
    for key, tasks in _readers(config).items():
        # A key that no task inherits is refused only if it would fit none of them.
        for condition in _unmet_conditions(key, tasks or task_configs(config)):
            if condition.refusal:
                raise UserError(f"{key} {condition.refusal}")


def ineffective_keys(config: Config) -> list[str]:
    """Return a note for each key that the user has changed, and that training would not read."""
    algorithm = find_algorithm(config.algorithm.name)
    notes = []
    unused_by_algorithm = []
    for key, tasks in _readers(config).items():
        inner = split_task_key(key)[1]
        needed = [condition.needed for condition in _unmet_conditions(key, tasks)]
        inactive = [algorithm.inactive_keys(task).get(inner) for task in tasks.values()]
        if all(inactive):
            needed += map(str, inactive)
        if not tasks:
            notes.append(f"{key} has no effect, since no task inherits it. Set tasks.NAME.{key}.")
        elif not any(algorithm.reads(task, inner) for task in tasks.values()):
            unused_by_algorithm.append(key)
        elif needed:
            notes.append(f"{key} has no effect without {needed[0]}")
        elif len(tasks) > 1 and _repeats_rows(key, tasks):
            notes.append(f"{key} is read once for each of the tasks {', '.join(tasks)}")
        elif key in ("reward.function", "reward.model"):
            notes += _notes_on_added_reward(config, key, tasks)
    if unused_by_algorithm:
        notes.insert(0, f"{config.algorithm.name} does not use {', '.join(unused_by_algorithm)}")
    return notes


def _notes_on_added_reward(config: Config, key: str, tasks: dict[str, Config]) -> list[str]:
    """Return a note for each task that has an environment or agent and inherits a reward too."""
    notes = []
    for name in config.tasks:
        own = task_settings(config, name)
        kinds = ("rollout.environment", "rollout.agent", "rollout.agent_command")
        if name in tasks and any(map(own.get, kinds)):
            notes.append(
                f"{key} also scores the task {name}, on top of any reward from its environment or "
                f"agent. To prevent that, set tasks.{name}.reward.function=null."
            )
    return notes


def _repeats_rows(key: str, tasks: dict[str, Config]) -> bool:
    """Tell whether a key names data files that every task which inherits it would read in full."""
    divides_rows = any(task.data.train_sources or task.data.skip_sources for task in tasks.values())
    return key == "data.val_files" or (key == "data.train_files" and not divides_rows)


def unused_keys(
    config: Config, user: str, prefixes: tuple[str, ...], but: tuple[str, ...] = ()
) -> list[str]:
    """Return a note, if one is needed, on the changed keys that a command does not read.

    Args:
        user: the command's name.
        prefixes: the beginnings of the keys that it does not read, in the run or in a task.
        but: the keys among those that it does read.
    """
    weights = [f"tasks.{name}.weight" for name, task in config.tasks.items() if task.weight]
    unused = []
    for key in [*_readers(config), *weights]:
        inner = split_task_key(key)[1]
        is_listed = key.startswith(prefixes) or inner.startswith(prefixes)
        if is_listed and key not in but:
            unused.append(key)
    return [f"{user} does not use {', '.join(unused)}"] if unused else []


def unused_by_policy(config: Config) -> list[str]:
    """Return a note, if one is needed, on the changed keys that a bare `Policy` does not read."""
    return unused_keys(config, "Policy", _TRAINING_LOOP_ONLY, but=_READ_BY_POLICY)
