"""Vision models in the trainer and the engine, against transformers' own processor and model."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from megarl import Policy, Sequence, load_config
from megarl.config.schema.model import VisionConfig
from megarl.models.files import find_model
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.renderers.chat import Renderer
from megarl.renderers.messages import normalised
from megarl.training.engine import TrainEngine
from megarl.training.inspection import whole_gradients
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import TOLERANCE, at
from tests.support import oracle
from tests.support.runs import forget_parallel_state
from tests.support.seeing import picture
from tests.support.vision import IMAGE_TOKEN, MODELS, Plain

WIDE, TALL, TWIN, SMALL = (
    picture(0, 45, 14),
    picture(1, 20, 37),
    picture(2, 20, 37),
    picture(3, 9, 9),
)
# The second and third differ only in their pixels.
PROMPTS = [
    ("a ", WIDE, " and ", SMALL, "?"),
    (TALL, "what is it? " * 3),
    (TWIN, "what is it? " * 3),
    ("no image here",),
    (SMALL, SMALL, TALL),
]
LAYOUTS = {
    "DP2": ((2, 1, 1), ["actor.max_tokens_per_microbatch=64"]),
    "CP2": ((2, 1, 1), ["actor.context_parallel=2"]),
    "recompute": ((2, 1, 2), ["actor.recompute=true"]),
}
SLOW = {"qwen3_vl_moe": pytest.mark.slow}
CASES = [
    *(
        pytest.param((4, 2, 2), name, [], id=f"{name}-TP2xPP2", marks=SLOW.get(name, ()))
        for name in MODELS
    ),
    *(pytest.param(layout, "qwen3_vl", keys, id=id) for id, (layout, keys) in LAYOUTS.items()),
    pytest.param((2, 1, 1), "qwen3_5", LAYOUTS["CP2"][1], id="qwen3_5-CP2", marks=pytest.mark.slow),
    pytest.param((2, 1, 1), "qwen3_vl_moe", ["actor.expert_parallel=2"], id="qwen3_vl_moe-EP2"),
]


def message_of(parts):
    return [{"role": "user", "content": list(parts)}]


def pictures_of(parts):
    return [part for part in parts if not isinstance(part, str)]


def sequences_of(spec):
    """Two for each prompt, with their weights. The first of each has sampled the image token."""
    renderer, rng, sequences = Renderer(spec), random.Random(0), []
    for parts in PROMPTS:
        messages = normalised(message_of(parts))
        (tokens,) = renderer.encode([renderer.prompt(messages)])
        prompt, images = renderer.with_images(tokens, messages)
        for answer in ([7, IMAGE_TOKEN, IMAGE_TOKEN, 9], rng.choices(range(3, 70), k=11)):
            mask, fields = [0] * len(prompt) + [1] * len(answer), {"weight": rng.uniform(-1, 2)}
            sequences.append(Sequence(prompt + answer, mask, fields, images=images))
    return sequences


def trained(world, folder, layout, keys, freezes=False):
    mesh, config = cases.mesh_and_config(world, layout, ["actor.grad_clip=0", *keys])
    spec = replace(find_model(str(folder)).with_tower(VisionConfig()), freezes_tower=freezes)
    model = cases.trainable(TrainEngine(mesh, spec, config.actor, torch.float32, 1.0))
    sequences = sequences_of(spec) if world.rank == world.size - 1 else []
    log_probs, batch = model.logprobs(sequences), model.shard(sequences)
    with mock.patch.object(spec.tower, "features", wraps=spec.tower.features) as encode:
        model.forward(batch, into="old")
        model.forward_backward(batch, lambda new, fields: -fields["weight"] * new, is_last=True)
    norm = model.optim_step(0.0)["grad_norm"]
    gradients = None if freezes else whole_gradients(model.engine)
    return sequences, log_probs, gradients, norm, len(batch.image_sources), encode.call_count


def expected_gradients(plain, sequences, log_probs, scratch):
    losses = []
    for number, (sequence, ours) in enumerate(zip(sequences, log_probs, strict=True)):
        parts = PROMPTS[number // 2]
        assert sequence.tokens[: sequence.prompt_length] == plain.prompt(*parts)
        theirs = plain.log_probs(sequence.tokens, sequence.loss_mask, pictures_of(parts))
        assert (ours[sequence.prompt_length :] - theirs).abs().max() < TOLERANCE
        losses.append(-sequence.fields["weight"] * theirs)
    torch.cat(losses).mean().backward()
    for parameter in plain.model.parameters():
        parameter.data = parameter.grad
    plain.model.save_pretrained(scratch)  # which lays them out as in a model's files
    reader = WeightReader(spec := ModelSpec.read(scratch).with_tower(VisionConfig()))
    return {name: reader.read(name) for name in spec.tensor_shapes()}


@pytest.mark.parametrize(("layout", "name", "keys"), CASES)
def test_log_probs_and_every_gradient(run, model_folder, tmp_path, name, keys, record_property):
    results = run(trained, folder := model_folder(f"{name}+tower"), keys)
    sequences, log_probs = results[-1][:2]
    assert sequences[2].tokens == sequences[4].tokens
    assert (log_probs[2] - log_probs[4]).abs().max() > 100 * TOLERANCE
    expected = expected_gradients(Plain(folder), sequences, log_probs, tmp_path)
    assert any(name.startswith("tower.") for name in expected)
    for _, _, gradients, norm, _, _ in results:
        assert norm == pytest.approx(oracle.norm(expected), rel=TOLERANCE)
        # A bias on the keys shifts all of a query's logits alike, so its gradient is only rounding.
        idle = [name for name in expected if "vision_model" in name and "k_proj.bias" in name]
        assert all(gradients.pop(name).abs().max() < 1e-6 for name in idle)
        error = oracle.worst_relative_error(
            gradients, {k: expected[k] for k in expected if k not in idle}
        )
        assert error < TOLERANCE
    record_property("gradient_error", error)


@at("PP2")
def test_a_frozen_tower_encodes_each_image_once_on_the_first_stage(run, model_folder, tmp_path):
    folder = model_folder("qwen3_vl+tower")
    first, last = run(trained, folder, ["actor.max_tokens_per_microbatch=64"], freezes=True)
    assert first[-2:] == (4, 4) and last[-2:] == (0, 0)
    expected = expected_gradients(Plain(folder), *last[:2], tmp_path)
    text = {name: value for name, value in expected.items() if not name.startswith("tower.")}
    assert last[3] == pytest.approx(oracle.norm(text), rel=TOLERANCE)


def sampled_after_an_update(world, folder, target, keys):
    forget_parallel_state()
    keys = [f"model.path={folder}", "model.vision.train=true", "actor.lr=0.003", *keys]
    keys += ["rollout.max_response_length=16", "rollout.temperature=2"]
    with Policy(load_config(None, keys)) as policy:
        prompts = list(map(message_of, PROMPTS))
        own = [e.sequence for group in policy.generate(prompts, n=2) for e in group.episodes]
        policy.forward_backward(own, lambda new, fields: -new)
        policy.optim_step()
        groups = policy.generate(prompts, n=16)
        policy.save_pretrained(target)
        with pytest.raises(Exception, match="Pass on the sequence's `images`"):
            policy.logprobs([Sequence(s.tokens, s.loss_mask) for s in own if s.images])
    return [(group.row, episode.sequence) for group in groups for episode in group.episodes]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, 1) for name in ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "idefics3")),
        *(pytest.param(name, 1, marks=pytest.mark.slow) for name in ("qwen3_5_moe", "smolvlm")),
        *(pytest.param(name, 2, marks=pytest.mark.slow) for name in MODELS),
    ],
)
def test_the_engine_agrees_after_an_update(
    ranks, model_folder, tmp_path, name, size, record_property
):
    keys = [f"rollout.tensor_parallel={size}", f"actor.pipeline_parallel={size}"]
    folder = model_folder(f"{name}+tower")
    sampled = ranks(size).run(sampled_after_an_update, folder, tmp_path, keys)[0]
    plain, gaps = Plain(tmp_path), []
    before = Plain(folder).model.state_dict()
    assert sum(
        not torch.equal(v, before[k]) for k, v in plain.model.state_dict().items() if "vis" in k
    )
    assert any(IMAGE_TOKEN in s.last_turn[:-1] for _, s in sampled if s.images)
    for row, sequence in sampled:
        with torch.no_grad():
            theirs = plain.log_probs(
                sequence.tokens, sequence.loss_mask, pictures_of(PROMPTS[row]), 2
            )
        gaps.append((torch.tensor(sequence.logprobs[sequence.prompt_length :]) - theirs).abs())
    is_rounded = name.startswith("qwen3_5")  # its engine is in bfloat16
    gap = max(each.mean() if is_rounded else each.max() for each in gaps).item()
    record_property("gap", gap)
    assert gap < (0.03 if is_rounded else TOLERANCE)
