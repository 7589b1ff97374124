"""The keys of verl's that act together. A rule gets those, and megarl's settings so far."""

import contextlib
import importlib.util
from typing import Any

from megarl.verl.keys import (
    ACTOR,
    CORRECTION,
    DEFAULT_MINI_BATCH,
    DEFAULTS,
    DISTILL,
    DTYPES,
    FILTER,
    MODEL,
    OFFLOADS,
    OPTIM,
    OVERLONG,
    RECIPE_OVERLONG,
    ROLLOUT,
    SHARED_BY_CRITIC,
    TEACHER,
    TRANSFORMER,
    ULYSSES,
)
from megarl.verl.reading import Settings, Theirs

_KL = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"} | {k: k for k in ("k1", "k2", "k3", "abs")}
_KL |= {f"{theirs}+": f"{ours}+" for theirs, ours in _KL.items() if ours in ("k1", "k3")}
_LOSSES = {"vanilla": "clipped", "gspo": "gspo", "cispo": "cispo"}
_OLD_LEVELS = {"token": "token_k1", "sequence": "seq_sum_k1", "geometric": "seq_mean_k1"}


def _kl(theirs: Theirs, _: Settings) -> Settings:
    terms = {}
    for place, (switch, coef, kind, default) in {
        "loss": (
            ACTOR + "use_kl_loss",
            ACTOR + "kl_loss_coef",
            ACTOR + "kl_loss_type",
            "low_var_kl",
        ),
        "reward": (
            "algorithm.use_kl_in_reward",
            "algorithm.kl_ctrl.kl_coef",
            "algorithm.kl_penalty",
            "kl",
        ),
    }.items():
        if theirs.get(switch, False):
            terms[place] = theirs.get(coef, 0.001), theirs.choose(kind, _KL, default)
    if not terms:
        return {"algorithm.kl_coef": 0.0} if ACTOR + "use_kl_loss" in theirs.values else {}
    (place, first), *others = terms.items()
    settings = {"kl_in": place, "kl_coef": first[0], "kl_estimator": first[1]}
    if others:
        settings["reward_kl_coef"], settings["reward_kl_estimator"] = terms["reward"]
    if any(estimator.startswith("k3") for _, estimator in terms.values()):
        settings["kl_cap"] = 10.0
    return _in("algorithm", settings)


def _in(section: str, settings: Settings) -> Settings:
    return {f"{section}.{key}": value for key, value in settings.items()}


def _objective(theirs: Theirs, so_far: Settings) -> Settings:
    """Under distillation, verl takes the objective and its clips from that section."""
    distills, settings = theirs.get("distillation.enabled", False), {}
    section = DISTILL if distills else ACTOR
    for side in ("low", "high"):
        key = f"{section}clip_ratio_{side}"
        key = section + "clip_ratio" if key in theirs.nulls else key
        if key in theirs.values:  # from 1 on, there is no lower clip
            value = theirs.get(key, 0.0)
            settings[f"clip_{side}"] = min(value, 1.0) if side == "low" else value
    key = DISTILL + "policy_loss_mode" if distills else ACTOR + "policy_loss.loss_mode"
    if key in theirs.values and theirs.values[key] != "bypass_mode":
        settings["loss"] = theirs.choose(key, _LOSSES, None)
    aggregation = so_far.get("algorithm.aggregation", "token-mean")
    if aggregation == "seq-mean-token-sum-norm":
        limit = (DEFAULTS | so_far)["rollout.max_response_length"]
        theirs.require(ACTOR + "loss_scale_factor", limit, limit)
    if settings.get("loss") == "gspo" and aggregation != "seq-mean-token-mean":
        settings["aggregation"] = "seq-mean-token-mean"
        if so_far.get("algorithm.kl_coef") or so_far.get("algorithm.entropy_coef"):
            settings["penalty_aggregation"] = aggregation
    return _in("algorithm", settings)


def _advantage(theirs: Theirs, so_far: Settings) -> Settings:
    advantage = so_far.get("algorithm.advantage")
    if advantage == "grpo" and not theirs.get("algorithm.norm_adv_by_std_in_grpo", True):
        return {"algorithm.advantage": "dr_grpo"}
    if advantage in ("gae", None):
        theirs.require("critic.enable", True, True)
        for key, (of_actor, default) in SHARED_BY_CRITIC.items():
            shared = (
                so_far.get("model.path")
                if default is None
                else theirs.values.get(of_actor, default)
            )
            if (own := theirs.get(key)) is not None and own != shared and str(own) != str(shared):
                theirs.refusals.append(str(theirs.refuse(key, [f"the actor's, {shared}"])))
    return {}


