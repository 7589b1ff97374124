"""The models of the GPU recipes: their published configs where those are at hand, else shapes."""

import shutil
from pathlib import Path

import transformers

from megarl.models.families import FAMILIES

PUBLISHED = Path(__file__).parents[3] / "shared" / "published"


def _shape(family, layers, hidden, ffn, heads, kv_heads, vocab, **more):
    return transformers.AutoConfig.for_model(
        family,
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=ffn,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocab,
        max_position_embeddings=32768,
        architectures=[FAMILIES[family].architecture],
        **more,
    )


_TIED = {"tie_word_embeddings": True}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_DELTA_NETS = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
_SMALL_DELTA_NETS = _DELTA_NETS | _TIED | {"linear_num_value_heads": 16}
SHAPES = {
    "Qwen3-0.6B": _shape("qwen3", 28, 1024, 3072, 16, 8, 151936, head_dim=128, **_TIED),
    "Qwen2.5-7B": _shape("qwen2", 28, 3584, 18944, 28, 4, 152064),
    "Qwen2.5-32B": _shape("qwen2", 64, 5120, 27648, 40, 8, 152064),
    "Qwen3-30B-A3B": _shape("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, head_dim=128, **_EXPERTS),
    "Qwen3.5-2B": _shape("qwen3_5_text", 24, 2048, 6144, 8, 2, 248320, **_SMALL_DELTA_NETS),
    "Qwen3.5-35B-A3B": _shape("qwen3_5_moe_text", 40, 2048, 512, 16, 2, 248320, **_DELTA_NETS),
    "GLM-4.5-Air": _shape("glm4_moe", 46, 4096, 10944, 96, 8, 151552, head_dim=128),
}
RECIPE_RANKS = {
    "dapo_qwen3_0.6b": 8,
    "dapo_qwen3_0.6b_partial": 8,
    "dapo_qwen2.5_7b": 8,
    "dapo_qwen2.5_7b_partial": 8,
    "dapo_qwen3.5_2b": 8,
    "dapo_qwen3_30b_a3b_one_node": 8,
    "dapo_qwen2.5_32b": 32,
    "dapo_qwen3_30b_a3b": 32,
    "dapo_qwen3.5_35b_a3b": 32,
    "dapo_glm4.5_air": 64,
}


def write_config(model_path, folder):
    """Write the config.json of a recipe's `model.path` into a folder, and return the folder."""
    name = model_path.rpartition("/")[2]
    real = PUBLISHED / name / "config.json"
    if real.exists():
        shutil.copyfile(real, Path(folder, "config.json"))
    else:
        SHAPES[name].save_pretrained(folder)
    return folder
