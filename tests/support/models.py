"""Small random models, written as Hugging Face folders."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<s>", "</s>", "<end>"]
BOS, EOS, END = range(3)
ALPHABET = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 \n.,:?+-=#"
VOCAB = 101  # more than the tokenizer knows, and divisible by no TP size
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

EXPERT_SIZES = {"hidden_size": 64, "intermediate_size": 96}  # vLLM's CPU kernel needs 32s
QWEN_EXPERTS = EXPERT_SIZES | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}

# `old_layout` writes rope_theta and rope_scaling, as the published checkpoints do.
MODELS = {
    "llama": {"family": "llama", "tie_word_embeddings": True},
    "llama3": {"family": "llama", "rope": LLAMA3, "old_layout": True},
    "qwen2": {"family": "qwen2", "hidden_size": 128, "rope": YARN, "old_layout": True},
    "qwen3": {"family": "qwen3", "tie_word_embeddings": True, "shard": True},
    "llama3-new": {"family": "llama", "rope": LLAMA3},
    "yarn-new": {"family": "qwen3", "rope": YARN},
    "linear": {"family": "llama", "rope": {"rope_type": "linear", "factor": 2.0}},
    "mistral": {"family": "mistral", "sliding_window": 200},
    "mixtral": {
        "family": "mixtral",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        **EXPERT_SIZES,
    },
    "qwen3_moe": {"family": "qwen3_moe", "norm_topk_prob": True, **QWEN_EXPERTS},
    "unnormalised": {"family": "qwen3_moe", "norm_topk_prob": False, **QWEN_EXPERTS},
    "one-kv-head": {"family": "qwen3", "num_key_value_heads": 1},
}
FAMILY_MODELS = ["llama", "llama3", "qwen2", "qwen3"]


def make_tokenizer():
    """One token for each character, and one merge. Its template and its encoder both add BOS."""
    vocabulary = {token: i for i, token in enumerate([*SPECIAL, *ALPHABET, "ab"])}
    core = Tokenizer(models.BPE(vocabulary, merges=[("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.Split("\n", "isolated")
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=["<end>"],
        chat_template=TEMPLATE,
    )


def write_model(folder, family, rope=None, old_layout=False, shard=False, seed=0, **settings):
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "head_dim": 32,  # not hidden_size / heads
        "intermediate_size": 80,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "tie_word_embeddings": False,
    } | settings
    rope_parameters = {"rope_type": "default", "rope_theta": 5000.0} | (rope or {})
    config = transformers.AutoConfig.for_model(family, rope_parameters=rope_parameters, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(1 + 0.2 * noise if "norm" in name else 0.1 * noise)
    model.generation_config.eos_token_id = [EOS, END]
    # The engine must not pick these up.
    model.generation_config.update(do_sample=True, top_k=5, repetition_penalty=1.5)
    model.save_pretrained(folder, max_shard_size="200KB" if shard else "1GB")
    make_tokenizer().save_pretrained(folder)
    if old_layout:
        edit_config(folder, rope_parameters=None, rope_theta=5000.0, rope_scaling=rope)
    return folder


def edit_config(folder, **changes):
    file = folder / "config.json"
    config = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({k: v for k, v in config.items() if v is not None}))


def load_model(folder):
    config = json.loads((folder / "config.json").read_text())
    auto = transformers.AutoModelForCausalLM
    if "vision_config" in config:
        auto = transformers.AutoModelForImageTextToText
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if config["model_type"] == "kimi_k2":  # for which transformers has no class
        options["config"] = transformers.DeepseekV3Config(**config | {"model_type": "deepseek_v3"})
    return auto.from_pretrained(folder, **options)