def _distillation(theirs: Theirs, _: Settings) -> Settings:
    if not theirs.get("distillation.enabled", False):
        return {}
    theirs.require(DISTILL + "loss_mode", "k3", "k1", "kl")
    theirs.require(DISTILL + "use_policy_gradient", False, True)
    theirs.require(DISTILL + "use_task_rewards", True, False)
    known = ("topk", "log_prob_min_clamp", "distillation_loss_coef", "clip_ratio", "_target_")
    cap = theirs.get(DISTILL + "loss_max_clamp")
    for key in theirs.unread:
        if key.startswith(DISTILL) and key.removeprefix(DISTILL) not in known:
            theirs.refusals.append(str(theirs.refuse(key, ["null"])))
    settings = {
        "name": "distill",
        "teacher": theirs.get(TEACHER + "model_path"),
        "teacher_gap_cap": cap,
    }
    # Without the task's rewards, verl also drops the loss that has the KL and the entropy.
    return _in("algorithm", settings | {"advantage": "grpo", "kl_coef": 0.0, "entropy_coef": 0.0})


def _bounds(theirs: Theirs, key: str, text: Any) -> list[float]:
    """verl writes two bounds as LOW_HIGH."""
    with contextlib.suppress(ValueError):
        if len(bounds := list(map(float, str(text).split("_")))) <= 2 and min(bounds) > 0:
            return bounds
    raise theirs.refuse(key, ["a number above 0", "LOW_HIGH"], text)


def _importance_weights(theirs: Theirs, so_far: Settings) -> Settings:
    settings: Settings = {}
    if (cap := theirs.get(ACTOR + "tis_imp_ratio_cap", 0.0)) > 0:
        settings = {"correction": "token", "correction_cap": cap}
    bypasses = theirs.get(CORRECTION + "bypass_mode", False)
    if bypasses or theirs.values.get(ACTOR + "policy_loss.loss_mode") == "bypass_mode":
        theirs.get(ACTOR + "policy_loss.loss_mode")
        losses = {"ppo_clip": "clipped", "reinforce": "reinforce"}
        settings = {"loss": theirs.choose(CORRECTION + "loss_type", losses, "ppo_clip")}
        if settings["loss"] == "clipped":  # its ratio is the correction
            return _in("algorithm", settings | {"correction": "bypass"})
    key = CORRECTION + "rollout_is_threshold"
    if theirs.get(CORRECTION + "rollout_is"):
        level = theirs.choose(
            CORRECTION + "rollout_is", {k: k for k in ("token", "sequence")}, None
        )
        *floor, cap = _bounds(theirs, key, theirs.get(key) or 2.0)
        settings |= {"correction": level + "_mask" * len(floor), "correction_cap": cap}
        settings |= {"correction_floor": floor[0]} if floor else {}
        if theirs.get(key := CORRECTION + "rollout_is_batch_normalize", False):
            settings["correction_normalize"] = True
            if settings.get("loss") == "reinforce" and not _has_one_update(so_far):
                raise theirs.refuse(key, ["False, or in bypass mode one update in each step"])
    elif key in theirs.values and not theirs.is_job:
        settings["correction_cap"] = _bounds(theirs, key, theirs.get(key))[-1]
    return _in("algorithm", settings)


def _has_one_update(so_far: Settings) -> bool:
    batch = (DEFAULTS | so_far)["data.batch_size"]
    is_small = isinstance(batch, int) and batch <= DEFAULT_MINI_BATCH
    mini_batch = so_far.get("actor.mini_batch_size", batch if is_small else DEFAULT_MINI_BATCH)
    return bool(mini_batch == batch and so_far.get("actor.epochs", 1) == 1)


def _rejection(theirs: Theirs, _: Settings) -> Settings:
    rules: Settings = {}
    key, text = CORRECTION + "rollout_rs_threshold", theirs.get(CORRECTION + "rollout_rs", "")
    if text in _OLD_LEVELS:  # verl 0.6 bounds the inverse ratio, pi / mu
        fallback = theirs.values.get(CORRECTION + "rollout_is_threshold")
        high = _bounds(theirs, key, theirs.get(key) or fallback)[-1]
        low = theirs.get(key + "_lower", 1 / high)
        rules[_OLD_LEVELS[text]] = [1 / high, 1 / max(low, 1e-30)]
    elif names := [name.strip() for name in text.split(",") if name.strip()]:
        texts = str(theirs.get(key)).split(",")
        if len(texts) not in (1, len(names)):
            raise theirs.refuse(key, ["one threshold, or one for each rule of rollout_rs"])
        for name, each in zip(names, texts * len(names), strict=False):
            *lows, high = _bounds(theirs, key, each)
            rules[name] = [lows[0] if lows else 1 / high, high] if name.endswith("k1") else high
    if (veto := theirs.get(CORRECTION + "rollout_token_veto_threshold", 0.0)) > 0:
        rules["seq_max_k1"] = [0.0, 1 / veto]
    return _in("algorithm.rejection", rules)


