"""Lists the config of a small test model for each family, with every feature switched on.

The heads have the sizes that vLLM's GPU kernels ask for. None removes a key.
"""

from typing import Any

THETA = {"rope_type": "default", "rope_theta": 5000.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SHARED_EXPERTS: dict[str, Any] = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
}
QWEN: dict[str, Any] = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": THETA
    | {"partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2], "mrope_interleaved": True},
}
QWEN_EXPERTS: dict[str, Any] = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "num_key_value_heads": 1,  # fewer than TP's ranks
}
LATENTS: dict[str, Any] = {
    "num_key_value_heads": 4,
    "head_dim": None,
    "q_lora_rank": 48,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
SHARPENED_YARN = THETA | YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_slow": 1.0}
GEMMA: dict[str, Any] = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 16,
    "query_pre_attn_scalar": 20,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": THETA | {"rope_theta": 100.0},
        "full_attention": THETA | {"rope_type": "linear", "factor": 2.0},
    },
}
GEMMA4: dict[str, Any] = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 16,
    "global_head_dim": 512,  # too wide for flash attention
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 2.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": THETA | {"rope_theta": 100.0},
        "full_attention": THETA | {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    },
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
GRANITE: dict[str, Any] = {
    "hidden_size": 128,
    "head_dim": None,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2},
    "mistral": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN | QWEN_EXPERTS,
    "qwen3_next": QWEN
    | QWEN_EXPERTS
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "norm_topk_prob": False}
    | {"rope_parameters": THETA | {"partial_rotary_factor": 0.25}},
    "glm4_moe": SHARED_EXPERTS
    | {
        "attention_bias": True,
        "use_qk_norm": True,
        "rope_parameters": THETA | {"partial_rotary_factor": 0.5},
    },
    "deepseek_v3": SHARED_EXPERTS
    | LATENTS
    | {"rms_norm_eps": 1e-6, "rope_parameters": SHARPENED_YARN | {"beta_fast": 32.0}},
    "kimi_k2": SHARED_EXPERTS
    | LATENTS
    | {"n_group": 1, "topk_group": 1, "rope_parameters": SHARPENED_YARN | {"beta_fast": 1.0}},
    "glm4_moe_lite": SHARED_EXPERTS | LATENTS | {"qk_nope_head_dim": 192, "v_head_dim": 256},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 16,
        "rms_norm_eps": 1e-5,
    }
    | {"rope_parameters": THETA | YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}},
    "gemma3_text": GEMMA,
    "gemma4_text": GEMMA4,
    "olmo2": {"hidden_size": 128, "head_dim": None},
    "granite": GRANITE,
    "granitemoehybrid": GRANITE
    | {"layer_types": ["attention"] * 4, "num_local_experts": 0, "num_experts_per_tok": 0}
    | {"shared_intermediate_size": 192, "position_embedding_type": "rope"},
    "phi3": {"hidden_size": 128, "head_dim": None, "sliding_window": 24}
    | {"rope_parameters": THETA | {"partial_rotary_factor": 0.75}},
}
