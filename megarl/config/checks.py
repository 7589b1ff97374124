"""Rules that tie keys together. They need no model, so a mistake shows within a second."""

import copy
import importlib.util
import math

from megarl.config.algorithms import GROUP_ADVANTAGES, IMPORTANCE_WEIGHTS, LOSSES, REJECTION_RULES
from megarl.config.loading import flatten, print_note
from megarl.config.schema import ActorConfig, AlgorithmConfig, Config, RolloutConfig
from megarl.config.schema.data import TRUNCATIONS
from megarl.utils.errors import UserError

TRACKERS = ("tensorboard", "wandb", "mlflow")
RUN_CONTROL_KEYS = (
    "rollout.val_",
    "trainer.save_every",
    "trainer.keep_checkpoints",
    "trainer.keep_best",
    "trainer.max_epochs",
    "trainer.resume",
    "trainer.time_limit_s",
    "trainer.eval_",
    "trainer.epochs",
    "trainer.dump_samples",
    "trainer.trackers",
    "trainer.project",
)
TRAINING_ONLY = (
    "model.lora.",
    "actor.",
    "critic.",
    "algorithm.",
    "rollout.sleep",
    *RUN_CONTROL_KEYS,
)
_TRAINER_ONLY = (
    *("data.", "critic.", "algorithm.", "reward.", "trainer.", "rollout.partial.", "rollout.val_"),
    *("actor.mini_batch_size", "actor.epochs", "actor.skip_zero_advantage"),
)
_READ_BY_POLICY = (
    *("data.max_prompt_length", "algorithm.aggregation"),
    *("data.system_prompt", "data.chat_template_kwargs", "data.continue_final_message"),
    "data.raw_text_prompts",
    *("trainer.seed", "trainer.steps", "trainer.timeout_s"),
)
_READ_BY_SFT = (
    "algorithm.name",
    "algorithm.aggregation",
    "rollout.max_total_length",
    "rollout.tools",
)
MIN_TEMPERATURE = 0.01  # vLLM raises lower ones to this, which the trainer would not know of
MAX_TEMPERATURE = 2  # vLLM refuses higher ones


def check_temperature(name: str, value: float | None) -> None:
    if value and not MIN_TEMPERATURE <= value <= MAX_TEMPERATURE:
        raise UserError(
            f"{name} must be 0 (greedy), or at least {MIN_TEMPERATURE} and at most "
            f"{MAX_TEMPERATURE}, not {value}"
        )


def check_rollout(config: Config, world_size: int) -> None:
    rollout, partial = config.rollout, config.rollout.partial
    if not config.model.path:
        raise UserError("model.path is not set. Give a Hugging Face name or a folder.")
    if rollout.tensor_parallel_optional and world_size % rollout.tensor_parallel:
        drop_tensor_parallel(rollout, f"the number of ranks, {world_size}")
    check_layout(ActorConfig(), rollout, world_size)
    _check_weights(config)
    for key in ("temperature", "val_temperature"):
        check_temperature(f"rollout.{key}", getattr(rollout, key))
    if rollout.environment and rollout.has_tools:
        key = "rollout.tools" if rollout.tools else "rollout.mcp_servers"
        raise UserError(f"{key} is an environment itself. Drop it or rollout.environment.")
    if rollout.agent and (rollout.environment or rollout.has_tools):
        raise UserError("rollout.agent brings its own tools and environment. Drop those keys.")
    if rollout.has_tools and rollout.tool_format == "none":
        raise UserError("with rollout.tool_format=none no tool could be called. Drop that key.")
    if config.data.raw_text_prompts and rollout.has_environment:
        raise UserError("data.raw_text_prompts leaves no chat template for an environment's turns")
    if "" in rollout.stop:
        raise UserError("rollout.stop has an empty string, which would end every turn at once")
    if config.reward.model and config.reward.function != "math":
        raise UserError("reward.model and reward.function are both set. Drop one of them.")
    if config.reward.strict and not config.reward.is_math:
        raise UserError("reward.strict is an option of the math reward alone")
    if config.reward.kwargs and config.reward.function == "math":
        raise UserError("reward.kwargs go to a function of your own. Set reward.function.")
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
    most = max(partial.max_age + 1, Config().rollout.partial.oversample)
    if partial.oversample != "auto" and partial.oversample > most:
        raise UserError(
            f"rollout.partial.oversample={partial.oversample} is more than can be trained within "
            f"rollout.partial.max_age={partial.max_age}. Keep it at or below max_age + 1."
        )