def _filter(theirs: Theirs, so_far: Settings) -> Settings:
    if not so_far.get("algorithm.filter_groups"):
        return {}
    settings: Settings = {}
    is_verls = theirs.is_job and FILTER + "enable" in theirs.values
    if is_verls or FILTER + "max_num_gen_batches" in theirs.values:
        settings["max_dropped_batches"] = (
            max(theirs.get(FILTER + "max_num_gen_batches", 0), 0) or None
        )
    if is_verls or FILTER + "metric" in theirs.values:
        metric = theirs.get(FILTER + "metric", "reward")
        if metric == "seq_final_reward" and theirs.values.get("algorithm.use_kl_in_reward"):
            raise theirs.refuse(FILTER + "metric", ["any that leaves out the KL penalty"])
        settings["filter_metric"] = (
            "reward" if metric in ("seq_reward", "seq_final_reward") else metric
        )
    return _in("algorithm", settings)


def _overlong_prompts(theirs: Theirs, _: Settings) -> Settings:
    if theirs.get("data.filter_overlong_prompts", False):
        theirs.get("data.truncation")  # nothing is left to cut
        return {"data.overlong_prompts": "drop"}
    if "data.truncation" not in theirs.values:
        return {}
    ways = {way: way for way in ("error", "left", "right", "middle")}
    return {"data.overlong_prompts": theirs.choose("data.truncation", ways, None)}


def _overlong_answers(theirs: Theirs, so_far: Settings) -> Settings:
    is_recipe = RECIPE_OVERLONG + "enable" in theirs.values
    section, key = (
        RECIPE_OVERLONG if is_recipe else OVERLONG,
        "reward_model.reward_kwargs.max_resp_len",
    )
    managers = {name: name == "dapo" for name in ("naive", "batch", "dapo", "prime")}
    reads_it = theirs.choose(
        "reward_model.reward_manager", managers, "dapo" if is_recipe else "naive"
    )
    if not (reads_it and theirs.get(section + "enable", False)):
        return {}
    if (length := theirs.get(section + "len", 0)) <= 0:
        raise theirs.refuse(section + "len", ["a number of tokens above 0"])
    limit, factor = (
        (DEFAULTS | so_far)["rollout.max_response_length"],
        theirs.get(section + "penalty_factor", 1.0),
    )
    # The penalty is a line that starts `length` before max_resp_len. megarl names its end.
    buffer = length + limit - theirs.get(key, limit) if isinstance(limit, int) else length
    if buffer <= 0:
        return {}
    return _in(
        "algorithm", {"overlong_buffer": buffer, "overlong_penalty": factor * buffer / length}
    )


def _reward(theirs: Theirs, _: Settings) -> Settings:
    if not (path := theirs.get("custom_reward_function.path")):
        return {}
    name = theirs.get("custom_reward_function.name", "compute_score")
    prefix = "custom_reward_function.reward_kwargs."
    keys = [key for key in theirs.values if key.startswith(prefix)]
    keywords = {f"reward.kwargs.{key.removeprefix(prefix)}": theirs.get(key) for key in keys}
    return {"reward.function": f"{path}:{name}"} | keywords


def _lora(theirs: Theirs, so_far: Settings) -> Settings:
    """FSDP's keys and Megatron's have different defaults. Both adapt every linear layer."""
    if "model.lora.adapter" in so_far:
        return {}
    for prefix, alpha in (("lora.", 32.0), ("lora_", 16.0)):
        if rank := theirs.get(f"{MODEL}{prefix}rank", 0):
            alpha = theirs.get(f"{MODEL}{prefix}alpha", alpha)
            return _in("model.lora", {"rank": rank, "alpha": alpha, "experts": True})
    is_off = any(f"{MODEL}lora{mark}rank" in theirs.values for mark in "._")
    return {"model.lora.rank": 0} if is_off else {}


