"""A loop of your own on `megarl.Run`: a loss over each group's best and worst answer.

Run it as `python examples/own_loop.py [key=value ...]`, or the same under torchrun. It has partial
rollout, validation and checkpoints, and after a kill the same command goes on.
"""

import sys
from typing import Any

import torch

import megarl

BETA = 2.0


def pair_loss(logprobs: torch.Tensor, fields: Any) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Return SimPO's loss (Meng et al., 2024), without its margin, on pairs of (better, worse).

    Args:
        logprobs: [trained_tokens], of whole pairs that lie end to end.
    """
    means = torch.stack([part.mean() for part in logprobs.split(fields.lengths.tolist())])
    margins = means[0::2] - means[1::2]  # [pairs]
    tokens = fields.lengths.view(-1, 2).sum(1)  # of each pair
    losses = -torch.nn.functional.logsigmoid(BETA * margins) / tokens
    return losses.repeat_interleave(tokens), {"margin": margins.repeat_interleave(tokens)}


if __name__ == "__main__":
    keys = [
        "trainer.output_dir=outputs/own_loop",
        "rollout.partial.mode=stop",
        "trainer.save_every=5",
    ]
    with megarl.Run(megarl.load_config("quickstart", [*keys, *sys.argv[1:]])) as run:
        for groups in run.batches():
            pairs = []
            for group in groups:
                ranked = sorted(group.episodes, key=lambda episode: episode.reward or 0.0)
                if ranked[-1].reward != ranked[0].reward:
                    pairs.append([ranked[-1].sequences[0], ranked[0].sequences[0]])
            run.log(run.policy.forward_backward(pairs, pair_loss, "seq-mean-token-sum"))
            run.log(run.policy.optim_step())
            run.state["updates"] = run.state.get("updates", 0) + 1