def drop_tensor_parallel(rollout: RolloutConfig, misfit: str) -> None:
    print_note(
        f"rollout.tensor_parallel is 1, since {rollout.tensor_parallel} does not fit {misfit}"
    )
    rollout.tensor_parallel = 1


def _check_weights(config: Config) -> None:
    data, reward = config.data, config.reward
    functions = reward.function if isinstance(reward.function, list) else [reward.function]
    if not functions:
        raise UserError("reward.function is an empty list. Name a function, or drop the key.")
    if reward.weights and reward.function == "math":
        raise UserError("reward.weights go with functions of your own. Set reward.function.")
    for key, weights, owner, entries in (
        ("reward.weights", reward.weights, "reward.function", functions),
        ("data.train_weights", data.train_weights, "data.train_files", data.train_files),
    ):
        if weights and len(weights) != len(entries):
            raise UserError(f"{key} has {len(weights)} numbers, and {owner} {len(entries)} entries")
    if min(data.train_weights, default=1) <= 0:
        raise UserError("data.train_weights must be above 0. To leave a file out, do not name it.")


def _check_correction(algorithm: AlgorithmConfig, rollout: RolloutConfig) -> None:
    for rule, bounds in algorithm.rejection.items():
        key = f"algorithm.rejection.{rule}"
        if rule not in REJECTION_RULES:
            raise UserError(f"{key}: the rules are {', '.join(REJECTION_RULES)}")
        match bounds:
            case [int() | float() as low, int() | float() as high] if rule.endswith("k1"):
                is_valid = 0 <= low < high
            case _:
                is_valid = type(bounds) in (int, float) and bounds > 0 and not rule.endswith("k1")
        if not is_valid:
            form = "[low,high] with 0 <= low < high" if rule.endswith("k1") else "a number above 0"
            raise UserError(f"{key} must be {form}, not {bounds!r}")
    if algorithm.rejection and not rollout.calculate_log_probs:
        raise UserError("algorithm.rejection needs rollout.calculate_log_probs=true")
    if algorithm.correction_normalize and algorithm.correction not in IMPORTANCE_WEIGHTS:
        raise UserError("algorithm.correction_normalize needs weights. Set algorithm.correction.")
    if algorithm.reward_kl_coef and algorithm.kl_in == "reward":
        raise UserError("algorithm.reward_kl_coef and kl_in=reward name one penalty. Drop one.")


def check_layout(actor: ActorConfig, rollout: RolloutConfig, world_size: int) -> None:
    if world_size % rollout.tensor_parallel:
        raise UserError(
            f"rollout.tensor_parallel={rollout.tensor_parallel} does not divide the number of "
            f"ranks, {world_size}. Change it or torchrun's --nproc_per_node."
        )
    for kinds in (("tensor", "context", "pipeline"), ("expert", "pipeline")):
        sizes = {f"actor.{kind}_parallel": getattr(actor, f"{kind}_parallel") for kind in kinds}
        if world_size % math.prod(sizes.values()):
            product = " x ".join(f"{key}={size}" for key, size in sizes.items() if size > 1)
            raise UserError(
                f"{product} does not divide the number of ranks, {world_size}. "
                "Change that or torchrun's --nproc_per_node."
            )
    if len(actor.adam_betas) != 2 or not all(0 <= beta < 1 for beta in actor.adam_betas):
        raise UserError(f"actor.adam_betas must be two numbers in [0, 1), not {actor.adam_betas}")
    if actor.virtual_pipeline > 1 and actor.pipeline_parallel == 1:
        raise UserError("actor.virtual_pipeline needs an actor.pipeline_parallel above 1")


def check_policy(config: Config, world_size: int) -> None:
    check_rollout(config, world_size)
    check_layout(config.actor, config.rollout, world_size)


