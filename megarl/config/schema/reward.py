"""The keys under `reward`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from megarl.config.schema.fields import limited


@dataclass
class RewardConfig:
    function: Any = field(default="math", metadata={"built_in": ("math",), "type": str | list[str]})
    """or `FILE.py:NAME`, or a list of these; see [rewards](rewards.md#rewards)"""
    val_function: Any = field(
        default=None, metadata={"built_in": ("math",), "type": str | list[str] | None}
    )
    """scores validation, in the same forms. Unset: `reward.function`"""
    unscored: Any = field(
        default="lowest", metadata={"type": Literal["lowest", "mask", "sum"] | float}
    )
    """what an episode [without a final score](rewards.md#episodes-without-a-score) is trained with:
    the `lowest` value in its group, `mask` for nothing, the `sum` of its rewards, or a number"""
    weights: list[float] = field(default_factory=list)
    """one for each function. The score is the weighted sum. Unset: all 1"""
    verl_scores: bool = False
    """the math reward follows [verl's rule](verl.md#rewards) for each `data_source` that has one"""
    strict: bool = False
    """the math reward reads only a box, an `<answer>` tag or `####`, and no prose"""
    add_math: bool = False
    """add the math reward to that of an environment class or an agent. Naming
    `reward.function=math` turns this on"""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """further keywords for your function, as in `reward.kwargs.weight=0.5`"""
    model: str | None = None
    """a Hugging Face [sequence classifier](rewards.md#a-reward-model), in place of the function"""
    label: str | None = None
    """the label whose probability is the score. Unset: its last"""
    device: str = limited("cpu", one_of=("cpu", "cuda"))
    """or `cuda`, the engine's first GPU, where it stays during training"""
    workers: int = limited(2, at_least=1)
    """reward processes for each engine"""
    max_concurrent: int = limited(64, at_least=1)
    """calls of an `async` reward that one process awaits at once"""
    timeout_s: float = limited(30.0, above=0)
    """for one call"""
    max_failure_rate: float = limited(0.5, at_least=0, at_most=1)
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
        return self.function == "math" and not self.model
