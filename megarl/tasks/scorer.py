"""Scores answers with the reward function or the reward model."""

from concurrent.futures import Future
from typing import Any

from megarl.config import RewardConfig
from megarl.records import Score
from megarl.tasks.failures import FailureRate
from megarl.tasks.workers import Workers


class Scorer(Workers):
    def __init__(self, config: RewardConfig) -> None:
        key = "reward.model" if config.model else "reward.function"
        setting = (config.model, config.label, config.device) if config.model else config.function
        super().__init__(key, setting, config.workers, config.timeout_s, "reward.timeout_s")
        self.failure_rate = FailureRate(
            key, "scores 0", config.max_failure_rate, "reward.max_failure_rate"
        )

    def submit(self, **arguments: Any) -> Future[Score]:
        return self._submit(arguments, _score)


def _score(reply: dict[str, float] | str) -> Score:
    return Score(0.0, failure=reply) if isinstance(reply, str) else Score(reply.pop("score"), reply)
