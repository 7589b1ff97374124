"""Every key with its type, default and range. docs/configuration.md says what each means."""

from dataclasses import dataclass, field
from typing import Any

AGGREGATIONS = (
    "token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum-norm",
)

# A preset lies between the defaults and what the user sets.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"clip_high": 0.28, "clip_dual": 10.0, "filter_groups": True, "overlong_penalty": 1.0},
    "dr_grpo": {"advantage": "dr_grpo", "aggregation": "seq-mean-token-sum-norm"},
    "rloo": {"advantage": "rloo"},
    "reinforce_pp": {"advantage": "reinforce_pp"},
    "gspo": {
        "loss": "gspo",
        "clip_low": 3e-4,
        "clip_high": 4e-4,
        "aggregation": "seq-mean-token-mean",
    },
    "cispo": {"loss": "cispo", "clip_low": 1.0},
    "ppo": {"advantage": "gae"},
}
GROUP_ADVANTAGES, TOKEN_ADVANTAGES = ("grpo", "dr_grpo", "rloo"), ("reinforce_pp", "gae")
LOSSES = ("clipped", "gspo", "cispo")
IMPORTANCE_WEIGHTS = ("token", "sequence", "token_mask", "sequence_mask")


def limited(default: Any, **limits: Any) -> Any:
    """A field whose value must be `at_least`, `above`, `at_most` or `one_of` something.

    With `built_in` it must be one of those, or name a user's function.
    """
    return field(default=default, metadata=limits)


@dataclass
class ModelConfig:
    path: str = ""
    dtype: str = limited("auto", one_of=("auto", "float32", "bfloat16"))


@dataclass
class DataConfig:
    train_files: list[str] = field(default_factory=list)
    val_files: list[str] = field(default_factory=list)
    prompt_key: str | None = None
    answer_key: str | None = None
    batch_size: int = limited(8, at_least=1)
    max_prompt_length: int | None = limited(None, at_least=1)
    shuffle: bool = True


@dataclass
class PartialConfig:
    mode: str = limited("none", one_of=("none", "stop", "budget"))
    max_age: int = limited(2, at_least=0)
    oversample: float = limited(1.25, at_least=1)
    keep_kv: bool = False


@dataclass
class RolloutConfig:
    n: int = limited(8, at_least=1)
    max_response_length: int | None = limited(None, at_least=1)
    max_total_length: int | None = limited(None, at_least=2)
    temperature: float = limited(1.0, at_least=0)
    val_n: int = limited(1, at_least=1)
    val_temperature: float = limited(0.0, at_least=0)
    tensor_parallel: int = limited(1, at_least=1)
    calculate_log_probs: bool = True
    kv_cache_gb: float | None = limited(None, above=0)
    sleep: bool | None = None
    cuda_graphs: bool | None = None
    deterministic: bool = False
    environment: str | None = limited(None, built_in=())
    tools: list[str] = field(default_factory=list, metadata={"built_in": ("calculator",)})
    max_turns: int = limited(8, at_least=1)
    max_observation_length: int = limited(1024, at_least=1)
    tool_workers: int = limited(16, at_least=1)
    tool_timeout_s: float = limited(60.0, above=0)
    max_tool_failure_rate: float = limited(0.5, at_least=0, at_most=1)
    partial: PartialConfig = field(default_factory=PartialConfig)


@dataclass
class ActorConfig:
    tensor_parallel: int = limited(1, at_least=1)
    pipeline_parallel: int = limited(1, at_least=1)
    lr: float = limited(1e-6, at_least=0)
    lr_schedule: str = limited("constant", one_of=("constant", "linear", "cosine"))
    warmup_steps: int = limited(0, at_least=0)
    weight_decay: float = limited(0.01, at_least=0)
    grad_clip: float = limited(1.0, at_least=0)
    max_skipped_updates: int = limited(3, at_least=1)
    mini_batch_size: int | None = limited(None, at_least=1)
    epochs: int = limited(1, at_least=1)
    max_tokens_per_microbatch: int | None = limited(None, at_least=1)
    skip_zero_advantage: bool = True
    recompute: bool = False
    offload: bool | None = None
    transformer_engine: bool | None = None


