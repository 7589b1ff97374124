"""vLLM's arguments on each device, and `rollout.engine_kwargs`. A running rank has vLLM loaded."""

import dataclasses
from fnmatch import filter as matching
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from megarl.config import RolloutConfig, load_config
from megarl.distributed import device
from megarl.models.files import find_model
from megarl.rollout import engine_kwargs
from megarl.rollout.arguments import engine_arguments
from megarl.rollout.memory import GpuShare
from megarl.utils.errors import UserError
from tests.support.models import make_tokenizer
from tests.support.published import write_config
from tests.support.runs import write_prompts


def arguments_of(world, folder, kwargs=(), keys=(), gpu=True, requests=4, **options):
    """Or the error's message."""
    overrides = [*keys, *(f"rollout.engine_kwargs.{text}" for text in kwargs)]
    config, spec = load_config(None, overrides).rollout, find_model(str(folder))
    with mock.patch.object(device, "is_gpu", lambda: gpu):
        try:
            return engine_arguments(spec, config, torch.float32, 128, requests, **options)
        except UserError as error:
            return str(error)


@pytest.fixture
def arguments(ranks, model_folder):
    return lambda *kwargs, model="llama", **options: ranks(1).run(
        arguments_of, model_folder(model), kwargs, **options
    )[0]


def test_the_size_of_the_cache(arguments):
    assert arguments()["kv_cache_memory_bytes"] is None
    given = arguments(keys=["rollout.kv_cache_gb=0.25"])
    assert (given["kv_cache_memory_bytes"], given["gpu_memory_utilization"]) == (2**28, 0.01)
    assert "cannot hold one sequence" in arguments(keys=["rollout.kv_cache_gb=1e-6"])


def test_the_engine_takes_its_share_of_the_gpu(arguments):
    assert arguments()["gpu_memory_utilization"] == 0.8
    given = arguments(sleeps=True, share=GpuShare(0.45, 80 * 2**30))
    assert (given["gpu_memory_utilization"], given["enable_sleep_mode"]) == (0.45, True)


def test_a_hybrids_batch_is_no_larger_than_its_cache_holds_states(tmp_path):
    """vLLM would refuse to start. At TP4 a block of Qwen3.5-35B's takes 5 MiB."""
    write_config("Qwen/Qwen3.5-35B-A3B", tmp_path)

    def sequences(*keys, **options):
        keys = ["rollout.tensor_parallel=4", *keys]
        return arguments_of(None, tmp_path, keys=keys, requests=8192, **options)["max_num_seqs"]

    assert sequences("rollout.kv_cache_gb=50") == 2048
    assert sequences("rollout.kv_cache_gb=5") == 256  # with four blocks each
    assert sequences(share=GpuShare(0.5, 80 * 2**30)) == 1016  # beside 16 GiB of weights


def as_vllm_reads_them(world, arguments):
    from vllm import EngineArgs
    from vllm.config import CUDAGraphMode, VllmConfig

    parsed = EngineArgs(**arguments)
    compilation = parsed.compilation_config
    compilation.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config = SimpleNamespace(
        model_config=parsed,
        scheduler_config=parsed,
        compilation_config=compilation,
        uniform_decode_query_len=1,
        performance_mode="balanced",
    )
    VllmConfig._set_cudagraph_sizes(config)
    assert parsed.async_scheduling and compilation.pass_config.fuse_allreduce_rms is False
    limits = parsed.max_num_seqs, parsed.max_num_batched_tokens
    return *limits, compilation.max_cudagraph_capture_size


@pytest.mark.parametrize(
    ("requests", "replicas", "kwargs", "expected"),
    [
        (16, 1, [], (256, 8192, 512)),
        (8192, 8, [], (1024, 8192, 1024)),
        (8192, 7, [], (1176, 9408, 1176)),  # one replica gets 147 of the 1,024 groups
        (8192, 1, [], (2048, 16384, 2048)),
        (16, 1, ["max_num_seqs=3000"], (3000, 24000, 3000)),
        (8192, 1, ["max_num_batched_tokens=128"], (128, 128, 128)),
        (8192, 8, ["compilation_config.max_cudagraph_capture_size=64"], (1024, 8192, 64)),
        (8192, 8, ["compilation_config.cudagraph_capture_sizes=[8,32]"], (1024, 8192, 32)),
    ],
)
def test_limits_and_graphs_follow_one_replicas_requests(
    ranks, arguments, requests, replicas, kwargs, expected
):
    given = arguments(*kwargs, requests=requests, replicas=replicas)
    assert ranks(1).run(as_vllm_reads_them, given) == [expected]


