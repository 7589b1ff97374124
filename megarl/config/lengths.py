"""Works out the limits on a sequence's length from the keys and the model's context."""

from typing import NamedTuple

from megarl.config.schema import RolloutConfig
from megarl.utils.errors import UserError

DEFAULT_RESPONSE_LIMIT = 512


class LengthLimits(NamedTuple):
    """Holds the token limits of a whole sequence, of its response and of its prompt."""

    total: int
    response: int
    prompt: int


def length_limits(
    rollout: RolloutConfig, prompt_limit: int | None, context: int, default: int
) -> LengthLimits:
    """Return the prompt, response and total length limits, deriving any that the user left unset.

    Limits that leave no room for a response are refused.

    Args:
        prompt_limit: `data.max_prompt_length`.
        context: the most tokens that the model can read.
        default: the total limit if `rollout.max_total_length` is unset.
    """
    total = rollout.max_total_length or default
    if total > context:
        raise UserError(
            f"rollout.max_total_length={total} is more than the model's context, {context}"
        )
    response = rollout.max_response_length or min(DEFAULT_RESPONSE_LIMIT, total // 2)
    prompt = prompt_limit or total - response
    limits = {"rollout.max_response_length": response, "data.max_prompt_length": prompt}
    for key, limit in limits.items():
        if limit >= total:
            raise UserError(
                f"{key}={limit} leaves no room in a sequence of {total} tokens "
                "(rollout.max_total_length, by default the model's context). Lower it."
            )
    return LengthLimits(total, response, prompt)
