"""Reads the flags with which data sets switch a message's loss off, or scale it."""

import math
from typing import Any

# Each is true, false or a factor on the loss.
_FACTORS = (
    "weight",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "loss_weight",
    "loss_scale",
    "compute_loss",
    "calculate_loss",
    "train",
    "training",
    "trainable",
    "do_train",
    "learn",
)
_SWITCHES_OFF = "masked"  # torchtune's flag is true on what is not trained
# `mask` is true on trained messages in some data and on the others elsewhere. Axolotl's
# `train_detail` selects parts of a message.
_UNREADABLE = ("mask", "train_detail", "train_details")
_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def with_weight(message: dict[str, Any]) -> dict[str, Any]:
    """Replace all loss flags of an assistant's message by one `weight`, which is their product."""
    for key in _UNREADABLE:
        if key in message:
            raise ValueError(
                f"a message has the key `{key}`, and megarl cannot tell what it should train. "
                'Replace it by "weight": 0 on the messages that are not to be trained'
            )
    flags = [key for key in (*_FACTORS, _SWITCHES_OFF) if key in message]
    if not flags:
        return message
    weight: float = 1
    for key in flags:
        factor = _number(key, message[key])
        if key == _SWITCHES_OFF:
            factor = 0 if factor else 1
        weight *= factor
    rest = {key: value for key, value in message.items() if key == "weight" or key not in flags}
    return rest | {"weight": weight}


def _number(key: str, value: Any) -> float:
    number = value
    if isinstance(value, str):
        try:
            number = float(_WORDS.get(value.strip().lower(), value))
        except ValueError:
            number = None
    if not isinstance(number, int | float) or not 0 <= number < math.inf:
        raise ValueError(
            f"a message's `{key}` must be true, false or a number of at least 0, not {value!r:.30}"
        )
    return number
