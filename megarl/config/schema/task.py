"""Declares the config keys under `tasks.NAME`, which describe one task of a multi-task run."""

from dataclasses import dataclass, field
from types import SimpleNamespace

from pydantic import PositiveFloat


@dataclass
class TaskConfig:
    """A task has a share of the prompts, and overrides some of the run's keys for its rows.

    Each section holds only the keys that the task overrides. A script may assign to them, or give
    a task as the dict that YAML would hold:

        config.tasks["math"].rollout.max_response_length = 1024
        config.tasks["game"] = {"weight": 1, "rollout": {"environment": "game.py:Game"}}
    """

    weight: PositiveFloat | None = None
    data: SimpleNamespace = field(default_factory=SimpleNamespace)
    rollout: SimpleNamespace = field(default_factory=SimpleNamespace)
    reward: SimpleNamespace = field(default_factory=SimpleNamespace)
    algorithm: SimpleNamespace = field(default_factory=SimpleNamespace)
