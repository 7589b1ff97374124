"""The keys under `algorithm`."""

from dataclasses import dataclass, field
from typing import Any

from megarl.config.algorithms import (
    AGGREGATIONS,
    GROUP_ADVANTAGES,
    IMPORTANCE_WEIGHTS,
    KL_ESTIMATORS,
    LOSSES,
    PRESETS,
    TOKEN_ADVANTAGES,
)
from megarl.config.schema.fields import limited
from megarl.utils.errors import UserError


@dataclass
class AlgorithmConfig:
    name: str = limited("grpo", one_of=tuple(PRESETS))
    """a [preset](algorithms.md#presets) of the keys below, or `sft`, `dpo` or `distill`, which
    [need no reward](algorithms.md#without-a-reward); that page has the formulas"""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """the settings of [an algorithm of your own](algorithms.md#a-whole-algorithm)"""
    beta: float = limited(0.1, above=0)
    """for `dpo`: the factor on the log-ratios. A larger one keeps the policy nearer its start"""
    teacher: str | None = None
    """for `distill`: the Hugging Face name or folder of a model with the same vocabulary"""
    teacher_gap_cap: float | None = limited(None, above=0)
    """for `distill`: a token's advantage is clamped to ± this"""
    advantage: str = limited("grpo", built_in=GROUP_ADVANTAGES + TOKEN_ADVANTAGES)
    """or `dr_grpo`, `rloo`, `reinforce_pp`, `reinforce_pp_baseline`, `gae`, `FILE.py:NAME`"""
    gamma: float = limited(1.0, at_least=0, at_most=1)
    """the discount for each token, in `reinforce_pp` and `gae`"""
    lam: float = limited(1.0, at_least=0, at_most=1)
    """GAE's lambda"""
    loss: str = limited("clipped", built_in=LOSSES)
    """or `gspo`, `cispo`, `reinforce`, `FILE.py:NAME`"""
    clip_low: float = limited(0.2, at_least=0, at_most=1)
    """the ratio is clipped below at 1 - this"""
    clip_high: float = limited(0.2, at_least=0)
    """and above at 1 + this"""
    clip_dual: float = limited(3.0, above=1)
    """the cap on the ratio where the advantage is negative"""
    aggregation: str = limited("token-mean", one_of=AGGREGATIONS)
    """or `seq-mean-token-sum`, `seq-mean-token-mean`, `seq-mean-token-sum-norm`"""
    penalty_aggregation: str = limited("same", one_of=("same", *AGGREGATIONS))
    """another aggregation for the entropy bonus and the KL loss"""
    entropy_coef: float = 0.0
    """the entropy bonus"""
    kl_coef: float = limited(0.0, at_least=0)
    """KL to the starting model. Above 0 a frozen copy is kept, unless LoRA is on"""
    kl_in: str = limited("loss", one_of=("loss", "reward"))
    """or `reward`"""
    kl_estimator: str = limited("auto", one_of=("auto", *KL_ESTIMATORS))
    """`k1`, `k2`, `k3`, `abs`, `k1+` or `k3+`. `auto`: `k3` in the loss, `k1` in the reward"""
    kl_cap: float | None = limited(None, above=0)
    """the largest `k3` of a token; beyond it there is no gradient"""
    reward_kl_coef: float = limited(0.0, at_least=0)
    """a KL penalty in the reward, beside one in the loss"""
    reward_kl_estimator: str = limited("k1", one_of=KL_ESTIMATORS)
    """of that penalty"""
    correction: str = limited("auto", one_of=("auto", "none", *IMPORTANCE_WEIGHTS, "bypass"))
    """`none`, `token`, `sequence`, `token_mask`, `sequence_mask` or `bypass`. `auto`: `token` under
    partial rollout"""
    correction_cap: float = limited(2.0, above=0)
    """the largest importance weight"""
    correction_floor: float = limited(0.5, at_least=0)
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
    max_dropped_batches: int | None = limited(10, at_least=1)
    """the run ends if one step drops more than this many batches of groups. `null`: no limit"""
    skip_constant_prompts: bool = False
    """mostly [pass over prompts](algorithms.md#skipping-prompts) whose last groups were dropped"""
    retry_probability: float = limited(0.5, at_least=0.05, at_most=1)
    """a prompt whose last z groups were dropped is sampled with this probability to the power z,
    but at least 0.05"""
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
        return self.name not in ("sft", "dpo")

    @property
    def uses_rewards(self) -> bool:
        return self.name not in ("sft", "dpo", "distill")

    @property
    def has_kl_in_reward(self) -> bool:
        return self.reward_kl[0] > 0

    @property
    def reward_kl(self) -> tuple[float, str]:
        """The coefficient and the estimator of the KL penalty in the reward."""
        if self.kl_in == "reward":
            return self.kl_coef, self.kl_estimator
        return self.reward_kl_coef, self.reward_kl_estimator

    @property
    def has_reference(self) -> bool:
        return self.kl_coef > 0 or self.has_kl_in_reward

    @property
    def corrects_by_current_policy(self) -> bool:
        """Whether weights and rejection compare the engine with pi, since no ratio has pi_old."""
        return self.correction == "bypass" or self.loss == "reinforce"

    @property
    def corrects_whole_step(self) -> bool:
        """Whether the correction needs every sample's old log-probs before the first update."""
        rejects_early = bool(self.rejection) and not self.corrects_by_current_policy
        return self.correction_normalize or rejects_early

    @property
    def has_token_advantages(self) -> bool:
        return self.advantage in TOKEN_ADVANTAGES

    @property
    def needs_only_scores(self) -> bool:
        """Whether the advantages are known before any model has seen the batch."""
        return self.uses_rewards and not (self.has_token_advantages or self.has_kl_in_reward)

    @property
    def reads_whole_episodes(self) -> bool:
        """Whether a token's loss or advantage depends on its episode's other tokens."""
        is_by_token = self.loss in ("clipped", "cispo", "reinforce") and not any(
            name.startswith("seq") for name in (self.correction, *self.rejection)
        )
        return not is_by_token or self.has_token_advantages or self.has_kl_in_reward

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def old_logprobs_field(self) -> str:
        """The ratio's denominator. Bypass mode takes the engine's policy for the old one."""
        return "rollout_logprobs" if self.correction == "bypass" else "old_logprobs"
