"""Small models in two versions, and what plain transformers makes of the engine's answers."""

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


def _gaps(logits, answer):
    """Compare the engine's log-probs with logits [the answer's tokens, vocabulary]."""
    table = (logits / answer.request.temperature).log_softmax(-1)
    plain = table.gather(1, torch.tensor(answer.tokens)[:, None])[:, 0]
    return (plain - torch.tensor(answer.logprobs)).abs()


@torch.no_grad()
def gaps(model, answers):
    """Return how far each sampled token's log-prob is from transformers'."""
    found = []
    for answer in answers:
        logits = model(torch.tensor([answer.sequence])).logits[0]
        found.append(_gaps(logits[len(answer.request.tokens) - 1 : -1], answer))
    return torch.cat(found)


def gaps_over_a_reload(old_model, new_model, answer, old_tokens):
    """Return the gaps of an answer whose later tokens come from new weights on the old cache."""
    tokens = torch.tensor([answer.sequence])
    prompt = len(answer.request.tokens)
    cached = prompt + old_tokens - 1  # the last of the old tokens had not been read yet
    output = old_model(tokens[:, :cached], use_cache=True)
    logits = [output.logits[0, prompt - 1 :]]
    for token in tokens[0, cached:-1]:
        output = new_model(token.view(1, 1), past_key_values=output.past_key_values)
        logits.append(output.logits[0])
    return _gaps(torch.cat(logits), answer)


def routes(model, tokens):
    """Return the experts that transformers' routers choose, sorted: [tokens, layers, chosen]."""
    chosen = []
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    hooks = [r.register_forward_hook(lambda *call: chosen.append(call[-1][-1])) for r in routers]
    model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, dim=1).sort().values
