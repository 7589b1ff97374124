"""Rewards that vary on a random model's answers."""

import os


def capitals(data_source, solution_str, ground_truth, extra_info):
    count = sum(character.isupper() for character in solution_str)
    return {"score": count / (len(solution_str) + 1), "capitals": count}


def starts_with_capital(data_source, solution_str, ground_truth, extra_info):
    return float(solution_str[:1].isupper())


def constant(data_source, solution_str, ground_truth, extra_info):
    return 1.0


def raises_on_rank_one(data_source, solution_str, ground_truth, extra_info):
    if os.environ["RANK"] == "1":
        raise KeyError("planted in the reward")
    return len(solution_str)


def fails_on_one_row(data_source, solution_str, ground_truth, extra_info):
    return None if ground_truth == 2 else len(solution_str)


def place_in_group(data_sources, solution_strs, ground_truths, extra_infos, scale=1):
    return [scale * sum(other < text for other in solution_strs) for text in solution_strs]


def length_if_even(prompts, completions, completion_ids, answer, **_):
    """In TRL's form."""
    assert all(isinstance(text, str) for text in (*prompts, *completions))
    return [
        None if label % 2 else len(ids) for ids, label in zip(completion_ids, answer, strict=True)
    ]


def never_applies(completions, **_):
    return [float("nan")] * len(completions)


def right_or_raises(data_source, solution_str, ground_truth, extra_info):
    if ground_truth % 3 == 0:
        raise KeyError("planted in the reward")
    return {"score": 1.0, "acc": 1.0}


def too_large_on_one_row(data_source, solution_str, ground_truth, extra_info):
    share = sum(character.isupper() for character in solution_str) / (len(solution_str) + 1)
    return 100 * share if ground_truth == 4 else share
