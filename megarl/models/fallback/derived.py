"""Derives the `Family` of a model type that has no file, from transformers.

Its tensors keep the names that its files have. Their names and shapes are exact. The sizes that
only decide memory and time, such as that of a recurrent state, are estimates.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from megarl.compat import vllm_config
from megarl.models import traces
from megarl.models.fallback import classes
from megarl.models.fallback.pieces import Piece, saved_pieces
from megarl.models.families import Family, LayerSpec
from megarl.models.mixers import Mixer
from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError

_UNLIMITED_CONTEXT = 32768  # for a model without positions, such as BLOOM or Mamba
# What configs call these sizes.
_CONTEXT = ("max_position_embeddings", "max_seq_len", "seq_length")
_STATE_WIDTH = ("state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim")
_CHOSEN_EXPERTS = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")
_EXTRA_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class DerivedMixer(Mixer):
    """Describes a layer of transformers' that attends, or has a recurrent state, or both."""

    attends: bool
    state: int

    def cache_width(self, spec: ModelSpec, tensor_parallel: int, on_gpu: bool) -> int:
        return super().cache_width(spec, tensor_parallel, on_gpu) if self.attends else 0

    def state_size(self, spec: ModelSpec) -> int:
        return self.state

    def flops(self, spec: ModelSpec, tokens: int, attended_pairs: int) -> int:
        attention = super().flops(spec, tokens, attended_pairs) if self.attends else 0
        return attention + 4 * tokens * self.state

    def engine_arguments(self, on_gpu: bool) -> dict[str, Any]:
        if on_gpu:
            return {}
        # The CPU's rotary kernel is silently wrong for some layouts of heads.
        arguments: dict[str, Any] = {
            "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}
        }
        if self.state:  # a prefix cache of states needs chunked prefill, which is off on a CPU
            arguments["enable_prefix_caching"] = False
        return arguments


