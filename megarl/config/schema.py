"""Every key with its type, default, range and meaning. docs/make_configuration.py lists them."""

from dataclasses import dataclass, field, replace
from typing import Any

from megarl.config.algorithms import (
    AGGREGATIONS,
    GROUP_ADVANTAGES,
    IMPORTANCE_WEIGHTS,
    LOSSES,
    PRESETS,
    TOKEN_ADVANTAGES,
)
from megarl.utils.errors import UserError


def limited(default: Any, **limits: Any) -> Any:
    """A field whose value must be `at_least`, `above`, `at_most` or `one_of` something.

    With `built_in` it must be one of those, or name a user's function.
    """
    return field(default=default, metadata=limits)


@dataclass
class LoraConfig:
    rank: int = limited(0, at_least=0)
    """of the [adapters](models.md#lora). 0 trains all weights"""
    alpha: float = limited(32.0, above=0)
    """an adapter's output is scaled by this over the rank"""


@dataclass
class ModelConfig:
    path: str = ""
    """Hugging Face name or folder; see [models](models.md). Required"""
    dtype: str = limited("auto", one_of=("auto", "float32", "bfloat16"))
    """`float32` or `bfloat16` (with float32 masters). `auto`: bfloat16 on GPU, float32 on CPU"""
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass
class DataConfig:
    train_files: list[str] = field(default_factory=list)
    """a path, a glob, a Hugging Face data set, or a list of these; see [data](data.md). Required"""
    val_files: list[str] = field(default_factory=list)
    """likewise. Evaluation runs after the last step"""
    prompt_key: str | None = None
    """the column of the prompt; dots reach into nested objects. Unset: [found](data.md#rows)"""
    answer_key: str | None = None
    """the column of the label. Unset: [found](data.md#rows)"""
    batch_size: int = limited(8, at_least=1)
    """prompts (groups) trained on in a step, over all ranks"""
    max_prompt_length: int | None = limited(None, at_least=1)
    """in tokens after the chat template. Unset: the total less the response limit"""
    overlong_prompts: str = limited("drop", one_of=("drop", "error"))
    """`drop` counts longer prompts and leaves them out; `error` refuses the first"""
    encoding: str | None = None
    """of text files, such as `shift_jis` or `gbk`. Unset: Unicode or Windows-1252"""
    shuffle: bool = True
    """a new order for each epoch"""


@dataclass
class PartialConfig:
    mode: str = limited("none", one_of=("none", "stop", "budget"))
    """`stop` or `budget`; see [partial rollout](partial-rollout.md)"""
    max_age: int = limited(2, at_least=0)
    """no trained token is more versions than this behind the policy that starts the step"""
    oversample: float = limited(1.25, at_least=1)
    """groups in flight over `data.batch_size`; at most `max_age` + 1"""
    keep_kv: bool = False
    """keep unfinished requests and their KV cache across the update"""


