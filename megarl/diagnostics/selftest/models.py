"""Writes small random models, and computes reference results in transformers."""

import copy
import json
import math
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.core_model_loading import revert_weight_conversion

from megarl.config import ActorConfig
from megarl.diagnostics.selftest.families import FAMILIES
from megarl.models import families
from megarl.models.spec import ModelSpec
from megarl.types import Sequence

VOCABULARY = 257  # the bytes and an end of text. No TP size divides it.
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "head_dim": 64,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": VOCABULARY - 1,
    "bos_token_id": 0,
    "pad_token_id": VOCABULARY - 1,
}
_COUNTS_OF_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


def has_experts(family: str) -> bool:
    """Return whether the selftest's model of this family is a mixture of experts."""
    return any(map(FAMILIES[family].get, _COUNTS_OF_EXPERTS))


def write_random_model(folder: Path, family: str, actor: ActorConfig, engine_tp: int) -> None:
    """Save a small random model, whose sizes the parallel layout divides, and a byte tokenizer."""
    shape: dict[str, Any] = copy.deepcopy(_SHAPE | FAMILIES[family])
    tp = math.lcm(actor.tensor_parallel, engine_tp)
    layers = max(4, actor.stages)
    heads = math.lcm(4, tp, actor.tensor_parallel * actor.context_parallel)
    shape |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    shape["intermediate_size"] = math.lcm(256, 32 * tp)
    if "layer_types" in shape:
        shape["layer_types"] = (shape["layer_types"] * layers)[:layers]
    if shape["head_dim"] is None:
        shape["hidden_size"] = 32 * heads
    if "hidden_size_per_layer_input" in shape:
        shape["vocab_size_per_layer_input"] = VOCABULARY
    if "kv_lora_rank" in shape:
        shape["num_key_value_heads"] = heads
    if "linear_num_key_heads" in shape:
        shape["linear_num_key_heads"] = math.lcm(2, tp)
        shape["linear_num_value_heads"] = math.lcm(heads, 2 * shape["linear_num_key_heads"])
    for key in filter(shape.get, _COUNTS_OF_EXPERTS):
        shape[key] = math.lcm(shape[key], actor.expert_parallel)
        shape["moe_intermediate_size"] = math.lcm(128, 32 * tp)
    given = {key: value for key, value in shape.items() if value is not None}
    config = transformers.AutoConfig.for_model(
        families.FAMILIES[family].known_as or family, **given
    )
    model: Any = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.state_dict().items():  # large enough for every weight to matter
            noise = torch.randn(weight.shape, generator=generator)
            is_near_one = "norm" in name and weight.any()  # some norms add the 1 themselves
            weight.copy_(1 + 0.2 * noise if is_near_one else 0.06 * noise)
    set_scales(model)
    # Several tokens end an answer, so that lengths vary around 30.
    model.generation_config.eos_token_id = list(range(VOCABULARY - 8, VOCABULARY))
    save_model(model, folder, family)

    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    core = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(symbols)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer: Any = transformers.PreTrainedTokenizerFast
    tokenizer(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)


@torch.no_grad()
def set_scales(model: Any) -> None:
    """Bring the scales among a Gemma 4's random weights to the size that a trained model's have."""
    if not model.config.model_type.startswith("gemma4"):
        return
    for name, weight in model.state_dict().items():
        if name.endswith(("scale", "layer_scalar")):
            weight.mul_(3).exp_()
        elif name.endswith("k_norm.weight"):  # nothing else scales the attention's logits
            weight.div_(math.sqrt(len(weight)))


def save_model(model: Any, folder: Path, family: str) -> None:
    """Save transformers' model under a family's `model_type`, which transformers may not know."""
    model.save_pretrained(folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"model_type": family}))


def random_sequences() -> list[Sequence]:
    """Return the same random sequences on every rank: three groups, each with one prompt.

    Each sequence has a `weight` field.
    """
    rng = random.Random(0)
    sequences = []
    for prompt_length, lengths in ((12, (1, 9, 40)), (1, (33, 2)), (45, (7, 7, 20))):
        prompt = rng.choices(range(VOCABULARY - 1), k=prompt_length)
        for length in lengths:
            tokens = prompt + rng.choices(range(VOCABULARY - 1), k=length)
            mask = [0] * prompt_length + [1] * length
            sequences.append(Sequence(tokens, mask, {"weight": rng.uniform(-1, 2)}))
    return sequences


def plain_results(
    folder: Path, sequences: list[Sequence]
) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
    """Compute log-probs and gradients with plain transformers, in float32 on the CPU.

    Returns:
        Each sequence's log-probs [length], and by parameter name the gradient of their negated
        weighted mean.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=ModelSpec.read(folder).hf_config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    rows = []
    for sequence in sequences:
        tokens = torch.tensor(sequence.tokens)
        table = model(tokens[None]).logits[0, :-1].log_softmax(-1)
        picked = torch.cat([torch.zeros(1), table.gather(1, tokens[1:, None])[:, 0]])
        rows.append(picked * torch.tensor(sequence.loss_mask))
    sums = [-s.fields["weight"] * row.sum() for s, row in zip(sequences, rows, strict=True)]
    loss = torch.stack(sums).sum() / sum(sum(sequence.loss_mask) for sequence in sequences)
    names, weights = zip(*model.named_parameters(), strict=True)
    gradients = dict(zip(names, torch.autograd.grad(loss, weights), strict=True))
    if any("experts" in name for name in names):  # fused in memory, and apart in the files
        gradients = revert_weight_conversion(model, gradients)
    return [row.detach() for row in rows], gradients
