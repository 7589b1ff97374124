"""Translates verl's keys for prompts, LoRA, the optimizer, memory, a run's length and its logs."""

import importlib.util

from megarl.utils.errors import UserError
from megarl.verl.keys import (
    DEFAULTS,
    DTYPES,
    HOST_FRACTION,
    HOST_OPTIMIZER,
    MODEL,
    OFFLOADS,
    OPTIM,
    ROLLOUT,
    TRANSFORMER,
    ULYSSES,
)
from megarl.verl.reading import Settings, VerlKeys, in_section

_TRUNCATIONS = {way: way for way in ("error", "left", "right", "middle")}
_DTYPE_NAMES = {"bfloat16": "bfloat16", "bf16": "bfloat16", "float32": "float32", "fp32": "float32"}
# Megatron's and FSDP's keys for LoRA begin differently, and have different defaults for alpha.
_LORA_ALPHAS = {MODEL + "lora.": 32.0, MODEL + "lora_": 16.0}


def overlong_prompts(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's keys for filtering or truncating overlong prompts into megarl's."""
    if verl.get("data.filter_overlong_prompts", False):
        verl.get("data.truncation")  # no prompt is left to truncate
        return {"data.overlong_prompts": "drop"}
    if "data.truncation" not in verl.values:
        return {}
    return {"data.overlong_prompts": verl.choose("data.truncation", _TRUNCATIONS)}


def lora(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate LoRA's rank and alpha. verl adapts every linear layer, the experts' included."""
    if so_far.get("model.lora.adapter"):
        return {}
    for prefix, default_alpha in _LORA_ALPHAS.items():
        rank = verl.get(prefix + "rank", 0)
        if not rank:
            continue
        settings = {"rank": rank}
        if not so_far.get("model.lora.rank"):  # a recipe with adapters keeps its own settings
            settings |= {"alpha": default_alpha, "experts": True}
        if prefix + "alpha" in verl.values:
            settings["alpha"] = verl.get(prefix + "alpha", default_alpha)
        return in_section("model.lora", settings)
    is_switched_off = any(prefix + "rank" in verl.values for prefix in _LORA_ALPHAS)
    return {"model.lora.rank": 0} if is_switched_off else {}


def optimizer(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's Megatron-style keys for Adam's betas and the minimum learning rate."""
    settings: Settings = {}
    keys = [f"{OPTIM}override_optimizer_config.adam_beta{number}" for number in (1, 2)]
    if any(key in verl.values for key in keys):
        betas = so_far.get("actor.adam_betas")
        if not isinstance(betas, list) or len(betas) != 2:
            betas = [0.9, 0.999]
        settings["adam_betas"] = [
            verl.get(key, 0.0) if key in verl.values else beta
            for key, beta in zip(keys, betas, strict=True)
        ]
    min_lr = verl.get(OPTIM + "min_lr", 0.0)
    lr = so_far.get("actor.lr", 1e-6)
    if min_lr and not isinstance(lr, int | float):
        raise UserError(f"{OPTIM}min_lr needs a learning rate that is a number, not {lr!r}")
    if min_lr and lr:
        settings["min_lr_ratio"] = min_lr / lr
    return in_section("actor", settings)


def expert_balancing(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate the experts' balancing loss, which verl applies only if a balancing type is set."""
    type_key = TRANSFORMER + "moe_router_load_balancing_type"
    coef_key = TRANSFORMER + "moe_aux_loss_coeff"
    if not verl.choose(type_key, {"aux_loss": True, "none": False}, "none"):
        if coef_key in verl.values:
            verl.get(coef_key)
            verl.ignore(coef_key, "verl too applies it only with moe_router_load_balancing_type")
        return {"actor.moe_balance_coef": 0.0} if type_key in verl.values else {}
    if coef_key not in verl.values:
        # verl would take the coefficient from the model's config.json, which is not read yet.
        raise UserError(f"{type_key}=aux_loss needs {coef_key}")
    return {"actor.moe_balance_coef": verl.get(coef_key, 0.0), "actor.moe_balance_layers": "sum"}


def memory(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's keys for CPU offloading and Ulysses sequence parallelism into megarl's."""
    settings: Settings = {}
    offloads = [verl.get(key, False) for key in OFFLOADS]
    if any(offloads):
        settings["actor.offload"] = True
    ulysses = max(verl.get(key, 1) for key in ULYSSES)
    if ulysses > 1:
        settings["actor.context_parallel"] = ulysses
    return settings


def host_optimizer(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate Megatron's keys that keep the optimizer's state on the host during the update."""
    if HOST_OPTIMIZER not in verl.values:
        return {}
    fraction = verl.get(HOST_FRACTION, 1.0) if verl.get(HOST_OPTIMIZER, False) else 0
    if 0 < fraction < 1:
        verl.ignore(HOST_FRACTION, "actor.optimizer_offload keeps all of the state on the host")
    return {"actor.optimizer_offload": fraction > 0}


def dtype(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's dtypes of engine and trainer, which in megarl must be the same."""
    settings: Settings = {}
    for key in DTYPES:
        if key not in verl.values:
            continue
        with verl.collecting():
            chosen = verl.choose(key, _DTYPE_NAMES)
            if settings.setdefault("model.dtype", chosen) != chosen:
                raise verl.unsupported(key, ["one dtype for engine and trainer"])
    return settings


def partial_rollout(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's keys for partial rollout, where an answer is sampled over several steps."""
    places = ("algorithm.", ROLLOUT)
    splits = max(verl.get(f"{place}partial_rollout_max_split", 1) for place in places)
    if splits < 2:
        return {}
    modes = {"sync": "budget", "async": "stop"}
    mode_so_far = "async" if so_far.get("rollout.partial.mode") == "stop" else "sync"
    mode = verl.choose(ROLLOUT + "partial_rollout_mode", modes, mode_so_far)
    settings: Settings = {"mode": mode, "max_age": splits - 1}
    share_key = ROLLOUT + "rollout_threshold_rate"
    if mode == "stop" and share_key in verl.values:
        finished_share = verl.get(share_key, 1.0)
        if not 1 / splits <= finished_share <= 1:
            raise verl.unsupported(share_key, ["from 1 / partial_rollout_max_split to 1"])
        settings["oversample"] = 1 / finished_share
    return in_section("rollout.partial", settings)


def duration(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate a run's length. verl ends at its epochs or at its steps, whichever comes first."""
    has_default_epochs = verl.is_job and "trainer.total_training_steps" in verl.values
    if "trainer.total_epochs" not in verl.values and not has_default_epochs:
        return {}
    epochs = verl.get("trainer.total_epochs", DEFAULTS["trainer.epochs"])
    return {"trainer.max_epochs" if so_far.get("trainer.steps") else "trainer.epochs": epochs}


def resume(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's keys that choose the checkpoint to resume from into megarl's."""
    if "trainer.resume_mode" not in verl.values:
        return {}
    modes = {"auto": "auto", "disable": "never", "resume_path": None}
    choice = verl.choose("trainer.resume_mode", modes) or verl.get("trainer.resume_from_path")
    if not choice:
        raise verl.unsupported("trainer.resume_from_path", ["a checkpoint of megarl's"])
    return {"trainer.resume": choice}


def trackers(verl: VerlKeys, so_far: Settings) -> Settings:
    """Translate verl's loggers, and report each one that cannot run here."""
    loggers = verl.get("trainer.logger")
    if not loggers:
        return {}
    names = []
    for name in map(str, loggers if isinstance(loggers, list) else [loggers]):
        if name in ("tensorboard", "wandb", "mlflow") and importlib.util.find_spec(name):
            names.append(name)
        elif name != "console":
            reason = "it is not installed, or not supported; metrics.jsonl has all metrics"
            verl.ignore(f"{name} in trainer.logger", reason)
    return {"trainer.trackers": names}


def output_folder(verl: VerlKeys, so_far: Settings) -> Settings:
    """Set the output folder that verl derives from an experiment's name, unless a key sets one."""
    if "trainer.output_dir" in so_far:
        return {}
    experiment = verl.get("trainer.experiment_name")
    if not experiment:
        return {}
    project = so_far.get("trainer.project", "verl_examples")
    return {"trainer.output_dir": f"checkpoints/{project}/{experiment}"}
