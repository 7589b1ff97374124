"""Small random models of any of transformers' causal families, for which megarl has no file."""

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from tests.support import oracle
from tests.support.models import BOS, END, EOS, VOCAB, make_tokenizer

# Each size under all the names that configs have for it. A config gets those that it has.
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len",
    128: "hidden_size n_embd d_model word_embed_proj_dim",
    96: "intermediate_size n_inner ffn_dim ffn_hidden_size block_ff_dim dense_intermediate_size "
    "intermediate_size_mlp mlp_intermediate_size",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank "
    "mamba_d_head mamba_head_dim",
    32: "head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim global_head_dim",
    16: "rotary_dim sliding_window state_size mamba_d_state ssm_state_size mamba_chunk_size "
    "chunk_size hidden_size_per_layer_input",
    4: "num_attention_heads n_head n_heads num_heads attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk num_hidden_layers n_layer n_layers "
    "num_layers",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_nextn_predict_layers num_kv_shared_layers",
}
_LATENT = {"num_key_value_heads": 4}
SETTINGS = {
    "gpt2": {},  # learned positions, Conv1D, dropout
    "opt": {"pad_token_id": EOS},  # learned positions with an offset
    "gpt_neox": {},  # parallel attention and MLP, on vLLM's transformers backend
    "phi": {},  # a bias in the LM head
    "bloom": {},  # ALiBi, and no limit on the context
    "falcon": {"ffn_hidden_size": 512},  # one key-value head, and its own linear layer
    "cohere": {"logit_scale": 0.3},  # scaled logits
    "gemma2": {  # capped logits and capped attention
        "final_logit_softcapping": 2.0,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 32,
    },
    "olmoe": {"num_experts": 16},  # some experts get no token
    "granitemoe": {"logits_scaling": 2.0},  # experts that the files stack too
    "ernie4_5_moe": {"moe_layer_start_index": 1},  # a router's bias, which is never trained
    "lfm2": {"layer_types": ["conv", "full_attention"]},  # convolutions
    "falcon_h1": {"mamba_d_ssm": 256, "lm_head_multiplier": 0.5},  # Mamba beside attention
}
OTHER_SETTINGS = {
    "deepseek_v2": _LATENT,
    "minicpm3": _LATENT | {"dim_model_base": 64},
    "youtu": _LATENT,
    "axk2": _LATENT,
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": _LATENT,
    "longcat_flash": _LATENT,
    "llama4_text": {"num_experts_per_tok": 1},
    "dots1": {"n_shared_experts": 1},
    "axk1": _LATENT,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "mamba2": {"head_dim": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp"], "sliding_window": None},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "olmo_hybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 16},
}
# Further families that vLLM can run on a CPU, and those that only the trainer can run there.
_ON_CPU_ENGINE = """
    arcee biogpt bitnet cohere2 cohere2_moe cwm deepseek_v2 ernie4_5 exaone4 exaone_moe flex_olmo
    gemma glm glm4 gptj granite_swa granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe
    hyperclovax jais2 lfm2_moe llama4_text mamba2 mellum minicpm3 ministral ministral3 nanochat
    nemotron nemotron_h olmo olmo3 qwen2_moe seed_oss smollm3 solar_open stablelm starcoder2
    vaultgemma
"""
_TRAINER_ONLY = """
    afmoe apertus bamba codegen deepseek_v32 dots1 falcon_mamba gemma3n_text gpt_bigcode gpt_neo
    hy_v3 jamba jetmoe laguna mamba minimax_m2 mpt olmo_hybrid persimmon phimoe recurrent_gemma xglm
    zamba2
"""
ON_CPU_ENGINE = _ON_CPU_ENGINE.split()
OTHERS = ON_CPU_ENGINE + _TRAINER_ONLY.split()


def each(names, *quick):
    """A test's parameters, of which all but the quick ones are slow."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def small_config(model_type, **settings):
    config_class = getattr(transformers, CONFIG_MAPPING_NAMES[model_type])
    known = config_class().to_dict()
    sizes = {
        name: size for size, names in _SIZES.items() for name in names.split() if name in known
    }
    ids = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    own = (SETTINGS | OTHER_SETTINGS).get(model_type, {})
    return config_class(**sizes | ids | own | settings)


def write_any(folder, model_type, **settings):
    config = small_config(model_type, **settings)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < 10_000_000, f"{size} parameters are not few"
    torch.manual_seed(0)
    return write_random(folder, transformers.AutoModelForCausalLM.from_config(config))


def write_random(folder, model):
    """Moves every weight, bias and saved buffer from its first value, so that none is neutral."""
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            noise = 0.08 * torch.randn(tensor.shape, generator=generator)
            tensor.copy_(noise if tensor.ndim > 1 else tensor.round() + noise)
    model.generation_config.eos_token_id = [EOS, END]
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def plain_gradients(model, loss):
    """By the names of the files. A parameter that the loss does not reach has zeros."""
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    found = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    gradients = dict(zip(trained, found, strict=True))
    if hasattr(model, "peft_config"):
        return oracle.as_in_files(model, gradients)
    return revert_weight_conversion(model, gradients)


def worst_error(found, expected):
    """As the oracle's, but a gradient that is 0 in theory, as a key's bias has, may be noise."""
    expected = {name: value for name, value in expected.items() if name in found or value.any()}
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    floor = 1e-3 * max(gradient.abs().max() for gradient in expected.values())
    return max(
        ((found[name] - gradient).abs().max() / max(gradient.abs().max(), floor)).item()
        for name, gradient in expected.items()
    )
