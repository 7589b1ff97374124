"""Where the time of a GPU recipe's update would go, by a cost model of each kernel and collective.

python -m tests.perf.modelled_update RECIPE... [--answer TOKENS] [--operators] [key=value ...]

The real trainer runs its GPU branch on meta tensors, on the last pipeline stage. A kernel takes the
time of its FLOPs or of the bytes that it moves, at the rates of megarl/planning/rates.py. Pipeline
bubbles, uneven experts and the host's time are left out, and asynchronous collectives are free.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections import Counter
from pathlib import Path

import megarl.dry_run.libraries  # isort: skip

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import megarl
from megarl.compat import noise
from megarl.dry_run.trainer import DryTrainer
from megarl.models.spec import ModelSpec
from megarl.planning import rates
from megarl.planning.shape import JobShape, MicroBatchShape
from megarl.planning.step_time import PassModel
from tests.support.published import RECIPE_RANKS, write_config

PROMPT = 200
ANSWERS = {  # a recipe that is not listed has answers of 4,096 tokens
    "Qwen/Qwen3-0.6B": 5000,
    "Qwen/Qwen2.5-7B": 5000,
    "Qwen/Qwen3-30B-A3B": 16384,
}
HOPPER_ATTENTION = rates.ATTENTION / 0.6
_PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")
_TOUCHING_A_PART = ("gather", "index_select", "embedding", "index", "scatter_")


class Clock(TorchDispatchMode):
    """Adds up modelled seconds and launches, by the kind of kernel or by the file that calls it."""

    def __init__(self, attended_pairs, by_operator):
        super().__init__()
        self.attended_pairs = attended_pairs
        self.by_operator = by_operator
        self.seconds = Counter()
        self.launches = 0
        self.origins = {}  # of each autograd node, where its forward operator was called

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = meta_tensors(args, kwargs)
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        result = operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        if operator.namespace == "c10d":
            self.add_collective(operator, name, args, inputs)
            return result
        outputs = meta_tensors(result)
        is_new = any(id(tensor.untyped_storage()) not in given for tensor in outputs)
        writes = is_new or (inputs and operator._schema.is_mutable)
        if writes and "empty" not in name and name != "set_":
            place = self.place()
            if torch.is_grad_enabled():
                self.origins[torch._C._autograd._get_sequence_nr() - 1] = place
            kind, seconds = self.cost(name, args, kwargs, inputs, outputs)
            if kind is None:
                kind = f"{place}:{name}" if self.by_operator else place
            self.seconds[kind] += max(seconds, rates.SHORTEST_KERNEL)
            self.launches += 1
        return result

    def add_collective(self, operator, name, args, tensors):
        named = dict(zip((a.name for a in operator._schema.arguments), args, strict=False))
        if not tensors or name in ("send", "recv_") or named.get("async_op", True):
            return
        ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(named["process_group"]))
        size = max(tensor.nbytes for tensor in tensors) * (2 if name == "allreduce_" else 1)
        nodes = len({rank // 8 for rank in ranks})
        if "alltoall" in name:
            self.seconds["all-to-all"] += rates.all_to_all_seconds(size, len(ranks), nodes)
        else:
            self.seconds["other collectives"] += rates.collective_seconds(size, len(ranks), nodes)

    def cost(self, name, args, kwargs, inputs, outputs):
        """Return the kernel's kind, or None for a pass over memory, and its seconds."""
        moved = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in inputs + outputs)
        if name in _TOUCHING_A_PART:
            moved = 2 * (inputs[-1] if name == "scatter_" else outputs[0]).nbytes
        elif "out" in kwargs or "grad_input" in kwargs or name in ("copy_", "zero_", "fill_"):
            moved -= outputs[0].nbytes
        seconds = moved / rates.MEMORY
        if name.startswith("_varlen_attn"):
            _, heads, dim = args[0].shape
            flops = 4 * self.attended_pairs * heads * dim * (2.5 if "backward" in name else 1)
            return "attention", flops / rates.ATTENTION
        if name == "_grouped_mm":
            return "grouped GEMM", 2 * args[0].numel() * args[1].shape[-1] / rates.GROUPED_GEMM
        if name in _PRODUCTS:
            left, right = args[1:3] if "add" in name else args[:2]
            flops = 2 * left.numel() * right.shape[-1]
            if left.dtype == torch.float32:
                return None, max(seconds, flops / rates.FLOAT32_GEMM)
            return "GEMM", max(seconds, flops / rates.GEMM)
        return None, seconds

    def place(self):
        """Name the file of megarl or Megatron that called the operator, or its forward twin."""
        frame = sys._getframe()
        while frame := frame.f_back:
            file = Path(frame.f_code.co_filename)
            if frame.f_code.co_name == "_engine_run_backward":
                node = torch._C._current_autograd_node()
                return self.origins.get(node and node._sequence_nr(), "autograd")
            is_ours = "megarl" in file.parts and "dry_run" not in file.parts
            if is_ours or "megatron" in file.parts:
                return file.stem
        return "elsewhere"


def meta_tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if torch.is_tensor(leaf) and leaf.is_meta]


def report(recipe, keys, answer, by_operator):
    config = megarl.load_config(recipe, keys)
    actor = config.actor
    answer = answer or ANSWERS.get(config.model.path, 4096)
    with tempfile.TemporaryDirectory() as folder, noise.quiet():
        spec = ModelSpec.read(write_config(config.model.path, Path(folder)))
        job = JobShape(config, RECIPE_RANKS[recipe], (spec,), (), True, PROMPT, PROMPT + answer)
        last_stage = actor.pipeline_parallel - 1
        trainer = DryTrainer(job, last_stage, is_gpu=True)
        shape = MicroBatchShape(PROMPT, answer, max((job.token_budget - PROMPT) // answer, 1))
        count = actor.pipeline_parallel * min(actor.virtual_pipeline, 2)
        batch = trainer.batch(shape, count)
        (engine,) = trainer.trained
        assert engine.optimizer
        with Clock(shape.attended_pairs, by_operator) as clock:
            trainer.forward_backward(engine, batch)

    total = sum(clock.seconds.values())
    flops = 3 * spec.forward_flops(shape.tokens, shape.attended_pairs, shape.trained_tokens)
    ideal = count * flops / actor.ranks_per_replica / rates.PEAK
    saved = clock.seconds["attention"] * (1 - rates.ATTENTION / HOPPER_ATTENTION)
    shares = (f"{k} {v / total:.1%}" for k, v in clock.seconds.most_common() if v > 0.002 * total)
    print(f"{recipe}: a micro-batch of {shape.tokens} tokens, with answers of {answer}")
    print(f"  {total / count * 1e3:.0f} ms in {clock.launches // count} kernels")
    formulas = PassModel(job, spec, 8, shape.tokens, shape.attended_pairs)
    print(f"  {sum(formulas.micro_batch(last_stage)) * 1e3:.0f} ms by the formulas of megarl plan")
    print(f"  MFU {ideal / total:.1%}; with Hopper's attention {ideal / (total - saved):.1%}")
    print("  " + ", ".join(shares), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="+")
    parser.add_argument("--answer", type=int)
    parser.add_argument("--operators", action="store_true", help="list passes by operator too")
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    for name in (word for word in options.words if "=" not in word):
        arguments = (name, overrides, options.answer, options.operators)
        process = multiprocessing.get_context("fork").Process(target=report, args=arguments)
        process.start()
        process.join()
