"""Rules that tie keys together. They need no model, so a mistake shows within a second."""

import importlib.util

from megarl.config.loading import flatten
from megarl.config.schema import Config
from megarl.errors import UserError

TRACKERS = ("tensorboard", "wandb", "mlflow")
AROUND_THE_STEPS = (
    "rollout.val_",
    "trainer.save_every",
    "trainer.keep_checkpoints",
    "trainer.resume",
    "trainer.time_limit_s",
    "trainer.eval_every",
    "trainer.dump_samples",
    "trainer.trackers",
    "trainer.project",
)
TRAINING_ONLY = ("actor.", "algorithm.", "rollout.sleep", *AROUND_THE_STEPS)
MIN_TEMPERATURE = 0.01  # vLLM raises lower ones to this, which the trainer would not know of


def check_rollout(config: Config, world_size: int) -> None:
    rollout, partial = config.rollout, config.rollout.partial
    if not config.model.path:
        raise UserError("model.path is not set. Give a Hugging Face name or a folder.")
    if world_size % rollout.tensor_parallel:
        raise UserError(
            f"rollout.tensor_parallel={rollout.tensor_parallel} does not divide the number of "
            f"ranks, {world_size}. Change it or torchrun's --nproc_per_node."
        )
    for key in ("temperature", "val_temperature"):
        if 0 < getattr(rollout, key) < MIN_TEMPERATURE:
            raise UserError(f"rollout.{key} must be 0 (greedy) or at least {MIN_TEMPERATURE}")
    if partial.keep_kv:
        if partial.mode == "none":
            raise UserError("rollout.partial.keep_kv needs rollout.partial.mode=stop or budget")
        if rollout.sleep:
            raise UserError(
                "rollout.partial.keep_kv cannot be combined with rollout.sleep: "
                "a sleeping engine drops its KV cache. Turn one of them off."
            )
        if rollout.deterministic:
            raise UserError(
                "rollout.partial.keep_kv cannot be combined with rollout.deterministic: "
                "a KV cache from older weights cannot be rebuilt. Turn one of them off."
            )
    if partial.oversample > max(partial.max_age + 1, Config().rollout.partial.oversample):
        raise UserError(
            f"rollout.partial.oversample={partial.oversample} is more than can be trained within "
            f"rollout.partial.max_age={partial.max_age}. Keep it at or below max_age + 1."
        )


def check_training(config: Config, world_size: int) -> None:
    check_rollout(config, world_size)
    actor, rollout = config.actor, config.rollout
    if not config.data.train_files:
        raise UserError("data.train_files is not set. Give a parquet or JSONL file.")
    if world_size % (actor.tensor_parallel * actor.pipeline_parallel):
        raise UserError(
            f"actor.tensor_parallel={actor.tensor_parallel} x actor.pipeline_parallel="
            f"{actor.pipeline_parallel} does not divide the number of ranks, {world_size}. "
            "Change them or torchrun's --nproc_per_node."
        )
    if rollout.n < 2:
        raise UserError("rollout.n must be at least 2: GRPO compares the samples of one prompt")
    if rollout.temperature == 0:
        raise UserError("rollout.temperature must be above 0: greedy samples give no gradient")
    if config.data.batch_size % (actor.mini_batch_size or 1):
        raise UserError(
            f"actor.mini_batch_size={actor.mini_batch_size} does not divide "
            f"data.batch_size={config.data.batch_size}. Both count prompts."
        )
    if config.corrects_rollout and not rollout.calculate_log_probs:
        raise UserError(
            "importance weights (algorithm.correction, on by default with rollout.partial.mode) "
            "need rollout.calculate_log_probs=true. Set that, or algorithm.correction=none."
        )
    for name in config.trainer.trackers:
        if name not in TRACKERS:
            raise UserError(f"trainer.trackers: {name!r} is not one of {', '.join(TRACKERS)}")
        if importlib.util.find_spec(name) is None:
            raise UserError(f"trainer.trackers: {name} is not installed. Run: pip install {name}")


def unused_keys(config: Config, command: str, prefixes: tuple[str, ...]) -> list[str]:
    """A note on the changed keys that belong to another command."""
    defaults = flatten(Config())
    changed = [key for key, value in flatten(config).items() if value != defaults[key]]
    unused = ", ".join(key for key in changed if key.startswith(prefixes))
    return [f"{command} does not use {unused}"] if unused else []


def idle_keys(config: Config) -> list[str]:
    """A note for each key that the user changed although another key leaves it without effect."""
    partial, algorithm = config.rollout.partial, config.algorithm
    needs = {
        "rollout.partial.max_age": ("rollout.partial.mode", partial.mode != "none"),
        "rollout.partial.oversample": (
            "rollout.partial.mode and a max_age above 0",
            partial.mode != "none" and partial.max_age > 0,
        ),
        "rollout.val_n": ("data.val_files", config.data.val_files),
        "rollout.val_temperature": ("data.val_files", config.data.val_files),
        "trainer.eval_every": ("data.val_files", config.data.val_files),
        "actor.skip_zero_advantage": (
            "algorithm.kl_coef and algorithm.entropy_coef at 0",
            not (algorithm.kl_coef or algorithm.entropy_coef),
        ),
        "trainer.project": ("trainer.trackers", config.trainer.trackers),
        "algorithm.correction_cap": ("algorithm.correction", config.corrects_rollout),
        "algorithm.max_dropped_batches": ("algorithm.filter_groups", algorithm.filter_groups),
        "algorithm.overlong_buffer": ("algorithm.overlong_penalty", algorithm.overlong_penalty),
    }
    values, defaults = flatten(config), flatten(Config())
    return [
        f"{key} has no effect without {needed}"
        for key, (needed, is_on) in needs.items()
        if not is_on and values[key] != defaults[key]
    ]
