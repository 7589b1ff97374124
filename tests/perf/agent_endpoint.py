"""The agents' endpoint against a class: python -m tests.perf.agent_endpoint [STEPS [NAME ...]]

256 episodes of waiting_agents.py run on the real engine and a small random model, one rollout
after the other. It prints the tokens a second of each, and their memory over the steps.
Each name is a job. Repeat the names, since a machine's speed drifts between jobs.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import psutil

import megarl
from tests.perf import waiting_agents
from tests.support.rigged import write_speaker


def measure(folder, name, steps):
    memory, tokens, seconds = [], [], []

    def record(step, metrics):
        rank = psutil.Process()
        workers = sum(child.memory_info().rss for child in rank.children(recursive=True))
        memory.append(f"{rank.memory_info().rss / 2**20:.0f}+{workers / 2**20:.0f}")
        tokens.append(metrics["perf/response_tokens"])
        seconds.append(metrics["timing_s/gen"])
        assert metrics["tools/failures"] == 0

    key = "environment" if name == "Episode" else "agent"
    keys = [f"model.path={folder / 'model'}", f"trainer.output_dir={folder / name}", "actor.lr=0"]
    keys += [f"rollout.{key}={waiting_agents.__file__}:{name}", f"trainer.steps={steps}"]
    keys += ["data.batch_size=32", "rollout.n=8", "rollout.max_total_length=1024"]
    keys += ["rollout.episode_workers=2", "trainer.save_every=0", "trainer.resume=never"]
    rows = [{"seed": seed} for seed in range(32 * steps)]
    megarl.train(megarl.load_config(None, keys), train_data=rows, callbacks=[record])
    return sum(tokens[1:]) / sum(seconds[1:]), memory


if __name__ == "__main__":
    steps, names = int(sys.argv[1]) if sys.argv[1:] else 6, sys.argv[2:] or ["Episode", "agent"]
    with tempfile.TemporaryDirectory() as folder:
        write_speaker(Path(folder, "model"))
        jobs = [(name, *measure(Path(folder), name, steps)) for name in names]
    rates = {name: [rate for each, rate, _ in jobs if each == name] for name in names}
    for name, own in rates.items():
        share = statistics.fmean(own) / statistics.fmean(rates[names[0]])
        print(f"{name}: {share:.2f}x; tokens/s:", *(f"{rate:.0f}" for rate in own))
    for name, _, memory in jobs:
        print(f"{name}, MiB of the rank + its workers:", *memory[steps // 10 :: -(-steps // 10)])