def test_the_users_arguments_win_and_sections_merge(arguments):
    given = arguments(
        "async_scheduling=false",
        "gpu_memory_utilization=0.6",
        "compilation_config.pass_config.fuse_norm_quant=false",
        model="qwen3_moe",
    )
    assert (given["async_scheduling"], given["gpu_memory_utilization"]) == (False, 0.6)
    assert given["kernel_config"] == {"moe_backend": "triton"} and not given["enforce_eager"]
    compilation = given["compilation_config"]
    assert compilation["pass_config"] == {"fuse_allreduce_rms": False, "fuse_norm_quant": False}
    assert compilation["cudagraph_capture_sizes"][-1] == 512
    assert arguments(keys=["rollout.cuda_graphs=false"])["enforce_eager"]
    assert arguments("max_num_seqs=4096", gpu=False)["max_num_batched_tokens"] == 4096


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("max_num_seq=8", "Did you mean max_num_seqs?"),
        ("tensor_parallel_size=2", "Use rollout.tensor_parallel"),
        ("generation_config=auto", "Use rollout.temperature"),
        ("logprobs_mode=raw_logprobs", "importance sampling"),
        ("distributed_executor_backend=mp", "inside each torchrun process"),
        ("data_parallel_size=2", "inside each torchrun process"),
        ("scheduling_policy=priority", "schedule alike"),
        ("stream_interval=8", "policy version"),
        ("speculative_config.method=ngram", "draft model"),
        ("load_format=auto", "weight sync"),
        ("quantization=fp8", "unquantized"),
        ("async_scheduling=true", "needs a GPU"),
        ("gpu_memory_utilization=0.5", "rollout.kv_cache_gb"),
        ("max_cudagraph_capture_size=8", "rollout.cuda_graphs"),
        ("max_num_seqs=many", "whole number"),
        ("block_size=null", "has no value"),
        ("compilation_config=3", "is a section"),
        ("compilation_config.mod=3", "Unexpected keyword"),
        ("block_size=large", "valid integer"),
        ("max_num_batched_tokens=64", "smaller than max_model_len"),
    ],
)
def test_a_wrong_argument_is_refused_with_advice(arguments, text, advice):
    message = arguments(text, gpu=False)
    assert f"rollout.engine_kwargs.{text.split('=')[0].split('.')[0]}" in message
    assert advice in message


def names_that_vllm_lacks(world):
    from vllm import EngineArgs

    known = [field.name for field in dataclasses.fields(EngineArgs)]
    lists = [*engine_kwargs._OWN_KEYS.values(), *engine_kwargs._INVARIANTS.values()]
    return [name for name in " ".join(lists).split() if not matching(known, name)]


def test_every_refused_name_is_one_of_vllms(ranks):
    assert ranks(1).run(names_that_vllm_lacks) == [[]]


def test_the_cpu_keeps_the_arguments_that_decide_its_samples(model_folder):
    spec = find_model(str(model_folder("llama")))
    given = engine_arguments(spec, RolloutConfig(), torch.float32, 128, 40, replicas=4)
    assert "max_num_seqs" not in given and given["async_scheduling"] is False
    assert (given["max_num_batched_tokens"], given["block_size"]) == (2048, 32)
    assert given["kv_cache_memory_bytes"] == 40 * (128 + 64) * 2 * 4 * 64 * 4


def share_in_a_job(world, keys, gpu_gib):
    """The fraction of a GPU that a job with real rows gives its engine, or the error's message."""
    from megarl import engines
    from megarl.build import load_job

    with (
        device.planning_for_gpu(True),
        mock.patch.object(device, "describe", lambda: ("a GPU", gpu_gib)),
        load_job(load_config(None, keys), world, needs_weights=False) as job,
    ):
        try:
            return engines.share_beside_trainer(job, engines.load_of_tasks(job)).fraction
        except UserError as error:
            return str(error)


def test_a_job_gives_its_engine_what_its_trainer_leaves(ranks, tmp_path):
    write_config("Qwen/Qwen3-0.6B", tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    keys = [f"model.path={tmp_path}", f"data.train_files={write_prompts(tmp_path / 'd.jsonl')}"]
    assert ranks(1).run(share_in_a_job, keys, 80) == [0.8]
    keys += ["rollout.partial.mode=stop", "rollout.partial.keep_kv=true"]
    (share,) = ranks(1).run(share_in_a_job, keys, 80)
    assert 0.55 < share < 0.65  # the trainer takes 10 GiB, and 15 more for 8,192 tokens
    assert "`megarl plan`" in ranks(1).run(share_in_a_job, keys, 24)[0]
