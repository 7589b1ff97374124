"""Trains a small random model with each preset to write capital letters, and prints a table.

python -m tests.perf.presets
"""

import contextlib
import io
import statistics
import tempfile
from pathlib import Path

from megarl.algorithms.policy_gradient import PolicyGradient
from megarl.compat import libraries
from megarl.utils.errors import exit_now

SETTINGS = [
    "trainer.steps=40",
    "trainer.save_every=0",
    "data.batch_size=4",
    "actor.mini_batch_size=2",
    "rollout.n=8",
    "rollout.max_response_length=12",
]
WARM_UP = 30  # steps in which only the critic learns
# A critic has to learn from its first weights on, which takes more samples.
FOR_PPO = [
    "critic.lr=3e-3",
    f"critic.warmup_steps={WARM_UP}",
    "trainer.steps=60",
    "data.batch_size=16",
    "actor.mini_batch_size=4",
]

if __name__ == "__main__":
    libraries.configure_libraries()
    from megarl.distributed.world import World
    from tests.support.models import MODELS, write_model
    from tests.support.runs import arguments, step_metrics, train_in_place

    world = World(timeout_s=600)
    world.connect()
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch, "model"), **MODELS["llama"])
        for name in PolicyGradient.presets:
            options = [*SETTINGS, f"algorithm.name={name}", "trainer.resume=never"]
            options += FOR_PPO if name == "ppo" else []
            with contextlib.redirect_stdout(io.StringIO()):
                train_in_place(world, arguments(model, Path(scratch), *options))
            lines = step_metrics(Path(scratch, "run"))
            for key in sorted({"critic/score/mean", "critic/vf_explained_var"} & lines[0].keys()):
                # After the warm-up the returns soon have no variance left to explain.
                own = lines[:WARM_UP] if key == "critic/vf_explained_var" else lines
                first, last = (
                    statistics.fmean(m[key] for m in part) for part in (own[:5], own[-5:])
                )
                print(f"{name:<24}{key:<26}{first:>6.2f}{last:>6.2f}", flush=True)
    exit_now(0)
