"""Works around bugs in some of vLLM's model classes, and differences between them."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from vllm import ModelRegistry
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

_LATENT_EPSILON = 1e-6
_WITH_LATENTS = ("DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM")
_PATCHED: dict[type, Any] = {}  # the `__init__` that vLLM has given a class
_FOR_ANY_MODEL = ("TransformersForCausalLM", "TransformersMoEForCausalLM")


@contextlib.contextmanager
def prepared(architecture: str) -> Iterator[None]:
    """This context manager patches a vLLM model class as needed while an engine for it starts."""
    for name in [architecture] if architecture in ModelRegistry.models else _FOR_ANY_MODEL:
        _register(name)
    entry = ModelRegistry.models.get(architecture)
    is_vllms_own = entry and ".transformers" not in entry.load_model_cls().__module__
    with contextlib.ExitStack() as patches:
        if not is_vllms_own:
            patches.enter_context(_keeping_transformers_classes())
        if architecture in _WITH_LATENTS:
            register = torch.nn.modules.module.register_module_module_registration_hook
            patches.enter_context(register(_set_latent_epsilon))
        yield


def _set_latent_epsilon(_parent: Any, name: str, module: Any) -> None:
    """Give a latent's norm transformers' epsilon as vLLM builds it, before the model is traced.

    vLLM takes `rms_norm_eps`, which is ten times larger in Moonlight and GLM-4.7-Flash.
    """
    if name in ("q_a_layernorm", "kv_a_layernorm") and module is not None:
        module.variance_epsilon = _LATENT_EPSILON


@contextlib.contextmanager
def _keeping_transformers_classes() -> Iterator[None]:
    """This context manager keeps transformers' classes usable for others after vLLM has run one.

    vLLM patches the class for its compiler, so that nobody else can build or call such a model.
    """
    from vllm.model_executor.models.transformers.base import Base

    decorate = Base._decorate_cls_for_torch_compile
    plain: dict[Any, Any] = {}

    def decorate_for_now(self: Any, cls: Any, **options: Any) -> None:
        plain.setdefault(cls, cls.__init__)
        cls.__init__ = _PATCHED.get(cls, cls.__init__)  # vLLM patches a class only once
        decorate(self, cls, **options)

    try:
        with mock.patch.object(Base, "_decorate_cls_for_torch_compile", decorate_for_now):
            yield
    finally:
        for cls, init in plain.items():
            _PATCHED[cls] = cls.__init__
            cls.__init__ = init
            cls.do_not_compile = True


def _register(architecture: str) -> None:
    """Import a model class for vLLM, which would otherwise inspect it in a slow new process."""
    entry = ModelRegistry.models.get(architecture)
    if type(entry).__name__ == "_LazyRegisteredModel":
        del ModelRegistry.models[architecture]  # or vLLM would warn of the replacement
        ModelRegistry.register_model(architecture, entry.load_model_cls())


def mend_cpu_routers(model: Any) -> None:
    """Make vLLM's CPU routers choose experts as its GPU routers do.

    Only their code for groups of experts applies a choice bias or a sigmoid. The other ignores the
    bias, so such a router is given one group that has all experts.
    """
    for module in model.modules():
        router: Any = getattr(module, "router", None)
        if getattr(router, "use_grouped_topk", True) or router.custom_routing_function:
            continue
        has_bias = router.e_score_correction_bias is not None
        if router.scoring_func == "sigmoid" or (router.scoring_func == "softmax" and has_bias):
            router.use_grouped_topk = True
            router.num_expert_group = 1
            router.topk_group = 1


def text_decoder(model: Any) -> tuple[Any, Any]:
    """Return a vLLM model's embedding and the module with its layers, without any vision tower."""
    body = getattr(model, "language_model", model)
    body = getattr(getattr(body, "model", None), "text_model", body)  # SmolVLM's
    return next(each for each in body.modules() if isinstance(each, VocabParallelEmbedding)), body


def hidden_states(output: Any) -> torch.Tensor:
    """Return the readings of a vLLM layer's output side by side, [tokens, readings x hidden].

    Most layers return their residual apart, for the next one to add. Some have added it already.
    """
    if not isinstance(output, tuple | list):
        output = (output,)
    first = output[0].float()
    residuals = [each for each in output[1:2] if getattr(each, "shape", None) == first.shape]
    return torch.cat([first, *(first + residual for residual in residuals)], dim=-1)
