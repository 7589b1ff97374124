"""This oracle computes each algorithm from its definition, and shares no code with megarl."""

import torch

from tests.support.oracle import log_probs, sampled_values

KL = {"k1": lambda g: g, "k2": lambda g: g * g / 2, "k3": lambda g: (-g).exp() + g - 1}


def _over_the_episode(sample, function):
    """Apply a function to each sequence of an episode, and join the results end to end."""
    return torch.cat([function(part) for part in (sample, *sample.get("forks", ()))])


def values(critic, sample):
    """Return an episode's values from a critic, which is a language model with one output."""

    def of(part):
        outputs = critic(torch.tensor([part["tokens"]])).logits[0, :-1, 0]
        return outputs[torch.tensor(part["versions"][1:]) >= 0]

    return _over_the_episode(sample, of)


def _log_probs(model, sample):
    return _over_the_episode(sample, lambda p: log_probs(model, p["tokens"], p["versions"], 0.8)[0])


@torch.no_grad()
def advantages_and_returns(settings, samples, old, reference, old_critic):
    rewards = []
    for sample in samples:
        gap = _log_probs(old, sample) - _log_probs(reference, sample)
        rewards.append(-settings.get("kl_in_reward", 0) * KL[settings.get("kl", "k1")](gap))
        rewards[-1][-1] += sample["score"]
    if not callable(estimator := settings["advantage"]):
        return _over_tokens(settings, samples, rewards, old_critic if estimator == "gae" else None)
    advantages = []
    for sample, own in zip(samples, rewards, strict=True):
        pairs = zip(samples, rewards, strict=True)
        group = torch.stack([r.sum() for other, r in pairs if other["group"] == sample["group"]])
        advantages.append(estimator(own.sum(), group).expand(len(own)))
    return advantages, None


def _over_tokens(settings, samples, rewards, critic):
    advantages = []
    returns = []
    gamma = settings["gamma"]
    for sample, own in zip(samples, rewards, strict=True):
        value = [*(values(critic, sample) if critic else torch.zeros(len(own))), 0]
        backwards = [0]
        for t in reversed(range(len(own))):
            error = own[t] + gamma * value[t + 1] - value[t]
            backwards.append(error + gamma * settings.get("lam", 1) * backwards[-1])
        advantages.append(torch.stack(backwards[:0:-1]))
        returns.append(advantages[-1] + torch.stack(value[:-1]))
    deviation, mean = torch.std_mean(torch.cat(advantages))
    return [(own - mean) / deviation for own in advantages], returns


def policy_loss(settings, samples, advantages, model, old_model, reference):
    losses = []
    low, high = settings.get("clip", (0.8, 1.2))
    for sample, a in zip(samples, advantages, strict=True):
        new = _log_probs(model, sample)
        mu = _over_the_episode(sample, lambda part: sampled_values(part, "logprobs"))
        old = mu if settings.get("bypass") else _log_probs(old_model, sample).detach()
        kind = settings.get("loss", "clipped")
        ratio = (new - old).mean().exp() if kind == "gspo" else (new - old).exp()
        loss = torch.max(-a * ratio, -a * ratio.clamp(low, high))
        if kind == "clipped":
            loss = torch.where(a < 0, torch.min(loss, -3 * a), loss)
        elif kind == "cispo":
            loss = -ratio.clamp(low, high).detach() * a * new
        elif callable(kind):
            loss = kind(new, old, a)
        loss = loss * settings.get("weight", torch.ones_like)(old - mu)
        gap = new - _log_probs(reference, sample).detach()
        losses.append(loss + settings.get("kl_in_loss", 0) * KL[settings.get("kl", "k3")](gap))
    return settings.get("aggregate", lambda parts: torch.cat(parts).mean())(losses)


def value_loss(samples, returns, critic, old_critic, clip):
    losses = []
    for sample, target in zip(samples, returns, strict=True):
        new = values(critic, sample)
        old = values(old_critic, sample).detach()
        clipped = old + (new - old).clamp(-clip, clip)
        losses.append(torch.max((new - target) ** 2, (clipped - target) ** 2) / 2)
    return torch.cat(losses).mean()
