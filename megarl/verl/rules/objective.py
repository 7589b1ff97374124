"""Translates verl's keys for the KL penalties, the policy loss, the advantage and the critic."""

from megarl.verl.keys import ACTOR, DEFAULTS, DISTILL, SHARED_BY_CRITIC
from megarl.verl.reading import Settings, VerlKeys, in_section

_KL_ESTIMATORS = {
    "kl": "k1",
    "mse": "k2",
    "low_var_kl": "k3",
    "k1": "k1",
    "k2": "k2",
    "k3": "k3",
    "abs": "abs",
    "kl+": "k1+",
    "low_var_kl+": "k3+",
    "k1+": "k1+",
    "k3+": "k3+",
}
_LOSSES = {"vanilla": "clipped", "gspo": "gspo", "cispo": "cispo"}
_DEFAULT_KL_COEF = 0.001
_K3_CAP = 10.0  # verl clamps each token's k3 estimate there


def kl_penalties(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's two KL penalties, the one in the loss and the one in the reward."""
    in_loss = verl.get(ACTOR + "use_kl_loss", False)
    in_reward = verl.get("algorithm.use_kl_in_reward", False)
    # Where a recipe already has a penalty, its numbers stand in place of verl's defaults.
    place_so_far = so_far.get("algorithm.kl_in", "loss")
    coef_so_far = so_far.get("algorithm.kl_coef")

    def penalty(place: str, coef_key: str, estimator_key: str, default: str) -> tuple[float, str]:
        coef = _DEFAULT_KL_COEF
        if coef_so_far and place == place_so_far:
            coef = coef_so_far
            if so_far.get("algorithm.kl_estimator", "auto") != "auto":
                default = so_far["algorithm.kl_estimator"]
        if coef_key in verl.values:
            coef = verl.get(coef_key, _DEFAULT_KL_COEF)
        return coef, verl.choose(estimator_key, _KL_ESTIMATORS, default)

    settings: Settings = {}
    if in_loss:
        coef, estimator = penalty("loss", ACTOR + "kl_loss_coef", ACTOR + "kl_loss_type", "k3")
        settings = {"kl_in": "loss", "kl_coef": coef, "kl_estimator": estimator}
    if in_reward:
        keys = ("algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty")
        coef, estimator = penalty("reward", *keys, "k1")
        if in_loss:
            settings |= {"reward_kl_coef": coef, "reward_kl_estimator": estimator}
        else:
            settings = {"kl_in": "reward", "kl_coef": coef, "kl_estimator": estimator}
    if not settings:
        switch = ACTOR + "use_kl_loss" if place_so_far == "loss" else "algorithm.use_kl_in_reward"
        return {"algorithm.kl_coef": 0.0} if switch in verl.values else {}
    if {settings["kl_estimator"], settings.get("reward_kl_estimator")} & {"k3", "k3+"}:
        settings["kl_cap"] = so_far.get("algorithm.kl_cap") or _K3_CAP
    return in_section("algorithm", settings)


def policy_loss(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's policy loss and clipping keys, which for distillation are in its section."""
    distills = verl.get("distillation.enabled", False)
    section = DISTILL if distills else ACTOR
    settings: Settings = {}
    for side in ("low", "high"):
        key = f"{section}clip_ratio_{side}"
        if key in verl.nulls:
            key = section + "clip_ratio"
        if key in verl.values:
            settings[f"clip_{side}"] = verl.get(key, 0.0)
    if "clip_low" in settings:
        # A ratio cannot fall below 0, so from 1 on there is no lower clip.
        settings["clip_low"] = min(settings["clip_low"], 1.0)

    mode_key = DISTILL + "policy_loss_mode" if distills else ACTOR + "policy_loss.loss_mode"
    if verl.values.get(mode_key, "bypass_mode") != "bypass_mode":
        settings["loss"] = verl.choose(mode_key, _LOSSES)

    aggregation = so_far.get("algorithm.aggregation", "token-mean")
    if aggregation == "seq-mean-token-sum-norm":
        limit = (DEFAULTS | so_far)["rollout.max_response_length"]
        verl.require(ACTOR + "loss_scale_factor", limit, limit)
    if settings.get("loss") == "gspo" and aggregation != "seq-mean-token-mean":
        # verl's GSPO has its own aggregation, while the KL and the entropy keep the configured one.
        settings["aggregation"] = "seq-mean-token-mean"
        if so_far.get("algorithm.kl_coef") or so_far.get("algorithm.entropy_coef"):
            settings["penalty_aggregation"] = aggregation
    return in_section("algorithm", settings)


def advantage(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's GRPO without division by the standard deviation into Dr. GRPO."""
    if so_far.get("algorithm.advantage", verl.default_advantage) != "grpo":
        return {}
    if verl.get("algorithm.norm_adv_by_std_in_grpo", True):
        return {}
    return {"algorithm.advantage": "dr_grpo"}


def critic(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's critic warm-up, and refuse a critic whose model differs from the actor's."""
    settings: Settings = {}
    if "trainer.critic_warmup" in verl.values:
        # verl numbers its steps from 1, and first updates the actor in step `critic_warmup`.
        settings["critic.warmup_steps"] = max(verl.get("trainer.critic_warmup", 0) - 1, 0)
    if so_far.get("algorithm.advantage", verl.default_advantage) != "gae":
        return settings
    verl.require("critic.enable", True, True)
    for key, (actors_key, default) in SHARED_BY_CRITIC.items():
        is_path = default is None
        shared = so_far.get("model.path") if is_path else verl.values.get(actors_key, default)
        own = verl.get(key)
        if own is not None and own != shared and str(own) != str(shared):
            verl.refusals.append(str(verl.unsupported(key, [f"the actor's, {shared}"])))
    return settings
