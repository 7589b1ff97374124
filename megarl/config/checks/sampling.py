"""Checks the temperatures and the keys of partial rollout, which all tasks of a run share."""

from megarl.config.schema import PartialConfig, RolloutConfig
from megarl.utils.errors import UserError

MIN_TEMPERATURE = 0.01  # vLLM raises lower ones to this, which the trainer would not know of
MAX_TEMPERATURE = 2  # vLLM refuses higher ones


def check_temperature(name: str, value: float | None) -> None:
    """Refuse a sampling temperature that vLLM would change or refuse."""
    if value and not MIN_TEMPERATURE <= value <= MAX_TEMPERATURE:
        raise UserError(
            f"{name} must be 0 (greedy), or at least {MIN_TEMPERATURE} and at most "
            f"{MAX_TEMPERATURE}, not {value}"
        )


def check_partial_rollout(rollout: RolloutConfig) -> None:
    """Refuse `rollout.partial` settings that contradict each other or the engine's settings."""
    partial = rollout.partial
    if partial.keep_kv and partial.mode == "none":
        raise UserError("rollout.partial.keep_kv needs rollout.partial.mode=stop or budget")
    if partial.keep_kv and rollout.sleep:
        raise UserError(
            "rollout.partial.keep_kv cannot be combined with rollout.sleep: "
            "a sleeping engine drops its KV cache. Turn one of them off."
        )
    if partial.keep_kv and rollout.deterministic:
        raise UserError(
            "rollout.partial.keep_kv cannot be combined with rollout.deterministic: "
            "a KV cache from older weights cannot be rebuilt. Turn one of them off."
        )
    if partial.oversample == "auto" or partial.oversample == PartialConfig().oversample:
        return
    if partial.oversample > partial.max_age + 1:
        raise UserError(
            f"rollout.partial.oversample={partial.oversample} is more than can be trained within "
            f"rollout.partial.max_age={partial.max_age}. Keep it at or below max_age + 1."
        )
