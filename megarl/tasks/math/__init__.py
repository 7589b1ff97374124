"""The built-in math reward gives 1 if a response's final answer equals the label, and else 0."""

from typing import Any

from megarl.tasks.math.comparison import is_false_equation, is_same
from megarl.tasks.math.final_answer import after_thinking, in_prose, marked, number_in_sentence
from megarl.tasks.math.labels import accepted_answers
from megarl.tasks.math.text import MAX_CHARS, choice, is_spelt_alike, value

_MAX_RESPONSE_CHARS = 1_000_000


def compute_score(
    data_source: Any = None,
    solution_str: str = "",
    ground_truth: Any = None,
    extra_info: Any = None,
    strict: bool = False,
) -> float:
    """Return 1.0 if the final answer of a response equals the label, and else 0.0.

    The final answer is the last box or <answer> tag, else what follows the last `####`, else a
    stated answer, else the last formula or number.

    Args:
        solution_str: the response.
        ground_truth: the label, a worked solution with a marked answer, or a list of accepted ones.
        strict: only a box, a tag or `####` gives an answer.
    """
    response = after_thinking(solution_str)[-_MAX_RESPONSE_CHARS:]
    labels = accepted_answers(ground_truth)
    return float(any(_matches(response, str(label), strict) for label in labels))


def as_answer(label: Any) -> str:
    """Return a response whose final answer is the given label, for testing a reward."""
    text = str(next(iter(accepted_answers(label)), label))
    return text if marked(text) is not None else f"\\boxed{{{text}}}\n#### {text}"


def _matches(response: str, label: str, strict: bool) -> bool:
    label = after_thinking(label)
    marked_label = marked(label)
    if marked_label is not None:
        label = marked_label
    if value(label) == "":
        return False
    answer = marked(response)
    if answer is not None:
        answer = number_in_sentence(answer, label)
        return is_same(answer, label) and ("=" in label or not is_false_equation(answer))
    if strict:
        return False
    is_bare = len(response) <= MAX_CHARS and (is_spelt_alike(response, label) or choice(response))
    if is_bare and is_same(response, label):
        return True
    return is_same(in_prose(response, label), label)
