"""A judge with a GPU's arguments, served by vLLM's GPU worker."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from megarl.config import load_config
from megarl.distributed import device
from megarl.judge import arguments
from megarl.judge.model import find_judges
from megarl.judge.process import Judge
from tests.support.models import load_model, make_tokenizer
from tests.support.published import write_config

pytestmark = pytest.mark.slow


def on_a_gpu(folder, *keys):
    """A judge's description, and the arguments that it gets on a GPU of 80 GiB."""
    config = load_config(None, [f"reward.judge={folder}", *keys])
    with device.planning_for_gpu(True), mock.patch.object(device, "describe", lambda: ("", 80)):
        model = find_judges(config, ["default"], node_size=8)["default"]
        return model, arguments.engine_arguments(model, config, sleeps=True)


def vllm_settings(world, architecture, given):
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    from megarl.compat import vllm_models
    from tests.support.pretend_h100.platform import with_compilation

    with with_compilation(), vllm_models.prepared(architecture):
        built = AsyncEngineArgs(**given).create_engine_config(UsageContext.OPENAI_API_SERVER)
    return {
        "can sleep": built.model_config.enable_sleep_mode,
        "computes in 16 bits": built.model_config.dtype.itemsize == 2,
        "has its own processes": built.parallel_config.distributed_executor_backend == "mp",
        "has graphs": built.compilation_config.cudagraph_mode.name == "FULL_AND_PIECEWISE",
        "chunks prompts": built.scheduler_config.enable_chunked_prefill,
        "needs no nvcc": not built.compilation_config.pass_config.fuse_allreduce_rms,
    }


@pytest.mark.parametrize("name", ["Qwen2.5-32B", "Qwen3-30B-A3B", "Qwen3.5-35B-A3B"])
def test_vllm_accepts_a_large_judge(h100s, tmp_path, name):
    model, given = on_a_gpu(write_config(name, tmp_path), "rollout.tensor_parallel=4")
    assert given["tensor_parallel_size"] == 4 and given["kv_cache_memory_bytes"] == 8 * 2**30
    (settings,) = h100s(1).run(vllm_settings, model.architecture, given)
    assert [name for name, holds in settings.items() if not holds] == []


def test_a_judge_answers_alike_after_sleep(model_folder, tmp_path):
    folder = model_folder("qwen3")
    model, given = on_a_gpu(folder, "reward.judge_kv_cache_gb=0.02")
    given |= {"max_num_seqs": 4, "max_num_batched_tokens": 48}  # the kernels are interpreted
    question = "Is this answer right? " * 3  # longer than a block, which sleep must forget
    chat = [{"role": "user", "content": question}]
    inputs = make_tokenizer().apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = load_model(folder)(**inputs).logits[0, -1].log_softmax(-1).max().item()

    def logprob():
        reply = judge.chat(question, max_tokens=1, temperature=0, logprobs=True)
        return reply["choices"][0]["logprobs"]["content"][0]["logprob"]

    with (
        mock.patch("megarl.judge.process._SERVER", "tests.h100.judge_server"),
        mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(tmp_path)),
        contextlib.closing(Judge(model, timeout_s=300)) as judge,
    ):
        judge.log = tmp_path / "judge.log"
        judge.start(given, arguments.environment(range(1)))
        assert logprob() == pytest.approx(expected, abs=0.05)
        judge.sleep()
        judge.wake()
        assert logprob() == pytest.approx(expected, abs=0.05)
    assert "Sleep mode freed" in judge.log.read_text()  # the GPU worker's words
