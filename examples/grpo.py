"""This script writes GRPO from scratch on `megarl.Policy`, and teaches a small model to add.

python examples/grpo.py [key=value ...], or the same under torchrun.
"""

import random
import re
import statistics
import sys

import torch

import megarl

DEFAULTS = ["model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "rollout.max_response_length=16"]
config = megarl.load_config(None, [*DEFAULTS, "actor.lr=1e-5", "trainer.steps=20", *sys.argv[1:]])
rng = random.Random(0)  # every rank must draw the same prompts


def score(answer: str, total: int) -> float:
    """Give an answer 1 if its last number is the sum, less a little for each character."""
    is_right = re.findall(r"\d+", answer)[-1:] == [str(total)]
    return float(is_right) - len(answer) / 1000


def clipped_loss(logprobs: torch.Tensor, fields: dict[str, torch.Tensor]) -> torch.Tensor:
    """Return PPO's clipped loss for each sampled token."""
    ratio = (logprobs - fields["old"]).exp()
    advantage = fields["advantage"]
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


with megarl.Policy(config) as policy:
    for step in range(1, (config.trainer.steps or 0) + 1):
        pairs = [(rng.randint(2, 49), rng.randint(2, 49)) for _ in range(8)]
        sequences = []
        for group in policy.generate([f"What is {a} + {b}?" for a, b in pairs], n=8):
            scores = [score(episode.text, sum(pairs[group.row])) for episode in group.episodes]
            mean = statistics.mean(scores)
            std = statistics.stdev(scores)
            for episode, own in zip(group.episodes, scores, strict=True):
                for sequence in episode.sequences:
                    advantage = (own - mean) / (std + 1e-6)
                    sequence.fields.update(score=own, advantage=advantage, old=sequence.logprobs)
                    sequences.append(sequence)
        policy.forward_backward(sequences, clipped_loss)
        norm = policy.optim_step()["grad_norm"]
        if policy.rank == 0:  # of this rank's groups
            mean = statistics.mean(sequence.fields["score"] for sequence in sequences)
            print(f"step {step}: score {mean:.3f}, gradient norm {norm:.3f}")
    policy.save_pretrained("outputs/grpo")
