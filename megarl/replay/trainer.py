"""Starts a trainer without an engine, rewards or data, at the weights where a route begins."""

import contextlib

from megarl import engines
from megarl.algorithms.base import Needs
from megarl.build import describe_model, with_adapters
from megarl.checkpoint.format import TENSORS
from megarl.checkpoint.resume import read_together
from megarl.config import Config
from megarl.distributed.runtime import failing_together
from megarl.distributed.world import World
from megarl.model_checks import check_model
from megarl.models import adapter_start
from megarl.models.reader import WeightReader
from megarl.replay.route import Route
from megarl.trainable import Trainable
from megarl.training import state
from megarl.utils.errors import SharedUserError, UserError


def start_trainer(
    world: World, config: Config, route: Route, stack: contextlib.ExitStack
) -> Trainable:
    """Load the policy and its optimizer as they were before a route's first step."""
    began = route.start
    if route.checkpoint:
        try:
            manifest = read_together(world, route.checkpoint)
        except UserError as error:
            raise SharedUserError(str(error)) from None
        began = began or vars(manifest)
    assert began is not None

    with failing_together(world):
        spec = describe_model(config, [], needs_weights=True, stack=stack)
        actor_spec = with_adapters(spec, config)
        check_model(config, actor_spec, spec, Needs(rows="demonstrations"), True, world)
        if world.rank == 0:
            if WeightReader(spec).fingerprint() != began["model"]:
                raise UserError(f"model.path={config.model.path} is not the model of this run")
            if adapter_start.fingerprint(actor_spec) != began["adapter"] and not route.checkpoint:
                raise UserError("model.lora.adapter is not the adapter that this run began with")

    engine = engines.load_trainer(world, config, actor_spec, config.rollout)
    engine.reads_routes = True
    if route.checkpoint:
        engine.optimizer.steps = began["adam_steps"]
        state.load(engine, route.checkpoint / TENSORS)
    return Trainable(engine, lambda: None, "token-mean", response_limit=1)
