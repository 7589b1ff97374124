"""`trainer.profile_steps` in the built-in loop, and in a user's own."""

import json

import torch

import megarl
from tests.end_to_end.test_run_folder import output_of
from tests.support.runs import arguments, forget_parallel_state, message_of


def names_in(trace):
    return {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}


def test_each_rank_writes_a_trace_with_the_phases(ranks, model_folder, tmp_path):
    keys = arguments(model_folder("llama"), tmp_path, "trainer.steps=2", "trainer.save_every=0")
    keys += ["trainer.profile_steps=[2,7]", "rollout.max_response_length=8"]
    keys += ["algorithm.kl_coef=0.1", "rollout.partial.mode=stop"]
    output, _ = ranks(2).run(output_of, keys)
    assert "no trace of 7, as this job takes steps 1 to 2" in output

    traces = sorted((tmp_path / "run" / "profiles").iterdir())
    assert [trace.name for trace in traces] == ["step_2.rank_0.json", "step_2.rank_1.json"]
    phases = {"step", "update_weights", "gen", "ref", "update_actor"}
    for trace in traces:
        assert names_in(trace) >= {*phases, "forward", "forward_backward", "optim_step", "aten::mm"}


def own_loop(world, overrides):
    """Return whether torch's profiler ran in each step, and after the loop was left early."""
    from megarl.distributed.runtime import sharing

    forget_parallel_state()
    is_profiled = []
    with sharing(world), megarl.Run(megarl.load_config(None, overrides)) as run:
        for groups in run.batches():
            sequences = [episode.sequence for group in groups for episode in group.episodes]
            run.policy.forward_backward(sequences, lambda logprobs, _: -logprobs)
            run.policy.optim_step()
            is_profiled.append(torch.autograd._profiler_enabled())
            if run.step == 2:
                break
    return [*is_profiled, torch.autograd._profiler_enabled()]


def test_an_own_loop_and_whose_folder_it_is(ranks, model_folder, tmp_path):
    data = tmp_path / "sft.jsonl"
    data.write_text(json.dumps({"prompt": "ab", "response": "cd"}) + "\n")
    keys = [f"model.path={model_folder('llama')}", f"data.train_files={data}", "data.batch_size=1"]
    keys += ["algorithm.name=sft", "trainer.steps=4", f"trainer.output_dir={tmp_path / 'run'}"]
    profiles = tmp_path / "run" / "profiles"
    profiles.mkdir(parents=True)
    (profiles / "mine.txt").touch()
    (message,) = ranks(1).run(message_of, [*keys, "trainer.profile_steps=1"])
    assert "would overwrite profiles" in message
    (profiles / "mine.txt").unlink()

    (is_profiled,) = ranks(1).run(own_loop, [*keys, "trainer.profile_steps=[1,3]"])
    assert is_profiled == [True, False, True, False]
    for step in (1, 3):
        trace = profiles / f"step_{step}.rank_0.json"
        assert names_in(trace) >= {"step", "forward_backward", "optim_step"}

    ranks(1).run(own_loop, keys)
    assert not profiles.exists()
    assert (tmp_path / "run" / "earlier" / "1" / "profiles" / "step_1.rank_0.json").exists()
