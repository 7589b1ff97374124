"""Declares every key with its type, default, range and meaning, a file for each section."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from megarl.config.algorithms import LOSSES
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
        """Return the `algorithm` section with each `auto` decided and unread keys at defaults."""
        algorithm = self.algorithm
        if not algorithm.generates:
            algorithm = AlgorithmConfig(algorithm.name, aggregation=algorithm.aggregation)
        if not algorithm.uses_rewards:
            algorithm = replace(algorithm, advantage="grpo", overlong_penalty=0.0)
        automatic = {
            "correction": "none" if self.rollout.partial.mode == "none" else "token",
            "kl_estimator": "k3" if algorithm.kl_in == "loss" else "k1",
        }
        chosen: Any = {k: v for k, v in automatic.items() if getattr(algorithm, k) == "auto"}
        return replace(algorithm, **chosen)

    @property
    def may_skip_samples(self) -> bool:
        """Tell whether a sample's score alone can show that the sample has no gradient."""
        algorithm = self.algorithm
        has_router_terms = self.actor.moe_balance_coef or self.actor.moe_z_coef
        has_other_terms = algorithm.kl_coef or algorithm.entropy_coef or has_router_terms
        needs_all = has_other_terms or algorithm.corrects_whole_step
        return algorithm.loss in LOSSES and algorithm.needs_only_scores and not needs_all

    @property
    def skips_zero_advantage(self) -> bool:
        return self.actor.skip_zero_advantage and self.may_skip_samples
