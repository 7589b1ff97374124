"""Defines weight mappings, which say what Hugging Face tensors make up a Megatron parameter.

Loading, weight sync, LoRA, checkpoints and export all follow them, in both directions.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum


class ShardKind(Enum):
    """Says how a parameter is divided among tensor-parallel (TP) ranks."""

    WHOLE = "replicated"
    ROWS = "column parallel: each rank has its rows of each source, one after the other"
    COLUMNS = "row parallel: each rank has its columns"
    VOCAB = "by rows, after padding to a multiple of the ranks"
    QKV = "by rows, after interleaving the sources by key-value head"
    SORTED_ROWS = "as ROWS, after sorting the fused parts, which each source interleaves by head"
    EXPERT = "not divided: one rank of each expert-parallel group has all of it"

    @property
    def divides(self) -> bool:
        return self not in (ShardKind.WHOLE, ShardKind.EXPERT)


@dataclass(frozen=True)
class ParamMapping:
    """Says which Hugging Face tensors make up one Megatron parameter, and how it is divided.

    Within a decoder layer, names omit the layer's prefix.

    Attributes:
        megatron: the parameter's name. In an expert's names, `{}` stands for its number.
        shard: how TP divides it.
        sources: the Hugging Face tensors in it, each with its shape as names of `Family.sizes`.
            A tuple of names is a fused dimension, each of whose parts TP divides by itself.
        is_linear: whether it is a linear layer's weight. By default those that TP divides are.
        heads: for `QKV` and `SORTED_ROWS`, the name of the number of heads that interleave.
    """

    megatron: str
    shard: ShardKind
    sources: Mapping[str, tuple[str | tuple[str, ...], ...]]
    is_linear: bool | None = None
    heads: str = "kv_heads"

    @property
    def is_adapter(self) -> bool:
        return ".lora_" in self.megatron

    def adapters(self) -> tuple["ParamMapping", ...]:
        """Return the mappings of a linear layer's LoRA matrices A and B, named as in PEFT.

        Any other parameter has none.
        """
        module, _, kind = self.megatron.rpartition(".")
        is_matrix = kind == "weight" and self.shard not in (ShardKind.WHOLE, ShardKind.VOCAB)
        is_linear = is_matrix if self.is_linear is None else self.is_linear
        if not is_linear:
            return ()
        shapes = {name.removesuffix("weight"): shape for name, shape in self.sources.items()}
        a = {f"{name}lora_A.weight": ("lora_rank", shape[1]) for name, shape in shapes.items()}
        b = {f"{name}lora_B.weight": (shape[0], "lora_rank") for name, shape in shapes.items()}
        # The matrix that has the layer's divided dimension is divided in the same way.
        if self.shard is ShardKind.EXPERT:
            shard_a = shard_b = ShardKind.EXPERT
        elif self.shard is ShardKind.COLUMNS:
            shard_a = self.shard
            shard_b = ShardKind.WHOLE
        else:
            shard_a = ShardKind.WHOLE
            shard_b = self.shard
        return (
            ParamMapping(f"{module}.lora_a", shard_a, a),
            ParamMapping(f"{module}.lora_b", shard_b, b, heads=self.heads),
        )


def norm(megatron: str, source: str, size: str = "hidden") -> ParamMapping:
    """Return the weight mapping of a norm, given its module names in Megatron and Hugging Face."""
    return ParamMapping(f"{megatron}.weight", ShardKind.WHOLE, {f"{source}.weight": (size,)})


def linear(
    megatron: str, shard: ShardKind, source: str, *shape: str | tuple[str, ...]
) -> ParamMapping:
    """Return the weight mapping of a linear layer, given its names in Megatron and Hugging Face."""
    return ParamMapping(f"{megatron}.weight", shard, {f"{source}.weight": shape}, is_linear=True)


def gated_mlp(megatron: str, block: str, size: str) -> tuple[ParamMapping, ParamMapping]:
    """Return the weight mappings of a gated MLP or shared expert, of the inner width `size`."""
    fc1 = {f"{block}.{name}_proj.weight": (size, "hidden") for name in ("gate", "up")}
    return (
        ParamMapping(f"{megatron}.linear_fc1.weight", ShardKind.ROWS, fc1),
        linear(f"{megatron}.linear_fc2", ShardKind.COLUMNS, f"{block}.down_proj", "hidden", size),
    )


def router(block: str) -> ParamMapping:
    """Return the weight mapping of the MoE router in the Hugging Face module `block`."""
    sources = {f"{block}.gate.weight": ("experts", "hidden")}
    return ParamMapping("mlp.router.weight", ShardKind.WHOLE, sources)


def expert(block: str, gate: str, up: str, down: str) -> tuple[ParamMapping, ParamMapping]:
    """Return the weight mappings of one routed SwiGLU expert in the Hugging Face module `block`."""
    ours = "mlp.experts.local_experts.{}"
    theirs = block + ".experts.{}" if block else "experts.{}"
    fc1 = {f"{theirs}.{name}.weight": ("ffn", "hidden") for name in (gate, up)}
    fc2 = {f"{theirs}.{down}.weight": ("hidden", "ffn")}
    return (
        ParamMapping(f"{ours}.linear_fc1.weight", ShardKind.EXPERT, fc1),
        ParamMapping(f"{ours}.linear_fc2.weight", ShardKind.EXPERT, fc2),
    )


def qkv(kind: str, *columns: str, queries: str = "query_width") -> ParamMapping:
    """Map Hugging Face's query, key and value projections to Megatron's fused QKV projection.

    Args:
        kind: "weight" or "bias".
        columns: the name of the input's size, for a weight.
        queries: the name of the query projection's width.
    """
    rows = {"q": queries, "k": "kv_width", "v": "kv_width"}
    sources = {f"self_attn.{x}_proj.{kind}": (rows[x], *columns) for x in "qkv"}
    return ParamMapping(f"self_attention.linear_qkv.{kind}", ShardKind.QKV, sources)


EMBEDDING = ParamMapping(
    "embedding.word_embeddings.weight",
    ShardKind.VOCAB,
    {"model.embed_tokens.weight": ("vocab", "hidden")},
)
FINAL_NORM = norm("decoder.final_layernorm", "model.norm")
HEAD = ParamMapping("output_layer.weight", ShardKind.VOCAB, {"lm_head.weight": ("vocab", "hidden")})
VALUE_HEAD = ParamMapping(HEAD.megatron, ShardKind.WHOLE, {"score.weight": ("values", "hidden")})

ATTENTION_OUTPUT = linear(
    "self_attention.linear_proj", ShardKind.COLUMNS, "self_attn.o_proj", "hidden", "query_width"
)
ATTENTION = (qkv("weight", "hidden"), ATTENTION_OUTPUT)
QKV_BIAS = qkv("bias")
QK_NORMS = (
    norm("self_attention.q_layernorm", "self_attn.q_norm", "head_dim"),
    norm("self_attention.k_layernorm", "self_attn.k_norm", "head_dim"),
)
DENSE_MLP = gated_mlp("mlp", "mlp", "dense_ffn")
NORMS = (
    norm("input_layernorm", "input_layernorm"),
    norm("pre_mlp_layernorm", "post_attention_layernorm"),
)
OUTPUT_NORMS = (  # on what attention and the MLP add to the residual stream
    norm("attention_output_norm", "post_attention_layernorm"),
    norm("mlp_output_norm", "post_feedforward_layernorm"),
)
