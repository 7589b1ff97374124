"""Small random models of the families that differ from Llama. No setting is at a neutral value."""

import copy

import torch
import transformers

from megarl.diagnostics.selftest.families import FAMILIES as SETTINGS
from megarl.diagnostics.selftest.families import THETA
from megarl.diagnostics.selftest.models import has_experts, save_model, set_scales
from megarl.models import families
from tests.support.models import BOS, END, EOS, MODELS, VOCAB, make_tokenizer

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "rope_parameters": THETA,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
FAMILIES = [name for name in SETTINGS if name not in {m["family"] for m in MODELS.values()}]
WITH_EXPERTS = [name for name in FAMILIES if has_experts(name)]
# As published: the text model's type, and a vision tower.
TOWERS = {
    "qwen3_5": ("qwen3_5_text", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    "gemma3": ("gemma3_text", {"num_hidden_layers": 1, "num_attention_heads": 2}),
    "gemma4": ("gemma4_text", {"num_hidden_layers": 1, "use_clipped_linears": True}),
}
# What differs from the text model's settings. This one is dense, as E2B is, and at PP2 the layers
# that lend their keys lie on both stages.
BEHIND_TOWERS = {
    "gemma4": {"enable_moe_block": False, "attention_k_eq_v": False, "global_head_dim": 128}
    | {"num_hidden_layers": 6, "layer_types": [*["sliding_attention"] * 2, "full_attention"] * 2}
}


def auto_class(family):
    return (
        transformers.AutoModelForImageTextToText
        if family in TOWERS
        else transformers.AutoModelForCausalLM
    )


def write_family(folder, family, **changes):
    text, tower = TOWERS.get(family, (family, None))
    settings = SIZES | SETTINGS[text] | BEHIND_TOWERS.get(family, {}) | changes
    settings = {k: v for k, v in copy.deepcopy(settings).items() if v is not None}
    if "hidden_size_per_layer_input" in settings:
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    if tower:
        vision = tower | {"hidden_size": 16, "intermediate_size": 16}
        tied = settings["tie_word_embeddings"]
        settings = {"text_config": settings, "vision_config": vision, "tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(
        families.FAMILIES[family].known_as or family, **settings
    )
    model = randomise(auto_class(family).from_config(config))
    model.generation_config.eos_token_id = [EOS, END]
    save_model(model, folder, family)
    make_tokenizer().save_pretrained(folder)
    return folder


def randomise(model):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("gate_up_proj_bias"):
            noise *= 40  # some pass the clamp
        is_near_one = "norm" in name and bool(tensor.any())  # not where the norm adds the 1 itself
        tensor.copy_(1 + 0.2 * noise if is_near_one else 0.1 * noise)
        if name.endswith("A_log"):  # from states that last for tens of tokens to brief ones
            tensor.copy_(torch.linspace(-4, 0, len(tensor)))
    set_scales(model)
    return model
