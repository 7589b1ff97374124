"""Defines the keys under `algorithm`. Each algorithm lists those that it reads."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from megarl.config.algorithms import (
    AGGREGATIONS,
    GROUP_ADVANTAGES,
    IMPORTANCE_WEIGHTS,
    KL_ESTIMATORS,
    LOSSES,
    TOKEN_ADVANTAGES,
)
from megarl.config.schema.fields import PER_TASK, PUBLIC, Share, UserCode, one_of
from megarl.utils.errors import UserError


@dataclass
class AlgorithmConfig:
    name: Annotated[str, PUBLIC] = "grpo"
    """a [preset](algorithms.md#presets) of the keys below, or `sft`, `dpo` or `distill`, which
    [need no reward](algorithms.md#without-a-reward); that page has the formulas"""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """the settings of [an algorithm of your own](algorithms.md#a-whole-algorithm)"""
    beta: PositiveFloat = 0.1
    """for `dpo`: the factor on the log-ratios. A larger one keeps the policy nearer its start"""
    teacher: Annotated[str | None, PER_TASK] = None
    """for `distill`: the Hugging Face name or folder of a model with the same vocabulary"""
    teacher_gap_cap: PositiveFloat | None = None
    """for `distill`: a token's advantage is clamped to ± this"""
    advantage: Annotated[str, UserCode(GROUP_ADVANTAGES + TOKEN_ADVANTAGES)] = "grpo"
    """or `dr_grpo`, `rloo`, `reinforce_pp`, `reinforce_pp_baseline`, `gae`, `FILE.py:NAME`"""
    gamma: Share = 1.0
    """the discount for each token, in `reinforce_pp` and `gae`"""
    lam: Share = 1.0
    """GAE's lambda"""
    loss: Annotated[str, UserCode(LOSSES)] = "clipped"
    """or `gspo`, `cispo`, `reinforce`, `FILE.py:NAME`"""
    clip_low: Share = 0.2
    """the ratio is clipped below at 1 - this"""
    clip_high: NonNegativeFloat = 0.2
    """and above at 1 + this"""
    clip_dual: Annotated[float, Field(gt=1)] = 3.0
    """the cap on the ratio where the advantage is negative"""
    aggregation: Annotated[str, one_of(AGGREGATIONS)] = "token-mean"
    """or `seq-mean-token-sum`, `seq-mean-token-mean`, `seq-mean-token-sum-norm`"""
    penalty_aggregation: Annotated[str, one_of(("same", *AGGREGATIONS))] = "same"
    """another aggregation for the entropy bonus and the KL loss"""
    entropy_coef: float = 0.0
    """the entropy bonus"""
    kl_coef: NonNegativeFloat = 0.0
    """KL to the starting model. Above 0 a frozen copy is kept, unless LoRA is on"""
    kl_in: Annotated[str, one_of(("loss", "reward"))] = "loss"
    """or `reward`"""
    kl_estimator: Annotated[str, one_of(("auto", *KL_ESTIMATORS))] = "auto"
    """`k1`, `k2`, `k3`, `abs`, `k1+` or `k3+`. `auto`: `k3` in the loss, `k1` in the reward"""
    kl_cap: PositiveFloat | None = None
    """the largest `k3` of a token; beyond it there is no gradient"""
    reward_kl_coef: NonNegativeFloat = 0.0
    """a KL penalty in the reward, beside one in the loss"""
    reward_kl_estimator: Annotated[str, one_of(KL_ESTIMATORS)] = "k1"
    """of that penalty"""
    correction: Annotated[str, one_of(("auto", "none", *IMPORTANCE_WEIGHTS, "bypass"))] = "auto"
    """`none`, `token`, `sequence`, `token_mask`, `sequence_mask` or `bypass`. `auto`: `token` under
    partial rollout"""
    correction_cap: PositiveFloat = 2.0
    """the largest importance weight"""
    correction_floor: NonNegativeFloat = 0.5
    """the smallest that a mask lets through"""
    correction_normalize: bool = False
    """divide the importance weights by their mean over the step"""
    rejection: dict[str, Any] = field(default_factory=dict)
    """[rejection sampling](algorithms.md#rejection-sampling): rules with their bounds, as in
    `algorithm.rejection.seq_mean_k1=[0.99,1.01]`"""
    mask_truncated: bool = False
    """leave answers that a token limit ended out of the loss. Their rewards still count in their
    group's baseline"""
    filter_groups: bool = False
    """drop groups whose scores are all equal, and draw others"""
    filter_metric: str = "score"
    """what it compares instead: `reward`, which includes the overlong penalty, or the name of a
    further number from the reward function, such as `acc`"""
    max_dropped_batches: PositiveInt | None = 10
    """the run ends if one step drops more than this many batches of groups. `null`: no limit"""
    skip_constant_prompts: bool = False
    """mostly [pass over prompts](algorithms.md#skipping-prompts) whose last groups were dropped"""
    retry_probability: Annotated[float, Field(ge=0.05, le=1)] = 0.5
    """a prompt whose last z groups were dropped is sampled with this probability to the power z,
    but at least 0.05"""
    overlong_penalty: NonNegativeFloat = 0.0
    """the penalty at the response limit"""
    overlong_buffer: PositiveInt | None = None
    """the last tokens, over which the penalty grows. Unset: a fifth of the limit"""

    def __setattr__(self, key: str, value: Any) -> None:
        if key == "name" and vars(self).get(key, value) != value:
            raise UserError("algorithm.name selects other keys' defaults. Pass it to load_config.")
        super().__setattr__(key, value)

    @property
    def has_kl_in_reward(self) -> bool:
        return self.reward_kl[0] > 0

    @property
    def reward_kl(self) -> tuple[float, str]:
        """Return the coefficient and the estimator of the KL penalty in the reward."""
        if self.kl_in == "reward":
            return self.kl_coef, self.kl_estimator
        return self.reward_kl_coef, self.reward_kl_estimator

    @property
    def has_reference(self) -> bool:
        return self.kl_coef > 0 or self.has_kl_in_reward

    @property
    def corrects_by_current_policy(self) -> bool:
        """Tell whether corrections compare the engine with the current policy, not the old one."""
        return self.correction == "bypass" or self.loss == "reinforce"

    @property
    def corrects_whole_step(self) -> bool:
        """Tell whether the correction needs all samples' old log-probs before the first update."""
        rejects_early = bool(self.rejection) and not self.corrects_by_current_policy
        return self.correction_normalize or rejects_early

    @property
    def has_token_advantages(self) -> bool:
        return self.advantage in TOKEN_ADVANTAGES

    @property
    def reads_whole_episodes(self) -> bool:
        """Tell whether a token's loss or advantage depends on its episode's other tokens."""
        is_by_token = self.loss in ("clipped", "cispo", "reinforce") and not any(
            name.startswith("seq") for name in (self.correction, *self.rejection)
        )
        return not is_by_token or self.has_token_advantages or self.has_kl_in_reward

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def old_logprobs_field(self) -> str:
        """Name the field of PPO's old log-probs, which in bypass mode are the rollout engine's."""
        return "rollout_logprobs" if self.correction == "bypass" else "old_logprobs"
