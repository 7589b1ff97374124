"""Models the seconds of one training step on GPUs, in order to compare parallel layouts.

Nothing here is measured: the speeds are those of rates.py. Answers are taken to be spread evenly
between nothing and their limit, and experts to have equal loads.
"""

import math
from dataclasses import dataclass

from megarl.models.spec import ModelSpec
from megarl.planning import parameters, rates
from megarl.planning.budget import Budget
from megarl.planning.shape import JobShape, trainer_offloads
from megarl.planning.trainer_memory import layer_bytes
from megarl.rollout.arguments import MAX_SEQUENCES
from megarl.rollout.memory import parameter_count

# How often a pass moves the activations that it keeps, outside its products and its attention.
_FORWARD_MOVES = 1.5
_BACKWARD_MOVES = 2.5
_ROUTED_MOVES = 6  # to sort the copies of tokens by expert, and back
# The seconds that Python needs to launch one pass of a layer's kernels.
_HOST_DENSE_LAYER = 0.7e-3
_HOST_EXPERT_LAYER = 1.5e-3
_DECODE_KERNELS_PER_LAYER = 12
_DECODE_NETWORK_LATENCY = 1e-4  # seconds more for each all-reduce of a replica that spans nodes


def training_seconds(job: JobShape, ranks_per_node: int) -> float:
    """Model the trainer's part of a step: the passes of all its models, and their updates."""
    config = job.config
    actor = config.actor
    answer = math.ceil((job.longest - job.prompt_tokens) / 2)
    tokens, count = job.micro_batches(answer)
    # Long answers hold most of the pairs, so their mean square is 4/3 of their mean's square.
    pairs = tokens * (job.prompt_tokens + 2 * answer / 3)
    updates = config.data.batch_size // job.groups_per_update
    slots = count + (actor.pipeline_parallel - 1) / actor.virtual_pipeline  # with the bubble

    seconds = 0.0
    for spec in (*job.trained, *job.frozen):
        model = PassModel(job, spec, ranks_per_node, tokens, pairs)
        last = actor.pipeline_parallel - 1
        stages = [model.micro_batch(rank) for rank in {min(1, last), last}]  # the busiest two
        forward = slots * max(forward for forward, _ in stages)
        if not any(spec is trained for trained in job.trained):
            seconds += updates * forward
            continue
        update = slots * max(map(sum, stages)) + model.optimizer_step()
        seconds += updates * actor.epochs * update
        if job.has_engine:  # for old log-probs, which the first update's own pass gives
            seconds += (updates - 1) * forward
    return seconds


