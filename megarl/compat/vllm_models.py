"""Works around bugs in some of vLLM's model classes, and differences between them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers
from vllm import ModelRegistry

_PATCHED: dict[type, Any] = {}  # the `__init__` that vLLM has given a class


@contextlib.contextmanager
def prepared(architecture: str) -> Iterator[None]:
    """This context manager patches a vLLM model class as needed while an engine for it starts."""
    _register(architecture)
    if architecture != "Olmo2ForCausalLM":
        yield
        return
    # vLLM runs transformers' own class, and patches it so that nobody else can build one.
    model: Any = transformers.Olmo2Model
    plain = model.__init__
    model.__init__ = _PATCHED.get(model, plain)
    try:
        yield
    finally:
        _PATCHED[model] = model.__init__
        model.__init__ = plain
        model.do_not_compile = True


def _register(architecture: str) -> None:
    """Import a model class for vLLM, which would otherwise inspect it in a slow new process."""
    entry = ModelRegistry.models.get(architecture)
    if type(entry).__name__ == "_LazyRegisteredModel":
        del ModelRegistry.models[architecture]  # or vLLM would warn of the replacement
        ModelRegistry.register_model(architecture, entry.load_model_cls())


def text_part(model: Any) -> Any:
    """Return the module that has the LM head, of a vLLM model that may have a vision tower."""
    return getattr(model, "language_model", model)


def layers_of(model: Any) -> tuple[Any, Any, Any]:
    """Return a vLLM model's embedding, its layers, and a function from outputs to hidden states."""
    adds_residual = type(model).__name__.startswith("Granite")
    body = text_part(model).model
    body = getattr(body, "text_model", body)  # SmolVLM's

    def hidden(output: Any) -> Any:  # most layers leave their residual for the next one to add
        if not isinstance(output, tuple):
            return output
        return output[0] if adds_residual else output[0].float() + output[1]

    return getattr(body, "embed_tokens", None) or body.embedding, body.layers, hidden
