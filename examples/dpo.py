"""DPO (Rafailov et al., 2023) on `megarl.Policy`: a loss that needs a field of its own.

DPO's loss joins two sequences, and megarl's losses see one token at a time. But its gradient is
that of the log-probs times one weight for each pair, so a first pass computes that weight.

python examples/dpo.py [key=value ...], or the same under torchrun.
"""

import sys

import torch

import megarl

BETA = 0.1
PAIRS = [  # a prompt, the chosen answer, the rejected one
    (f"What is {a} + {b}?", f"{a + b}", f"I think that it is {a + b + 1}.")
    for a, b in [(2, 3), (14, 9), (30, 12), (7, 41), (25, 25)]
]
DEFAULTS = ["model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "actor.lr=1e-5", "trainer.steps=5"]
config = megarl.load_config(None, [*DEFAULTS, *sys.argv[1:]])


def encode(policy: megarl.Policy, question: str, answer: str) -> megarl.Sequence:
    tokenizer, messages = policy.tokenizer, [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    response = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    return megarl.Sequence(prompt + response, loss_mask=[0] * len(prompt) + [1] * len(response))


def margins(policy: megarl.Policy, sequences: list[megarl.Sequence]) -> torch.Tensor:
    """log pi(chosen) - log pi(rejected), [pairs]."""
    sums = torch.tensor([logprobs.sum() for logprobs in policy.logprobs(sequences)])
    return sums[0::2] - sums[1::2]


with megarl.Policy(config) as policy:
    own = PAIRS[policy.rank :: policy.world_size]
    sequences = [encode(policy, prompt, answer) for prompt, *answers in own for answer in answers]
    reference = margins(policy, sequences)  # the model before training
    for step in range(1, (config.trainer.steps or 0) + 1):
        logits = BETA * (margins(policy, sequences) - reference)
        # The 2 is there because the mean is over pairs, not sequences.
        for pair, weight in enumerate(2 * BETA * torch.sigmoid(-logits)):
            sequences[2 * pair].fields["weight"] = weight
            sequences[2 * pair + 1].fields["weight"] = -weight
        policy.forward_backward(
            sequences, lambda logprobs, fields: -fields["weight"] * logprobs, "seq-mean-token-sum"
        )
        norm = policy.optim_step()["grad_norm"]
        if policy.rank == 0:  # of this rank's pairs
            loss = -torch.nn.functional.logsigmoid(logits).mean()
            print(f"step {step}: loss {loss:.4f}, gradient norm {norm:.5f}")
