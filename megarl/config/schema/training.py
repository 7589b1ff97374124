"""Declares the keys under `actor`, `critic` and `trainer`."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from megarl.config.schema.fields import PUBLIC, WITH_VALIDATION, Condition, Share
from megarl.utils.errors import UserError

TRACKERS = ("tensorboard", "wandb", "mlflow")
Schedule = Literal["constant", "linear", "cosine"]

WITH_BALANCING = Condition("actor.moe_balance_coef", lambda config: config.actor.moe_balance_coef)
WITH_DECAY = Condition(
    "a falling actor.lr_schedule",
    lambda config: {config.actor.lr_schedule, config.critic.lr_schedule} & {"linear", "cosine"},
)
WITHOUT_WARMUP_STEPS = Condition(
    "actor.warmup_steps=0", lambda config: not config.actor.warmup_steps
)
WITHOUT_CRITIC_WARMUP_STEPS = Condition(
    "critic.lr_warmup_steps=0", lambda config: not config.critic.over(config.actor).warmup_steps
)
WITHOUT_STEPS = Condition("trainer.steps left unset", lambda config: not config.trainer.steps)
WITH_RECORD = Condition("trainer.record.max_gb", lambda config: config.trainer.record.max_gb)
WITH_TRACKERS = Condition("trainer.trackers", lambda config: config.trainer.trackers)


def _two_betas(betas: list[float]) -> list[float]:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError("two numbers in [0, 1)")
    return betas


@dataclass
class KernelsConfig:
    swiglu: bool = True
    """the MLP's activation in one pass. Like each of the [fused kernels](kernels.md), it runs only
    on a GPU, and `false` puts plain torch in its place"""
    log_probs: bool = True
    """log-probs and entropy in one pass over the logits, and their gradient in another"""
    rope: bool = True
    """RoPE in one pass"""
    norm: bool = True
    """the RMSNorm of Gemma and Qwen3.5, which multiplies by 1 + weight, in one pass"""
    branch_sum: bool = True
    """the gradient of a shared prefix's keys and values in one pass"""
    delta_net: bool = True
    """flash-linear-attention's convolution, delta rule and gated norm, in bfloat16"""
    hopper_attention: bool = True
    """FlashAttention 3 or 4 on a Hopper GPU, if one is installed. Otherwise torch's FlashAttention
    2"""
    accumulation: bool = True
    """a linear layer's matrix product adds straight into the float32 gradient"""
    unpermute: bool = True
    """the sum over a token's experts in one pass"""
    expert_gradients: bool = True
    """adding grouped experts' weight gradients to their float32 sums in one pass"""


