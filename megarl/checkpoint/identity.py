"""Describes a job by the fingerprints and settings that its checkpoints record."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megarl.config import AlgorithmConfig, Config, stored_settings
from megarl.config.algorithms import find_algorithm
from megarl.models import adapter_start
from megarl.models.reader import WeightReader
from megarl.utils.errors import UserError

if TYPE_CHECKING:
    from megarl.build import Job
    from megarl.checkpoint.format import Manifest

# A model reads these columns of a row whatever the user's code does.
_SHOWN_COLUMNS = ("tools", "system", "images", "chat_template_kwargs")


@dataclass(frozen=True)
class RunIdentity:
    """The facts about a run that its checkpoints record, and that a resume compares."""

    model: Callable[[], str]  # a fingerprint that takes time, so only rank 0 asks for it
    adapter: str | None  # a fingerprint of `model.lora.adapter`
    tasks: list[str]
    data: str
    columns: dict[str, int]  # a checksum of each further column
    is_column_read: Callable[[str], bool]  # by the model or by users' code
    settings: dict[str, Any]  # every config key with its value, but no secrets
    dtype: str
    can_carry: Callable[[str], bool]  # whether groups of the algorithm with this name can go on


def identity_of(job: "Job") -> RunIdentity:
    """Collect the fingerprints of a job's model and data, which a resumed run must match.

    In a run with `tasks`, a task's fingerprints are prefixed with its name.
    """
    data = []
    columns: dict[str, int] = {}
    for task in job.tasks:
        prefix = f"{task.name}: " if job.config.tasks else ""
        data.append(prefix + task.prompts.fingerprint)
        columns |= {
            prefix + name: value for name, value in task.prompts.column_fingerprints.items()
        }
    return RunIdentity(
        model=functools.cache(lambda: WeightReader(job.spec).fingerprint()),
        adapter=adapter_start.fingerprint(job.actor_spec),
        tasks=[task.name for task in job.tasks],
        data="; ".join(data),
        columns=columns,
        is_column_read=functools.partial(_is_column_read, job),
        settings=stored_settings(job.config),
        dtype=str(job.dtype).removeprefix("torch."),
        can_carry=functools.partial(_can_carry, job),
    )


def fingerprints_by_task(manifest: "Manifest") -> dict[str, tuple[str, dict[str, int]]]:
    """Split a checkpoint's fingerprints of the data: each task's, and those of its columns."""
    columns = manifest.columns or {}
    if not any(key.startswith("tasks.") for key in manifest.config):
        return {manifest.pool.tasks[0].name: (manifest.data, columns)}
    fingerprints = {}
    for task, text in zip(manifest.pool.tasks, manifest.data.split("; "), strict=True):
        prefix = f"{task.name}: "
        own = {k.removeprefix(prefix): v for k, v in columns.items() if k.startswith(prefix)}
        fingerprints[task.name] = (text.removeprefix(prefix), own)
    return fingerprints


def _is_column_read(job: "Job", name: str) -> bool:
    """Tell whether a column beside the prompt and the label reaches the model or users' code."""
    inputs = job.inputs[0]
    if job.config.tasks:
        task, _, name = name.partition(": ")
        inputs = next(each for each in job.inputs if each.name == task)
    if inputs.training.reading.passes_columns or name in _SHOWN_COLUMNS:
        return True
    has_function = bool(inputs.training.reward) and inputs.config.reward.function != "math"
    if name == "extra_info":
        return has_function or inputs.environment.has_turns
    return name == "data_source" and has_function


def _can_carry(job: "Job", name: str) -> bool:
    """Tell whether partial-rollout groups saved under another algorithm suit this job's one."""
    try:
        needs = find_algorithm(name).needs(Config(algorithm=AlgorithmConfig(name)))
    except UserError:  # it is not registered in this process
        return False
    return (needs.engine, needs.rewards) == (job.needs.engine, job.needs.rewards)
