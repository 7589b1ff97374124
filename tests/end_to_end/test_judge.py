"""Whole runs whose rewards call a judge: a scripted one, and one that vLLM serves."""

import asyncio
import functools
import os
import signal
import socket
import stat
from pathlib import Path

import psutil
import pydantic
import pytest
import torch
import transformers

from examples.judge_ranks import rank
from megarl.utils.errors import UserError
from tests.support import judged, scripted_judge
from tests.support.models import load_model
from tests.support.rigged import write_speaker
from tests.support.runs import (
    arguments,
    dumps,
    finish,
    forget_parallel_state,
    has_ended,
    read_lines,
    start,
    step_metrics,
    torchrun,
    train_in_place,
    wait_until,
)
from tests.support.scoring import scores_of

pytestmark = pytest.mark.slow
JUDGED = judged.__file__
PARTIAL = ["rollout.partial.mode=stop", "rollout.partial.oversample=3", "rollout.sleep=true"]


def train_with_scripted_judge(world, overrides):
    with scripted_judge.instead_of_vllm():
        train_in_place(world, overrides)


def test_scores_outlast_sleep_and_a_resume_with_another_judge(train, model_folder, tmp_path):
    keys = [f"reward.function={JUDGED}:capitals", f"reward.judge={model_folder('llama')}", *PARTIAL]
    keys += ["rollout.tensor_parallel=2", "rollout.n=2", "trainer.eval_at_start=false"]
    keys += [f"data.val_files={tmp_path}/train.jsonl", "data.batch_size=2"]
    keys += ["trainer.keep_best=val-core/train/reward/mean@1"]
    run = train(2, *keys, "trainer.steps=1", function=train_with_scripted_judge)
    assert step_metrics(run)[0]["partial/carried_groups"] > 0
    chosen_by = (run / "best" / ".validation").read_text()

    other = f"reward.judge={model_folder('qwen3')}"
    train(2, *keys, other, "trainer.steps=2", function=train_with_scripted_judge)
    assert [line["reward/failures"] for line in step_metrics(run)] == [0, 0]
    for sample in (sample for step in dumps(run) for sample in step):
        assert sample["score"] == sum(map(str.isupper, sample["response"]))
    assert (run / "best" / ".validation").read_text() != chosen_by
    (log,) = (run / "worker_logs").glob("reward.judge.*")  # only the leader has a judge
    assert log.read_text().count("asleep") >= 4


def generate_with_scripted_judge(world, keys, output):
    from megarl.cli import generate
    from megarl.config import load_config

    forget_parallel_state()
    with scripted_judge.instead_of_vllm():
        generate.run(load_config(None, keys), world, output)


def test_each_replica_of_generate_has_its_own_judge(ranks, model_folder, tmp_path):
    keys = [f"reward.function={JUDGED}:capitals", f"reward.judge={model_folder('llama')}"]
    keys = arguments(model_folder("llama"), tmp_path, *keys)
    ranks(2).run(generate_with_scripted_judge, keys, tmp_path / "answers.jsonl")
    samples = read_lines(tmp_path / "answers.jsonl")
    assert len(samples) == 7 * 4
    assert all(each["reward"] == sum(map(str.isupper, each["response"])) for each in samples)


def judges_of(job):
    """The processes of each of a job's judges: the keeper, the server, and then the others."""
    processes = psutil.Process(job.pid).children(recursive=True)
    servers = [each for each in processes if "megarl.judge.server" in each.cmdline()]
    keepers = [each for each in servers if each.parent() not in servers]
    return [[keeper, *keeper.children(recursive=True)] for keeper in keepers]


def assert_only_its_user_reaches(judge):
    """TCP sockets are on loopback, and each Unix socket with a name is in a private folder."""
    folder = Path(judge[0].cwd())
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    named = []
    for connection in (each for process in judge for each in process.net_connections("all")):
        if connection.family != socket.AF_UNIX:
            assert connection.laddr.ip == "127.0.0.1"
        elif connection.laddr:
            named.append(folder / connection.laddr)
    assert named and all(path.parent == folder and path.is_socket() for path in named)


