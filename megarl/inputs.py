"""Reads and checks what a user brings to a job: the model, the data and code of their own."""

import math
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from megarl.config import Config, RolloutConfig
from megarl.config.lengths import LengthLimits, length_limits
from megarl.config.loading import user_functions
from megarl.config.schema.data import TRUNCATIONS
from megarl.data.demonstrations import Demonstrations, measure_demonstrations
from megarl.data.prompts import Prompts, measure
from megarl.data.rows import TRAIN, VALIDATION, need_of, read_data
from megarl.data.store import Rows
from megarl.distributed import device
from megarl.distributed.world import World
from megarl.envs import tools
from megarl.envs.environment import Environment
from megarl.formulas import custom
from megarl.models import adapter_start, vision
from megarl.models.files import find_model
from megarl.models.overrides import overridden
from megarl.models.spec import ModelSpec
from megarl.renderers import checks as rendering
from megarl.renderers.chat import Renderer
from megarl.renderers.turns import TurnParser
from megarl.rewards.scorer import Scorer
from megarl.tasks.math import verl_rules
from megarl.utils.errors import UserError
from megarl.utils.user_code import load_function

if TYPE_CHECKING:
    from megarl.checkpoint.format import Manifest


@dataclass
class Inputs:
    """Each is read on first use. All ranks call its methods together."""

    config: Config
    world: World
    records: dict[str, Iterable[Any]] = field(default_factory=dict)  # in place of files, by key
    pickled: dict[str, bytes] = field(default_factory=dict)  # in place of FILE.py:NAME, by key
    needs_weights: bool = True
    has_own_loop: bool = False  # a script brings the prompts, so no rows are read
    data: dict[str, Prompts] = field(default_factory=dict, init=False)  # by key, after `prepare`

    def __post_init__(self) -> None:
        self.config.model.lora = adapter_start.settled(self.config.model.lora)
        self._model_folder: tempfile.TemporaryDirectory[str] | None = None
        self.algorithm = self.config.resolved_algorithm
        self.dtype: torch.dtype = device.dtype(self.config.model.dtype)
        self._workers: list[Scorer | Environment] = []
        self._done = 0, 0  # the steps and the rows that a resumed run has trained
        self._lengths: dict[str, np.ndarray] = {}  # of each key's rows, in tokens

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the worker processes."""
        for workers in self._workers:
            workers.close()
        if self._model_folder:
            self._model_folder.cleanup()

    # The model.

    @cached_property
    def spec(self) -> ModelSpec:
        spec = find_model(self.config.model.path, self.needs_weights)
        if self.config.model.overrides:
            self._model_folder = tempfile.TemporaryDirectory(prefix="megarl-model-")
            spec = overridden(spec, self.config.model.overrides, Path(self._model_folder.name))
        may_get_images = self.has_own_loop or self.config.rollout.has_environment
        return vision.settled(spec, self.config.model, lambda: self.has_images, may_get_images)

    @property
    def has_images(self) -> bool:
        return not self.has_own_loop and any(rows.has_images for rows in self.rows.values())

    @property
    def actor_spec(self) -> ModelSpec:
        lora = self.config.model.lora
        return replace(
            self.spec.with_adapters(lora.rank, lora.alpha),
            lora_experts=bool(lora.rank and lora.experts and self.spec.experts),
            lora_start=Path(lora.adapter).expanduser().resolve() if lora.adapter else None,
            freezes_tower=not self.config.model.vision.train,
        )

    @cached_property
    def renderer(self) -> Renderer:
        renderer, rollout = Renderer(self.spec, self.config.data), self.config.rollout
        schemas = list(map(tools.schema, tools.load(rollout.tools).values()))
        if rollout.mcp_servers and self.environment:
            schemas += self.environment.description["schemas"]
        renderer.tools = schemas or None
        return renderer

    @cached_property
    def parser(self) -> TurnParser:
        return TurnParser(self.renderer, self.config.rollout.tool_format)

    def check_rendering(self, prompts: Prompts | None = None) -> list[str]:
        """Refuse a tokenizer or a template that would spoil the run. Returns remarks."""
        renderer, environment = self.renderer, self.environment
        remarks = list(rendering.check_template_kwargs(renderer))
        messages = next(prompts.rows).messages if prompts else None
        remarks += rendering.check_round_trip(
            renderer, messages[-1]["content"] if messages else "1 2"
        )
        if self.algorithm.generates:
            remarks += rendering.check_end_of_turn(renderer, self.config.rollout.stop)
        if environment and (
            environment.has_tools
            or environment.is_agent
            or self.config.rollout.tool_format != "auto"
            or environment.description.get("has_tools")
            or (environment.is_class and prompts and any(row.tools for row in prompts.rows))
        ):
            _ = self.parser.format
        return remarks

    # The data.

    @cached_property
    def limits(self) -> LengthLimits:
        rollout, prompt_limit = self.config.rollout, self.config.data.max_prompt_length
        if not self.algorithm.generates:
            rollout, prompt_limit = RolloutConfig(max_total_length=rollout.max_total_length), None
        return length_limits(rollout, prompt_limit, self.spec.context, self.spec.default_context)

    @property
    def row_limit(self) -> int:
        return self.limits.prompt if self.algorithm.generates else self.limits.total

    @cached_property
    def rows(self) -> dict[str, Rows]:
        need = need_of(self.algorithm, self.config.reward, self.is_stateful)
        keeps_columns = self.is_stateful or self._reward_reads_columns
        rows = read_data(self.config.data, need, self.records, keeps_columns)
        if self._reward_reads_columns and self.scorer:
            self.scorer.expect_columns(name for each in rows.values() for name in each.columns)
        if self.config.reward.verl_scores and need == "label":
            sources = sorted(source for each in rows.values() for source in each.sources)
            if source := next(filter(verl_rules.lacks_rule, sources), None):
                raise UserError(f"megarl lacks verl's scorer for {source}. Set reward.function.")
        return rows

    @property
    def _reward_reads_columns(self) -> bool:
        """One in TRL's form is given all of them."""
        has_function = self.config.reward.function != "math"
        return bool(has_function and self.scorer and self.scorer.takes_columns)

    def is_column_read(self, name: str) -> bool:
        """Whether a column beside the prompt and the label reaches the model or users' code."""
        has_function = bool(self.scorer) and self.config.reward.function != "math"
        readers = {
            "tools": True,
            "system": True,
            "images": True,
            "data_source": has_function,
            "extra_info": has_function or bool(self.config.rollout.environment),
        }
        return self.is_stateful or self._reward_reads_columns or readers.get(name, False)

    def measure(self, rows: Rows) -> np.ndarray:
        """The lengths in tokens of this rank's share of the rows."""
        function = measure if self.algorithm.generates else measure_demonstrations
        return function(rows, self.renderer, self.world.rank, self.world.size)

    def prompts(
        self, key: str, lengths: np.ndarray, may_shuffle: bool = True, keeps_unfit: bool = False
    ) -> Prompts:
        data, kind = self.config.data, Prompts if self.algorithm.generates else Demonstrations
        seed = self.config.trainer.seed if data.shuffle and may_shuffle and key == TRAIN else None
        may_drop = data.overlong_prompts == "drop"
        truncation = data.overlong_prompts if data.overlong_prompts in TRUNCATIONS else None
        weights = data.train_weights if may_shuffle and key == TRAIN else ()
        options = may_drop, keeps_unfit, truncation, weights
        return kind(key, self.rows[key], self.renderer, self.row_limit, seed, lengths, *options)

    def go_on_from(self, manifest: "Manifest") -> None:
        """Take over what a checkpoint decides: the rows trained so far, and which rows count."""
        self._done = manifest.step, manifest.pool.trained
        if self.rows[TRAIN].unfit and self.data[TRAIN].fingerprint != manifest.data:
            # Release 0.1 kept rows whose label is no answer, and their places cannot change.
            kept = self.prompts(TRAIN, self._lengths[TRAIN], keeps_unfit=True)
            if kept.fingerprint == manifest.data:
                self.data[TRAIN] = kept
                self.world.say("note: the rows left out above stay, since the run began with them")

    @property
    def steps(self) -> int:
        """Counted from the rows that are left, since a resume may change the batch size."""
        trainer, (steps, rows) = self.config.trainer, self._done

        def after(epochs: int) -> int:
            left = max(epochs * len(self.data[TRAIN]) - rows, 0)
            return steps + math.ceil(left / self.config.data.batch_size)

        planned = trainer.steps or after(trainer.epochs)
        return min(planned, after(trainer.max_epochs)) if trainer.max_epochs else planned

    # Users' code.

    @cached_property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """The user's advantage and loss, by key. They run in the rank's own process."""
        named = [pair for pair in user_functions(self.config) if pair[0] in custom.ARGUMENTS]
        return {key: load_function(key, name, custom.ARGUMENTS[key]) for key, name in named}

    @cached_property
    def scorer(self) -> Scorer | None:
        """Distillation scores its validation set, if that has labels or a reward of the user's."""
        config, algorithm = self.config, self.algorithm
        if self.is_stateful and config.reward.is_math and not config.reward.add_math:
            return None
        if not algorithm.uses_rewards:
            if not (algorithm.generates and config.data.val_files):
                return None
            if config.reward.is_math and all(r.ground_truth is None for r in self.rows[VALIDATION]):
                return None
        self._workers.append(scorer := Scorer(config.reward, self.pickled.get("reward.function")))
        return scorer

    @cached_property
    def environment(self) -> Environment | None:
        if not (self.config.rollout.has_environment and self.algorithm.generates):
            return None
        given = self.pickled.get("rollout.environment") or self.pickled.get("rollout.agent")
        self._workers.append(environment := Environment(self.config.rollout, given))
        return environment

    @property
    def is_stateful(self) -> bool:
        """Whether an environment class or an agent writes the prompts and gives rewards."""
        return bool(self.environment and self.environment.is_stateful)

    @property
    def is_scored(self) -> bool:
        return bool(self.scorer) or self.is_stateful

    def log_workers_to(self, folder: Path) -> None:
        for workers in filter(None, (self.scorer, self.environment)):
            workers.log = folder / f"{workers.key}.rank_{self.world.rank}.log"
