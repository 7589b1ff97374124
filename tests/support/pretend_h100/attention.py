"""A stand-in in torch for vLLM's build of FlashAttention 3, over packed rows or a paged cache."""

import itertools

import torch


def install():
    from vllm import vllm_flash_attn

    vllm_flash_attn.flash_attn_varlen_func = flash_attn_varlen_func
    vllm_flash_attn.get_scheduler_metadata = lambda *args, **kwargs: None


def flash_attn_varlen_func(
    q,
    k,
    v,
    max_seqlen_q,
    cu_seqlens_q,
    max_seqlen_k,
    cu_seqlens_k=None,
    seqused_k=None,
    q_v=None,
    softmax_scale=None,
    causal=False,
    window_size=None,
    softcap=0.0,
    block_table=None,
    return_softmax_lse=False,
    out=None,
    s_aux=None,
    **tuning,
):
    """Attend from q [tokens, heads, width], a sequence at a time.

    `q_v` is latent attention's second query, which meets the values. `s_aux` holds the sinks.
    """
    assert not softcap
    tokens, heads, width = q.shape
    if out is None:
        out = q.new_zeros(tokens, heads, v.shape[-1])
    log_sums = torch.zeros(heads, tokens)

    def of_sequence(tensor, row):
        if block_table is None:
            own = tensor[cu_seqlens_k[row] : cu_seqlens_k[row + 1]]
        else:
            length = int(seqused_k[row])
            blocks = block_table[row, : -(-length // tensor.shape[1])]
            own = tensor[blocks.long()].flatten(0, 1)[:length]
        return own.float().repeat_interleave(heads // own.shape[1], dim=1)

    for row, (start, end) in enumerate(itertools.pairwise(cu_seqlens_q.tolist())):
        keys = of_sequence(k, row)
        values = of_sequence(v, row)
        scores = torch.einsum("qhd,khd->hqk", q[start:end].float(), keys)
        if q_v is not None:
            scores += torch.einsum("qhd,khd->hqk", q_v[start:end].float(), values)
        scores *= softmax_scale or width**-0.5
        scores.masked_fill_(_is_hidden(end - start, len(keys), causal, window_size), -torch.inf)
        log_sum = scores.logsumexp(dim=-1)
        if s_aux is not None:
            log_sum = torch.logaddexp(log_sum, s_aux.float()[:, None])
        out[start:end] = torch.einsum("hqk,khd->qhd", (scores - log_sum[..., None]).exp(), values)
        log_sums[:, start:end] = log_sum
    return (out, log_sums) if return_softmax_lse else out


def _is_hidden(queries, keys, causal, window_size):
    """Return the mask [queries, keys], where the queries are the sequence's last tokens."""
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    is_hidden = (distance < 0) & bool(causal)
    if window_size and window_size[0] >= 0:
        is_hidden |= distance > window_size[0]
    return is_hidden
