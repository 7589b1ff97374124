"""Runs transformers' model on a few tokens, to check and to measure what the trainer assumes.

A config does not say reliably what a model computes, so nothing here reads one.
"""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from megarl.utils.errors import SharedUserError

_LENGTH = 8
_SMALL_LOGIT = 2.0**-10  # which no cap changes
_HUGE_LOGIT = 2.0**24  # which any cap saturates


class Logits(NamedTuple):
    """Says that the LM head's output z becomes the logit scale * cap * tanh(z / cap).

    Attributes:
        cap: None if the logit is scale * z.
        vocabulary: how many of the head's first outputs are tokens.
    """

    scale: float
    cap: float | None
    vocabulary: int


class _ReachedHead(Exception):
    """Ends a forward pass at the LM head, and carries that head's input."""


def final_hidden_states(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """Return the LM head's input [sequences, length, hidden] for token ids [sequences, length]."""

    def stop(_head: Any, inputs: tuple[torch.Tensor]) -> None:
        raise _ReachedHead(inputs[0])

    with model.get_output_embeddings().register_forward_pre_hook(stop):
        try:
            model(input_ids=ids, use_cache=False)
        except _ReachedHead as reached:
            hidden: torch.Tensor = reached.args[0]
            return hidden
    raise _refusal(model, "it does not call its LM head")


def examine(model: Any, adapted: Iterable[torch.nn.Module]) -> Logits:
    """Refuse a model that the trainer would get wrong, and return how it makes its logits.

    Args:
        adapted: the linear layers that get LoRA adapters.
    """
    embedding = model.get_input_embeddings().weight
    ids = torch.arange(2 * _LENGTH, device=embedding.device).view(2, _LENGTH)
    ids = (ids + 5) % len(embedding)
    versions = [parameter._version for parameter in model.parameters()]
    try:
        _check_causal(model, ids)
        _check_called(model, ids, list(adapted))
        logits = _measure_logits(model, ids)
    except (SharedUserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model's code may raise anything
        raise _refusal(model, f"its forward or backward pass fails with {error!r}") from None
    if versions != [parameter._version for parameter in model.parameters()]:
        raise _refusal(model, "its forward pass changes its weights")
    return logits


@torch.enable_grad()
def _check_causal(model: Any, ids: torch.Tensor) -> None:
    """Refuse a model in which a token depends on a later one, or on another sequence of the batch.

    Such a gradient is exactly 0 in any precision, where two passes' outputs could differ slightly.
    """
    embedded: list[torch.Tensor] = []

    def as_leaf(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(as_leaf):
        hidden = final_hidden_states(model, ids)
    if hidden.shape[:-1] != ids.shape or embedded[0].shape[:-1] != ids.shape:
        raise _refusal(model, "it does not have one hidden state for each token")
    half = _LENGTH // 2
    early = hidden[1, :half]
    direction = torch.linspace(-1, 1, early.shape[1], device=ids.device)
    (gradient,) = torch.autograd.grad((early * direction).sum(), embedded[0])
    if not gradient.isfinite().all():
        raise _refusal(model, f"its gradient is not finite in {hidden.dtype}")
    if gradient[1, half:].any():
        raise _refusal(model, "its tokens see later tokens")
    if gradient[0].any():
        raise _refusal(model, "the sequences of a batch see each other")


@torch.no_grad()
def _check_called(model: Any, ids: torch.Tensor, adapted: list[Any]) -> None:
    """Refuse LoRA if the model reads an adapted layer's weight without calling that layer.

    The engine would then compute with the merged adapter, and the trainer without.
    """
    if not adapted:
        return
    weights = {module: module.weight.data for module in adapted}

    def show(module: Any, *_: Any) -> None:
        module.weight.data = weights[module]

    def hide(module: Any, *_: Any) -> None:
        module.weight.data = weights[module].new_full((), torch.nan).expand_as(weights[module])

    with contextlib.ExitStack() as stack:
        for module in adapted:
            hide(module)
            stack.callback(show, module)
            stack.enter_context(module.register_forward_pre_hook(show))
            stack.enter_context(module.register_forward_hook(hide))
        hidden = final_hidden_states(model, ids)
    if hidden.isnan().any():
        raise SharedUserError(
            f"model.lora.rank: a {model.config.model_type} model uses a linear layer's weight "
            "outside that layer, where an adapter has no effect. Train it without LoRA."
        )


@torch.no_grad()
def _measure_logits(model: Any, ids: torch.Tensor) -> Logits:
    """Find what a model does after its LM head, by putting chosen numbers in the head's place."""
    head = model.get_output_embeddings()
    if type(head).forward is not torch.nn.Linear.forward:
        raise _refusal(model, f"its LM head is a {type(head).__name__}, and not a linear layer")
    ramp = torch.linspace(-8, 8, len(head.weight), device=ids.device)
    sizes = 4.0 ** torch.arange(-4, _LENGTH - 4, device=ids.device)
    outputs = (sizes[:, None] * ramp)[None]  # [1, length, vocabulary]
    outputs[0, 0, 0] = _SMALL_LOGIT
    outputs[0, 1, 0] = _HUGE_LOGIT
    with head.register_forward_hook(lambda *_: outputs.clone()):
        logits = model(input_ids=ids[:1], use_cache=False).logits.float()

    scale = logits[0, 0, 0].item() / _SMALL_LOGIT
    largest = logits[0, 1, 0].item() / scale
    cap = largest if largest < _HUGE_LOGIT / 2 else None
    expected = outputs[..., : logits.shape[-1]]
    if cap:
        expected = cap * torch.tanh(expected / cap)
    if not torch.allclose(logits, scale * expected, rtol=1e-4, atol=1e-6):
        raise _refusal(model, "it does more to its logits than to scale and to cap them")
    return Logits(scale, cap, logits.shape[-1])


def _refusal(model: Any, reason: str) -> SharedUserError:
    return SharedUserError(
        f"transformers' {type(model).__name__} cannot be trained here, since {reason}. To add a "
        "family, see docs/families.md."
    )
