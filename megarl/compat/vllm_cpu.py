"""Shortens the parts of vLLM's decode step on a CPU that are not matrix products.

vLLM leaves them to `torch.compile`, which takes longer than a short run saves. Run eagerly, the
norms, the sampler and the way to the attention kernel take a quarter of a small model's step.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.sample.ops import topk_topp_sampler

_BLOCK = 256  # tokens of the vocabulary
_LEAST_VOCABULARY = 32 * _BLOCK  # below it, one draw over all tokens is as fast as two


def speed_up(llm: Any) -> None:
    """Replace the slow functions of one started engine. Other engines keep vLLM's."""
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    for module in runner.get_model().modules():
        if isinstance(module, Attention):
            module.use_direct_call = True  # and not through torch's dispatcher, for the compiler
        elif type(module) is RMSNorm and _fits_kernel(module):
            module.forward = functools.partial(rms_norm, module)
        elif type(module) is VocabParallelEmbedding:
            module.quant_method.process_weights_after_loading = pack_when_multiplied
            pack_when_multiplied(module)
    drawing = getattr(runner.sampler, "topk_topp_sampler", None)  # only the first model runner's
    if drawing and drawing.logprobs_mode == "processed_logprobs":
        runner.sampler.gather_logprobs = sampled_logprobs
        if runner.model_config.get_vocab_size() >= _LEAST_VOCABULARY:
            drawing.forward = sample


def pack_when_multiplied(embedding: Any) -> None:
    """Put off packing an embedding for matrix products until it is used as the LM head.

    vLLM would pack a copy at each weight sync, which most families never read.
    """

    def first_product(*arguments: Any) -> Any:
        dispatch_cpu_unquantized_gemm(embedding, remove_weight=False)  # replaces `cpu_linear`
        return embedding.cpu_linear(*arguments)

    embedding.cpu_linear = first_product


def _fits_kernel(norm: Any) -> bool:
    has_whole_vectors = norm.hidden_size % 32 == 0
    return has_whole_vectors and norm.has_weight and not norm.variance_size_override


def rms_norm(norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    """Apply a vLLM RMSNorm with vLLM's own C++ kernel, where the layer would run nine operations.

    With a residual, both inputs are overwritten, as on a GPU.
    """
    weight = norm.weight
    is_plain = x.dtype == weight.dtype and x.is_contiguous()
    if is_plain and residual is None:
        output = torch.empty_like(x)
        torch.ops._C.rms_norm(output, x, weight, norm.variance_epsilon)
        return output
    if is_plain and residual is not None and residual.dtype == x.dtype and residual.is_contiguous():
        torch.ops._C.fused_add_rms_norm(x, residual, weight, norm.variance_epsilon)
        return x, residual
    return norm.forward_native(x, residual)


def sample(
    logits: torch.Tensor,
    generators: dict[int, torch.Generator],
    k: torch.Tensor | None,
    p: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw a token from each row of logits [requests, vocabulary], and return all log-probs too.

    vLLM's Gumbel-max kernel makes noise for every token. Here it first draws a block of the
    vocabulary by its probability, and then a token within that block, which gives the same
    distribution. Inverting the cumulative distribution would be as fast, but a logit's last bit
    would then change the sample far more often, and with it the layout would.
    """
    requests, vocabulary = logits.shape
    logits = topk_topp_sampler.apply_top_k_top_p(logits, k, p)
    seeds = torch.empty(requests, 2, dtype=torch.long)
    for row, pair in enumerate(seeds):
        pair.random_(2**31, generator=generators.get(row))
    block_seeds, token_seeds = seeds.T.contiguous()

    probs = logits.softmax(dim=-1)
    if vocabulary % _BLOCK:
        probs = F.pad(probs, (0, -vocabulary % _BLOCK))
    blocks = probs.view(requests, -1, _BLOCK)
    draw = torch.ops._C.fused_gumbel_argmax
    block = draw(blocks.sum(dim=-1).log_(), block_seeds)
    within = draw(blocks[torch.arange(requests), block].log_(), token_seeds)
    return block * _BLOCK + within, logits.log_softmax(dim=-1)


def sampled_logprobs(logprobs: torch.Tensor, count: int, token_ids: torch.Tensor) -> Any:
    """Gather the sampled tokens' log-probs without their ranks, which take a pass over all."""
    assert count == 0, "megarl asks for no other token's log-prob"
    tokens = token_ids[:, None]
    return LogprobsTensors(tokens.int(), logprobs.gather(-1, tokens), torch.ones_like(token_ids))