@dataclass
class RolloutConfig:
    n: int = limited(8, at_least=1)
    """samples for each prompt; at least 2 where the advantage compares them"""
    max_response_length: int | None = limited(None, at_least=1)
    """sampled tokens of one sample, over all its turns. Unset: 512, at most half the total"""
    max_total_length: int | None = limited(None, at_least=2)
    """prompt, answers and observations together. Unset: the model's context"""
    temperature: float = limited(1.0, at_least=0)
    """applied by engine and trainer alike. There is no top-k or top-p, whatever the model's
    `generation_config.json` says"""
    val_n: int = limited(1, at_least=1)
    """samples for each validation prompt"""
    val_temperature: float = limited(0.0, at_least=0)
    """0 is greedy"""
    tensor_parallel: int = limited(1, at_least=1)
    """ranks of one engine; independent of the trainer's layout"""
    calculate_log_probs: bool = True
    """the engine's log-probs, for the mismatch metrics and importance weights. When false none are
    computed or sent"""
    kv_cache_gb: float | None = limited(None, above=0)
    """for each rank. CPU: what the requests need, up to 2. GPU: what is left of [the engine's
    share](gpu.md#memory). Unset: automatic"""
    sleep: bool | None = None
    """the engine gives up its memory while the trainer works. On CPU it frees none. Unset: on GPU,
    unless `keep_kv`"""
    cuda_graphs: bool | None = None
    """the engine compiles the model and captures CUDA graphs. Off, it starts sooner and decodes
    slower. Unset: on GPU"""
    engine_kwargs: dict[str, Any] = field(default_factory=dict)
    """further [arguments for vLLM](gpu.md#engine-arguments), as in
    `rollout.engine_kwargs.max_num_seqs=256`"""
    deterministic: bool = False
    """stops and refills follow engine steps, not the clock. On CPU a run without partial rollout,
    filter or environment always repeats"""
    environment: str | None = limited(None, built_in=())
    """`FILE.py:NAME`, called after each turn of the model"""
    tools: list[str] = field(default_factory=list, metadata={"built_in": ("calculator",)})
    """`calculator` or `FILE.py:NAME`, or a list of these; see [tools](tools.md)"""
    max_turns: int = limited(8, at_least=1)
    """of the model, in one episode"""
    max_observation_length: int = limited(1024, at_least=1)
    """tokens between two turns, the template's included"""
    tool_workers: int = limited(16, at_least=1)
    """the most calls that run at once, for each engine"""
    tool_timeout_s: float = limited(60.0, above=0)
    """for the reply to one turn"""
    max_tool_failure_rate: float = limited(0.5, at_least=0, at_most=1)
    """as `reward.max_failure_rate`"""
    partial: PartialConfig = field(default_factory=PartialConfig)

    @property
    def has_environment(self) -> bool:
        return bool(self.environment or self.tools)


@dataclass
class ActorConfig:
    tensor_parallel: int = limited(1, at_least=1)
    """with sequence parallel"""
    pipeline_parallel: int = limited(1, at_least=1)
    """need not divide the layers. The remaining ranks are data parallel"""
    virtual_pipeline: int = limited(1, at_least=1)
    """interleaved stages on each pipeline rank"""
    context_parallel: int = limited(1, at_least=1)
    """ranks that share the tokens of each micro-batch"""
    expert_parallel: int = limited(1, at_least=1)
    """ranks over which a layer's experts are spread; they are among those of TP, CP and DP"""
    moe_balance_coef: float = limited(0.0, at_least=0)
    """of the [auxiliary loss](models.md#experts) that evens out the experts' load"""
    grouped_gemm: bool | None = None
    """compute all of a rank's experts in one grouped matrix product. Unset: on GPU in bfloat16"""
    lr: float = limited(1e-6, at_least=0)
    """AdamW, betas 0.9 and 0.999"""
    lr_schedule: str = limited("constant", one_of=("constant", "linear", "cosine"))
    """or `linear` or `cosine`, falling towards 0 over `trainer.steps`"""
    warmup_steps: int = limited(0, at_least=0)
    """steps over which the rate rises linearly"""
    weight_decay: float = limited(0.01, at_least=0)
    """not on norms and biases"""
    grad_clip: float = limited(1.0, at_least=0)
    """the largest gradient norm; 0 turns clipping off"""
    max_skipped_updates: int = limited(3, at_least=1)
    """a non-finite gradient skips its update; this many in a row end the run"""
    mini_batch_size: int | None = limited(None, at_least=1)
    """prompts in one optimizer step; must divide `data.batch_size`. Unset: the whole batch"""
    epochs: int = limited(1, at_least=1)
    """passes over a step's mini-batches, in the same order"""
    max_tokens_per_microbatch: int | None = limited(None, at_least=1)
    """for each context-parallel rank. It changes memory and speed, not the
    result. A longer sequence goes alone. Unset: 8192 on GPU,
    1024 on CPU"""
    skip_zero_advantage: bool = True
    """leave out samples [whose gradient is exactly zero](algorithms.md#skipped-samples)"""
    recompute: bool = False
    """keep only each layer's input, and run the layer again in the backward pass"""
    offload: bool | None = None
    """move the trainer's state to host memory during rollout. On CPU it frees only the gradients.
    Unset: on GPU, if the engine sleeps"""
    transformer_engine: bool | None = None
    """Transformer Engine's linear layers, norms and experts, in place of torch's. Unset: if
    installed, on GPU in bfloat16"""

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor_parallel * self.context_parallel * self.pipeline_parallel

    @property
    def stages(self) -> int:
        return self.pipeline_parallel * self.virtual_pipeline

    @property
    def layout(self) -> tuple[int, ...]:
        """The sizes that decide Megatron's process groups."""
        sizes = self.tensor_parallel, self.pipeline_parallel, self.virtual_pipeline
        return *sizes, self.context_parallel, self.expert_parallel


