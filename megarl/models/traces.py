"""Records each layer's hidden states, to find where two implementations start to differ."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

Trace = dict[str, torch.Tensor]  # [tokens, hidden] for each recorded module
EMBEDDING = "the embedding"
# How far two right implementations may be apart: in a log-prob, or relative to a hidden state.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def places(embedding: Any, layers: Any, first: int = 0) -> dict[str, torch.nn.Module]:
    """Label a model's embedding and layers for the parity report. The layers count from `first`."""
    named = {f"layer {number}": layer for number, layer in enumerate(layers, first)}
    return named if embedding is None else {EMBEDDING: embedding} | named


def decoder_layers(model: torch.nn.Module) -> torch.nn.ModuleList:
    """Return the decoder layers of a text model, whatever its class calls them."""
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    return max(lists, key=lambda layers: len(list(layers.modules())))


@contextlib.contextmanager
def recording(
    modules: Mapping[str, torch.nn.Module], read: Callable[[Any], torch.Tensor]
) -> Iterator[Trace]:
    """This context manager records each module's first output. `read` gets its hidden states."""
    trace: Trace = {}

    def hook_for(name: str) -> Callable[..., None]:
        def hook(_module: Any, _inputs: Any, output: Any) -> None:
            if name not in trace:
                trace[name] = read(output).flatten(0, -2).to("cpu", torch.float32, copy=True)

        return hook

    with contextlib.ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(hook_for(name)))
        yield trace


def recording_transformers(model: Any) -> contextlib.AbstractContextManager[Trace]:
    """Record the hidden states after the embedding and after each layer of transformers' model."""
    modules = places(model.get_input_embeddings(), decoder_layers(model.get_decoder()))
    return recording(modules, lambda out: out[0] if isinstance(out, tuple | list) else out)


def relative_error(place: str, found: torch.Tensor, expected: torch.Tensor, tokens: int) -> float:
    """Return the mean relative error of the first tokens' hidden states.

    Args:
        found: [tokens, readings x hidden]. Of several readings of an output, the closest counts.
        expected: [tokens, hidden].
    """
    expected = expected[:tokens]
    errors = []
    for reading in found[:tokens].split(expected.shape[1], dim=1):
        if reading.shape != expected.shape:
            continue
        if place == EMBEDDING:  # implementations apply its scale in different modules
            reading = reading * (expected.norm() / reading.norm())
        error = (reading - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)
        errors.append(error.mean().nan_to_num(torch.inf).item())
    return min(errors, default=0.0)
