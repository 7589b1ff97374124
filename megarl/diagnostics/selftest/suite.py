"""Lists the selftest's checks, their layouts, and the settings that avoid a failure."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from megarl.config import ActorConfig, AlgorithmConfig, Config
from megarl.config.schema.training import KernelsConfig
from megarl.diagnostics.selftest import checks, judge
from megarl.diagnostics.selftest.checks import Measure
from megarl.diagnostics.selftest.models import has_experts
from megarl.distributed import device
from megarl.distributed.world import World
from megarl.models.spec import ModelSpec
from megarl.observability.banner import trainer_layout
from megarl.utils.user_code import GIVEN_OBJECT

# The user's keys that the checks follow. Setting one of the layout replaces the list of layouts.

_KINDS = ("tensor_parallel", "pipeline_parallel", "virtual_pipeline", "context_parallel")
LAYOUT_KEYS = tuple(f"actor.{key}" for key in (*_KINDS, "expert_parallel"))
READ_KEYS = (
    *LAYOUT_KEYS,
    *(f"actor.kernels.{switch.name}" for switch in fields(KernelsConfig)),
    *("model.dtype", "trainer.output_dir", "trainer.timeout_s"),
    *("actor.transformer_engine", "actor.grouped_gemm", "actor.recompute"),
    *("actor.offload", "actor.optimizer_offload"),
    *("rollout.tensor_parallel", "rollout.sleep", "rollout.cuda_graphs", "rollout.kv_cache_gb"),
    *("rollout.engine_kwargs", "rollout.partial.keep_kv"),
)
_SMALL = {
    "actor.grad_clip": 0.0,
    "actor.lr": 3e-3,  # one step of it moves the log-probs far beyond any rounding
    "actor.max_tokens_per_microbatch": 64,
    "rollout.max_response_length": 24,
    "rollout.max_total_length": 192,
}
_A_RUN = {
    "data.train_files": [GIVEN_OBJECT],
    "reward.function": GIVEN_OBJECT,
    "reward.workers": 1,
    "trainer.steps": 4,
}
_LORA_LR = 1e-2  # a first step moves only the adapters' second matrices
_ENGINE_TP = "rollout.tensor_parallel"
_ASYNC_OFF = "rollout.engine_kwargs.async_scheduling=false"


@dataclass(frozen=True)
class Check:
    """A check is one named test of the installation, which all ranks run together."""

    name: str
    run: Callable[[World], list[Measure]]
    ways_around: list[str]  # settings that avoid the code under test
    needs_engine: bool = False


@dataclass
class Suite:
    """A suite builds the selftest's checks for a number of ranks and the user's settings.

    `folder` holds the random models, each under its family's name, and is seen by all ranks.
    """

    given: dict[str, Any]  # those of READ_KEYS that the user set
    ranks: int
    folder: Path
    family: str | None = None  # to check it alone, in the trainer and the engine

    def checks(self) -> Iterator[Check]:
        """Yield the selftest's checks in the order in which they run."""
        if device.is_gpu() and not self.family:
            yield from self._kernels()
        yield from self._gradients()
        if self.family:
            yield from self._engines()
            if has_experts(self.family):
                yield self._routing_replay()
            return
        yield self._resume()
        yield from self._engines()
        yield self._routing_replay()
        yield self._lora()
        yield self._memory()
        yield self._partial_rollout()
        if device.is_gpu():  # on a CPU it has no memory to hand over, and would take a minute
            yield self.judge()

    def _config(self, family: str, keys: dict[str, Any], algorithm: str = "grpo") -> Config:
        config = Config(algorithm=AlgorithmConfig(algorithm))
        cache = {"rollout.kv_cache_gb": 1.0} if device.is_gpu() else {}  # or vLLM takes the GPU
        path = {"model.path": str(self.folder / family)}
        for key, value in (_SMALL | cache | self.given | path | keys).items():
            *sections, name = key.split(".")
            setattr(functools.reduce(getattr, sections, config), name, copy.deepcopy(value))
        if not has_experts(family):
            config.actor.expert_parallel = 1
            config.actor.grouped_gemm = None
        return config

    def _layouts(self) -> list[tuple[str, dict[str, int]]]:
        """List the model families and parallel layouts to check: each kind alone, then a mix."""
        layouts: list[tuple[str, dict[str, int]]] = [("qwen3", {}), ("qwen3_moe", {})]
        if any(key in self.given for key in LAYOUT_KEYS):
            return layouts
        tp, pp, virtual, cp, ep = LAYOUT_KEYS
        if self.ranks % 2 == 0:
            dense = [{tp: 2}, {pp: 2}, {pp: 2, virtual: 2}, {cp: 2}]
            layouts += [*(("qwen3", keys) for keys in dense), ("qwen3_moe", {ep: 2})]
        elif self.ranks % 3 == 0:
            layouts.append(("qwen3", {pp: 3}))
        if self.ranks % 4 == 0:
            layouts.append(("qwen3", {tp: 2, pp: 2}))
        return layouts

    def _split_layout(self) -> dict[str, int]:
        """Return a layout that splits the dense model over ranks, if any is checked."""
        dense = [keys for family, keys in self._layouts() if family == "qwen3"]
        return dense[1] if len(dense) > 1 else dense[0]  # the first is plain data parallel

    def _widest_engine(self) -> int:
        size: int = self.given.get(_ENGINE_TP, 2 if self.ranks % 2 == 0 else 1)
        return size

    def _allows(self, family: str, layout: dict[str, int]) -> bool:
        if "actor.context_parallel" in layout:
            mixers = ModelSpec.read(self.folder / family).mixers
            return all(mixer.allows_context_parallel for mixer in mixers)
        return "actor.expert_parallel" not in layout or has_experts(family)

    def _kernels(self) -> Iterator[Check]:
        from megarl.diagnostics.selftest import kernels

        switches = self._config("qwen3", {}).actor.kernels
        for kernel in kernels.KERNELS:
            if getattr(switches, kernel.key) and kernel.is_installed():
                check = functools.partial(kernels.compare, kernel, switches)
                way = f"actor.kernels.{kernel.key}=false"
                yield Check(f"fused kernel against plain torch ({kernel.key})", check, [way])

    def _gradients(self) -> Iterator[Check]:
        dtypes = [self.given.get("model.dtype", "auto")]
        needs_bfloat16 = self.given.get("actor.transformer_engine")
        if device.is_gpu() and dtypes == ["auto"] and not needs_bfloat16:
            dtypes.insert(0, "float32")  # the sharper proof of the layout
        layouts = self._layouts()
        if self.family:
            each = {str(keys): keys for _, keys in layouts if self._allows(self.family, keys)}
            layouts = [(self.family, keys) for keys in each.values()]
        for family, layout in layouts:
            for dtype in dtypes:
                config = self._config(family, layout | {"model.dtype": dtype})
                ways = _ways_around_layout(config.actor)
                name = str(device.dtype(dtype)).removeprefix("torch.")
                if name == "bfloat16":
                    if has_experts(family):
                        ways.append("actor.grouped_gemm=false")
                    ways += ["actor.transformer_engine=false", "model.dtype=float32"]
                where = f"{family}, {trainer_layout(config.actor, self.ranks, 0)}, {name}"
                check = functools.partial(checks.gradients, config)
                yield Check(f"trainer against transformers ({where})", check, ways)

    def _resume(self) -> Check:
        def run_in(name: str, keys: dict[str, Any]) -> Config:
            folder = {"trainer.output_dir": str(self.folder / name)}
            return self._config("qwen3", _A_RUN | folder | keys, algorithm="sft")

        first = run_in("resumed", self._split_layout() | {"trainer.steps": 2})
        check = functools.partial(checks.resume, run_in("whole", {}), first, run_in("resumed", {}))
        return Check("a save and a resume", check, ["trainer.save_every=0 trainer.resume=never"])

    def _engines(self) -> Iterator[Check]:
        wide = self._widest_engine()
        narrow = self.given.get(_ENGINE_TP, 1)
        dense = self.family or "qwen3"
        for family, size in dict.fromkeys(
            [(dense, narrow), (dense, wide), (self.family or "qwen3_moe", wide)]
        ):
            ways = [f"{_ENGINE_TP}=1"] if size > 1 else []
            if device.is_gpu():
                ways += ["rollout.cuda_graphs=false", _ASYNC_OFF, "rollout.sleep=false"]
            check = functools.partial(checks.engine, self._config(family, {_ENGINE_TP: size}))
            yield Check(f"engine against trainer ({family}, engine TP{size})", check, ways, True)

    def _routing_replay(self) -> Check:
        family = self.family or "qwen3_moe"
        size = self._widest_engine()
        config = self._config(family, {_ENGINE_TP: size, "actor.routing_replay": True})
        ways = [f"{_ENGINE_TP}=1"] if size > 1 else []
        ways.append("actor.routing_replay=false")
        check = functools.partial(checks.routing_replay, config)
        return Check(f"routing replay ({family}, engine TP{size})", check, ways, True)

    def _lora(self) -> Check:
        keys = {"model.lora.rank": 8, "actor.lr": _LORA_LR}
        config = self._config("qwen3", self._split_layout() | keys)
        ways = [*_ways_around_layout(config.actor), "model.lora.rank=0"]
        where = trainer_layout(config.actor, self.ranks, 0)
        check = functools.partial(checks.engine, config)
        return Check(f"LoRA, merged for the engine (qwen3, {where})", check, ways, True)

    def _memory(self) -> Check:
        keys = {key: self.given.get(key, True) for key in ("rollout.sleep", "actor.offload")}
        config = self._config("qwen3", keys | {"rollout.partial.keep_kv": False})
        ways = ["rollout.sleep=false", "actor.offload=false"]
        check = functools.partial(checks.memory, config)
        return Check("memory over cycles of sleep and offload", check, ways, True)

    def _partial_rollout(self) -> Check:
        keys = {
            "rollout.partial.mode": "stop",
            "rollout.partial.oversample": 3.0,
            "rollout.max_response_length": 120,
            "rollout.n": 2,
            "data.batch_size": 2 * self.ranks,
            "trainer.save_every": 0,
            "trainer.output_dir": str(self.folder / "partial"),
        }
        check = functools.partial(checks.partial_rollout, self._config("qwen3", _A_RUN | keys))
        ways = [_ASYNC_OFF] if device.is_gpu() else []
        ways.append("rollout.partial.mode=none")
        return Check("a partial rollout's stop", check, ways, True)

    def judge(self) -> Check:
        size = self._widest_engine()
        keys = {"reward.judge": str(self.folder / "judge"), "reward.judge_kv_cache_gb": 1.0}
        check = functools.partial(judge.check, self._config("qwen3", keys | {_ENGINE_TP: size}))
        ways = [f"{_ENGINE_TP}=1"] if size > 1 else []
        ways += ["rollout.cuda_graphs=false", "a job without reward.judge"]
        return Check(f"a judge against transformers (qwen3, engine TP{size})", check, ways, True)


def _ways_around_layout(actor: ActorConfig) -> list[str]:
    sizes = {key: getattr(actor, key.removeprefix("actor.")) for key in LAYOUT_KEYS}
    return [f"{key}=1" for key, size in sizes.items() if size > 1]