class DerivedFamily(Family):
    """Describes one model by looking at transformers' modules for it.

    Args:
        whole: transformers' config, which may have the text model's inside.

    Attributes:
        hf: the text model's config.
        pieces: where each of its tensors lies in transformers' model. A tied one is listed once.
        fixed: the names of those that are never trained, such as a router's choice bias.
        adapted: the names of the weights that LoRA adapts.
    """

    def __init__(self, whole: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        self._whole = whole
        self.hf = whole if whole.is_encoder_decoder else whole.get_text_config(decoder=True)
        if self.hf is not whole and hasattr(whole, "tie_word_embeddings"):
            self.hf.tie_word_embeddings = whole.tie_word_embeddings
        model = self._model = classes.outline(self.hf)
        self.layers = traces.decoder_layers(model)
        self._layers_path = classes.path_of(model, self.layers) + "."
        conversions = get_model_conversion_mapping(model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]

        saved = saved_pieces(model)
        ties = model.all_tied_weights_keys
        self._name_of = {piece.parameter: name for name, piece in saved.items()}
        self._copies = {name for name, piece in saved.items() if piece.parameter in ties}
        self.pieces = {name: piece for name, piece in saved.items() if name not in self._copies}
        tensors = model.state_dict(keep_vars=True)
        self.fixed = {
            name
            for name, piece in self.pieces.items()
            if not tensors[piece.parameter].requires_grad
        }
        self.adapted = {self._name_of[f"{path}.weight"] for path in self._adapted_modules()}
        self.adapted -= self._copies

        head = _weight_name(model, model.get_output_embeddings())
        embedding = _weight_name(model, model.get_input_embeddings())
        self.is_tied = tensors[head] is tensors[embedding]
        self._head_path = head.removesuffix("weight")
        named = (whole.architectures or [""])[0]
        is_causal = named.endswith(("ForCausalLM", "LMHeadModel"))  # vLLM may know only this name
        # What a family with a file has on its class:
        vars(self).update(
            model_type=whole.model_type,
            architecture=named if is_causal else type(model).__name__,
            head_name=self._name_of[head],
            embedding_name=self._name_of[embedding],
            input_major={name for name in self.adapted if self._is_input_major(name)},
        )
        if self.hf is not whole:
            vars(self).update(text_architecture=type(model).__name__, prefixes=self._prefixes())

    def __reduce__(self) -> tuple[Any, ...]:
        return DerivedFamily, (self._whole,)

    def layer(self, hf: Any, index: int) -> LayerSpec:
        modules = list(self.layers[index].modules())
        attends = any("Attention" in type(module).__name__ for module in modules)
        state = sum(
            module.in_channels * (module.kernel_size[0] + _first_of(hf, _STATE_WIDTH))
            for module in modules
            if isinstance(module, torch.nn.Conv1d)
        )
        return LayerSpec((), mixer=DerivedMixer(attends or not state, state))

    def sizes(self, hf: Any) -> dict[str, int]:
        vocab, hidden = self.pieces.get(self.head_name, self.pieces[self.embedding_name]).shape
        heads = _first_of(hf, ("num_attention_heads", "num_heads")) or 1
        head_dim = _first_of(hf, ("head_dim",)) or hf.hidden_size // heads
        if getattr(hf, "kv_lora_rank", None):  # latent attention
            head_dim = _first_of(hf, ("qk_nope_head_dim",)) + _first_of(hf, ("qk_rope_head_dim",))
        context = _first_of(hf, _CONTEXT) or _UNLIMITED_CONTEXT
        rope = getattr(hf, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this, a position depends on the length
            context = rope.get("original_max_position_embeddings", context)
        # A gated MLP with the weights that a token meets in a layer, and its copies for experts.
        width = max(self.active_elements) / (3 * hidden) + _first_of(hf, _CHOSEN_EXPERTS) * hidden
        return {
            "hidden": hidden,
            "ffn": math.ceil(width / heads) * heads,
            "heads": heads,
            "kv_heads": _first_of(hf, ("num_key_value_heads",)) or heads,
            "head_dim": head_dim,
            "vocab": vocab,
            "context": context,
        }

    @cached_property
    def active_elements(self) -> list[int]:
        """Count for each layer the elements of the matrices that one token is multiplied by."""

        def active(name: str, matrix: torch.Tensor) -> int:
            if _is_stack_of_experts(name, matrix):
                return matrix[0].numel() * (_first_of(self.hf, _CHOSEN_EXPERTS) or len(matrix))
            return matrix.numel() if matrix.ndim > 1 else 0

        return [sum(active(*each) for each in layer.named_parameters()) for layer in self.layers]

    @cached_property
    def has_experts(self) -> bool:
        return any(map(_expert_blocks, self.layers))

    def layer_of(self, piece: Piece) -> int | None:
        """Return the index of the decoder layer that a tensor belongs to, if it belongs to one."""
        if not piece.parameter.startswith(self._layers_path):
            return None
        return int(piece.parameter.removeprefix(self._layers_path).split(".")[0])

    def is_of_head(self, piece: Piece) -> bool:
        return piece.parameter.startswith(self._head_path)

    def renamed(self, name: str) -> str:
        if self.text_architecture or name in self.pieces:
            return name
        for prefix in ("", self._model.base_model_prefix + "."):  # GPT-2's files leave it out
            parameter = prefix + name
            if parameter in self.pieces or parameter in self._copies:
                return parameter
            for renaming in self._renamings:
                parameter, _ = renaming.rename_source_key(parameter)
            if parameter in self._name_of:
                return parameter if parameter in self._stacked else self._name_of[parameter]
        return name

    def container(self, name: str) -> tuple[Piece, tuple[int, ...]] | None:
        piece = self.pieces[name]
        shape = self._stacked.get(piece.parameter)
        return (piece, shape) if shape else None

    def in_memory(self, name: str) -> str:
        module, dot, matrix = name.partition(".lora_")
        return self.pieces[f"{module}.weight"].parameter.removesuffix(".weight") + dot + matrix

    def is_carried(self, hf: Any, name: str) -> bool:
        if self.text_architecture:
            return not name.startswith(tuple(self.prefixes.values()))
        count = len(self.layers)
        extra = range(count, count + _first_of(hf, _EXTRA_LAYERS))  # for multi-token prediction
        if name.startswith(("mtp", *(f"{self._layers_path}{index}." for index in extra))):
            return True
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        return not self.is_redundant(name) and any(re.search(each, name) for each in ignored)

    def may_carry(self, hf: Any) -> bool:
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        has_others = not all(self.is_redundant("." + each.replace("cross", "")) for each in ignored)
        return bool(self.text_architecture or _first_of(hf, _EXTRA_LAYERS) or has_others)

    def is_redundant(self, name: str) -> bool:
        # Older files hold the attention's causal mask.
        is_mask = re.search(r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$", name)
        return bool(is_mask) or name in self._copies or super().is_redundant(name)

    def engine_settings(self, hf: Any) -> dict[str, Any]:
        settings = vllm_config.adjustments(hf)
        if not self.text_architecture and hf.architectures != [self.architecture]:
            settings["architectures"] = [self.architecture]
        return settings

    @cached_property
    def _stacked(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the parameters that hold several of the files' tensors."""
        tensors = self._model.state_dict()
        names = {piece.parameter for piece in self.pieces.values() if piece.start}
        return {name: tuple(tensors[name].shape) for name in names}

    def _adapted_modules(self) -> Iterator[str]:
        """Yield the names of the linear layers that get LoRA adapters.

        As with a family's file, a block of experts has none. A recurrent layer's
        kernels read its other projections' weights themselves, so only its first gets one.
        """
        for index, layer in enumerate(self.layers):
            # Nemotron-H calls every block "mixer", so each layer is asked for its own.
            expert_blocks = _expert_blocks(layer)
            for name, module in layer.named_modules():
                if type(module).__name__ not in ("Linear", "Conv1D", "FalconLinear"):
                    continue
                parent, _, kind = name.rpartition(".")
                siblings = layer.get_submodule(parent).children()
                is_recurrent = any(isinstance(each, torch.nn.Conv1d) for each in siblings)
                if is_recurrent and not kind.startswith(("in_proj", "q_", "k_", "v_")):
                    continue
                if name.split(".")[0] not in expert_blocks:
                    yield f"{self._layers_path}{index}.{name}"

    def _is_input_major(self, name: str) -> bool:
        module = self._model.get_submodule(self.pieces[name].parameter.removesuffix(".weight"))
        return not isinstance(module, torch.nn.Linear)

    def _prefixes(self) -> dict[str, str]:
        """Find how the text model's names start in the files of the model with all its towers."""
        whole = classes.outline(self._whole, is_whole=True)
        saved = saved_pieces(whole)
        name_of = {piece.parameter: name for name, piece in saved.items()}
        ends = {
            self.embedding_name: whole.get_input_embeddings(),
            self.head_name: whole.get_output_embeddings(),
        }
        prefixes = {}
        for own, module in ends.items():
            start, _, rest = own.partition(".")
            prefixes[f"{start}."] = name_of[_weight_name(whole, module)].removesuffix(rest)
        return prefixes


def _weight_name(model: Any, module: Any) -> str:
    """Return the name of the matrix of a model's embedding or LM head."""
    if getattr(module, "weight", None) is None:
        raise UserError(
            f"model.path: the embedding or the LM head of a {model.config.model_type} model is not "
            "one matrix. To add a family, see docs/families.md."
        )
    return f"{classes.path_of(model, module)}.weight"


def _expert_blocks(layer: torch.nn.Module) -> set[str]:
    """Return what a layer calls its modules with experts, such as "mlp"."""
    return {name.split(".")[0] for name, _ in layer.named_parameters() if "experts" in name}


def _is_stack_of_experts(name: str, parameter: torch.Tensor) -> bool:
    return "experts" in name and parameter.ndim == 3


def _first_of(hf: Any, names: tuple[str, ...]) -> int:
    """Return the first of some sizes that a config has, or 0. A list gives its largest."""
    for name in names:
        size = vars(hf).get(name) or getattr(hf, name, None)
        if size:
            return int(max(size) if isinstance(size, list | tuple) else size)
    return 0
