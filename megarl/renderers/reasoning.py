"""Separates a turn's reasoning from its answer, by delimiters such as <think> and </think>."""

from typing import NamedTuple

from megarl.renderers import harmony
from megarl.renderers.messages import Message


class Marks(NamedTuple):
    """Holds the two delimiters around a model's reasoning, such as <think> and </think>."""

    open: str
    close: str

    def split(self, text: str, is_open: bool = False) -> tuple[str, str]:
        """Split a sampled turn into its reasoning and its answer.

        Reasoning that a limit has cut off leaves no answer.

        Args:
            is_open: The prompt has opened the reasoning, so that `text` may have neither mark.
        """
        thought, closed, rest = text.rpartition(self.close)
        if self.open in rest or (is_open and not closed):
            return text.replace(self.open, "", 1).strip(), ""
        if not closed:
            return "", rest
        return thought.replace(self.open, "", 1).strip(), rest.lstrip()


THINK = Marks("<think>", "</think>")
HARMONY = Marks(f"{harmony.CHANNEL}analysis{harmony.BODY}", harmony.NEXT_MESSAGE)  # gpt-oss
_OTHERS = (
    Marks("[THINK]", "[/THINK]"),  # Mistral
    Marks("<|channel>thought", "<channel|>"),  # Gemma 4
    Marks("<seed:think>", "</seed:think>"),
    HARMONY,
)
TAGS = ("<think>", "</think>", "<answer>", "</answer>")  # that rewards read


def marks_of(template: str) -> Marks:
    """Return the reasoning delimiters that a chat template's source names, or else <think> tags."""
    return next((marks for marks in _OTHERS if marks.open in template), THINK)


def reasoning_and_text(message: Message) -> tuple[str, str]:
    """Split a written message into its reasoning and the rest of its content.

    The reasoning is the field `reasoning_content`, or else a <think> block at the start of an
    assistant's content. That may lack its opening tag, as DeepSeek-R1's output does.
    """
    content = message["content"]
    if message["role"] != "assistant":
        return "", content
    if message.get("reasoning_content"):
        return message["reasoning_content"], content
    before, closed, after = content.partition(THINK.close)
    before = before.strip()
    if not closed or before.find(THINK.open) > 0:
        return "", content
    return before.removeprefix(THINK.open).strip(), after