@dataclass(frozen=True)
class PassModel:
    """Models one rank's seconds for a micro-batch of some tokens and query-key pairs."""

    job: JobShape
    spec: ModelSpec
    ranks_per_node: int
    tokens: float
    attended_pairs: float

    def micro_batch(self, pp_rank: int) -> tuple[float, float]:
        """Return the seconds of one pipeline rank's forward pass and of its backward pass."""
        job = self.job
        actor = job.config.actor
        forward = 0.0
        backward = 0.0
        for index, count in job.kinds_of_layers(self.spec, pp_rank).items():
            layer_forward, layer_backward = self._layer(index)
            forward += count * layer_forward
            backward += count * (layer_backward + (layer_forward if actor.recompute else 0))
        if pp_rank == actor.pipeline_parallel - 1:
            head = 2 * self._own_tokens * self.spec.hidden * (self.spec.values or self.spec.vocab)
            forward += head / rates.GEMM
            backward += 2.5 * head / rates.GEMM  # some of the logits are computed again
        if actor.pipeline_parallel > 1:
            link = rates.NVLINK if job.ranks <= self.ranks_per_node else rates.NETWORK
            sending = actor.virtual_pipeline * self._own_bytes(self.spec.hidden) / link
            forward += sending
            backward += sending
        return forward, backward

    def optimizer_step(self) -> float:
        """Return the seconds from the last backward pass to the next forward pass."""
        job = self.job
        actor = job.config.actor
        count = parameters.on_rank(job, self.spec, pp_rank=0)
        stage_ranks = job.ranks // actor.pipeline_parallel
        seconds = 0.0
        sharded = (
            (count.trained - count.trained_experts, actor.tensor_parallel),
            (count.trained_experts, actor.expert_parallel),
        )
        for trained, apart in sharded:  # gradients are reduced, and new weights are gathered
            size = trained * (4 + job.dtype.itemsize)
            seconds += self._collective(size, stage_ranks // apart, apart)
        state = 2 * job.optimizer_bytes * count.optimized  # it is read and written
        seconds += state / rates.MEMORY
        if actor.optimizer_offload:
            seconds += state / rates.HOST_LINK + state / rates.MEMORY
        return seconds

    @property
    def _own_tokens(self) -> float:
        actor = self.job.config.actor
        return self.tokens / (actor.tensor_parallel * actor.context_parallel)

    def _own_bytes(self, width: int) -> float:
        return self._own_tokens * width * self.job.dtype.itemsize

    def _collective(self, size: float, ranks: int, apart: int = 1) -> float:
        return rates.collective_seconds(size, ranks, self._nodes(ranks, apart))

    def _all_to_all(self, size: float, ranks: int, apart: int = 1) -> float:
        return rates.all_to_all_seconds(size, ranks, self._nodes(ranks, apart))

    def _nodes(self, ranks: int, apart: int) -> int:
        """Count the nodes of a process group whose ranks' numbers are `apart` from each other."""
        return min(math.ceil(ranks * apart / self.ranks_per_node), ranks)

    def _layer(self, index: int) -> tuple[float, float]:
        """Return the seconds of one decoder layer's forward pass and of its backward pass."""
        spec = self.spec
        actor = self.job.config.actor
        layer = spec.layer_specs[index]
        dense, expert = spec.matrix_elements[index]
        is_narrow = self.job.dtype.itemsize == 2
        products = dense / (rates.GEMM if is_narrow else rates.FLOAT32_GEMM)
        grouped = rates.GROUPED_GEMM if is_narrow else rates.FLOAT32_GEMM
        products += spec.experts_per_token * expert / grouped
        products *= 2 * self._own_tokens
        mixing = layer.mixer.flops(spec, int(self.tokens), int(self.attended_pairs))
        attention = mixing * self._own_tokens / self.tokens / rates.ATTENTION
        moving = self._own_tokens * layer_bytes(self.job, spec, index) / rates.MEMORY
        own_experts = expert * spec.experts / actor.expert_parallel
        adding_gradients = 0 if spec.lora_rank else 10 * own_experts / rates.MEMORY

        tp = actor.tensor_parallel
        has_dense_mlp = not layer.expert or "shared_ffn" in spec.other_sizes
        gather = self._collective(tp * self._own_bytes(spec.hidden), tp)
        gathers = (2 if has_dense_mlp else 1) * gather
        heads = self._own_bytes(layer.mixer.exchanged_width(spec))
        shares_kv_heads = tp > layer.mixer.kv_heads(spec)
        if shares_kv_heads and not layer.mixer.state_size(spec):
            gathers += self._collective(tp * heads, tp)
        all_to_all = self._all_to_all(heads, actor.context_parallel, tp)
        if layer.expert:
            routed = self._own_bytes(spec.experts_per_token * spec.hidden)
            all_to_all += 2 * self._all_to_all(routed, actor.expert_parallel)
            all_to_all += _ROUTED_MOVES * routed / rates.MEMORY

        forward = products + attention + _FORWARD_MOVES * moving + 2 * gathers + all_to_all
        # Half of the backward pass's collectives under TP overlap with its products.
        backward = (1 if spec.lora_rank else 2) * products + 2.5 * attention + adding_gradients
        backward += _BACKWARD_MOVES * moving + gathers + all_to_all
        host = _HOST_EXPERT_LAYER if layer.expert else _HOST_DENSE_LAYER
        return max(forward, host), max(backward, host)


def rollout_seconds(budget: Budget, ranks_per_node: int) -> float:
    """Model the weight sync and the rollout, in which the KV cache bounds the decode batch."""
    job = budget.job
    if not job.has_engine:
        return 0.0
    config = job.config
    spec = job.actor
    sizes = job.engine_sizes
    tp = config.rollout.tensor_parallel
    replicas = job.ranks // tp
    longest_answer = job.longest - job.prompt_tokens
    sampled = config.data.batch_size * config.rollout.n * longest_answer / 2 / replicas
    context = job.prompt_tokens + longest_answer / 3  # of the mean sampled token
    sequence_bytes = context * sizes.per_token + sizes.per_state
    batch = min(job.requests / replicas, budget.cache / sequence_bytes, MAX_SEQUENCES)
    steps = sampled / batch
    if config.rollout.partial.mode == "none":  # the last answer to start may be the longest
        steps = steps + longest_answer / 2

    itemsize = job.dtype.itemsize
    nodes = math.ceil(tp / ranks_per_node)
    all_reduce = 2 * rates.collective_seconds(sampled / steps * spec.hidden * itemsize, tp, nodes)
    if nodes > 1:
        all_reduce += _DECODE_NETWORK_LATENCY
    launches = _DECODE_KERNELS_PER_LAYER * rates.SHORTEST_KERNEL
    each_step = sizes.weights / rates.MEMORY + spec.layers * (2 * all_reduce + launches)
    products = spec.forward_flops(1, 0, 1) / tp / rates.GEMM
    decoding = steps * each_step + sampled * (products + sequence_bytes / rates.MEMORY)

    all_weights = itemsize * parameter_count(spec)
    nodes = math.ceil(job.ranks / ranks_per_node)
    syncing = rates.collective_seconds(all_weights, job.ranks, nodes)
    if trainer_offloads(config):
        syncing += 2 * max(stage.offloaded for stage in budget.stages) / rates.HOST_LINK
    return syncing + decoding
