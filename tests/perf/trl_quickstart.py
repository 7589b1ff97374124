"""TRL's GRPOTrainer on the quickstart's prompts, in the same order. Needs trl and datasets.

python tests/perf/trl_quickstart.py SEED
"""

import sys
import tempfile
import time

import numpy as np
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from megarl.data import arithmetic
from megarl.tasks.math import compute_score

STEPS, PROMPTS, SAMPLES = 20, 4, 8


def reward(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    return [compute_score(solution_str=c[0]["content"], ground_truth=label) for c, label in pairs]


if __name__ == "__main__":
    seed, rows = int(sys.argv[1]), arithmetic.training_rows()
    order = np.random.RandomState([seed, 0]).permutation(len(rows))[: STEPS * PROMPTS]
    data = [
        {"prompt": [{"role": "user", "content": rows[i]["question"]}], "answer": rows[i]["answer"]}
        for i in order
    ]
    config = GRPOConfig(
        output_dir=tempfile.mkdtemp(),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=PROMPTS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=24,
        learning_rate=1e-5,
        max_steps=STEPS,
        shuffle_dataset=False,
        seed=seed,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    trainer = GRPOTrainer(model, reward, config, train_dataset=Dataset.from_list(data))
    start = time.perf_counter()
    trainer.train()
    rewards = [round(line["reward"], 3) for line in trainer.state.log_history if "reward" in line]
    print(f"{(time.perf_counter() - start) / STEPS:.1f} s a step, rewards {rewards}")
