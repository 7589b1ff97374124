"""Checks a sequence that a training loop passes, and turns its lists into tensors."""

from typing import Any

import numpy as np
import torch

from megarl.types import LOSS_INPUT, MODEL_INPUTS, RouteSpec, Sequence
from megarl.utils.errors import UserError


def tokens_and_mask(
    sequence: Sequence, vocabulary: int, context: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a sequence's token ids and loss mask, each [length], or raise if they are unusable.

    Args:
        vocabulary: the number of token ids that the model has.
        context: the most tokens that the model can read.
    """
    if not isinstance(sequence, Sequence):
        raise UserError(f"expected a megarl.Sequence, not {type(sequence).__name__}")
    tokens = _as_tensor("tokens", sequence.tokens)
    mask = _as_tensor("loss_mask", sequence.loss_mask)
    if tokens.ndim != 1 or mask.shape != tokens.shape:
        raise UserError(
            "tokens and loss_mask must be flat lists of one length, but have the shapes "
            f"{tuple(tokens.shape)} and {tuple(mask.shape)}"
        )
    if len(tokens) > context:
        raise UserError(f"it has {len(tokens)} tokens, and the model's context is {context}")
    if len(tokens) and tokens.is_floating_point():
        raise UserError("tokens must be whole numbers")

    # torch cannot compare its unsigned types.
    tokens = tokens.long()
    mask = mask.double()
    unknown = tokens[(tokens < 0) | (tokens >= vocabulary)]
    if len(unknown):
        raise UserError(f"token {int(unknown[0])} is outside the vocabulary of {vocabulary}")
    if (mask != mask.bool()).any():
        raise UserError("loss_mask must be 0 or 1. Put a token's weight in a field.")
    if mask[:1].any():
        raise UserError("loss_mask is set on the first token, which no earlier token predicts")
    return tokens.to(MODEL_INPUTS["tokens"].dtype), mask.bool()


def known_routes(sequence: Sequence, spec: RouteSpec) -> np.ndarray:
    """Return the engine's experts for a sequence's first tokens, [routed, layers, chosen]."""
    shape = (sum(map(len, spec.columns)), spec.chosen)
    if sequence.routes is None or not len(sequence.routes):
        return np.empty((0, *shape), np.int16)
    if sequence.routes.shape[1:] != shape:
        raise UserError(
            f"its routes have the shape {sequence.routes.shape}, but the model chooses "
            f"{spec.chosen} experts in each of {shape[0]} layers"
        )
    return sequence.routes[: len(sequence.tokens)]


def field_at_trained_tokens(name: str, value: Any, mask: torch.Tensor) -> torch.Tensor:
    """Return a field's value at each trained token, given one number or one for every token."""
    values = _as_tensor(f"the field {name!r}", value).to(LOSS_INPUT.dtype)
    if values.ndim and values.shape != mask.shape:
        raise UserError(
            f"the field {name!r} must be a number, or one for each of its {len(mask)} tokens, "
            f"but has the shape {tuple(values.shape)}"
        )
    return values.expand(mask.shape)[mask]


def check_images(sequence: Sequence, image_token: int | None) -> None:
    """Raise unless each of a sequence's images lines up with its run of placeholder tokens.

    Args:
        image_token: the placeholder's id, or None if the model reads no images.
    """
    if image_token is None:
        if sequence.images:
            raise UserError("it has images, and this model reads none")
        return

    tokens = list(sequence.tokens)
    previous_end = 0
    for image in sequence.images:
        run = tokens[image.start : image.start + image.length]
        is_whole = len(run) == image.length and run.count(image_token) >= image.length // 2
        # A tiled image begins with a marker, and has another after its last placeholder.
        is_aligned = is_whole and image_token in (run[0], run[max(len(run) - 2, 0)])
        if image.start < previous_end or not is_aligned:
            raise UserError(f"the tokens of its image are no longer at {image.start}")
        previous_end = image.start + image.length

    if not sequence.images and sequence.episode_id is None:
        prompt = tokens[: list(sequence.loss_mask).index(1)]
        if image_token in prompt:
            raise UserError(
                "its prompt has an image's tokens. Pass on the sequence's `images` too."
            )


def _as_tensor(what: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    try:
        return torch.from_numpy(np.array(value))  # several times as fast as torch.tensor
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"{what} must hold numbers, not {value!r:.60}") from None
