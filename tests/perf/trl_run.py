"""TRL's GRPOTrainer at its best on a CPU. versus_trl.py starts this in TRL's own environment."""

import itertools
import json
import resource
import statistics
import sys
import tempfile
import time

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from megarl.rewards.math import compute_score

PROMPTS, SAMPLES = 4, 8
ends = []


class Clock(TrainerCallback):
    def on_step_end(self, *_, **__):
        ends.append(time.perf_counter())


def reward(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    return [compute_score(solution_str=c[0]["content"], ground_truth=label) for c, label in pairs]


if __name__ == "__main__":
    model, file, limit = sys.argv[1:]
    with open(file) as lines:
        data = [
            {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]}
            for row in map(json.loads, lines)
        ]
    config = GRPOConfig(
        output_dir=tempfile.mkdtemp(),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=PROMPTS,
        num_generations=SAMPLES,
        max_completion_length=int(limit),
        learning_rate=1e-5,
        max_steps=len(data) // PROMPTS,
        shuffle_dataset=False,
        seed=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_list(data)
    trainer = GRPOTrainer(model, reward, config, train_dataset=dataset, callbacks=[Clock()])
    trainer.train()
    for line in trainer.state.log_history[:-1]:
        print(f"| reward {line['reward']:.3f} | length {line['completions/mean_length']:.0f}")
    print(f"whole step {statistics.fmean(b - a for a, b in itertools.pairwise(ends)):.3f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")
