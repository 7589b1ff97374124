"""Gives `varlen_attn` of torch 2.11 and 2.12 the keyword `enable_gqa`, which the pinned torch has.

An offline GPU machine may come with such a torch. There run_offline.sh installs this file as
`sitecustomize`, so that it runs in every process.
"""

import inspect

from torch.nn.attention import varlen


def with_gqa(varlen_attn):
    def call(query, key, value, *arguments, enable_gqa=False, **options):
        if enable_gqa:
            queries_per_key = query.shape[1] // key.shape[1]
            key = key.repeat_interleave(queries_per_key, dim=1)
            value = value.repeat_interleave(queries_per_key, dim=1)
        return varlen_attn(query, key, value, *arguments, **options)

    return call


if __name__ == "sitecustomize":
    has_gqa = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
    if not has_gqa:
        varlen.varlen_attn = with_gqa(varlen.varlen_attn)
