"""Computes log-probs and entropy from hidden states, without holding all logits at once.

The vocabulary is split into chunks, and each chunk gets its own softmax. Chunks then merge as the
blocks of an online softmax do (Milakov and Gimelshein, 2018), and so do the tensor-parallel ranks'
shards, in one collective. Because a chunk has all tokens, one matrix product gives the final
gradient of its rows of the LM head, and nothing of the head's size is accumulated.

Under top-k or top-p the softmax is over the tokens that they keep (nucleus.py), and the target.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megarl.compat.torch_matmul import product, weight_gradient
from megarl.training import kernels
from megarl.training.kernels import softmax
from megarl.training.nucleus import Truncation, floor_of

_COLUMN_ALIGNMENT = 64  # for tensor cores
_SORTING_COPIES = 8  # about this many tensors of the logits' size exist while `floor_of` runs


@dataclass(frozen=True)
class Vocabulary:
    """Describes one tensor-parallel rank's shard of the vocabulary, and the softmax over it.

    Attributes:
        start: the id of the shard's first token.
        size: without the padding rows, which must get no probability.
        truncation: the sampler's top-k and top-p, if any.
        merged_tokens: ids that count as one token. Each gets the log-prob of them all together.
            That needs a softmax without truncation, and has no gradient.
        cap: if set, each logit becomes cap * tanh(logit / cap), before the temperature.
    """

    start: int
    size: int
    group: dist.ProcessGroup
    truncation: Truncation | None = None
    merged_tokens: tuple[int, ...] = ()
    cap: float | None = None


def chunk_columns(tokens: int, logits_per_chunk: int) -> int:
    """Return how many tokens of the vocabulary give a chunk about `logits_per_chunk` logits."""
    blocks = logits_per_chunk // max(1, tokens) // _COLUMN_ALIGNMENT
    return max(1, blocks) * _COLUMN_ALIGNMENT


def log_probs_and_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    vocabulary: Vocabulary,
    temperature: float,
    chunk_columns: int,
    kept_chunks: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each target's log-prob and the entropy of softmax(hidden @ weight.T / temperature).

    Args:
        hidden: [tokens, hidden]. Its gradient is this rank's part, which the caller sums over TP.
        weight: this rank's shard of the LM head, [padded shard of the vocabulary, hidden].
        targets: token ids, [tokens].
        chunk_columns: how much of the vocabulary to handle at once.
        kept_chunks: how many chunks' worth of float32 to keep. The backward pass recomputes the
            rest.

    Returns:
        Two float32 tensors [tokens], the same on all TP ranks.
    """
    function = _FusedSoftmax if kernels.is_used("log_probs", hidden) else _ChunkedSoftmax
    log_probs, entropy = function.apply(
        hidden, weight, targets, vocabulary, temperature, chunk_columns, kept_chunks
    )
    if vocabulary.merged_tokens:
        assert not vocabulary.truncation and not log_probs.requires_grad
        log_probs = log_probs - _share_of_merged(hidden, weight, targets, vocabulary, temperature)
    return log_probs, entropy


def _share_of_merged(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    vocabulary: Vocabulary,
    temperature: float,
) -> torch.Tensor:
    """Return each target's log-prob given that it is one of `merged_tokens`, or 0 if it is not."""
    ids = vocabulary.merged_tokens
    rows = weight.new_zeros(len(ids), weight.shape[1])
    for row, token in zip(rows, ids, strict=True):
        if vocabulary.start <= token < vocabulary.start + vocabulary.size:
            row.copy_(weight[token - vocabulary.start])
    logits = _logits(hidden, rows, temperature, vocabulary.cap)  # 0 for the tokens of other shards
    if vocabulary.group.size() > 1:
        dist.all_reduce(logits, group=vocabulary.group)
    is_target = torch.stack([targets == token for token in ids], dim=1)
    return (logits.log_softmax(dim=1) * is_target).sum(dim=1)


