"""Records each layer's hidden states, to find where two implementations start to differ."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

Trace = dict[str, torch.Tensor]  # [tokens, hidden] for each recorded module


def places(embedding: Any, layers: Any, first: int = 0) -> dict[str, torch.nn.Module]:
    """Label a model's embedding and layers for the parity report. The layers count from `first`."""
    named = {f"layer {number}": layer for number, layer in enumerate(layers, first)}
    return named if embedding is None else {"the embedding": embedding} | named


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