@dataclass
class ActorConfig:
    tensor_parallel: PositiveInt = 1
    """with sequence parallel"""
    pipeline_parallel: PositiveInt = 1
    """need not divide the layers. The remaining ranks are data parallel"""
    virtual_pipeline: PositiveInt = 1
    """interleaved stages on each pipeline rank"""
    context_parallel: PositiveInt = 1
    """ranks that share the tokens of each micro-batch"""
    expert_parallel: PositiveInt = 1
    """ranks over which a layer's experts are spread; they are among those of TP, CP and DP"""
    moe_balance_coef: NonNegativeFloat = 0.0
    """of the [auxiliary loss](models.md#experts) that evens out the experts' load"""
    moe_balance_layers: Annotated[Literal["mean", "sum"], WITH_BALANCING] = "mean"
    """how the layers' balancing losses are joined. Megatron takes the `sum`"""
    moe_z_coef: NonNegativeFloat = 0.0
    """of the router's z-loss: the mean squared logsumexp of its logits, summed over the layers"""
    routing_replay: bool = False
    """send each token to [the experts that the engine chose](models.md#routing-replay)"""
    grouped_gemm: bool | None = None
    """compute all of a rank's experts in one grouped matrix product. Unset: on GPU in bfloat16"""
    lr: NonNegativeFloat = 1e-6
    """of AdamW"""
    adam_betas: Annotated[list[float], AfterValidator(_two_betas)] = field(
        default_factory=lambda: [0.9, 0.999]
    )
    """the decay of the running means of the gradient and of its square"""
    adam_eps: PositiveFloat = 1e-8
    """added to the square root of the running mean of the squared gradient"""
    lr_schedule: Schedule = "constant"
    """or `linear` or `cosine`, falling towards 0 over `trainer.steps`"""
    min_lr_ratio: Annotated[Share, WITH_DECAY] = 0.0
    """or towards this share of the learning rate"""
    warmup_steps: NonNegativeInt = 0
    """steps over which the learning rate rises linearly"""
    warmup_ratio: Annotated[Share, WITHOUT_WARMUP_STEPS] = 0.0
    """the same as a share of all steps, if that key is 0"""
    weight_decay: NonNegativeFloat = 0.01
    """not on norms and biases"""
    grad_clip: NonNegativeFloat = 1.0
    """the largest gradient norm; 0 turns clipping off"""
    max_skipped_updates: PositiveInt = 3
    """a non-finite gradient skips its update; this many in a row end the run"""
    mini_batch_size: PositiveInt | None = None
    """prompts in one optimizer step; must divide `data.batch_size`. Unset: the whole batch"""
    epochs: PositiveInt = 1
    """passes over a step's mini-batches, in the same order"""
    max_tokens_per_microbatch: PositiveInt | None = None
    """for each context-parallel rank. It changes memory and speed, not the
    result. A longer sequence goes alone. Unset: 8192 on GPU,
    1024 on CPU"""
    skip_zero_advantage: bool = True
    """leave out samples [whose gradient is exactly zero](algorithms.md#skipped-samples)"""
    share_prefixes: bool = True
    """compute [tokens with the same history](design.md#the-prefix-tree) once. It changes memory and
    speed, not the result"""
    recompute: bool = False
    """keep only each layer's input, and run the layer again in the backward pass"""
    offload: bool | None = None
    """move the trainer's state to host memory during rollout. On CPU it frees only the gradients.
    Unset: on GPU, if the engine sleeps"""
    optimizer_offload: bool = False
    """keep the float32 masters and Adam's moments [on the host](gpu.md#memory), also during the
    update"""
    transformer_engine: bool | None = None
    """Transformer Engine's linear layers, norms and experts, in place of torch's. Unset: if
    installed, on GPU in bfloat16"""
    kernels: KernelsConfig = field(default_factory=KernelsConfig)

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor_parallel * self.context_parallel * self.pipeline_parallel

    @property
    def counts_shared(self) -> bool:
        """Tell whether a token that sequences share counts once towards a micro-batch's budget.

        The experts' balancing loss depends on which sequences form a micro-batch, so with that
        loss the micro-batches must be the same with and without prefix sharing.
        """
        return self.share_prefixes and not self.moe_balance_coef

    @property
    def stages(self) -> int:
        return self.pipeline_parallel * self.virtual_pipeline

    @property
    def layout(self) -> tuple[int, ...]:
        """Return the parallel sizes that decide Megatron's process groups."""
        return (
            self.tensor_parallel,
            self.pipeline_parallel,
            self.virtual_pipeline,
            self.context_parallel,
            self.expert_parallel,
        )


@dataclass
class CriticConfig:
    lr: NonNegativeFloat = 1e-5
    """the critic has the actor's layout and mini-batches, and its optimizer but for these keys"""
    lr_schedule: Schedule | None = None
    """Unset: the actor's"""
    lr_warmup_steps: NonNegativeInt | None = None
    """Unset: `actor.warmup_steps`"""
    lr_warmup_ratio: Annotated[Share | None, WITHOUT_CRITIC_WARMUP_STEPS] = None
    """Unset: `actor.warmup_ratio`"""
    weight_decay: NonNegativeFloat | None = None
    """Unset: the actor's"""
    grad_clip: NonNegativeFloat | None = None
    """Unset: the actor's"""
    warmup_steps: NonNegativeInt = 0
    """the first steps, in which the critic alone learns"""
    clip_value: PositiveFloat = 0.5
    """how far a value may move in one step before its loss is clipped"""

    def over(self, actor: ActorConfig) -> ActorConfig:
        """Return the critic's training settings: the actor's, overridden by the `critic` keys."""
        own: dict[str, Any] = {
            "lr": self.lr,
            "lr_schedule": self.lr_schedule,
            "warmup_steps": self.lr_warmup_steps,
            "warmup_ratio": self.lr_warmup_ratio,
            "weight_decay": self.weight_decay,
            "grad_clip": self.grad_clip,
        }
        return replace(actor, **{key: value for key, value in own.items() if value is not None})


