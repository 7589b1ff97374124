"""Small models in two versions, and what plain transformers makes of the engine's answers."""

import contextlib
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import bfloat16_values
from tests.support.models import load_model


def write_changed(source, folder, change):
    """Copy a model, with `change(name, tensor)` in the place of each tensor."""
    shutil.copytree(source, folder)
    for file in folder.glob("*.safetensors"):
        tensors = {name: change(name, t).contiguous() for name, t in load_file(file).items()}
        save_file(tensors, file, {"format": "pt"})
    return folder


def retrained(name, tensor):
    """Give each trained tensor other values of the same distribution."""
    if name.endswith("e_score_correction_bias"):  # which is never trained
        return tensor
    return tensor.flatten().roll(1).view_as(tensor)


def plain_model(folder):
    """Return transformers' model in float32, with the values that the engine has."""
    return bfloat16_values(load_model(folder)).requires_grad_(False)


@torch.no_grad()
def _forward(model, tokens, cache=None):
    """Return logits [tokens, vocabulary], sorted routes [tokens, layers, chosen] and the cache."""
    chosen = []
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                hook = module.register_forward_hook(lambda *call: chosen.append(call[-1][-1]))
                hooks.enter_context(hook)
        output = model(torch.tensor([tokens]), past_key_values=cache, use_cache=True)
    routes = torch.stack(chosen, dim=1) if chosen else torch.empty(len(tokens), 0, 0)
    return output.logits[0], routes.sort().values, output.past_key_values


def _differing(routes, answer):
    """Say where the engine has chosen other experts than transformers, [tokens, layers]."""
    assert answer.routes.shape == routes.shape
    return (torch.from_numpy(answer.routes).sort().values != routes).any(dim=-1)


def _gaps(logits, routes, answer):
    """Compare the engine's log-probs with the logits of all its sequence but the last token.

    The few tokens that rounding has sent to other experts are left out, if the engine tells them.
    """
    first = len(answer.request.tokens) - 1
    table = (logits[first:] / answer.request.temperature).log_softmax(-1)
    plain = table.gather(1, torch.tensor(answer.tokens)[:, None])[:, 0]
    gaps = (plain - torch.tensor(answer.logprobs)).abs()
    if answer.routes is None:
        return gaps
    is_rerouted = _differing(routes, answer).any(dim=1)
    assert is_rerouted.float().mean() < 0.2
    return gaps[~is_rerouted[first:]]


def gaps(model, answers):
    """Return how far each sampled token's log-prob is from transformers'."""
    found = []
    for answer in answers:
        logits, routes, _ = _forward(model, answer.sequence[:-1])
        found.append(_gaps(logits, routes, answer))
    return torch.cat(found)


def gaps_over_a_reload(old_model, new_model, answer, old_tokens):
    """Return the gaps of an answer whose later tokens come from new weights on the old cache."""
    cached = len(answer.request.tokens) + old_tokens - 1  # the last old token had not been read
    passes = [_forward(old_model, answer.sequence[:cached])]
    for token in answer.sequence[cached:-1]:
        passes.append(_forward(new_model, [token], cache=passes[-1][-1]))
    logits, routes, _ = zip(*passes, strict=True)
    return _gaps(torch.cat(logits), torch.cat(routes), answer)


def share_of_other_routes(model, answer):
    """Return for how many tokens and layers the engine's experts are not transformers'."""
    _, routes, _ = _forward(model, answer.sequence[:-1])
    return _differing(routes, answer).float().mean().item()