@dataclass
class CriticConfig:
    lr: float = limited(1e-5, at_least=0)
    """the critic has the actor's layout, schedule, clipping and mini-batches"""
    warmup_steps: int = limited(0, at_least=0)
    """the first steps, in which the critic alone learns"""
    clip_value: float = limited(0.5, above=0)
    """how far a value may move in one step before its loss is clipped"""


@dataclass
class AlgorithmConfig:
    name: str = limited("grpo", one_of=tuple(PRESETS))
    """a [preset](algorithms.md#presets) of the keys below, or `sft` or `distill`, which
    [need no reward](algorithms.md#without-a-reward); that page has the formulas"""
    teacher: str | None = None
    """for `distill`: the Hugging Face name or folder of a model with the same vocabulary"""
    advantage: str = limited("grpo", built_in=GROUP_ADVANTAGES + TOKEN_ADVANTAGES)
    """or `dr_grpo`, `rloo`, `reinforce_pp`, `gae`, `FILE.py:NAME`"""
    gamma: float = limited(1.0, at_least=0, at_most=1)
    """the discount for each token, in `reinforce_pp` and `gae`"""
    lam: float = limited(1.0, at_least=0, at_most=1)
    """GAE's lambda"""
    loss: str = limited("clipped", built_in=LOSSES)
    """or `gspo`, `cispo`, `FILE.py:NAME`"""
    clip_low: float = limited(0.2, at_least=0, at_most=1)
    """the ratio is clipped below at 1 - this"""
    clip_high: float = limited(0.2, at_least=0)
    """and above at 1 + this"""
    clip_dual: float = limited(3.0, above=1)
    """the cap on the ratio where the advantage is negative"""
    aggregation: str = limited("token-mean", one_of=AGGREGATIONS)
    """or `seq-mean-token-sum`, `seq-mean-token-mean`, `seq-mean-token-sum-norm`"""
    entropy_coef: float = 0.0
    """the entropy bonus"""
    kl_coef: float = limited(0.0, at_least=0)
    """KL to the starting model. Above 0 a frozen copy is kept, unless LoRA is on"""
    kl_in: str = limited("loss", one_of=("loss", "reward"))
    """or `reward`"""
    kl_estimator: str = limited("auto", one_of=("auto", "k1", "k2", "k3"))
    """`k1`, `k2` or `k3`. `auto`: `k3` in the loss, `k1` in the reward"""
    correction: str = limited("auto", one_of=("auto", "none", *IMPORTANCE_WEIGHTS, "bypass"))
    """`none`, `token`, `sequence`, `token_mask`, `sequence_mask` or `bypass`. `auto`: `token` under
    partial rollout"""
    correction_cap: float = limited(2.0, above=0)
    """the largest importance weight"""
    correction_floor: float = limited(0.5, at_least=0)
    """the smallest that a mask lets through"""
    filter_groups: bool = False
    """drop groups whose scores are all equal, and draw others"""
    max_dropped_batches: int = limited(10, at_least=1)
    """the run ends if one step drops more than this many batches of groups"""
    overlong_penalty: float = limited(0.0, at_least=0)
    """the penalty at the response limit"""
    overlong_buffer: int | None = limited(None, at_least=1)
    """the last tokens, over which the penalty grows. Unset: a fifth of the limit"""

    def __setattr__(self, key: str, value: Any) -> None:
        if key == "name" and vars(self).get(key, value) != value:
            raise UserError("algorithm.name selects other keys' defaults. Pass it to load_config.")
        super().__setattr__(key, value)

    @property
    def generates(self) -> bool:
        return self.name != "sft"

    @property
    def uses_rewards(self) -> bool:
        return self.name not in ("sft", "distill")

    @property
    def has_kl_in_reward(self) -> bool:
        return self.kl_coef > 0 and self.kl_in == "reward"

    @property
    def has_token_advantages(self) -> bool:
        return self.advantage in TOKEN_ADVANTAGES

    @property
    def needs_only_scores(self) -> bool:
        """Whether the advantages are known before any model has seen the batch."""
        return self.uses_rewards and not (self.has_token_advantages or self.has_kl_in_reward)

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def old_logprobs_field(self) -> str:
        """The ratio's denominator. Bypass mode takes the engine's policy for the old one."""
        return "rollout_logprobs" if self.correction == "bypass" else "old_logprobs"


