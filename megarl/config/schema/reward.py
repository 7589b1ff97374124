"""The keys under `reward` say how episodes are scored."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import PositiveFloat, PositiveInt

from megarl.config.schema.fields import WITH_VALIDATION, Condition, Share, UserCode
from megarl.utils.errors import UserError

REWARD_CODE = UserCode(built_in=("math",))
WITH_MATH = Condition("the math reward", lambda config: "math" in config.reward.functions)
ONLY_WITH_MATH = Condition(
    "the math reward", WITH_MATH.is_met, refusal="is an option of the math reward alone"
)
WITH_OWN_FUNCTION = Condition(
    "a reward.function of your own",
    lambda config: config.reward.function != "math",
    refusal="go with functions of your own. Set reward.function.",
)
WITH_ANY_OWN_FUNCTION = Condition(
    "a reward.function of your own",
    lambda config: set(config.reward.functions) - {"math"},
    refusal="go to a function of your own. Set reward.function.",
)
WITH_OWN_REWARDS = Condition(
    "rollout.environment or rollout.agent",
    lambda config: config.rollout.may_give_rewards,
)
WITH_REWARD_MODEL = Condition("reward.model", lambda config: config.reward.model)
WITH_JUDGE = Condition("reward.judge", lambda config: config.reward.judge)


@dataclass
class RewardConfig:
    function: Annotated[str | list[str], REWARD_CODE] = "math"
    """or `FILE.py:NAME`, or a list of these; see [rewards](rewards.md#rewards)"""
    val_function: Annotated[str | list[str] | None, REWARD_CODE, WITH_VALIDATION] = None
    """scores validation, in the same forms. Unset: `reward.function`"""
    unscored: Literal["lowest", "mask", "sum"] | float = "lowest"
    """what an episode [without a final score](algorithms.md#episodes-without-a-score) is
    trained with: the `lowest` value in its group, `mask` for nothing, the `sum` of its rewards, or
    a number"""
    weights: Annotated[list[float], WITH_OWN_FUNCTION] = field(default_factory=list)
    """one for each function. The score is the weighted sum. Unset: all 1"""
    verl_scores: Annotated[bool, WITH_MATH] = False
    """the math reward follows [verl's rule](verl.md#rewards) for each `data_source` that has one"""
    strict: Annotated[bool, ONLY_WITH_MATH] = False
    """the math reward reads only a box, an `<answer>` tag or `####`, and no prose"""
    add_math: Annotated[bool, WITH_OWN_REWARDS] = False
    """add the math reward to that of an environment class or an agent. Naming
    `reward.function=math` turns this on"""
    kwargs: Annotated[dict[str, Any], WITH_ANY_OWN_FUNCTION] = field(default_factory=dict)
    """further keywords for your function, as in `reward.kwargs.weight=0.5`"""
    model: str | None = None
    """a Hugging Face [sequence classifier](rewards.md#a-reward-model), in place of the function"""
    label: Annotated[str | None, WITH_REWARD_MODEL] = None
    """the label whose probability is the score. Unset: its last"""
    logit: Annotated[bool, WITH_REWARD_MODEL] = False
    """the score is that label's logit, as in verl, and not its probability"""
    device: Annotated[Literal["cpu", "cuda", "auto"], WITH_REWARD_MODEL] = "cpu"
    """or `cuda`, the engine's first GPU, where it stays during training; or `auto`, which is `cuda`
    if there is a GPU"""
    judge: str | None = None
    """a chat model that the job [serves](judge.md) to the functions that name `judge_url`"""
    judge_kv_cache_gb: Annotated[PositiveFloat | None, WITH_JUDGE] = None
    """the judge's KV cache on each of its devices. Unset: a tenth of a GPU, or 1 on a CPU"""
    workers: PositiveInt = 2
    """reward processes for each engine"""
    max_concurrent: PositiveInt = 64
    """calls of an `async` reward that one process awaits at once"""
    timeout_s: PositiveFloat = 30.0
    """for one call"""
    max_failure_rate: Share = 0.5
    """the run ends if more than this share of one engine's latest samples (a step's worth, at least
    32) fail"""

    @property
    def functions(self) -> list[str]:
        """Return every function that scores training or validation, by its name in the config."""
        values = [None if self.model else self.function, self.val_function]
        lists = [value if isinstance(value, list) else [value] for value in values if value]
        return [name for names in lists for name in names]

    @property
    def is_math(self) -> bool:
        """Tell whether training uses only the default reward, the built-in math one."""
        return self.function == "math" and not self.model

    def check(self) -> None:
        """Refuse `reward` settings that contradict each other."""
        functions = self.function if isinstance(self.function, list) else [self.function]
        if not functions:
            raise UserError("reward.function is an empty list. Name a function, or drop the key.")
        if self.model and self.function != "math":
            raise UserError("reward.model and reward.function are both set. Drop one of them.")
        if self.weights and len(self.weights) != len(functions):
            raise UserError(
                f"reward.weights has {len(self.weights)} numbers, and reward.function "
                f"{len(functions)} entries"
            )