@dataclass
class RecordConfig:
    max_gb: NonNegativeFloat = 100.0
    """the most disk, in GiB, for [the record](debugging.md#the-record) of episodes and updates. 0:
    no record"""
    unusual_steps: Annotated[NonNegativeInt, WITH_RECORD] = 1
    """this many of the most unusual steps stay ready for a replay. Each may keep one checkpoint
    beyond `trainer.keep_checkpoints`"""


@dataclass
class TrainerConfig:
    steps: PositiveInt | None = None
    """each trains on one batch. Unset: as many as `trainer.epochs` take"""
    epochs: Annotated[PositiveInt, WITHOUT_STEPS] = 1
    """passes over the data. Groups that a filter drops do not count, so a run may draw more"""
    max_epochs: PositiveInt | None = None
    """end after this many passes, if that comes before `trainer.steps`"""
    seed: Annotated[int, Field(ge=0, le=2**31 - 1)] = 0
    """decides the order of prompts and every sample"""
    output_dir: Annotated[str, PUBLIC] = "outputs/run"
    """see [output](output.md)"""
    save_every: NonNegativeInt = 50
    """save a [checkpoint](checkpoints.md) after every this many steps, and after the last. 0: only
    when asked to stop"""
    keep_checkpoints: NonNegativeInt = 2
    """older ones are removed once a new one is whole, but for the one before the [most unusual
    step](debugging.md#the-record). 0 keeps all"""
    keep_best: str | None = None
    """a validation metric, such as `val-core/gsm8k/reward/mean@1`. The model with its best value is
    kept in [`best/`](output.md#the-best-model)"""
    resume: Annotated[str, PUBLIC] = "auto"
    """the newest whole checkpoint in `output_dir`; or `never`; or a checkpoint's folder"""
    fork_from: Annotated[str | None, PUBLIC] = None
    """a checkpoint, or a run for its newest, from which this [new run](checkpoints.md#forks)
    starts"""
    time_limit_s: PositiveFloat | None = None
    """save and exit this long after the process has started"""
    eval_at_start: Annotated[bool, WITH_VALIDATION] = True
    """evaluate before the first step"""
    eval_every: Annotated[NonNegativeInt, WITH_VALIDATION] = 0
    """also evaluate after every this many steps"""
    dump_samples: bool = False
    """write every trained sample to `samples/`"""
    profile_steps: list[PositiveInt] = field(default_factory=list)
    """steps of which each rank writes [torch's trace](troubleshooting.md#a-trace-of-a-step) to
    `profiles/`"""
    record: RecordConfig = field(default_factory=RecordConfig)
    trackers: list[str] = field(default_factory=list)
    """some of `tensorboard`, `wandb`, `mlflow`"""
    project: Annotated[str, WITH_TRACKERS] = "megarl"
    """the trackers' project or experiment"""
    timeout_s: PositiveFloat = 1800.0
    """how long a rank may wait for another, or make no progress, before the job ends"""

    def check(self) -> None:
        """Refuse a tracker that megarl lacks, and a `keep_best` that is no validation metric."""
        for name in self.trackers:
            if name not in TRACKERS:
                raise UserError(f"trainer.trackers: {name!r} is not one of {', '.join(TRACKERS)}")
        if self.keep_best and not self.keep_best.startswith(("val-core/", "val-aux/")):
            raise UserError(
                f"trainer.keep_best={self.keep_best} is no validation metric. Those are named "
                "like val-core/SOURCE/reward/mean@1; see docs/output.md."
            )
