"""Decides whether a run loads its model's vision tower, and checks the keys of `model.vision`."""

from collections.abc import Callable
from dataclasses import replace

from megarl.config.schema.model import ModelConfig, VisionConfig
from megarl.models.spec import ModelSpec
from megarl.models.towers import has_processor
from megarl.utils.errors import UserError


def settled(
    spec: ModelSpec, model: ModelConfig, has_images: Callable[[], bool], may_get_images: bool
) -> ModelSpec:
    """Return the model with its vision tower if the run needs one, and else without.

    Args:
        has_images: says whether any row has an image. It is called only if that decides.
        may_get_images: whether an environment, a tool or the user's loop could show images.
    """
    options = model.vision
    is_enabled = options.enabled
    if is_enabled is None and spec.family.tower:
        is_enabled = may_get_images and spec.can_read_images and has_processor(spec.folder)
        is_enabled = is_enabled or has_images()
    if options.optional and (model.lora.rank or not is_enabled):
        options.train = False
    if not is_enabled:
        _refuse_idle_keys(spec, options)
        return spec

    if options.train and model.lora.rank:
        raise UserError("model.vision.train does not go with model.lora, which freezes weights")
    spec = spec.with_tower(options)
    assert spec.tower and spec.tower.processor  # loading it refuses what it cannot do
    return spec


def _refuse_idle_keys(spec: ModelSpec, options: VisionConfig) -> None:
    """Refuse any key of `model.vision` that is set although the run loads no vision tower."""
    reason = spec.why_no_images
    if spec.family.tower and options.enabled is None:
        reason = "no row has an image"
    given = replace(options, enabled=None, optional=False)
    for key, default in vars(VisionConfig()).items():
        if getattr(given, key) != default:
            raise UserError(f"model.vision.{key} would have no effect: {reason}")


def for_teacher(teacher: ModelSpec, student: ModelSpec, has_images: bool) -> ModelSpec:
    """Give a teacher its vision tower with the student's image sizes, if the student has a tower.

    The teacher reads the student's own tokens, so it must make as many tokens of each image.
    """
    if not student.tower or not (has_images or teacher.family.tower):
        return teacher
    if type(student.tower) is not teacher.family.tower:
        raise UserError("the student reads images, so it needs the same kind of vision tower")
    return teacher.with_tower(student.tower.options)