def _check_sampling(algorithm: AlgorithmConfig, rollout: RolloutConfig) -> None:
    compares = algorithm.advantage in GROUP_ADVANTAGES or algorithm.filter_groups
    if not algorithm.uses_rewards and (algorithm.filter_groups or algorithm.has_kl_in_reward):
        key = "filter_groups" if algorithm.filter_groups else "kl_in=reward"
        raise UserError(f"algorithm.{key} needs rewards, and {algorithm.name} has none")
    if rollout.n < 2 and algorithm.uses_rewards and compares:
        who = "algorithm.filter_groups" if algorithm.filter_groups else algorithm.advantage
        raise UserError(f"rollout.n must be at least 2: {who} compares the samples of one prompt")
    is_masked = algorithm.correction.endswith("_mask")
    if is_masked and algorithm.correction_floor >= algorithm.correction_cap:
        raise UserError("algorithm.correction_floor must be below algorithm.correction_cap")
    if rollout.temperature == 0:
        raise UserError("rollout.temperature must be above 0: greedy samples give no gradient")
    if algorithm.correction != "none" and not rollout.calculate_log_probs:
        raise UserError(
            "algorithm.correction, which is on by default with rollout.partial.mode, "
            "needs rollout.calculate_log_probs=true. Set that, or algorithm.correction=none."
        )


def check_training(config: Config, world_size: int) -> None:
    check_rollout(config, world_size)
    actor, algorithm = config.actor, config.resolved_algorithm
    if not config.data.train_files:
        raise UserError("data.train_files is not set. Give a file or a data set's name.")
    check_layout(actor, config.rollout, world_size)
    if algorithm.name == "distill" and not algorithm.teacher:
        raise UserError("algorithm.name=distill needs algorithm.teacher, a model's name or folder")
    if algorithm.name != "distill" and config.algorithm.teacher:
        raise UserError("algorithm.teacher needs algorithm.name=distill")
    if algorithm.generates:
        _check_sampling(algorithm, config.rollout)
        _check_correction(algorithm, config.rollout)
    elif config.data.overlong_prompts in TRUNCATIONS:
        raise UserError("sft cuts no rows. Set data.overlong_prompts to drop or error.")
    if (best := config.trainer.keep_best) and not config.data.val_files:
        raise UserError("trainer.keep_best needs data.val_files")
    if best and not best.startswith(("val-core/", "val-aux/")):
        raise UserError(
            f"trainer.keep_best={best} is no validation metric. Those are named like "
            "val-core/SOURCE/reward/mean@1; see docs/output.md."
        )
    if config.data.batch_size % (actor.mini_batch_size or 1):
        raise UserError(
            f"actor.mini_batch_size={actor.mini_batch_size} does not divide "
            f"data.batch_size={config.data.batch_size}. Both count prompts."
        )
    for name in config.trainer.trackers:
        if name not in TRACKERS:
            raise UserError(f"trainer.trackers: {name!r} is not one of {', '.join(TRACKERS)}")
        if importlib.util.find_spec(name) is None:
            raise UserError(f"trainer.trackers: {name} is not installed. Run: pip install {name}")


def check_keys(config: Config) -> None:
    """What `check_training` finds on any machine, whether or not model and data are named yet."""
    config = copy.deepcopy(config)
    config.model.path = config.model.path or "any"
    config.data.train_files = config.data.train_files or ["any"] * (
        len(config.data.train_weights) or 1
    )
    config.trainer.trackers = [name for name in config.trainer.trackers if name not in TRACKERS]
    check_training(config, math.prod(config.actor.layout) * config.rollout.tensor_parallel)


def unused_keys(
    config: Config, user: str, prefixes: tuple[str, ...], but: tuple[str, ...] = ()
) -> list[str]:
    """A note on the changed keys that `user`, a command or an algorithm, does not read."""
    defaults = flatten(Config())
    changed = [key for key, value in flatten(config).items() if value != defaults[key]]
    unused = ", ".join(key for key in changed if key.startswith(prefixes) and key not in but)
    return [f"{user} does not use {unused}"] if unused else []


def unused_by_policy(config: Config) -> list[str]:
    return unused_keys(config, "Policy", _TRAINER_ONLY, but=_READ_BY_POLICY)


def _unused_without_rewards(config: Config) -> list[str]:
    if config.algorithm.name == "sft":
        sections = ("rollout.", "critic.", "algorithm.", "reward.", "data.max_prompt_length")
        keys = (*sections, "actor.offload", "data.continue_final_message", "data.raw_text_prompts")
        return unused_keys(config, "sft", keys, but=_READ_BY_SFT)
    if config.algorithm.name == "distill":
        rewards = () if config.data.val_files else ("reward.",)
        return unused_keys(
            config, "distill", ("algorithm.advantage", "algorithm.overlong_penalty", *rewards)
        )
    return []


