"""For each model family, which Hugging Face tensors make up which Megatron parameter."""

from dataclasses import dataclass
from enum import Enum


class Cut(Enum):
    """How a parameter is divided among tensor-parallel ranks."""

    WHOLE = "every rank has all of it"
    ROWS = "each rank has its rows of each source, one after the other"
    COLUMNS = "each rank has its columns"
    VOCAB = "rows, after padding to a multiple of the ranks"
    QKV = "rows, after interleaving the sources by key-value head"


@dataclass(frozen=True)
class Link:
    megatron: str
    cut: Cut
    sources: dict[str, tuple[str, ...]]  # Hugging Face name -> the names of its dimensions


@dataclass(frozen=True)
class Family:
    architecture: str
    layer: tuple[Link, ...]

    def has(self, megatron_name: str) -> bool:
        return any(link.megatron == megatron_name for link in self.layer)


def _norm(megatron: str, source: str, size: str = "hidden") -> Link:
    return Link(f"{megatron}.weight", Cut.WHOLE, {f"{source}.weight": (size,)})


def _qkv(kind: str, *columns: str) -> Link:
    rows = {"q": "query_width", "k": "kv_width", "v": "kv_width"}
    sources = {f"self_attn.{x}_proj.{kind}": (rows[x], *columns) for x in "qkv"}
    return Link(f"self_attention.linear_qkv.{kind}", Cut.QKV, sources)


EMBEDDING = Link(
    "embedding.word_embeddings.weight",
    Cut.VOCAB,
    {"model.embed_tokens.weight": ("vocab", "hidden")},
)
FINAL_NORM = _norm("decoder.final_layernorm", "model.norm")
HEAD = Link("output_layer.weight", Cut.VOCAB, {"lm_head.weight": ("vocab", "hidden")})
VALUE_HEAD = Link(HEAD.megatron, Cut.WHOLE, {"score.weight": ("values", "hidden")})

QKV_BIAS = _qkv("bias")
QK_NORMS = (
    _norm("self_attention.q_layernorm", "self_attn.q_norm", "head_dim"),
    _norm("self_attention.k_layernorm", "self_attn.k_norm", "head_dim"),
)
# vLLM holds a module's tensors until it has them all, so a bias stays next to its weight.
_LLAMA = (
    _qkv("weight", "hidden"),
    Link(
        "self_attention.linear_proj.weight",
        Cut.COLUMNS,
        {"self_attn.o_proj.weight": ("hidden", "query_width")},
    ),
    Link(
        "mlp.linear_fc1.weight",
        Cut.ROWS,
        {"mlp.gate_proj.weight": ("ffn", "hidden"), "mlp.up_proj.weight": ("ffn", "hidden")},
    ),
    Link("mlp.linear_fc2.weight", Cut.COLUMNS, {"mlp.down_proj.weight": ("hidden", "ffn")}),
    _norm("input_layernorm", "input_layernorm"),
    _norm("pre_mlp_layernorm", "post_attention_layernorm"),
)

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA),
    "qwen2": Family("Qwen2ForCausalLM", (QKV_BIAS, *_LLAMA)),
    "qwen3": Family("Qwen3ForCausalLM", (*_LLAMA, *QK_NORMS)),
}
