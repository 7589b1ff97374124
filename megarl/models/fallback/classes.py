"""Builds transformers' own causal model for a config. No code from a model's folder is run."""

import copy
from pathlib import Path
from typing import Any

import torch

from megarl.utils.errors import UserError


def read_config(file: Path, model_type: Any) -> Any:
    """Read a config.json with transformers' class for its type, or one that a script registered."""
    import transformers
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise UserError(
            f"{file}: neither megarl nor transformers {transformers.__version__} knows "
            f"model_type={model_type!r}, and megarl runs no code from a model's folder. To add a "
            "family, see docs/families.md."
        )
    # A started engine has put vLLM's own classes for some types into the mapping.
    name = CONFIG_MAPPING_NAMES.get(model_type)
    config_class: Any = getattr(transformers, name) if name else CONFIG_MAPPING[model_type]
    try:
        return config_class.from_pretrained(file.parent)
    except Exception as error:  # its validators raise many kinds
        raise UserError(f"model.path: transformers refuses {file}: {error}") from None


def build(
    config: Any, dtype: torch.dtype, device: torch.device, is_whole: bool = False, **options: Any
) -> Any:
    """Build a causal language model whose weights are not initialised, and which has no dropout.

    Args:
        config: transformers' config, which is left as it is.
        is_whole: builds the model with all its towers, of a config that has a text model inside.
        options: further arguments of transformers' `from_config`.
    """
    import transformers
    from transformers.initialization import no_init_weights

    classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_whole and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) not in classes or config.is_encoder_decoder:
        raise UserError(
            f"model.path: transformers has no decoder-only language model for model_type="
            f"{config.model_type!r}, and megarl trains no other kind with it"
        )
    try:
        with device, no_init_weights():
            model = classes[type(config)]._from_config(
                copy.deepcopy(config), dtype=dtype, **options
            )
        model.tie_weights()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's constructor may raise anything
        raise UserError(
            f"model.path: transformers cannot build this {config.model_type} model: {error!r}"
        ) from None
    return model.eval()


def has_fused_attention(config: Any) -> bool:
    """Say whether torch's fused attention computes a model's, so that no scores are stored."""
    import transformers

    classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_capped = getattr(config, "attn_logit_softcapping", None)  # which it would silently skip
    return type(config) in classes and classes[type(config)]._supports_sdpa and not is_capped


def outline(config: Any, is_whole: bool = False) -> Any:
    """Build a model on the meta device, where it has its modules and shapes but takes no memory."""
    return build(config, torch.float32, torch.device("meta"), is_whole)


def path_of(model: torch.nn.Module, part: torch.nn.Module) -> str:
    """Return the name under which a model holds one of its modules."""
    return next(str(name) for name, module in model.named_modules() if module is part)
