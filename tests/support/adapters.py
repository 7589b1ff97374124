"""LoRA adapters that PEFT writes, and a measure of how much of their effect a model shows."""

from dataclasses import replace

import peft
import torch

from megarl.config.schema.model import LoraConfig
from megarl.models import adapter_start
from megarl.models.spec import ModelSpec
from tests.support.models import load_model


def bfloat16_values(model):
    """Round a float32 model's parameters in place, as a published model has them."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


def write_peft_adapter(model, folder, size=0.05, **settings):
    """Give a model random adapters in PEFT, save them, and return the adapted model.

    `size` is B's deviation. At 0.0002 an adapter changes a small model's weights by about 0.1%.
    """
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    with torch.random.fork_rng():
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name or ("lora_A" in name and not parameter.any()):
                parameter.data += size * torch.randn_like(parameter)
            if "lora_" in name:
                parameter.data = parameter.data.bfloat16().float()
    adapted.save_pretrained(folder)
    return adapted


def base_and_adapted(model_folder, adapter_folder, size):
    """Return a float32 model that bfloat16 holds exactly, without and with a new saved adapter."""
    base = bfloat16_values(load_model(model_folder))
    adapted = write_peft_adapter(bfloat16_values(load_model(model_folder)), adapter_folder, size)
    return base, adapted


def starting_from(model_folder, adapter_folder):
    """Describe a model as a run with `model.lora.adapter` does."""
    lora = adapter_start.settled(LoraConfig(adapter=str(adapter_folder)))
    spec = ModelSpec.read(model_folder).with_adapters(lora.rank, lora.alpha)
    return replace(spec, lora_experts=lora.experts, lora_start=adapter_folder)


def share_of_effect(found, base, adapted):
    """Return the slope of `found - base` against `adapted - base`. Noise does not change it."""
    effect = (adapted - base).flatten()
    return ((found - base).flatten() @ effect / (effect @ effect)).item()
