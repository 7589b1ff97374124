"""Scores answers with the reward function or the reward model."""

import functools
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from megarl.config import RewardConfig
from megarl.rewards import handlers
from megarl.types import Score
from megarl.utils.errors import UserError
from megarl.utils.user_code import Reference
from megarl.workers.failures import FailureRate
from megarl.workers.pool import Workers


class Scorer(Workers):
    """The reward's worker processes. `function` takes the place of `config.function`."""

    def __init__(self, config: RewardConfig, function: Reference | None = None) -> None:
        key = "reward.model" if config.model else "reward.function"
        keywords = {"strict": True} if config.strict else config.kwargs
        if config.model:
            load = functools.partial(handlers.for_model, config.model, config.label, config.device)
        else:
            load = functools.partial(
                handlers.for_function,
                function or config.function,
                keywords,
                config.weights,
                config.verl_scores,
            )
        super().__init__(key, load, config.workers, config.timeout_s, "reward.timeout_s")
        self.calls_per_process, self.is_math = config.max_concurrent, config.is_math
        self.steps = 0  # of the run, for TRL's `trainer_state`
        self._columns: dict[str, None] = {}
        self.failure_rate = FailureRate(
            key, "scores 0", config.max_failure_rate, "reward.max_failure_rate"
        )

    @property
    def takes_groups(self) -> bool:
        return bool(self.description.get("takes_groups"))

    @property
    def takes_context(self) -> bool:
        """Whether each sample needs a "context", from `Row.reward_context`."""
        return bool(self.description.get("takes_context"))

    @property
    def takes_columns(self) -> bool:
        return bool(self.description.get("takes_columns"))

    def expect_columns(self, columns: Iterable[str]) -> None:
        """Those of all rows. As in a joined data set, a row that lacks one has None there."""
        self._columns = dict.fromkeys(columns)
        for column, name in self.description.get("needed_columns", {}).items():
            if column not in self._columns:
                raise UserError(
                    f"reward.function: {name} takes {column}, but no row has such a column. The "
                    f"data has: {', '.join(map(str, self._columns)):.300}"
                )

    def submit(self, **arguments: Any) -> Future[Score]:
        return self.submit_call(arguments, _score)

    def submit_group(self, samples: list[dict[str, Any]]) -> list[Future[Score]]:
        if not self.takes_groups:
            return [self.submit(**sample) for sample in samples]
        for context in (sample["context"] for sample in samples if "context" in sample):
            columns = self._columns | context["columns"] if self.takes_columns else {}
            context.update(columns=columns, steps=self.steps)
        parts: list[Future[Score]] = [Future() for _ in samples]

        def fan_out(whole: Future[Any]) -> None:
            for index, part in enumerate(parts):
                if error := whole.exception():
                    part.set_exception(error)
                else:
                    reply = whole.result()
                    part.set_result(_score(reply if isinstance(reply, str) else reply[index]))

        self.submit_call({"samples": samples}, lambda reply: reply).add_done_callback(fan_out)
        return parts


def _score(reply: dict[str, float] | str) -> Score:
    if isinstance(reply, str):
        return Score(0.0, failure=reply)
    applies = "score" in reply
    return Score(reply.pop("score", 0.0), reply, applies=applies)
