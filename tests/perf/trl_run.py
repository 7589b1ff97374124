"""Runs TRL's GRPOTrainer without vLLM, in float32. The comparisons start it in TRL's own venv."""

import argparse
import itertools
import json
import resource
import statistics
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from megarl.data import arithmetic
from megarl.tasks.math import compute_score

PROMPTS = 4
SAMPLES = 8
VALIDATION_SAMPLES = 2
ends = []


class Clock(TrainerCallback):
    def on_step_end(self, *_, **__):
        ends.append(time.perf_counter())


class Validation(TrainerCallback):
    """Samples the quickstart's validation set as megarl does, and logs each step in its format."""

    def __init__(self, every):
        self.every = every

    def on_step_end(self, args, state, control, model, processing_class, **_):
        line = {"step": state.global_step}
        start = time.perf_counter()
        if state.global_step % self.every == 0:
            score = validate(model, processing_class, args.max_completion_length)
            line |= {
                "val-core/reward/mean@2": score,
                "timing_s/testing": time.perf_counter() - start,
            }
        with Path(args.output_dir, "metrics.jsonl").open("a") as file:
            print(json.dumps(line), file=file)


@torch.no_grad()
def validate(model, tokenizer, limit):
    rows = arithmetic.validation_rows()
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(
        chats,
        add_generation_prompt=True,
        padding=True,
        tokenizer_kwargs={"padding_side": "left"},
        return_tensors="pt",
    )
    ids = inputs["input_ids"]
    mask = inputs["attention_mask"]
    # A prompt's samples share its prefill, which only makes the benchmark shorter.
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache = model.model(
        ids[:, :-1], mask[:, :-1], positions[:, :-1], use_cache=True
    ).past_key_values
    cache.batch_repeat_interleave(VALIDATION_SAMPLES)
    ids, mask = (each.repeat_interleave(VALIDATION_SAMPLES, dim=0) for each in (ids, mask))
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": limit, "use_cache": True}
    tokens = model.generate(ids, attention_mask=mask, past_key_values=cache, **sampling)
    answers = tokenizer.batch_decode(tokens[:, ids.shape[1] :], skip_special_tokens=True)
    return statistics.fmean(
        compute_score(solution_str=text, ground_truth=rows[n // VALIDATION_SAMPLES]["answer"])
        for n, text in enumerate(answers)
    )


def reward(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    return [compute_score(solution_str=c[0]["content"], ground_truth=label) for c, label in pairs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("model", "file", "limit", "--output"):
        parser.add_argument(name)
    for name in ("--seed", "--eval-every"):
        parser.add_argument(name, type=int, default=0)
    options = parser.parse_args()
    with open(options.file) as lines:
        data = [
            {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]}
            for row in map(json.loads, lines)
        ]
    config = GRPOConfig(
        output_dir=options.output or tempfile.mkdtemp(),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=PROMPTS,
        num_generations=SAMPLES,
        max_completion_length=int(options.limit),
        learning_rate=1e-5,
        max_steps=len(data) // PROMPTS,
        shuffle_dataset=False,
        seed=options.seed,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_list(data)
    callbacks = [Clock()]
    if options.eval_every:
        callbacks.append(Validation(options.eval_every))
    trainer = GRPOTrainer(options.model, reward, config, train_dataset=dataset, callbacks=callbacks)
    trainer.train()
    for line in trainer.state.log_history[:-1]:
        print(f"| reward {line['reward']:.3f} | length {line['completions/mean_length']:.0f}")
    print(f"whole step {statistics.fmean(b - a for a, b in itertools.pairwise(ends)):.3f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")
