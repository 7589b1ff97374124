"""Log-probs and entropy from hidden states, without ever holding tokens x vocabulary."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Vocabulary:
    """This tensor-parallel rank's part of the vocabulary."""

    start: int
    size: int  # without the padding rows, which must get no probability
    group: dist.ProcessGroup

    def reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        if self.group.size() > 1:
            dist.all_reduce(tensor, op, self.group)
        return tensor


def log_probs_and_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    vocabulary: Vocabulary,
    temperature: float,
    chunk_tokens: int,
    kept_chunks: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradient of `hidden` is this rank's part; the caller sums it over the ranks."""
    log_probs, entropy = _ChunkedSoftmax.apply(
        hidden, weight, targets, vocabulary, temperature, chunk_tokens, kept_chunks
    )
    return log_probs, entropy


def _logits(hidden: torch.Tensor, weight: torch.Tensor, temperature: float) -> torch.Tensor:
    logits = (hidden @ weight.T).float()
    return logits if temperature == 1 else logits.div_(temperature)


class _ChunkedSoftmax(torch.autograd.Function):
    """Keeps a fixed number of chunks, and computes the others' logits again in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        vocabulary: Vocabulary,
        temperature: float,
        chunk_tokens: int,
        kept_chunks: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        columns = (targets.long() - vocabulary.start)[:, None]
        is_mine = (columns >= 0) & (columns < vocabulary.size)
        columns = columns * is_mine
        chunks = [slice(i, i + chunk_tokens) for i in range(0, len(hidden), chunk_tokens)]
        top = hidden.new_empty(len(hidden), dtype=torch.float32)
        sums = top.new_empty(3, len(hidden))
        ctx.kept = deque(maxlen=kept_chunks if any(ctx.needs_input_grad) else 0)
        for chunk in chunks:
            logits = _logits(hidden[chunk], weight[: vocabulary.size], temperature)
            top[chunk] = vocabulary.reduce(logits.amax(dim=1), dist.ReduceOp.MAX)
            logits -= top[chunk, None]
            sums[0, chunk] = (logits.gather(1, columns[chunk]) * is_mine[chunk]).squeeze(1)
            exponentials = logits.exp()
            sums[1, chunk] = exponentials.sum(dim=1)
            sums[2, chunk] = logits.mul_(exponentials).sum(dim=1)
            ctx.kept.append(exponentials)
        picked, total, weighted = vocabulary.reduce(sums)
        entropy = total.log() - weighted / total
        ctx.save_for_backward(hidden, weight, columns, is_mine, top, total, entropy)
        ctx.settings = vocabulary.size, temperature, chunks
        ctx.set_materialize_grads(False)
        return picked - total.log(), entropy

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, columns, is_mine, top, total, entropy = ctx.saved_tensors
        size, temperature, chunks = ctx.settings
        by_log_prob = (torch.zeros_like(entropy) if grads[0] is None else grads[0]) / temperature
        grad_hidden = torch.empty_like(hidden)
        is_trained = ctx.needs_input_grad[1]
        grad_weight = torch.zeros_like(weight[: None if is_trained else 0], dtype=torch.float32)
        for chunk in reversed(chunks):
            factor = -by_log_prob[chunk, None]
            if ctx.kept and grads[1] is None:
                grad = ctx.kept.pop().mul_(factor / total[chunk, None])
            else:
                log_probs = _logits(hidden[chunk], weight[:size], temperature)
                log_probs -= top[chunk, None] + total[chunk, None].log()
                if grads[1] is not None:
                    by_entropy = grads[1][chunk, None] / temperature
                    factor = factor - by_entropy * (log_probs + entropy[chunk, None])
                grad = log_probs.exp_().mul_(factor)
            grad.scatter_add_(1, columns[chunk], by_log_prob[chunk, None] * is_mine[chunk])
            grad = grad.to(weight.dtype)
            grad_hidden[chunk] = grad @ weight[:size]
            if is_trained and weight.dtype == torch.float32:
                grad_weight[:size].addmm_(grad.T, hidden[chunk])
            elif is_trained:
                grad_weight[:size] += grad.T @ hidden[chunk]
        by_weight = grad_weight.to(weight.dtype) if is_trained else None
        return grad_hidden, by_weight, None, None, None, None, None
