"""In this environment the model keeps a running sum, and is told one more addend in each turn.

python examples/running_sum.py [key=value ...], or the same under torchrun.
"""

import random
import re
import sys
from typing import Any

import megarl

TURNS = 2


class RunningSum:
    def reset(self, row: dict[str, Any]) -> list[dict[str, str]]:
        rng = random.Random(row["seed"])
        start, *self.addends = (rng.randint(2, 9) for _ in range(TURNS + 1))
        self.total = start + self.addends[0]
        return [{"role": "user", "content": f"What is {start} + {self.addends.pop(0)}?"}]

    def step(self, message: dict[str, Any]) -> dict[str, Any]:
        is_right = re.findall(r"\d+", message["content"])[-1:] == [str(self.total)]
        if not self.addends:
            return {"reward": is_right / TURNS, "done": True, "last_turn_right": is_right}
        addend = self.addends.pop(0)
        self.total += addend
        reply = {"role": "user", "content": f"Add {addend} to that."}
        return {"messages": [reply], "reward": is_right / TURNS, "last_turn_right": False}

    def __getstate__(self) -> dict[str, Any]:
        """Let checkpoints keep an unfinished episode, since all its state is in this object."""
        return vars(self)


if __name__ == "__main__":
    keys = [
        "model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
        "trainer.output_dir=outputs/running_sum",
        "data.system_prompt=Be brief.",
        "rollout.max_response_length=32",
        "rollout.max_total_length=128",
        "data.batch_size=4",
        "actor.lr=1e-5",
        "trainer.steps=18",
        "trainer.eval_every=6",
    ]
    megarl.train(
        megarl.load_config(None, [*keys, *sys.argv[1:]]),
        train_data=[{"seed": seed} for seed in range(64, 1000)],
        val_data=[{"seed": seed} for seed in range(64)],
        environment=RunningSum,
    )