def assert_serves_as_openai_does(url):
    import openai

    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)

    def prompt_tokens(text, **settings):
        messages = [{"role": "user", "content": text}]
        reply = client.chat.completions.create(model="x", messages=messages, **settings)
        return reply.usage.prompt_tokens

    # The tokenizer has a token for each byte, and the zero-width space has three bytes.
    assert prompt_tokens("<|im_end|>", max_tokens=1) == prompt_tokens("x" * 13, max_tokens=1)
    assert prompt_tokens("x" * 3000, max_tokens=1, seed=1) > 3000
    with pytest.raises(openai.BadRequestError, match="4096"):
        prompt_tokens("x" * 5000)
    messages = [{"role": "user", "content": "?"}]
    stream = client.chat.completions.create(model="x", messages=messages, max_tokens=3, stream=True)
    assert list(stream)[-1].choices[0].finish_reason
    assert client.responses.create(model="x", input="?", max_output_tokens=3).usage.output_tokens
    assert sorted(asyncio.run(rank(["?"] * 3, ["a", "b", "c"], url))) == [0, 0.5, 1]

    class Verdict(pydantic.BaseModel):
        is_right: bool

    parse = functools.partial(client.chat.completions.parse, model="x", messages=messages)
    reply = parse(response_format=Verdict, temperature=0, max_tokens=50)
    assert isinstance(reply.choices[0].message.parsed, Verdict)

    without_secret = url.rsplit("/", 2)[0]
    for route in ("v1/chat/completions", "invocations"):
        with pytest.raises(OSError, match="404"):
            judged.post(f"{without_secret}/{route}", "?")


@torch.no_grad()
def assert_scored_by(folder, calls):
    model = load_model(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for call in calls:
        chat = [{"role": "user", "content": call["text"]}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        expected = model(**inputs).logits[0, -1].log_softmax(-1).max()
        assert call["score"] == pytest.approx(expected.item(), abs=1e-4)


@pytest.fixture
def real_judge(model_folder, tmp_path):
    """The keys of a run with a judge that vLLM serves, and the file with its reward's calls."""
    folder = write_speaker(tmp_path / "judge")
    model = load_model(folder)
    blanks = transformers.AutoTokenizer.from_pretrained(folder)("\t\n\r ").input_ids
    model.model.embed_tokens.weight.data[:, 0] = 0.1
    model.lm_head.weight.data[blanks, 0] = -5  # or it might fill its JSON with white space
    model.save_pretrained(folder)
    record = tmp_path / "calls.jsonl"
    keys = [f"reward.function={JUDGED}:with_openai", f"reward.kwargs.record={record}"]
    keys += [f"reward.judge={folder}", "reward.judge_kv_cache_gb=0.05"]
    return arguments(model_folder("llama"), tmp_path, *keys), record


def test_vllm_judges_a_run_under_torchrun_and_ends_with_a_killed_rank(real_judge, tmp_path):
    keys, record = real_judge
    environment = os.environ | {"VLLM_API_KEY": "of-another-server"}
    environment["VLLM_CACHE_ROOT"] = str(tmp_path / "cache")
    keys += [*PARTIAL, "trainer.steps=10000", "trainer.save_every=0"]
    job = start([*torchrun(1), *keys], env=environment)
    try:
        wait_until(lambda: (tmp_path / "run/samples/step_4.jsonl").exists(), job, timeout=300)
        (judge,) = judges_of(job)
        folder = Path(judge[0].cwd())
        assert_only_its_user_reaches(judge)
        for process in judge:  # as SLURM does, before the rank has saved
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGUSR1)
        wait_until(lambda: (tmp_path / "run/samples/step_8.jsonl").exists(), job)
    finally:
        for rank_process in psutil.Process(job.pid).children():
            rank_process.kill()
    _, output = finish(job)
    wait_until(lambda: all(has_ended(process.pid) for process in judge), timeout=20)
    assert not folder.exists()

    calls = read_lines(record)
    assert_scored_by(tmp_path / "judge", calls)
    run = tmp_path / "run"
    assert not any(line["reward/failures"] for line in step_metrics(run))
    scores = {call["score"] for call in calls}
    assert all(sample["score"] in scores for sample in read_lines(run / "samples/step_3.jsonl"))
    secret = calls[0]["url"].split("/")[3]
    stored = [file.read_bytes() for file in run.rglob("*") if file.is_file()]
    assert not any(secret.encode() in data for data in [*stored, output.encode()])


def check_protocol(world, keys):
    from megarl.build import load_job
    from megarl.config import load_config

    with load_job(load_config(None, keys), world) as job:
        job.judges.start(sleeps=False)
        (judge,) = job.judges.members
        assert_serves_as_openai_does(judge.url)

        (processes,) = judges_of(psutil.Process())
        processes[-1].kill()  # vLLM's engine
        with pytest.raises(UserError, match=r"reward\.judge=.* has died"):
            scores_of(job.tasks[0].reward, ["an answer"])
        judge.log.unlink()


def test_vllm_serves_a_judge_as_openai_would_until_it_dies(real_judge, ranks):
    ranks(1).run(check_protocol, real_judge[0])


def selftest_record(world, parent):
    from megarl.config import ActorConfig
    from megarl.diagnostics.selftest import runner
    from megarl.diagnostics.selftest.suite import Suite

    with runner.random_models(world, parent, ActorConfig(), 1, ["qwen3"]) as folder:
        return runner.run_check(Suite({}, world.size, folder).judge(), world)


def test_the_selftests_check_of_a_judge_passes(ranks, tmp_path):
    for record in ranks(2).run(selftest_record, tmp_path):
        assert record["passed"] and len(record["measures"]) == 2, record