@dataclass
class RewardConfig:
    function: str = limited("math", built_in=("math",))
    """or `FILE.py:NAME`; see [rewards](data.md#rewards)"""
    strict: bool = False
    """the math reward reads only a box, an `<answer>` tag or `####`, and no prose"""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """further keywords for your function, as in `reward.kwargs.weight=0.5`"""
    model: str | None = None
    """a Hugging Face [sequence classifier](data.md#a-reward-model), in place of the function"""
    label: str | None = None
    """the label whose probability is the score. Unset: its last"""
    device: str = limited("cpu", one_of=("cpu", "cuda"))
    """or `cuda`, the engine's first GPU, where it stays during training"""
    workers: int = limited(2, at_least=1)
    """reward processes for each engine"""
    timeout_s: float = limited(30.0, above=0)
    """for one call"""
    max_failure_rate: float = limited(0.5, at_least=0, at_most=1)
    """the run ends if more than this share of one engine's latest samples (a step's worth, at least
    32) fail"""

    @property
    def is_math(self) -> bool:
        return self.function == "math" and not self.model


@dataclass
class TrainerConfig:
    steps: int | None = limited(None, at_least=1)
    """each trains on one batch. Unset: as many as `trainer.epochs` take"""
    epochs: int = limited(1, at_least=1)
    """passes over the data. Groups that a filter drops do not count, so a run may draw more"""
    seed: int = limited(0, at_least=0, at_most=2**31 - 1)
    """decides the order of prompts and every sample"""
    output_dir: str = "outputs/run"
    """see [output](output.md)"""
    save_every: int = limited(50, at_least=0)
    """save a [checkpoint](checkpoints.md) after every this many steps, and after the last. 0: only
    when asked to stop"""
    keep_checkpoints: int = limited(2, at_least=0)
    """older ones are removed once a new one is whole. 0 keeps all"""
    resume: str = "auto"
    """the newest whole checkpoint in `output_dir`; or `never`; or a checkpoint's folder"""
    time_limit_s: float | None = limited(None, above=0)
    """save and exit this long after the process has started"""
    eval_at_start: bool = True
    """evaluate before the first step"""
    eval_every: int = limited(0, at_least=0)
    """also evaluate after every this many steps"""
    dump_samples: bool = False
    """write every trained sample to `samples/`"""
    trackers: list[str] = field(default_factory=list)
    """some of `tensorboard`, `wandb`, `mlflow`"""
    project: str = "megarl"
    """the trackers' project or experiment"""
    timeout_s: float = limited(1800.0, above=0)
    """how long a rank may wait for another, or make no progress, before the job ends"""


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
    def resolved_algorithm(self) -> AlgorithmConfig:
        """The `algorithm` section with each `auto` decided, and without what its name ignores."""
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
        """Whether a sample can be known to have no gradient before any model has seen it."""
        algorithm = self.algorithm
        has_other_terms = algorithm.kl_coef or algorithm.entropy_coef or self.actor.moe_balance_coef
        return algorithm.loss in LOSSES and algorithm.needs_only_scores and not has_other_terms

    @property
    def skips_zero_advantage(self) -> bool:
        return self.actor.skip_zero_advantage and self.may_skip_samples