def _capped(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    """Soft-cap logits in place. Each step rounds to their own dtype, as in the engine."""
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def _slope_of_cap(capped: torch.Tensor, cap: float) -> torch.Tensor:
    """Return the derivative of `_capped` in float32, from its result."""
    return (capped.float() / cap).square_().neg_().add_(1)


def _logits(
    hidden: torch.Tensor, weight: torch.Tensor, temperature: float, cap: float | None
) -> torch.Tensor:
    """Return float32 logits [tokens, rows of `weight`], capped and divided by the temperature."""
    if hidden.dtype == torch.float32:
        return _capped(product(hidden / temperature, weight.T), cap and cap / temperature)
    rounded = _capped(hidden @ weight.T, cap)  # to 16 bits first, as the engine's product is
    if temperature == 1:
        return rounded.float()
    return rounded / hidden.new_full((1, 1), temperature, dtype=torch.float32)  # casts and divides


def _floors(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    vocabulary: Vocabulary,
    temperature: float,
    budget: int,
) -> torch.Tensor | None:
    """Return for each token the logit below which top-k and top-p truncate, [tokens, 1], if any.

    Args:
        budget: about how many logits may be in memory at a time.
    """
    if not vocabulary.truncation or not len(hidden):
        return None
    # By the padded shard, which has one size on all ranks, so that their collectives match.
    rows = max(budget // len(weight) // _SORTING_COPIES, _COLUMN_ALIGNMENT)
    floors = []
    for block in hidden.split(rows):
        logits = _logits(block, weight[: vocabulary.size], temperature, vocabulary.cap)
        floors.append(floor_of(logits, vocabulary.truncation, vocabulary.group))
    return torch.cat(floors)


def _truncated(
    logits: torch.Tensor,
    floors: torch.Tensor | None,
    columns: torch.Tensor,
    is_inside: torch.Tensor,
) -> torch.Tensor:
    """Mask the logits below each token's top-k or top-p threshold in place, except the target's.

    The target was sampled, and rounding or an update may since have moved it just below the
    threshold.
    """
    if floors is None:
        return logits
    is_out = logits < floors
    is_out.scatter_(1, columns, is_out.gather(1, columns) & ~is_inside)
    return logits.masked_fill_(is_out, softmax.MASKED_LOGIT)


def _merge(parts: torch.Tensor) -> torch.Tensor:
    """Combine the softmaxes over disjoint parts of the vocabulary into the one over their union.

    `parts` is [parts, 3, tokens] and the result [3, tokens]. The three are the logsumexp of the
    logits, the target's log-prob (-inf where the target is in another part), and the entropy.
    """
    logsumexp, log_prob, entropy = parts.unbind(1)
    log_mass = logsumexp.log_softmax(dim=0)  # each part's share of the probability
    return torch.stack(
        [
            logsumexp.logsumexp(dim=0),
            (log_prob + log_mass).amax(dim=0),
            (log_mass.exp() * (entropy - log_mass)).sum(dim=0),
        ]
    )


def _merge_with_other_ranks(parts: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Combine this rank's chunks, and then all ranks' shards, as `_merge` does."""
    merged = _merge(parts)
    if group.size() == 1:
        return merged
    of_ranks = merged.new_empty(group.size() * 3, merged.shape[1])
    dist.all_gather_into_tensor(of_ranks, merged, group=group)
    return _merge(of_ranks.unflatten(0, (group.size(), 3)))


def _chunks(vocabulary: Vocabulary, chunk_columns: int) -> list[slice]:
    starts = range(0, vocabulary.size, chunk_columns)
    return [slice(start, min(start + chunk_columns, vocabulary.size)) for start in starts]


class _HeadGradients:
    """Collects the gradients of the hidden states and the LM head from those of the logits."""

    def __init__(self, ctx: Any, hidden: torch.Tensor, weight: torch.Tensor) -> None:
        self._hidden = hidden
        self._weight = weight
        self._grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        self._grad_weight = None
        if ctx.needs_input_grad[1]:
            self._grad_weight = torch.empty_like(weight)
            self._grad_weight[ctx.chunks[-1].stop :].zero_()  # the padding rows

    def add(self, chunk: slice, grad_logits: torch.Tensor) -> None:
        self._grad_hidden += product(grad_logits, self._weight[chunk])
        if self._grad_weight is not None:
            weight_gradient(grad_logits, self._hidden, self._grad_weight[chunk], adds=False)

    def of_arguments(self) -> tuple[torch.Tensor | None, ...]:
        """Return a gradient or None for each argument of `log_probs_and_entropy`."""
        return self._grad_hidden.to(self._hidden.dtype), self._grad_weight, *[None] * 5


class _FusedSoftmax(torch.autograd.Function):
    """Does what `_ChunkedSoftmax` does, with one kernel for each chunk in each direction."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        vocabulary: Vocabulary,
        temperature: float,
        chunk_columns: int,
        kept_chunks: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ids = targets - vocabulary.start
        floors = _floors(hidden, weight, vocabulary, temperature, len(hidden) * chunk_columns)
        kept_chunks *= torch.float32.itemsize // hidden.itemsize
        ctx.kept = deque(maxlen=kept_chunks if any(ctx.needs_input_grad) else 0)
        ctx.chunks = _chunks(vocabulary, chunk_columns)
        parts = []
        for chunk in ctx.chunks:
            logits = _capped(hidden @ weight[chunk].T, vocabulary.cap)
            parts.append(softmax.statistics(logits, ids, floors, chunk.start, temperature))
            ctx.kept.append(logits)
            del logits  # before the next chunk's are made
        whole = _merge_with_other_ranks(torch.stack(parts), vocabulary.group)

        ctx.save_for_backward(hidden, weight, ids, floors, whole)
        ctx.temperature = temperature
        ctx.cap = vocabulary.cap
        ctx.set_materialize_grads(False)
        _, log_prob, entropy = whole
        return log_prob.clone(), entropy.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, ids, floors, whole = ctx.saved_tensors
        grad_log_prob, grad_entropy = (None if g is None else g.contiguous() for g in grads)
        if grad_log_prob is None:
            grad_log_prob = torch.zeros_like(whole[0])
        gradients = _HeadGradients(ctx, hidden, weight)
        for chunk in reversed(ctx.chunks):
            logits = ctx.kept.pop() if ctx.kept else _capped(hidden @ weight[chunk].T, ctx.cap)
            forward_arguments = (logits, ids, floors, chunk.start, ctx.temperature)
            grad = softmax.gradient(*forward_arguments, whole, grad_log_prob, grad_entropy)
            if ctx.cap:
                grad.mul_(_slope_of_cap(logits, ctx.cap))
            gradients.add(chunk, grad)
        return gradients.of_arguments()


def _locate(ids: torch.Tensor, chunk: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each target's column in a chunk of the vocabulary, and whether it is inside the chunk.

    A target outside gets some valid column. Both results are [tokens, 1].
    """
    columns = ids.clamp(chunk.start, chunk.stop - 1)
    return columns - chunk.start, columns == ids


class _ChunkedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        vocabulary: Vocabulary,
        temperature: float,
        chunk_columns: int,
        kept_chunks: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ids = (targets.long() - vocabulary.start)[:, None]
        chunks = _chunks(vocabulary, chunk_columns)
        floors = _floors(hidden, weight, vocabulary, temperature, len(hidden) * chunk_columns)

        # A cap's derivative needs the logits, which the kept probabilities do not tell.
        keeps = any(ctx.needs_input_grad) and not vocabulary.cap
        ctx.kept = deque(maxlen=kept_chunks if keeps else 0)
        parts = hidden.new_empty(len(chunks), 3, len(hidden), dtype=torch.float32)
        for chunk, part in zip(chunks, parts, strict=True):
            columns, is_inside = _locate(ids, chunk)
            logits = _logits(hidden, weight[chunk], temperature, vocabulary.cap)
            logits = _truncated(logits, floors, columns, is_inside)
            log_probs = logits.log_softmax(dim=1)
            log_prob = log_probs.gather(1, columns)
            # Any column tells the logsumexp, but a masked one has lost its digits.
            known = columns if floors is None else logits.argmax(dim=1, keepdim=True)
            logsumexp = logits.gather(1, known) - log_probs.gather(1, known)
            probs = torch.exp(log_probs, out=logits)
            entropy = -torch.bmm(probs[:, None], log_probs[:, None].mT)[:, 0]
            of_target = log_prob.masked_fill(~is_inside, -torch.inf)
            part.copy_(torch.cat([logsumexp, of_target, entropy], dim=1).T)
            ctx.kept.append(probs)
            del logits, log_probs, probs  # before the next chunk's are made

        logsumexp, log_prob, entropy = _merge_with_other_ranks(parts, vocabulary.group)
        log_masses = parts[:, 0] - logsumexp  # each chunk's share of the probability
        ctx.save_for_backward(hidden, weight, ids, log_masses, entropy)
        ctx.chunks = chunks
        ctx.temperature = temperature
        ctx.cap = vocabulary.cap
        ctx.floors = floors
        ctx.set_materialize_grads(False)
        return log_prob.clone(), entropy.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[torch.Tensor | None, ...]:
        """Compute the gradients of the hidden states and the LM head, a chunk of logits at a time.

        With respect to the logits, the gradient of log p[target] is onehot(target) - p, and that of
        the entropy is -p * (log p + entropy).
        """
        hidden, weight, ids, log_masses, entropy = ctx.saved_tensors
        grad_log_prob, grad_entropy = grads
        if grad_log_prob is None:
            grad_log_prob = torch.zeros_like(entropy)
        grad_log_prob = grad_log_prob[:, None] / ctx.temperature
        if grad_entropy is not None:
            grad_entropy = grad_entropy[:, None] / ctx.temperature

        gradients = _HeadGradients(ctx, hidden, weight)
        for chunk, log_mass in reversed(list(zip(ctx.chunks, log_masses[..., None], strict=True))):
            # `probs` is the chunk's own softmax. The gradient is `probs * factor`, plus the onehot.
            mass = log_mass.exp()
            factor = -grad_log_prob * mass
            columns, is_inside = _locate(ids, chunk)
            if grad_entropy is not None or not ctx.kept:
                logits = _logits(hidden, weight[chunk], ctx.temperature, ctx.cap)
                if ctx.cap:
                    cap_slope = _slope_of_cap(logits, ctx.cap / ctx.temperature)
                logits = _truncated(logits, ctx.floors, columns, is_inside)
            if grad_entropy is not None:
                log_probs = logits.log_softmax(dim=1)
                del logits
                probs = log_probs.exp()
                slope = -grad_entropy * mass
                offset = factor + slope * (log_mass + entropy[:, None])
                factor = torch.addcmul(offset, log_probs, slope, out=log_probs)
            elif ctx.kept:
                probs = ctx.kept.pop()
            else:
                probs = logits.softmax(dim=1)
                del logits
            # The target's 1 - p is taken in float32. In 16 bits it would cancel when p is near 1.
            at_target = probs.gather(1, columns) * factor.expand_as(probs).gather(1, columns)
            at_target += grad_log_prob * is_inside
            grad = probs.mul_(factor).scatter_(1, columns, at_target)
            if ctx.cap:
                grad.mul_(cap_slope)
            gradients.add(chunk, grad.to(weight.dtype))
        return gradients.of_arguments()
