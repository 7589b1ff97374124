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
}


def limited(default: Any, **limits: Any) -> Any:
    """A field whose value must be `at_least`, `above`, `at_most` or `one_of` something."""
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
    max_tokens_per_microbatch: int | None = limited(None, at_least=1)
    skip_zero_advantage: bool = True
    recompute: bool = False
    offload: bool | None = None
    transformer_engine: bool | None = None


@dataclass
class AlgorithmConfig:
    name: str = limited("grpo", one_of=tuple(PRESETS))
    clip_low: float = limited(0.2, at_least=0, at_most=1)
    clip_high: float = limited(0.2, at_least=0)
    clip_dual: float = limited(3.0, above=1)
    aggregation: str = limited("token-mean", one_of=AGGREGATIONS)
    entropy_coef: float = 0.0
    kl_coef: float = limited(0.0, at_least=0)
    correction: str = limited("auto", one_of=("auto", "none", "token"))
    correction_cap: float = limited(2.0, above=0)
    filter_groups: bool = False
    max_dropped_batches: int = limited(10, at_least=1)
    overlong_penalty: float = limited(0.0, at_least=0)
    overlong_buffer: int | None = limited(None, at_least=1)


@dataclass
class RewardConfig:
    function: str = "math"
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
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)

    @property
    def corrects_rollout(self) -> bool:
        """Whether tokens get truncated importance weights."""
        if self.algorithm.correction == "auto":
            return self.rollout.partial.mode != "none"
        return self.algorithm.correction == "token"

    @property
    def skips_zero_advantage(self) -> bool:
        """A KL or entropy term gives a gradient to every sample."""
        algorithm = self.algorithm
        return self.actor.skip_zero_advantage and not (algorithm.kl_coef or algorithm.entropy_coef)
