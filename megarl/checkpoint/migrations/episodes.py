"""Converts the partial-rollout episodes in checkpoints of formats 1 and 2 to the current format.

Those formats gave a failed or cut-off episode a score of 0, which must not come back as a score.
"""

from typing import Any

_LAST_TURN = "is_last_turn"  # the key that marked the last message of an agent's episode


def upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """Convert an episode from an old checkpoint to the current checkpoint format."""
    if "is_cut" in old:
        return old
    record: dict[str, Any] = {
        "forks": [],
        "opening": [],
        "messages": [],
        "rewards": [],
        "extras": {},
    }
    record |= dict.fromkeys(("tools", "environment", "fingerprint", "last_message", "final_reward"))
    record |= old
    has_own_rewards = bool(record["rewards"] or record["opening"])
    record["is_cut"] = record["finish"] in ("length", "observation")
    record["failure"] = None
    if record["finish"] == "failure":
        record["failure"] = "it failed before the checkpoint was saved"

    if record["messages"] and record["messages"][-1].get(_LAST_TURN):
        _upgrade_agents_episode(record)

    score = record["score"]
    if score and (record["failure"] or score["failure"]):
        record["score"] = score | {"value": None, "failure": record["failure"] or score["failure"]}
    elif score and record["is_cut"] and has_own_rewards:
        record["score"] = score | {"value": None, "is_cut": True, "so_far": score["value"]}
    return record


def _upgrade_agents_episode(record: dict[str, Any]) -> None:
    last_message = dict(record["messages"][-1])
    del last_message[_LAST_TURN]
    (reward,) = record["rewards"]
    # An agent that raised at a limit was given 0, which cannot be told from a 0 of its own.
    record["is_cut"] = record["finish"] in ("length", "turns") and reward == 0
    has_reward = not (record["is_cut"] or record["failure"])

    # All but the last reply was stored as the opening.
    roles = [message["role"] for message in record["opening"]]
    first_turn = roles.index("assistant") if "assistant" in roles else len(roles)
    record["messages"] = record["opening"][first_turn:]
    record["opening"] = record["opening"][:first_turn]
    record["last_message"] = last_message
    record["rewards"] = []
    record["final_reward"] = reward if has_reward else None
