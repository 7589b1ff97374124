"""Declares every key with its type, default, range and meaning, a file for each section."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from megarl.config.schema.algorithm import AlgorithmConfig
from megarl.config.schema.data import DataConfig
from megarl.config.schema.fields import PER_TASK
from megarl.config.schema.model import ModelConfig
from megarl.config.schema.reward import RewardConfig
from megarl.config.schema.rollout import PartialConfig, RolloutConfig
from megarl.config.schema.task import TaskConfig
from megarl.config.schema.training import ActorConfig, CriticConfig, TrainerConfig

__all__ = [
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
]


@dataclass
class Config:
    """A config holds all keys of a run. `load_config` builds one, and a script may change it."""

    model: ModelConfig = field(default_factory=ModelConfig)
    data: Annotated[DataConfig, PER_TASK] = field(default_factory=DataConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    actor: ActorConfig = field(default_factory=ActorConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    reward: Annotated[RewardConfig, PER_TASK] = field(default_factory=RewardConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    tasks: dict[str, TaskConfig] = field(default_factory=dict)
    # No key: each text that came from `${oc.env:...}`, with the reference to store in its place.
    env_references: dict[tuple[str, str], str] = field(
        default_factory=dict, compare=False, repr=False
    )

    @property
    def resolved_algorithm(self) -> AlgorithmConfig:
        """Return a copy of the `algorithm` section in which each `auto` is decided."""
        algorithm = replace(self.algorithm)
        if algorithm.correction == "auto":
            algorithm.correction = "none" if self.rollout.partial.mode == "none" else "token"
        if algorithm.kl_estimator == "auto":
            algorithm.kl_estimator = "k3" if algorithm.kl_in == "loss" else "k1"
        return algorithm
