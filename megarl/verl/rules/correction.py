"""Translates verl's rollout correction: importance weights, bypass mode and rejection sampling."""

import contextlib
from typing import Any

from megarl.verl.keys import ACTOR, CORRECTION, DEFAULT_MINI_BATCH, DEFAULTS
from megarl.verl.reading import Settings, VerlKeys, in_section

_LEVELS = {"token": "token", "sequence": "sequence"}
_BYPASS_LOSSES = {"ppo_clip": "clipped", "reinforce": "reinforce"}
_RULES_OF_VERL_0_6 = {"token": "token_k1", "sequence": "seq_sum_k1", "geometric": "seq_mean_k1"}
_THRESHOLD = CORRECTION + "rollout_is_threshold"
_REJECTION_THRESHOLD = CORRECTION + "rollout_rs_threshold"


def _bounds(verl: VerlKeys, key: str, text: Any) -> list[float]:
    """Parse a threshold, which verl writes as an upper bound alone or as LOW_HIGH."""
    with contextlib.suppress(ValueError):
        bounds = [float(part) for part in str(text).split("_")]
        if len(bounds) <= 2 and min(bounds) > 0:
            return bounds
    raise verl.unsupported(key, ["a number above 0", "LOW_HIGH"], text)


def importance_weights(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's keys for rollout importance weights and bypass mode into megarl's."""
    settings: Settings = {}
    cap = verl.get(ACTOR + "tis_imp_ratio_cap", 0.0)
    if cap > 0:
        settings = {"correction": "token", "correction_cap": cap}

    mode_key = ACTOR + "policy_loss.loss_mode"
    if verl.get(CORRECTION + "bypass_mode", False) or verl.values.get(mode_key) == "bypass_mode":
        verl.get(mode_key)
        settings = {"loss": verl.choose(CORRECTION + "loss_type", _BYPASS_LOSSES, "ppo_clip")}
        if settings["loss"] == "clipped":  # its ratio is the correction
            return in_section("algorithm", settings | {"correction": "bypass"})

    if verl.get(CORRECTION + "rollout_is"):
        level = verl.choose(CORRECTION + "rollout_is", _LEVELS)
        bounds = _bounds(verl, _THRESHOLD, verl.get(_THRESHOLD) or 2.0)
        settings |= {"correction": level, "correction_cap": bounds[-1]}
        if len(bounds) == 2:
            settings |= {"correction": f"{level}_mask", "correction_floor": bounds[0]}
        normalize_key = CORRECTION + "rollout_is_batch_normalize"
        if verl.get(normalize_key, False):
            settings["correction_normalize"] = True
            if settings.get("loss") == "reinforce" and not _has_one_update(verl, so_far):
                supported = "False, or in bypass mode one update in each step"
                raise verl.unsupported(normalize_key, [supported])
    elif _THRESHOLD in verl.values and not verl.is_job:
        settings["correction_cap"] = _bounds(verl, _THRESHOLD, verl.get(_THRESHOLD))[-1]
    return in_section("algorithm", settings)


def _has_one_update(verl: VerlKeys, so_far: Settings) -> bool:
    """Tell whether each step makes a single optimizer update."""
    batch = (DEFAULTS | so_far if verl.is_job else so_far).get("data.batch_size")
    mini_batch = so_far.get("actor.mini_batch_size")
    if mini_batch is None and verl.is_job and isinstance(batch, int):
        mini_batch = min(batch, DEFAULT_MINI_BATCH)
    return mini_batch in (None, batch) and so_far.get("actor.epochs", 1) == 1


def rejection_sampling(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's rejection sampling, which masks tokens where engine and trainer disagree."""
    text = verl.get(CORRECTION + "rollout_rs", "")
    if text in _RULES_OF_VERL_0_6:
        rules = {_RULES_OF_VERL_0_6[text]: _bounds_of_verl_0_6(verl)}
    else:
        rules = _named_rules(verl, [name.strip() for name in text.split(",") if name.strip()])
    veto = verl.get(CORRECTION + "rollout_token_veto_threshold", 0.0)
    if veto > 0:
        rules["seq_max_k1"] = [0.0, 1 / veto]
    return in_section("algorithm.rejection", rules)


def _bounds_of_verl_0_6(verl: VerlKeys) -> list[float]:
    """Return the bounds on mu / pi from those of verl 0.6, which are on the inverse ratio."""
    threshold = verl.get(_REJECTION_THRESHOLD) or verl.values.get(_THRESHOLD)
    high = _bounds(verl, _REJECTION_THRESHOLD, threshold)[-1]
    low = verl.get(_REJECTION_THRESHOLD + "_lower", 1 / high)
    return [1 / high, 1 / max(low, 1e-30)]


def _named_rules(verl: VerlKeys, names: list[str]) -> Settings:
    if not names:
        return {}
    thresholds = str(verl.get(_REJECTION_THRESHOLD)).split(",")
    if len(thresholds) == 1:
        thresholds *= len(names)
    if len(thresholds) != len(names):
        supported = "one threshold, or one for each rule of rollout_rs"
        raise verl.unsupported(_REJECTION_THRESHOLD, [supported])
    rules: Settings = {}
    for name, threshold in zip(names, thresholds, strict=True):
        bounds = _bounds(verl, _REJECTION_THRESHOLD, threshold)
        if not name.endswith("k1"):
            rules[name] = bounds[-1]
        elif len(bounds) == 1:
            rules[name] = [1 / bounds[0], bounds[0]]
        else:
            rules[name] = bounds
    return rules