def _optimizer(theirs: Theirs, so_far: Settings) -> Settings:
    settings: Settings = {}
    betas = {f"{OPTIM}override_optimizer_config.adam_beta{n}": b for n, b in ((1, 0.9), (2, 0.999))}
    if betas.keys() & theirs.values.keys():
        settings["adam_betas"] = [theirs.get(key, beta) for key, beta in betas.items()]
    if (least := theirs.get(OPTIM + "min_lr", 0.0)) and (lr := theirs.get(OPTIM + "lr", 1e-6)):
        settings["min_lr_ratio"] = least / lr
    kinds = {"aux_loss": True, "none": False}
    balances = theirs.choose(TRANSFORMER + "moe_router_load_balancing_type", kinds, "aux_loss")
    if balances and (coef := theirs.get(TRANSFORMER + "moe_aux_loss_coeff", 0.0)):
        settings |= {"moe_balance_coef": coef, "moe_balance_layers": "sum"}
    return _in("actor", settings)


def _hardware(theirs: Theirs, _: Settings) -> Settings:
    settings: Settings = {}
    if sum(theirs.get(key, False) for key in OFFLOADS):
        settings["actor.offload"] = True
    if (ulysses := max(theirs.get(key, 1) for key in ULYSSES)) > 1:
        settings["actor.context_parallel"] = ulysses
    for key in filter(theirs.values.__contains__, DTYPES):
        names = {
            "bfloat16": "bfloat16",
            "bf16": "bfloat16",
            "float32": "float32",
            "fp32": "float32",
        }
        with theirs.collecting():
            if (
                settings.setdefault("model.dtype", dtype := theirs.choose(key, names, None))
                != dtype
            ):
                raise theirs.refuse(key, ["one dtype for engine and trainer"])
    return settings


def _partial_rollout(theirs: Theirs, _: Settings) -> Settings:
    places = ("algorithm.", ROLLOUT)
    splits = max(theirs.get(f"{place}partial_rollout_max_split", 1) for place in places)
    if splits < 2:
        return {}
    modes = {"sync": "budget", "async": "stop"}
    mode = theirs.choose(ROLLOUT + "partial_rollout_mode", modes, "sync")
    settings: Settings = {"rollout.partial.mode": mode, "rollout.partial.max_age": splits - 1}
    if mode == "stop" and (key := ROLLOUT + "rollout_threshold_rate") in theirs.values:
        if not 1 / splits <= (rate := theirs.get(key, 1.0)) <= 1:
            raise theirs.refuse(key, ["from 1 / partial_rollout_max_split to 1"])
        settings["rollout.partial.oversample"] = 1 / rate
    return settings


def _duration(theirs: Theirs, so_far: Settings) -> Settings:
    """verl ends at the epochs or the steps, whichever comes first."""
    settings: Settings = {}
    has_steps = "trainer.total_training_steps" in theirs.values
    if "trainer.total_epochs" in theirs.values or (has_steps and theirs.is_job):
        epochs = theirs.get("trainer.total_epochs", DEFAULTS["trainer.epochs"])
        settings["max_epochs" if has_steps else "epochs"] = epochs
    if "trainer.resume_mode" in theirs.values:
        modes = {"auto": "auto", "disable": "never", "resume_path": ""}
        mode = theirs.choose("trainer.resume_mode", modes, None)
        if not (resume := mode or theirs.get("trainer.resume_from_path")):
            raise theirs.refuse("trainer.resume_from_path", ["a checkpoint of megarl's"])
        settings["resume"] = resume
    return _in("trainer", settings)


def _logging(theirs: Theirs, so_far: Settings) -> Settings:
    settings: Settings = {}
    if loggers := theirs.get("trainer.logger"):
        settings["trainer.trackers"] = trackers = []
        for name in map(str, loggers if isinstance(loggers, list) else [loggers]):
            if name in ("tensorboard", "wandb", "mlflow") and importlib.util.find_spec(name):
                trackers.append(name)
            elif name != "console":
                reason = "it is not installed, or not supported; metrics.jsonl has all metrics"
                theirs.ignore(f"{name} in trainer.logger", reason)
    if "trainer.output_dir" not in so_far and (name := theirs.get("trainer.experiment_name")):
        project = so_far.get("trainer.project", "verl_examples")
        settings["trainer.output_dir"] = f"checkpoints/{project}/{name}"
    return settings


RULES = (
    *(_kl, _objective, _distillation, _advantage, _importance_weights, _rejection, _filter),
    *(_overlong_prompts, _overlong_answers, _reward, _lora, _optimizer, _hardware),
    *(_partial_rollout, _duration, _logging),
)
