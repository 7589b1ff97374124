"""For each model family, which Hugging Face tensors make up which Megatron parameter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum


class ShardKind(Enum):
    """How a parameter is divided among tensor-parallel ranks."""

    WHOLE = "every rank has all of it"
    ROWS = "each rank has its rows of each source, one after the other"
    COLUMNS = "each rank has its columns"
    VOCAB = "rows, after padding to a multiple of the ranks"
    QKV = "rows, after interleaving the sources by key-value head"
    EXPERT = "one rank of each expert-parallel group has all of it"

    @property
    def divides(self) -> bool:
        return self not in (ShardKind.WHOLE, ShardKind.EXPERT)


@dataclass(frozen=True)
class ParamMapping:
    megatron: str
    cut: ShardKind
    sources: Mapping[str, tuple[str, ...]]  # Hugging Face name -> the names of its dimensions

    @property
    def is_adapter(self) -> bool:
        return ".lora_" in self.megatron

    def adapters(self) -> tuple["ParamMapping", ...]:
        """LoRA's two matrices for each source of a linear layer, named as in PEFT."""
        module, _, kind = self.megatron.rpartition(".")
        if kind != "weight" or self.cut not in (ShardKind.QKV, ShardKind.ROWS, ShardKind.COLUMNS):
            return ()
        sizes = {name.removesuffix("weight"): shape for name, shape in self.sources.items()}
        down = {f"{name}lora_A.weight": ("lora_rank", shape[1]) for name, shape in sizes.items()}
        up = {f"{name}lora_B.weight": (shape[0], "lora_rank") for name, shape in sizes.items()}
        cuts = (
            (self.cut, ShardKind.WHOLE)
            if self.cut is ShardKind.COLUMNS
            else (ShardKind.WHOLE, self.cut)
        )
        return ParamMapping(f"{module}.lora_a", cuts[0], down), ParamMapping(
            f"{module}.lora_b", cuts[1], up
        )


@dataclass(frozen=True)
class Family:
    architecture: str
    layer: tuple[ParamMapping, ...]
    expert: tuple[ParamMapping, ...] = ()  # once for each expert, whose number replaces {}
    sizes: dict[str, str] = field(default_factory=dict)  # the config's names for some of the spec's

    def has(self, megatron_name: str) -> bool:
        return any(link.megatron == megatron_name for link in self.layer)


def _norm(megatron: str, source: str, size: str = "hidden") -> ParamMapping:
    return ParamMapping(f"{megatron}.weight", ShardKind.WHOLE, {f"{source}.weight": (size,)})


def _qkv(kind: str, *columns: str) -> ParamMapping:
    rows = {"q": "query_width", "k": "kv_width", "v": "kv_width"}
    sources = {f"self_attn.{x}_proj.{kind}": (rows[x], *columns) for x in "qkv"}
    return ParamMapping(f"self_attention.linear_qkv.{kind}", ShardKind.QKV, sources)


EMBEDDING = ParamMapping(
    "embedding.word_embeddings.weight",
    ShardKind.VOCAB,
    {"model.embed_tokens.weight": ("vocab", "hidden")},
)
FINAL_NORM = _norm("decoder.final_layernorm", "model.norm")
HEAD = ParamMapping("output_layer.weight", ShardKind.VOCAB, {"lm_head.weight": ("vocab", "hidden")})
VALUE_HEAD = ParamMapping(HEAD.megatron, ShardKind.WHOLE, {"score.weight": ("values", "hidden")})

QKV_BIAS = _qkv("bias")
QK_NORMS = (
    _norm("self_attention.q_layernorm", "self_attn.q_norm", "head_dim"),
    _norm("self_attention.k_layernorm", "self_attn.k_norm", "head_dim"),
)
# vLLM holds a module's tensors until it has them all, so a bias stays next to its weight.
# A model's fingerprint in checkpoints follows the order of its family's links.
_ATTENTION = (
    _qkv("weight", "hidden"),
    ParamMapping(
        "self_attention.linear_proj.weight",
        ShardKind.COLUMNS,
        {"self_attn.o_proj.weight": ("hidden", "query_width")},
    ),
)
_NORMS = (
    _norm("input_layernorm", "input_layernorm"),
    _norm("pre_mlp_layernorm", "post_attention_layernorm"),
)
_LLAMA = (
    *_ATTENTION,
    ParamMapping(
        "mlp.linear_fc1.weight",
        ShardKind.ROWS,
        {"mlp.gate_proj.weight": ("ffn", "hidden"), "mlp.up_proj.weight": ("ffn", "hidden")},
    ),
    ParamMapping(
        "mlp.linear_fc2.weight", ShardKind.COLUMNS, {"mlp.down_proj.weight": ("hidden", "ffn")}
    ),
    *_NORMS,
)


def _router(block: str) -> ParamMapping:
    return ParamMapping(
        "mlp.router.weight", ShardKind.WHOLE, {f"{block}.gate.weight": ("experts", "hidden")}
    )


def _expert(block: str, gate: str, up: str, down: str) -> tuple[ParamMapping, ParamMapping]:
    ours, theirs = "mlp.experts.local_experts.{}.linear_fc", block + ".experts.{}."
    first = {f"{theirs}{name}.weight": ("ffn", "hidden") for name in (gate, up)}
    return (
        ParamMapping(f"{ours}1.weight", ShardKind.EXPERT, first),
        ParamMapping(
            f"{ours}2.weight", ShardKind.EXPERT, {f"{theirs}{down}.weight": ("hidden", "ffn")}
        ),
    )


FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA),
    "qwen2": Family("Qwen2ForCausalLM", (QKV_BIAS, *_LLAMA)),
    "qwen3": Family("Qwen3ForCausalLM", (*_LLAMA, *QK_NORMS)),
    "mistral": Family("MistralForCausalLM", _LLAMA, sizes={"window": "sliding_window"}),
    "mixtral": Family(
        "MixtralForCausalLM",
        (*_ATTENTION, *_NORMS, _router("block_sparse_moe")),
        _expert("block_sparse_moe", "w1", "w3", "w2"),
        {"window": "sliding_window", "experts": "num_local_experts"},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        (*_ATTENTION, *_NORMS, *QK_NORMS, _router("mlp")),
        _expert("mlp", "gate_proj", "up_proj", "down_proj"),
        {"experts": "num_experts", "ffn": "moe_intermediate_size"},
    ),
}