def ineffective_keys(config: Config) -> list[str]:
    """A note for each key that the user changed although another key leaves it without effect."""
    partial, algorithm = config.rollout.partial, config.resolved_algorithm
    has_files, is_partial = config.data.val_files, partial.mode != "none"
    needs: list[tuple[str, str, object]] = [  # keys, what they need, and whether it is there
        ("rollout.partial.max_age", "rollout.partial.mode", is_partial),
        (
            "rollout.partial.oversample",
            "rollout.partial.mode and a max_age above 0",
            is_partial and partial.max_age,
        ),
        ("rollout.partial.max_stale_ratio", "rollout.partial.oversample=auto", partial.is_auto),
        (
            "rollout.val_n rollout.val_temperature trainer.eval_every trainer.eval_at_start",
            "data.val_files",
            has_files,
        ),
        (
            "model.lora.alpha model.lora.experts",
            "model.lora.rank",
            config.model.lora.rank or config.model.lora.adapter,
        ),
        ("actor.moe_balance_layers", "actor.moe_balance_coef", config.actor.moe_balance_coef),
        (
            "rollout.val_top_k rollout.val_top_p",
            "data.val_files and a rollout.val_temperature above 0",
            has_files and config.rollout.val_temperature,
        ),
        ("trainer.epochs", "trainer.steps left unset", not config.trainer.steps),
        (
            "rollout.max_turns rollout.max_observation_length rollout.tool_workers "
            "rollout.tool_timeout_s rollout.max_tool_failure_rate rollout.tool_format "
            "rollout.episode_workers reward.add_math",
            "rollout.environment or rollout.tools",
            config.rollout.has_environment,
        ),
        (
            "actor.skip_zero_advantage",
            "a loss in which such samples have no gradient",
            config.may_skip_samples,
        ),
        (
            "critic.lr critic.warmup_steps critic.clip_value algorithm.lam critic.lr_schedule "
            "critic.lr_warmup_steps critic.lr_warmup_ratio critic.weight_decay critic.grad_clip",
            "algorithm.advantage=gae",
            algorithm.has_critic,
        ),
        (
            "algorithm.gamma",
            "algorithm.advantage=gae or reinforce_pp",
            algorithm.has_token_advantages,
        ),
        (
            "algorithm.clip_low algorithm.clip_high",
            "a built-in algorithm.loss",
            algorithm.loss in LOSSES and algorithm.loss != "reinforce",
        ),
        ("algorithm.clip_dual", "algorithm.loss=clipped", algorithm.loss == "clipped"),
        ("algorithm.kl_in algorithm.kl_estimator", "algorithm.kl_coef", algorithm.kl_coef),
        (
            "algorithm.correction_cap",
            "importance weights",
            algorithm.correction in IMPORTANCE_WEIGHTS,
        ),
        (
            "algorithm.correction_floor",
            "a masking correction",
            algorithm.correction.endswith("_mask"),
        ),
        ("algorithm.teacher_gap_cap", "algorithm.name=distill", algorithm.teacher),
        ("algorithm.reward_kl_estimator", "algorithm.reward_kl_coef", algorithm.reward_kl_coef),
        ("algorithm.kl_cap", "a KL penalty", algorithm.has_reference),
        (
            "algorithm.penalty_aggregation",
            "algorithm.entropy_coef or kl_coef",
            algorithm.entropy_coef or algorithm.kl_coef,
        ),
        (
            "actor.min_lr_ratio",
            "a falling actor.lr_schedule",
            config.actor.lr_schedule != "constant",
        ),
        ("actor.warmup_ratio", "actor.warmup_steps=0", not config.actor.warmup_steps),
        ("reward.verl_scores", "the math reward", config.reward.is_math),
        (
            "algorithm.max_dropped_batches algorithm.filter_metric algorithm.skip_constant_prompts",
            "algorithm.filter_groups",
            algorithm.filter_groups,
        ),
        (
            "algorithm.retry_probability",
            "algorithm.skip_constant_prompts",
            algorithm.skip_constant_prompts,
        ),
        ("algorithm.overlong_buffer", "algorithm.overlong_penalty", algorithm.overlong_penalty),
        ("reward.label reward.device", "reward.model", config.reward.model),
        ("trainer.project", "trainer.trackers", config.trainer.trackers),
    ]
    values, defaults = flatten(config), flatten(Config())
    return _unused_without_rewards(config) + [
        f"{key} has no effect without {needed}"
        for keys, needed, is_on in needs
        for key in keys.split()
        if not is_on and values[key] != defaults[key]
    ]
