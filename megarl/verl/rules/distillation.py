"""Translates verl's on-policy distillation. Each of several teachers becomes a task."""

import re

from megarl.utils.errors import UserError
from megarl.verl.keys import DISTILL, TEACHER, TEACHERS
from megarl.verl.reading import Settings, VerlKeys, in_section

# verl reads none of these when it uses k1 as a policy gradient without the task's rewards.
_WITHOUT_EFFECT = ("topk", "log_prob_min_clamp", "distillation_loss_coef", "clip_ratio", "_target_")


def distillation(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's policy-gradient distillation with the k1 estimator, and refuse others."""
    if not verl.get("distillation.enabled", False):
        return {}
    verl.require(DISTILL + "loss_mode", "k3", "k1", "kl")
    verl.require(DISTILL + "use_policy_gradient", False, True)
    verl.require(DISTILL + "use_task_rewards", True, False)
    settings = {
        "name": "distill",
        "teacher_gap_cap": verl.get(DISTILL + "loss_max_clamp"),
        # Without the task's rewards, verl also drops the loss that has the KL and the entropy.
        "advantage": "grpo",
        "kl_coef": 0.0,
        "entropy_coef": 0.0,
    }
    for key in verl.unread:
        if key.startswith(DISTILL) and key.removeprefix(DISTILL) not in _WITHOUT_EFFECT:
            verl.refusals.append(str(verl.unsupported(key, ["null"])))
    return in_section("algorithm", settings) | _teachers(verl)


def _teachers(verl: VerlKeys) -> Settings:
    """Translate verl's distillation teachers. A single teacher serves every row, as in verl."""
    matches = [re.fullmatch(rf"{TEACHERS}([^.]+)\.(model_path|key)", key) for key in verl.values]
    names = list(dict.fromkeys(match[1] for match in matches if match))
    if len(names) > 1 and "teacher_model" in names:
        raise UserError(
            f"verl drops {TEACHER.rstrip('.')} beside other teachers. Give that one another name."
        )
    if len(names) > 1:
        return _task_for_each_teacher(verl, names)
    if not names:
        return {}
    return {"algorithm.teacher": verl.get(f"{TEACHERS}{names[0]}.model_path")}


def _task_for_each_teacher(verl: VerlKeys, names: list[str]) -> Settings:
    """Make each teacher a task, which takes the rows whose `data_source` is the teacher's key."""
    verl.require("distillation.teacher_key", "data_source", "data_source")
    for key in (f"{TEACHERS}{name}.{part}" for name in names for part in ("model_path", "key")):
        if key not in verl.values:
            raise UserError(f"{key} is not set. Each of several teachers needs a model and a key.")
    sources = [str(verl.get(f"{TEACHERS}{name}.key")) for name in names]
    settings: Settings = {}
    for name, source in zip(names, sources, strict=True):
        if sources.count(source) > 1:
            raise UserError(f"{TEACHERS}{name}.key={source} is another teacher's key too")
        task = {
            "algorithm.teacher": verl.get(f"{TEACHERS}{name}.model_path"),
            "data.train_sources": [source],
            "data.skip_sources": [other for other in sources if other != source],
        }
        if name != names[0]:
            task["data.val_files"] = []  # verl validates each row once, and without a teacher
        settings |= in_section(f"tasks.{name}", task)
    return settings
