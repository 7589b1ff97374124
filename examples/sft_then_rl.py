"""Supervised fine-tuning teaches a format, and GRPO then rewards right answers in it.

python examples/sft_then_rl.py [key=value ...], or the same under torchrun.
"""

import itertools
import sys

import megarl

DEFAULTS = [
    "model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "trainer.output_dir=outputs/sft_then_rl",
    "trainer.steps=10",
    *sys.argv[1:],
]
pairs = itertools.product(range(2, 30), repeat=2)
rows = [{"prompt": f"What is {a} + {b}?", "answer": f"Sum: {a + b}"} for a, b in pairs]
folder = megarl.load_config(None, DEFAULTS).trainer.output_dir

keys = ["algorithm.name=sft", "actor.lr=1e-4", f"trainer.output_dir={folder}/sft"]
tuned = megarl.train(megarl.load_config(None, [*DEFAULTS, *keys]), train_data=rows[::7])

keys = ["actor.lr=1e-5", "rollout.max_response_length=12", f"trainer.output_dir={folder}/rl"]
result = megarl.train(
    megarl.load_config(None, [*DEFAULTS, *keys, f"model.path={tuned.output_dir / 'hf'}"]),
    train_data=rows,
    reward=lambda solution_str, ground_truth, **_: solution_str.strip() == ground_truth,
)
print(f"the last step's score was {result.metrics['critic/score/mean']:.2f}")
