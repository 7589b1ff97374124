"""A reward is shown a row of the data, and a transcript of each episode that answers the row."""

from dataclasses import dataclass, field
from typing import Any

Messages = list[dict[str, Any]]


@dataclass
class Transcript:
    """A transcript is one finished episode, in each form that some reward reads.

    Attributes:
        prompt: the messages before the model's first turn.
        completion: all messages from that turn on, with the replies of tools or an environment.
        text: the completion as one text, which verl calls `solution_str`.
        own_words: the model's turns without their reasoning, and without any reply.
        completion_ids: the tokens after the prompt.
        step: the number of finished training steps.
        is_rows_prompt: false where an environment or an agent wrote the prompt.
    """

    prompt: Messages
    completion: Messages
    text: str
    own_words: str
    completion_ids: list[int]
    step: int
    is_rows_prompt: bool = True

    @property
    def conversation(self) -> Messages:
        """Return an episode's messages. A prefilled answer and its continuation become one."""
        is_begun = self.is_rows_prompt and self.prompt and self.prompt[-1]["role"] == "assistant"
        if not (is_begun and self.completion):
            return [*self.prompt, *self.completion]
        first, *rest = self.completion
        joined = first | {"content": self.prompt[-1]["content"] + first["content"]}
        return [*self.prompt[:-1], joined, *rest]


@dataclass
class Problem:
    """A problem is the part of a data row that is sent to the reward's process.

    Attributes:
        data_source, ground_truth, extra_info: the row's values for verl's keywords.
        prompt: the row's prompt as its file has it, which is a text or a list of messages.
        columns: the row as a dict. It is empty unless the reward reads columns.
        steps: the number of steps in the whole run, for TRL's `trainer_state`.
        judge_url: the base URL of `reward.judge`, if the reward calls one.
    """

    data_source: str
    ground_truth: Any
    extra_info: Any
    prompt: str | Messages
    columns: dict[str, Any] = field(default_factory=dict)
    steps: int = 0
    judge_url: str | None = None