@dataclass
class CriticConfig:
    lr: float = limited(1e-5, at_least=0)
    warmup_steps: int = limited(0, at_least=0)
    clip_value: float = limited(0.5, above=0)


@dataclass
class AlgorithmConfig:
    name: str = limited("grpo", one_of=tuple(PRESETS))
    advantage: str = limited("grpo", built_in=GROUP_ADVANTAGES + TOKEN_ADVANTAGES)
    gamma: float = limited(1.0, at_least=0, at_most=1)
    lam: float = limited(1.0, at_least=0, at_most=1)
    loss: str = limited("clipped", built_in=LOSSES)
    clip_low: float = limited(0.2, at_least=0, at_most=1)
    clip_high: float = limited(0.2, at_least=0)
    clip_dual: float = limited(3.0, above=1)
    aggregation: str = limited("token-mean", one_of=AGGREGATIONS)
    entropy_coef: float = 0.0
    kl_coef: float = limited(0.0, at_least=0)
    kl_in: str = limited("loss", one_of=("loss", "reward"))
    kl_estimator: str = limited("auto", one_of=("auto", "k1", "k2", "k3"))
    correction: str = limited("auto", one_of=("auto", "none", *IMPORTANCE_WEIGHTS, "bypass"))
    correction_cap: float = limited(2.0, above=0)
    correction_floor: float = limited(0.5, at_least=0)
    filter_groups: bool = False
    max_dropped_batches: int = limited(10, at_least=1)
    overlong_penalty: float = limited(0.0, at_least=0)
    overlong_buffer: int | None = limited(None, at_least=1)


@dataclass
class RewardConfig:
    function: str = limited("math", built_in=("math",))
    model: str | None = None
    label: str | None = None
    device: str = limited("cpu", one_of=("cpu", "cuda"))
    workers: int = limited(2, at_least=1)
    timeout_s: float = limited(30.0, above=0)
    max_failure_rate: float = limited(0.5, at_least=0, at_most=1)


@dataclass
class TrainerConfig:
    steps: int | None = limited(None, at_least=1)
    seed: int = limited(0, at_least=0, at_most=2**31 - 1)
    output_dir: str = "outputs/run"
    save_every: int = limited(50, at_least=0)
    keep_checkpoints: int = limited(2, at_least=1)
    resume: str = "auto"
    time_limit_s: float | None = limited(None, above=0)
    eval_every: int = limited(0, at_least=0)
    dump_samples: bool = False
    trackers: list[str] = field(default_factory=list)
    project: str = "megarl"
    timeout_s: float = limited(1800.0, above=0)


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    actor: ActorConfig = field(default_factory=ActorConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)

    @property
    def correction(self) -> str:
        automatic = "none" if self.rollout.partial.mode == "none" else "token"
        return automatic if self.algorithm.correction == "auto" else self.algorithm.correction

    @property
    def kl_estimator(self) -> str:
        automatic = "k3" if self.algorithm.kl_in == "loss" else "k1"
        return automatic if self.algorithm.kl_estimator == "auto" else self.algorithm.kl_estimator

    @property
    def has_kl_in_reward(self) -> bool:
        return self.algorithm.kl_coef > 0 and self.algorithm.kl_in == "reward"

    @property
    def has_token_advantages(self) -> bool:
        return self.algorithm.advantage in TOKEN_ADVANTAGES

    @property
    def credits_tokens(self) -> bool:
        """Whether the advantages depend on more than the scores."""
        return self.has_token_advantages or self.has_kl_in_reward

    @property
    def has_critic(self) -> bool:
        return self.algorithm.advantage == "gae"

    @property
    def has_environment(self) -> bool:
        return bool(self.rollout.environment or self.rollout.tools)

    @property
    def may_skip_samples(self) -> bool:
        """Whether a sample can be known to have no gradient before any model has seen it."""
        algorithm = self.algorithm
        has_other_terms = algorithm.kl_coef or algorithm.entropy_coef
        return algorithm.loss in LOSSES and not (has_other_terms or self.credits_tokens)

    @property
    def skips_zero_advantage(self) -> bool:
        return self.actor.skip_zero_advantage and self.may_skip_samples
