"""Measures how much of a LoRA adapter's effect the trainer, the engine and the export show.

    python -m tests.perf.lora_rounding [--lr 1e-5] [--steps 20]

It trains the quickstart with LoRA in bfloat16, and then samples new answers from the trained
adapter. The adapter's effect on a token is its log-prob in PEFT less that in the base model, both
in float32. A part's share is the slope of its own change of log-probs against that effect, so 1 is
all of it, and rounding noise counts for nothing. The standard error is taken over the answers. It
is on the low side for the parts in bfloat16, since answers share their prompt's rounding errors.
For comparison it also shows a trainer and a merge that round to the nearest value.
"""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers

import megarl
from megarl.cli import export

PROMPTS = [f"What is {11 + 7 * number} + {90 - 3 * number}?" for number in range(12)]


def sample(keys):
    """Return new answers, and their log-probs in the trainer: as it is, and with a plain sum."""
    with megarl.Policy(megarl.load_config("quickstart", keys)) as policy:
        groups = policy.generate(PROMPTS, n=4)
        sequences = [episode.sequences[0] for group in groups for episode in group.episodes]
        trainer = policy.logprobs(sequences)
        with mock.patch("megarl.training.lora.add_update", lambda x, update, _: x + update):
            return sequences, trainer, policy.logprobs(sequences)


def sampled_part(sequence, values):
    return torch.as_tensor(values)[torch.tensor(sequence.loss_mask).bool()]


@torch.no_grad()
def log_probs(model, sequences):
    """Return each answer's log-probs in transformers."""
    results = []
    for sequence in sequences:
        tokens = torch.tensor(sequence.tokens)
        answer = sampled_part(sequence, tokens)
        logits = model(tokens[None], logits_to_keep=len(answer) + 1).logits[0, :-1]
        results.append(logits.log_softmax(-1).gather(1, answer[:, None])[:, 0])
    return results


def share(found, base, adapted):
    """Return the slope of `found - base` against `adapted - base`, and its standard error."""
    triples = list(zip(found, base, adapted, strict=True))
    products = torch.stack([(own - old) @ (new - old) for own, old, new in triples])
    squares = torch.stack([(new - old) @ (new - old) for _, old, new in triples])
    slope = products.sum() / squares.sum()
    return slope, (products - slope * squares).norm() / squares.sum()


def mean_gap(first, second):
    return (torch.cat(first) - torch.cat(second)).abs().mean()


def measure(lr, steps, folder):
    run = folder / "run"
    keys = ["model.dtype=bfloat16", "model.lora.rank=16", "data.val_files=[]"]
    training = [f"actor.lr={lr}", "actor.lr_schedule=constant", f"trainer.steps={steps}"]
    training += [f"trainer.save_every={steps}", f"trainer.output_dir={run}"]
    megarl.train(megarl.load_config("quickstart", keys + training))
    export.run(run, folder / "exported")
    weights = [
        (each / "model.safetensors").read_bytes() for each in (run / "hf", folder / "exported")
    ]
    sequences, trainer, plain_trainer = sample([*keys, f"model.lora.adapter={run / 'adapter'}"])

    model = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter", dtype=torch.float32)
    adapted = log_probs(model, sequences)
    with model.disable_adapter():
        base = log_probs(model, sequences)
    rounded = model.merge_and_unload()
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16().float()
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "hf", dtype=torch.float32)
    parts = {
        "trainer": list(map(sampled_part, sequences, trainer)),
        "engine": [sampled_part(sequence, sequence.logprobs) for sequence in sequences],
        "hf/": log_probs(model, sequences),
        "trainer, to nearest": list(map(sampled_part, sequences, plain_trainer)),
        "merge, to nearest": log_probs(rounded, sequences),
    }
    print(f"lr {lr}, {steps} steps, {sum(map(len, base))} tokens")
    print(f"  mean |effect| on a log-prob: {mean_gap(adapted, base):.4f}")
    for name, found in parts.items():
        slope, error = share(found, base, adapted)
        print(f"  {name:20} {slope:.1%} ± {error:.1%}")
    print(f"  mean |trainer - engine|: {mean_gap(parts['trainer'], parts['engine']):.4f}")
    print(f"  megarl export equals hf/: {weights[0] == weights[1]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(options.lr, options.steps, Path(folder))


if __name__ == "__main__":
    main()
