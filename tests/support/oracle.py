"""The reference for all numerics: plain transformers and autograd, one sequence at a time.

It shares no code with megarl.
"""

import torch
from transformers.core_model_loading import revert_weight_conversion


def cut(logits, targets, top_k=0, top_p=1.0):
    """Apply top-k and then top-p to logits [tokens, vocabulary]. Ties and the target stay."""
    ordered = logits.detach().double().sort(descending=True).values
    if top_k:
        kth = ordered[:, :top_k][:, -1:]
        ordered = ordered.masked_fill(ordered < kth, -torch.inf)
    probs = ordered.softmax(-1)
    is_needed = ordered.isfinite() & (probs.cumsum(-1) - probs < top_p)
    lowest = ordered.where(is_needed, torch.inf).amin(-1, keepdim=True)
    is_out = (logits < lowest).scatter(1, targets[:, None], False)
    return logits.masked_fill(is_out, -1e9)


def log_probs(model, tokens, versions, temperature, top=None):
    """Log-probs and entropies at the sampled tokens. `top` is (top_k, top_p)."""
    tokens, sampled = torch.tensor(tokens), torch.tensor(versions[1:]) >= 0
    logits = model(tokens[None]).logits[0, :-1].float() / temperature
    table = (cut(logits, tokens[1:], *top) if top else logits).log_softmax(-1)
    picked = table.gather(1, tokens[1:, None]).squeeze(1)
    return picked[sampled], -(table.exp() * table).sum(-1)[sampled]


def sampled_values(sample, name):
    pairs = zip(sample[name], sample["versions"], strict=True)
    return torch.tensor([value for value, version in pairs if version >= 0])


def grpo_loss(
    model,
    samples,
    temperature,
    aggregation="token-mean",
    response_limit=None,
    entropy_coef=0.0,
    old_model=None,
    reference=None,
    kl_coef=0.0,
    importance_cap=None,
    clip=(0.2, 0.2, 3.0),
    top=None,
    kl_cap=torch.inf,
):
    """`samples` are dicts as in a run's dumps."""
    per_sequence = []
    for sample in samples:
        inputs = sample["tokens"], sample["versions"], temperature, top
        new, entropy = log_probs(model, *inputs)
        old = (log_probs(old_model, *inputs)[0] if old_model else new).detach()
        advantage, ratio = sample["advantage"], (new - old).exp()
        loss = torch.max(-advantage * ratio, -advantage * ratio.clamp(1 - clip[0], 1 + clip[1]))
        if advantage < 0:
            loss = loss.clamp(max=-advantage * clip[2])
        if importance_cap:
            loss = loss * (old - sampled_values(sample, "logprobs")).exp().clamp(max=importance_cap)
        if reference:
            gap = new - log_probs(reference, *inputs)[0].detach()
            loss = loss + kl_coef * ((-gap).exp() + gap - 1).clamp(max=kl_cap)
        per_sequence.append(loss - entropy_coef * entropy)
    if aggregation == "token-mean":
        return torch.cat(per_sequence).mean()
    reduce = torch.mean if aggregation == "seq-mean-token-mean" else torch.sum
    loss = torch.stack([reduce(values) for values in per_sequence]).mean()
    return loss / response_limit if aggregation == "seq-mean-token-sum-norm" else loss


def as_in_files(model, tensors):
    """transformers fuses the experts in memory, and PEFT adds to the names."""
    if hasattr(model, "peft_config"):
        return {
            k.removeprefix("base_model.model.").replace(".default", ""): v
            for k, v in tensors.items()
        }
    return (
        revert_weight_conversion(model, tensors) if any("expert" in k for k in tensors) else tensors
    )


def gradients(model, loss):
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    found = torch.autograd.grad(loss, list(trained.values()))
    return as_in_files(model, dict(zip(trained, found, strict=True)))


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).double().norm().item()


def worst_relative_error(actual, expected):
    """Over all tensors: the largest error of any element, over that tensor's largest element."""
    assert actual.keys() == expected.keys()
    errors = [
        (actual[k] - expected[k]).abs().max() / expected[k].abs().max().clamp(min=1e-12)
        for k in expected
    ]
    return torch.stack(errors).max().item()


def adamw(model, lr, weight_decay=0.01):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay)


def take_step(model, optimizer, loss, max_norm=1.0):
    optimizer.zero_grad()
    loss.backward()
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    return grad_norm.item()
