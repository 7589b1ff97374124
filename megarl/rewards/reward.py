"""A rank scores its episodes through a `Reward`, whose function runs in worker processes."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from megarl.config import RewardConfig
from megarl.rewards import loading
from megarl.rewards.function import JUDGE_URL, Outcome, Requirements, RewardFunction
from megarl.rewards.transcript import Problem, Transcript
from megarl.types import Score
from megarl.utils.errors import UserError
from megarl.utils.secrets import hide_secrets
from megarl.workers.failures import FailureRate
from megarl.workers.pool import Workers

if TYPE_CHECKING:
    from megarl.data.store import Row, Rows
    from megarl.judge.process import Judge


class Reward(Workers):
    """A reward scores transcripts in worker processes, while the rank goes on decoding.

    The first use of `check`, or of a property that says what the reward needs, loads the user's
    code. `open_reward` makes one from the config.

    Attributes:
        steps: the number of steps in the run, for TRL's `trainer_state`.
        failure_rate: ends the run if too many of the latest samples failed.
        judge: the one whose URL the user's functions get, if they call one.
    """

    def __init__(
        self, key: str, load: Callable[[], RewardFunction], config: RewardConfig, key_prefix: str
    ) -> None:
        timeout_key = f"{key_prefix}reward.timeout_s"
        super().__init__(key, load, config.workers, config.timeout_s, timeout_key)
        self.calls_per_process = config.max_concurrent
        self.steps = 0
        self.failure_rate = FailureRate(
            key,
            "leaves the sample without a score",
            config.max_failure_rate,
            f"{key_prefix}reward.max_failure_rate",
        )
        self.judge: Judge | None = None
        self._judge_key = f"{key_prefix}reward.judge"
        self._has_judge = bool(config.judge)
        self._columns: dict[str, None] = {}

    def check(self) -> None:
        """Load the user's code now, and raise a UserError if it cannot be called."""
        _ = self._requirements

    @property
    def _requirements(self) -> Requirements:
        requirements: Requirements = self.description
        return requirements

    @property
    def takes_groups(self) -> bool:
        """Tell whether the reward must get all episodes of a group in one call of `submit`."""
        return self._requirements.takes_groups

    @property
    def needs_label(self) -> bool:
        return self._requirements.needs_label

    @property
    def why_unfit(self) -> Callable[[Any], str | None] | None:
        """Return the function that says why no answer can match a label, if the reward has one."""
        return self._requirements.why_unfit

    @property
    def named_columns(self) -> frozenset[str]:
        """Return the columns of the data that the user's functions name."""
        return self._requirements.named_columns

    @property
    def passes_columns(self) -> bool:
        """Tell whether a user's function is handed every column of a row."""
        return self._requirements.passes_columns

    @property
    def calls_judge(self) -> bool:
        """Tell whether there is a `reward.judge`, and one of the user's functions asks for it."""
        return self._has_judge and self._requirements.names_judge

    @property
    def remarks(self) -> list[str]:
        """Return a note if a function that could call a judge is left to its own default."""
        if not self._lacks_judge:
            return []
        return [f"note: {self.key} names {JUDGE_URL}, but gets none without {self._judge_key}"]

    @property
    def _lacks_judge(self) -> bool:
        is_a_column = self.passes_columns and JUDGE_URL in self._columns
        return self._requirements.names_judge and not self._has_judge and not is_a_column

    def expect_rows(self, *tables: "Rows") -> None:
        """Refuse data that lacks what the reward needs.

        The columns of all calls add up. As in a joined data set, a row that lacks one has None.
        """
        for rows in tables:
            self._columns |= dict.fromkeys(rows.columns)
            if self._requirements.check_source:
                for source in sorted(rows.sources):
                    self._requirements.check_source(source)
        if self._requirements.needs_judge and self._lacks_judge:
            raise UserError(
                f"{self.key}: {self._requirements.needs_judge} takes {JUDGE_URL}, but there is no "
                f"judge. Set {self._judge_key} to a chat model, or give the address of a server of "
                f"your own as reward.kwargs.{JUDGE_URL}."
            )
        for column, function in self._requirements.required_columns:
            if column not in self._columns:
                raise UserError(
                    f"{self.key}: {function} takes {column}, but no row has such a column. The "
                    f"data has: {', '.join(map(str, self._columns)):.300}"
                )

    def submit(self, row: "Row", transcripts: Sequence[Transcript]) -> list[Future[Score]]:
        """Start to score episodes of one row, and return a future for each transcript."""
        problem = self._problem(row)
        if self.takes_groups:
            return self._submit(problem, list(transcripts))
        return [future for each in transcripts for future in self._submit(problem, [each])]

    def _problem(self, row: "Row") -> Problem:
        prompt = row.written[0]["content"] if row.is_text else row.written
        columns = self._columns | row.record if self.passes_columns else {}
        url = self.judge.url if self.judge else None
        return Problem(
            row.data_source, row.ground_truth, row.extra_info, prompt, columns, self.steps, url
        )

    def _submit(self, problem: Problem, transcripts: list[Transcript]) -> list[Future[Score]]:
        """Score episodes in one call to a worker process, and return a future for each score."""
        futures: list[Future[Score]] = [Future() for _ in transcripts]

        def read(reply: list[Outcome] | str) -> list[Score]:
            if isinstance(reply, str):
                return [Score(None, failure=reply) for _ in transcripts]
            return [_as_score(outcome) for outcome in reply]

        def share_out(call: Future[list[Score]]) -> None:
            # Also after a success, since a function may catch its client's errors and return 0.
            error = call.exception() or (self.judge and self.judge.failure())
            for index, future in enumerate(futures):
                if error:
                    future.set_exception(error)
                else:
                    future.set_result(call.result()[index])

        def send() -> Future[list[Score]]:
            call = self.submit_call({"problem": problem, "transcripts": transcripts}, read)
            call.add_done_callback(share_out)
            return call

        if self.judge:
            self.judge.when_awake(send)
        else:
            send()
        return futures


def open_reward(
    config: RewardConfig,
    given: bytes | None = None,
    *,
    for_validation: bool = False,
    key_prefix: str = "",
) -> Reward:
    """Make the reward that the config names. No process starts until it is used.

    Args:
        config: the `reward` section of the run or of a task.
        given: a pickled function, or list of functions, in place of `reward.function`.
        for_validation: use `reward.val_function`, if that is set.
        key_prefix: stands before the keys in messages, as in "tasks.NAME.".
    """
    section = f"{key_prefix}reward"
    options = {"strict": config.strict, "verl_scores": config.verl_scores}
    training = loading.Source(
        f"{section}.function", given or config.function, config.weights, config.kwargs, options
    )
    validation = None
    if config.val_function is not None:
        key = f"{section}.val_function"
        validation = loading.Source(key, config.val_function, (), config.kwargs, options)

    if for_validation and validation:
        key = validation.key
        load = functools.partial(loading.load_functions, validation, training)
    elif config.model:
        key = f"{section}.model"
        load = functools.partial(
            loading.load_model, key, config.model, config.label, config.device, config.logit
        )
    else:
        key = training.key
        load = functools.partial(loading.load_functions, training, validation)
    return Reward(key, load, config, key_prefix)


def _as_score(outcome: Outcome) -> Score:
    if outcome.failure is not None:
        return Score(None, failure=hide_secrets(outcome.failure))
    applies = outcome.score is not None
    passed = outcome.extras["acc"] >= 1 if "acc" in outcome.extras else outcome.passed
    return Score(outcome.score, outcome.extras, applies=applies, passed=passed, texts=outcome.texts)
