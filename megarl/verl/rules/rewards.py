"""Translates verl's reward function and reward model, and DAPO's filter and overlong penalty."""

from megarl.utils.errors import UserError
from megarl.verl.keys import DEFAULTS, FILTER, OVERLONG, RECIPE_OVERLONG, REWARD_MODEL_PATHS
from megarl.verl.reading import Settings, VerlKeys, in_section

# Each of verl's reward managers, with whether it applies the overlong penalty.
_MANAGERS = {"naive": False, "batch": False, "dapo": True, "prime": False}


def reward_function(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's custom reward function and its keyword arguments into megarl's keys."""
    path = verl.get("custom_reward_function.path")
    if not path:
        return {}
    name = verl.get("custom_reward_function.name", "compute_score")
    settings = {"reward.function": f"{path}:{name}"}
    prefix = "custom_reward_function.reward_kwargs."
    for key in verl.values:
        if key.startswith(prefix):
            settings[f"reward.kwargs.{key.removeprefix(prefix)}"] = verl.get(key)
    return settings


def reward_model(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's reward model, a sequence classifier whose last logit is the score."""
    if not verl.get("reward_model.enable", False):
        return {}
    switch = verl.written["reward_model.enable"]
    if verl.values.get("custom_reward_function.path"):
        raise UserError(
            f"{switch}=True beside a custom reward function serves the model to that function, "
            "which is not supported. Serve it yourself, and pass its address in reward.kwargs."
        )
    paths = [verl.get(key) for key in REWARD_MODEL_PATHS if key in verl.values]
    if not paths:
        raise UserError(f"{switch}=True needs reward.reward_model.model_path")
    # Each worker holds a copy of the model, on the GPU that the engine uses too.
    suggested = {"reward.device": "auto", "reward.workers": 1}
    settings = {key: so_far.get(key, value) for key, value in suggested.items()}
    return settings | {"reward.model": paths[0], "reward.logit": True}


def group_filter(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's keys for DAPO's filter, which drops groups whose rewards are all equal."""
    if not so_far.get("algorithm.filter_groups"):
        return {}
    settings: Settings = {}
    has_verls_defaults = verl.is_job and FILTER + "enable" in verl.values
    if has_verls_defaults or FILTER + "max_num_gen_batches" in verl.values:
        limit = verl.get(FILTER + "max_num_gen_batches", 0)
        settings["max_dropped_batches"] = limit if limit > 0 else None
    if has_verls_defaults or FILTER + "metric" in verl.values:
        metric = verl.get(FILTER + "metric", "reward")
        if metric == "seq_final_reward" and verl.values.get("algorithm.use_kl_in_reward"):
            raise verl.unsupported(FILTER + "metric", ["any that leaves out the KL penalty"])
        is_reward = metric in ("seq_reward", "seq_final_reward")
        settings["filter_metric"] = "reward" if is_reward else metric
    return in_section("algorithm", settings)


def overlong_penalty(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate DAPO's overlong penalty, which only verl's `dapo` reward manager applies."""
    if verl.values.get("reward_model.enable"):
        return {}  # verl then calls no reward manager
    is_dapo_recipe = RECIPE_OVERLONG + "enable" in verl.values
    section = RECIPE_OVERLONG if is_dapo_recipe else OVERLONG
    default_manager = "dapo" if is_dapo_recipe else "naive"
    if not verl.choose("reward_model.reward_manager", _MANAGERS, default_manager):
        return {}
    if not verl.get(section + "enable", False):
        return {}
    length = verl.get(section + "len", 0)
    if length <= 0:
        raise verl.unsupported(section + "len", ["a number of tokens above 0"])
    factor = verl.get(section + "penalty_factor", 1.0)
    limit = (DEFAULTS | so_far)["rollout.max_response_length"]
    # verl's penalty is a line that starts `length` tokens before max_resp_len. megarl names the
    # same line by its value at the response limit.
    buffer = length
    if isinstance(limit, int):
        buffer += limit - verl.get("reward_model.reward_kwargs.max_resp_len", limit)
    if buffer <= 0:
        return {}
    return {
        "algorithm.overlong_buffer": buffer,
        "algorithm.overlong_penalty": factor * buffer / length,
    }
