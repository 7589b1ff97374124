"""Checks the rules that tie config keys together, quickly and without loading a model."""

import copy
import importlib.util
import math

from megarl.config.algorithms import find_algorithm
from megarl.config.checks.layout import check_layout, drop_tensor_parallel
from megarl.config.checks.sampling import check_partial_rollout, check_temperature
from megarl.config.checks.unread import (
    RUN_CONTROL_KEYS,
    TRAINING_ONLY,
    ineffective_keys,
    refuse_unread_keys,
    unused_by_policy,
    unused_keys,
)
from megarl.config.schema import ActorConfig, Config
from megarl.config.tasks import naming_task, task_configs
from megarl.utils.errors import UserError

__all__ = [
    "RUN_CONTROL_KEYS",
    "TRAINING_ONLY",
    "check_keys",
    "check_layout",
    "check_policy",
    "check_rollout",
    "check_temperature",
    "check_training",
    "drop_tensor_parallel",
    "ineffective_keys",
    "unused_by_policy",
    "unused_keys",
]


def check_rollout(config: Config, world_size: int) -> None:
    """Refuse a config with which the engine could not sample and score the rows of every task."""
    rollout = config.rollout
    if not config.model.path and config.trainer.fork_from:
        raise UserError(
            "model.path is not set, and trainer.fork_from brings no keys. To begin with those of "
            "the original, give its config.yaml as --config."
        )
    if not config.model.path:
        raise UserError("model.path is not set. Give a Hugging Face name or a folder.")
    if rollout.tensor_parallel_optional and world_size % rollout.tensor_parallel:
        drop_tensor_parallel(rollout, f"the number of ranks, {world_size}")
    check_layout(ActorConfig(), rollout, world_size)
    check_temperature("rollout.temperature", rollout.temperature)
    check_temperature("rollout.val_temperature", rollout.val_temperature)
    check_partial_rollout(rollout)
    refuse_unread_keys(config)
    for name, task in task_configs(config).items():
        with naming_task(config, name):
            task.data.check()
            task.rollout.check()
            task.reward.check()


def check_policy(config: Config, world_size: int) -> None:
    """Refuse a config from which no `Policy` could be built on this many ranks."""
    check_rollout(config, world_size)
    check_layout(config.actor, config.rollout, world_size)


def check_training(config: Config, world_size: int) -> None:
    """Refuse a config with which a run could not train every task on this many ranks."""
    _check_training_keys(config, world_size)
    for name, task in task_configs(config).items():
        with naming_task(config, name):
            if not task.data.train_files:
                raise UserError("data.train_files is not set. Give a file or a data set's name.")
    for tracker in config.trainer.trackers:
        if importlib.util.find_spec(tracker) is None:
            raise UserError(
                f"trainer.trackers: {tracker} is not installed. Run: pip install {tracker}"
            )


def check_keys(config: Config) -> None:
    """Refuse what training would refuse on any machine, though model and data may be unnamed."""
    config = copy.deepcopy(config)
    config.model.path = config.model.path or "any"
    if not config.data.train_files and not config.tasks:
        config.data.train_files = ["any"] * len(config.data.train_weights)
    _check_training_keys(config, math.prod(config.actor.layout) * config.rollout.tensor_parallel)


def _check_training_keys(config: Config, world_size: int) -> None:
    check_policy(config, world_size)
    tasks = task_configs(config)
    for name, task in tasks.items():
        with naming_task(config, name):
            find_algorithm(config.algorithm.name).check(task)
    if config.trainer.keep_best and not any(task.data.val_files for task in tasks.values()):
        raise UserError("trainer.keep_best needs data.val_files")
    skipped = config.data.skip_rows
    if skipped and all(task.data.skip_rows != skipped for task in tasks.values()):
        raise UserError("data.skip_rows: each task numbers its rows. Set tasks.NAME.data.skip_rows")
    config.trainer.check()
    if config.data.batch_size % (config.actor.mini_batch_size or 1):
        raise UserError(
            f"actor.mini_batch_size={config.actor.mini_batch_size} does not divide "
            f"data.batch_size={config.data.batch_size}. Both count prompts."
        )
