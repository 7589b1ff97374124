"""Runs TRL's GRPOTrainer at its best on a CPU, for the comparisons, and logs as megarl does.

It generates with vLLM in the same process. In bfloat16 it keeps float32 weights under autocast, as
megarl keeps float32 masters. Gradient checkpointing and the importance correction are off.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path

os.environ |= {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",  # compiling the sampler takes longer than it saves
    "MASTER_ADDR": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation
from vllm import SamplingParams

from megarl.data import arithmetic
from megarl.tasks.math import compute_score

PROMPTS = 4
SAMPLES = 8
VALIDATION_SAMPLES = 2
syncs = []  # one entry for each


def adapt_vllm_to_the_cpu(dtype):
    """Give TRL's engine megarl's settings, and a sync that works with a CPU's packed weights."""
    build = vllm_generation.LLM
    settings = {
        "dtype": dtype,
        "enforce_eager": True,
        "kv_cache_memory_bytes": 2**29,
        "block_size": 32,
        "generation_config": "vllm",
    }
    vllm_generation.LLM = lambda **arguments: build(**arguments | settings)

    def sync_weights(self):
        weights = self._iter_named_params()
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self.llm.apply_model(
            lambda m: m.lm_head.quant_method.process_weights_after_loading(m.lm_head)
        )
        self.llm.reset_prefix_cache()
        syncs.append(time.time())

    vllm_generation.VLLMGeneration.sync_weights = sync_weights


class Log(TrainerCallback):
    """Writes a line for each step, with a validation every `every` steps unless that is 0."""

    def __init__(self, trainer, every):
        self.trainer = trainer
        self.every = every

    def on_log(self, args, state, control, logs, **_):
        if "reward" not in logs:  # the summary after the last step
            return
        line = {
            "step": state.global_step,
            "critic/score/mean": logs["reward"],
            "response_length/mean": logs["completions/mean_length"],
        }
        if self.every and state.global_step % self.every == 0:
            start = time.perf_counter()
            line["val-core/reward/mean@2"] = validate(self.trainer)
            line["timing_s/testing"] = time.perf_counter() - start
        with Path(args.output_dir, "metrics.jsonl").open("a") as file:
            print(json.dumps(line), file=file)


def answer_with_engine(trainer, rows, n):
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    sampling = SamplingParams(n=n, max_tokens=trainer.args.max_completion_length, logprobs=0)
    return trainer.vllm_generation.llm.chat(chats, sampling, use_tqdm=False)


def validate(trainer):
    trainer.vllm_generation.sync_weights()
    rows = arithmetic.validation_rows()
    outputs = answer_with_engine(trainer, rows, VALIDATION_SAMPLES)
    return statistics.fmean(
        compute_score(solution_str=answer.text, ground_truth=row["answer"])
        for row, output in zip(rows, outputs, strict=True)
        for answer in output.outputs
    )


def gap_to_engine(trainer):
    """Return the mean distance between the engine's and the model's log-probs of fresh samples."""
    gaps = []
    for output in answer_with_engine(trainer, arithmetic.validation_rows()[:4], 1):
        (answer,) = output.outputs
        tokens = torch.tensor([[*output.prompt_token_ids, *answer.token_ids]])
        logits = trainer.model(tokens).logits[0, len(output.prompt_token_ids) - 1 : -1]
        rows = zip(answer.token_ids, answer.logprobs, logits.float().log_softmax(-1), strict=True)
        gaps += [abs(theirs[token].logprob - ours[token].item()) for token, theirs, ours in rows]
    return statistics.fmean(gaps)


@torch.no_grad()
def check_that_the_engine_follows(trainer):
    """Exit with an error unless each step synced, and a sync carries a change of every weight.

    The change is noise, since a few steps without any reward would leave the weights as they are.
    """
    if len(syncs) < trainer.state.global_step:
        sys.exit(f"TRL synced its engine {len(syncs)} times in {trainer.state.global_step} steps")
    for weight in trainer.model.parameters():
        weight.mul_(1 + 0.1 * torch.randn_like(weight))
    stale = gap_to_engine(trainer)
    trainer.vllm_generation.sync_weights()
    fresh = gap_to_engine(trainer)
    print(f"TRL's engine is off by {stale:.3f} in a log-prob before a sync, and {fresh:.3f} after")
    if fresh > stale / 4:
        sys.exit("TRL's engine does not follow its updates")


def reward(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    return [compute_score(solution_str=c[0]["content"], ground_truth=label) for c, label in pairs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("model", "file", "output", "dtype"):
        parser.add_argument(name)
    for name in ("limit", "steps", "--seed", "--eval-every"):
        parser.add_argument(name, type=int, default=0)
    parser.add_argument("--micro-batch", type=int, default=SAMPLES)
    parser.add_argument("--lr", type=float, required=True)
    options = parser.parse_args()
    adapt_vllm_to_the_cpu(options.dtype)
    with open(options.file) as lines:
        data = [
            {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]}
            for row in map(json.loads, lines)
        ]
    config = GRPOConfig(
        output_dir=options.output,
        use_cpu=True,
        bf16=options.dtype == "bfloat16",
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_max_model_length=1024,
        vllm_importance_sampling_correction=False,
        per_device_train_batch_size=options.micro_batch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // options.micro_batch,
        num_generations=SAMPLES,
        max_completion_length=options.limit,
        learning_rate=options.lr,
        max_steps=options.steps,
        shuffle_dataset=False,
        seed=options.seed,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(options.model, reward, config, train_dataset=Dataset.from_list(data))
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Log(trainer, options.eval_every))
    trainer.train()
    check_that_the_engine_follows(trainer)
