"""Runs transformers' model on a micro-batch, as the one pipeline stage that Megatron schedules.

Sequences are never packed into one row: only a model's own code could keep them apart there, and a
recurrent or convolutional layer does not. Each has a row of a batch, with padding after its end,
which no earlier token sees.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from megarl.distributed import device
from megarl.models import traces
from megarl.models.spec import ModelSpec
from megarl.training.fallback.probes import Logits, final_hidden_states
from megarl.training.logprobs import Vocabulary, chunk_columns, log_probs_and_entropy
from megarl.training.packing import MicroBatch

# A batch may have this much padding: a share of its tokens, and some that cost less than a pass.
_PADDING_SHARE = 1 / 8
_FREE_PADDING = 64
_BIAS_COLUMNS = 8  # keeps the rows of a matrix aligned for tensor cores


def similar_lengths(lengths: list[int]) -> list[list[int]]:
    """Split sequences into batches with little padding, and return the indices in each."""
    batches: list[list[int]] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tokens += lengths[index]
        room = tokens * (1 + _PADDING_SHARE) + _FREE_PADDING
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= room:
            batches[-1].append(index)
        else:
            batches.append([index])
            tokens = lengths[index]
    return batches


class TransformersChunk(torch.nn.Module):
    """Gives transformers' model the interface of a `ModelChunk`.

    Args:
        model: with its weights loaded, and in evaluation mode, which has no dropout.
        logits: how it makes logits from its LM head's output.
        recomputes: keeps only each layer's input for the backward pass.
    """

    model_type = ModelType.encoder_or_decoder
    # A parameter that a rank's tokens do not use, such as an expert, gets no gradient there.
    may_skip_parameters = True

    def __init__(self, spec: ModelSpec, model: Any, logits: Logits, recomputes: bool) -> None:
        super().__init__()
        self.spec = spec
        # Megatron spares vectors and "*.bias" from weight decay, by a parameter's first name.
        self.undecayed = torch.nn.ModuleList(
            torch.nn.ParameterDict({"bias": parameter})
            for name, parameter in model.named_parameters()
            if parameter.ndim != 1 and name.endswith(("bias", "norm.weight"))
        )
        self.model = model
        dtype = model.get_input_embeddings().weight.dtype
        self.config = TransformerConfig(
            num_layers=spec.layers,
            hidden_size=spec.hidden,
            num_attention_heads=1,
            params_dtype=dtype,
            bf16=dtype == torch.bfloat16,
            variable_seq_lengths=True,
            moe_token_dispatcher_type="alltoall",  # variable lengths ask for it
            calculate_per_token_loss=True,  # Megatron then sums, and the loss alone divides
        )
        tp = parallel_state.get_tensor_model_parallel_group()
        self.vocabulary = Vocabulary(0, logits.vocabulary, tp, cap=logits.cap)
        self._logit_scale = logits.scale
        if recomputes:  # transformers' own switch works only in training mode
            for layer in traces.decoder_layers(model):
                layer.forward = functools.partial(
                    checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
                )

    def set_input_tensor(self, _: Any) -> None:
        """Take the hidden states of an earlier pipeline stage, of which there is none."""

    def inputs(self, micro: MicroBatch, with_routes: bool = False) -> dict[str, Any]:
        """Return the keyword arguments with which the model is called for a micro-batch."""
        assert micro.layout.is_flat
        lengths = [segment.length for segment in micro.layout.segments]
        return {"sequences": micro.input_ids().split(lengths)}

    def forward(self, sequences: list[torch.Tensor]) -> torch.Tensor:
        """Return the final hidden states [tokens, hidden] of some sequences, one after another."""
        hidden = {}
        for indices in similar_lengths(list(map(len, sequences))):
            ids = pad_sequence([sequences[index] for index in indices], batch_first=True)
            rows = final_hidden_states(self.model, ids).unbind()
            for index, row in zip(indices, rows, strict=True):
                hidden[index] = row[: len(sequences[index])]
        return torch.cat([hidden[index] for index in sorted(hidden)])

    def head(
        self, hidden: torch.Tensor, micro: MicroBatch, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return each trained token's log-prob and the entropy, or a critic's value and None."""
        targets = micro.targets
        hidden = hidden.index_select(0, targets.positions)
        of_tokens = functools.partial(torch.index_select, dim=0, index=targets.predictions)
        if self.spec.values:
            return of_tokens(hidden.float() @ self.model.score.weight[0].float()), None
        head = self.model.get_output_embeddings()
        weight = head.weight
        if head.bias is not None:  # it is the weight of a further input, which is always 1
            hidden = F.pad(hidden, (0, _BIAS_COLUMNS), value=1.0)
            weight = torch.cat([weight, F.pad(head.bias[:, None], (0, _BIAS_COLUMNS - 1))], dim=1)
        log_probs, entropy = log_probs_and_entropy(
            hidden,
            weight,
            targets.tokens,
            self.vocabulary,
            temperature / self._logit_scale,
            chunk_columns=chunk_columns(len(hidden), device.logits_per_chunk()),
            kept_chunks=device.kept_logit_chunks(),
        )
        return of_tokens(log_probs), of_tokens(entropy)
