"""Does running out of tokens pay? python -m tests.perf.cut_episodes [key=value ...]

A small random model plays the guessing game of docs/tools.md, in which each wrong guess costs 0.1,
under a tight token limit. This prints the share of episodes that the limit cut off in each step.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import megarl
from tests.support.rigged import write_speaker

STEPS = 20


class Game:
    def reset(self, row):
        self.secret = row["secret"]
        return [{"role": "user", "content": "Guess my word."}]

    def step(self, message):
        if self.secret in message["content"]:
            return {"reward": 1.0, "done": True}
        return {"messages": [{"role": "user", "content": "No."}], "reward": -0.1}


def cut_shares(folder, secret, overrides):
    run = folder / f"run_{secret}"
    keys = [f"model.path={folder / 'model'}", f"trainer.output_dir={run}", "actor.lr=3e-3"]
    keys += ["rollout.max_response_length=48", "rollout.max_turns=2", "rollout.episode_workers=1"]
    keys += ["rollout.max_total_length=256", "data.batch_size=8", "rollout.n=8"]
    keys += [f"trainer.steps={STEPS}", "trainer.dump_samples=true", "trainer.save_every=0"]
    rows = [{"secret": secret, "id": number} for number in range(8)]
    megarl.train(megarl.load_config(None, [*keys, *overrides]), train_data=rows, environment=Game)
    shares = []
    for step in range(1, STEPS + 1):
        lines = (run / "samples" / f"step_{step}.jsonl").read_text().split("\n")[:-1]
        shares.append(statistics.fmean(json.loads(line)["finish"] == "length" for line in lines))
    return shares


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_speaker(Path(name, "model"))
        # The model never finds the first secret, and can learn the second.
        results = {secret: cut_shares(Path(name), secret, sys.argv[1:]) for secret in ("plum", "e")}
    for secret, shares in results.items():
        first = statistics.fmean(shares[:5])
        last = statistics.fmean(shares[-5:])
        print(f"secret {secret!r}: steps 1-5 {first:.2f}, the last five {last:.2f};", end=" ")
        print(*(f"{share:.2f}" for share in shares))
