"""Declares, loads, checks and stores the keys of a run."""

from megarl.config.loading import load_config
from megarl.config.schema import (
    ActorConfig,
    AlgorithmConfig,
    Config,
    CriticConfig,
    DataConfig,
    ModelConfig,
    PartialConfig,
    RewardConfig,
    RolloutConfig,
    TaskConfig,
    TrainerConfig,
)
from megarl.config.stored import (
    config_of,
    resolved_setting,
    scrubbed_settings,
    scrubbed_yaml,
    stored_settings,
    to_yaml,
)
from megarl.config.tasks import DEFAULT_TASK, key_prefix, naming_task, task_configs, task_weights

__all__ = [
    "DEFAULT_TASK",
    "ActorConfig",
    "AlgorithmConfig",
    "Config",
    "CriticConfig",
    "DataConfig",
    "ModelConfig",
    "PartialConfig",
    "RewardConfig",
    "RolloutConfig",
    "TaskConfig",
    "TrainerConfig",
    "config_of",
    "key_prefix",
    "load_config",
    "naming_task",
    "resolved_setting",
    "scrubbed_settings",
    "scrubbed_yaml",
    "stored_settings",
    "task_configs",
    "task_weights",
    "to_yaml",
]
