"""Trains on a task of Reasoning Gym (Stojanovski et al., 2025). Needs the extra `reasoning-gym`.

python examples/reasoning_gym_task.py [key=value ...], or the same under torchrun.
"""

import sys
from typing import Any

import megarl


class Task:
    """Each row names a task and a seed. A wrong answer gets a second try, for half the reward."""

    def reset(self, row: dict[str, Any]) -> list[dict[str, str]]:
        import reasoning_gym

        self.task = reasoning_gym.create_dataset(row["task"], size=1, seed=row["seed"])
        self.entry = self.task[0]
        self.tries = 0
        text = f"{self.entry['question']}\nPut the answer between <answer> and </answer>."
        return [{"role": "user", "content": text}]

    def step(self, message: dict[str, Any]) -> dict[str, Any]:
        from reasoning_gym.utils import extract_answer

        self.tries += 1
        score = self.task.score_answer(extract_answer(message["content"]), self.entry)
        if score == 1 or self.tries == 2:
            return {"reward": score / self.tries, "acc": score == 1, "done": True}
        return {"messages": [{"role": "user", "content": "That is wrong. Try once more."}]}


if __name__ == "__main__":
    keys = [
        "model.path=Qwen/Qwen3-0.6B",
        "trainer.output_dir=outputs/reasoning_gym",
        "rollout.max_response_length=1024",
        "rollout.max_total_length=2048",
    ]
    megarl.train(
        megarl.load_config(None, [*keys, *sys.argv[1:]]),
        train_data=[{"task": "chain_sum", "seed": seed} for seed in range(1000)],
        environment=Task,
    )
