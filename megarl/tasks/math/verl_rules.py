"""The math reward under `reward.verl_scores`: where verl looks for an answer, and what it pays.

Whether the answer equals the label is still decided by math.py.
"""

import re
from typing import Any

from megarl.tasks import math
from megarl.utils.errors import UserError

_TAIL = 300  # the characters that verl's rules for GSM8K and DAPO read
_BOXED = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
_DAPO = ("math_dapo", "math", "math_dapo_reasoning")
_NOT_MATH = ("codecontests", "apps", "codeforces", "taco", "hiyouga/geometry3k")


def lacks_rule(data_source: str) -> bool:
    """Whether verl scores these rows by something other than a right answer to a math problem."""
    return data_source in _NOT_MATH or data_source.startswith("searchR1_")


def check_source(data_source: str) -> None:
    """Refuse a `data_source` that verl scores by something other than a math problem's answer."""
    if lacks_rule(data_source):
        raise UserError(f"megarl lacks verl's scorer for {data_source}. Set reward.function.")


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any, strict: bool = False
) -> float | dict[str, float]:
    def is_right(text: str) -> float:
        return math.compute_score(data_source, text, ground_truth, strict=True)

    tail = solution_str[-_TAIL:]
    if data_source == "openai/gsm8k":
        return is_right("".join(re.findall(r"#### -?[\d.,]+", tail)[-1:]))
    if data_source in _BOXED:
        return is_right(_last_box(solution_str))
    if data_source in _DAPO or data_source.startswith("aime"):
        lines = re.findall(r"(?i)answer\s*:\s*(.+)", tail)
        stated = _last_box(lines[-1]) or f"\\boxed{{{lines[-1]}}}" if lines else _last_box(tail)
        accuracy = is_right(stated)
        return {"score": 2 * accuracy - 1, "acc": accuracy}
    return math.compute_score(data_source, solution_str, ground_truth, strict=strict)


def _last_box(text: str) -> str:
    return "".join(text.rpartition("\\boxed")[1:]) if "\\boxed" in text else ""
