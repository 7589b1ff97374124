"""Under `reward.verl_scores`, verl's rules say where an answer must stand and what it earns.

Whether the answer equals the label is still decided by megarl's math reward.
"""

import re
from typing import Any

from megarl.tasks import math
from megarl.utils.errors import UserError

_TAIL = 300  # the characters that verl's rules for GSM8K and DAPO read
_BOXED = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
_DAPO = ("math_dapo", "math", "math_dapo_reasoning")
_NOT_MATH = ("codecontests", "apps", "codeforces", "taco", "hiyouga/geometry3k")


def check_source(data_source: str) -> None:
    """Refuse a data source for which verl has a scorer that megarl lacks."""
    if data_source in _NOT_MATH or data_source.startswith("searchR1_"):
        raise UserError(f"megarl lacks verl's scorer for {data_source}. Set reward.function.")


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any, strict: bool = False
) -> float | dict[str, float]:
    """Score a response as verl's built-in scorer for its data source would."""

    def accuracy_of(marked_answer: str) -> float:
        return math.compute_score(data_source, marked_answer, ground_truth, strict=True)

    tail = solution_str[-_TAIL:]
    if data_source == "openai/gsm8k":
        marks = re.findall(r"#### -?[\d.,]+", tail)
        return accuracy_of(marks[-1] if marks else "")
    if data_source in _BOXED:
        return accuracy_of(_last_box(solution_str))
    if data_source in _DAPO or data_source.startswith("aime"):
        accuracy = accuracy_of(_dapo_answer(tail))
        return {"score": 2 * accuracy - 1, "acc": accuracy}
    return math.compute_score(data_source, solution_str, ground_truth, strict=strict)


def _dapo_answer(text: str) -> str:
    """Return the last `Answer:` line as a box, or else the last box."""
    lines = re.findall(r"(?i)answer\s*:\s*(.+)", text)
    if not lines:
        return _last_box(text)
    return _last_box(lines[-1]) or f"\\boxed{{{lines[-1]}}}"


def _last_box(text: str) -> str:
    _, box, rest = text.rpartition("\\boxed")
    return box + rest if box else ""
