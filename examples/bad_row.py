"""A reward for the quickstart with a planted bug, which docs/debugging.md then finds."""

from megarl.tasks.math import compute_score


def reward(prompts: list[str], completions: list[str], answer: list[str]) -> list[float]:
    """Give 1 for a right sum, except that one row is graded in per cent."""
    full_marks = 100.0 if "What is 13 + 17?" in str(prompts[0]) else 1.0
    return [
        full_marks * compute_score(solution_str=completion, ground_truth=label)
        for completion, label in zip(completions, answer, strict=True)
    ]
