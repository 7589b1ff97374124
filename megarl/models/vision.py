"""`model.vision`: whether a run loads its model's tower, and whether those keys can take effect."""

from collections.abc import Callable
from dataclasses import replace

from megarl.config.schema.model import ModelConfig, VisionConfig
from megarl.models.spec import ModelSpec
from megarl.models.towers import has_processor
from megarl.utils.errors import UserError


def settled(
    spec: ModelSpec, model: ModelConfig, has_images: Callable[[], bool], may_get_images: bool
) -> ModelSpec:
    """The run's model. `has_images` is of the rows; `may_get_images` is of any other code."""
    options, is_enabled = model.vision, model.vision.enabled
    if is_enabled is None and spec.family.tower:
        is_enabled = (may_get_images and has_processor(spec.folder)) or has_images()
    if options.optional and (model.lora.rank or not is_enabled):
        options.train = False
    if is_enabled:
        if options.train and model.lora.rank:
            raise UserError("model.vision.train does not go with model.lora, which freezes weights")
        spec = spec.with_tower(options)
        assert spec.tower and spec.tower.processor  # which refuses what it cannot do
        return spec
    given, plain = replace(options, enabled=None, optional=False), VisionConfig()
    if key := next((key for key in vars(plain) if vars(given)[key] != vars(plain)[key]), None):
        is_unneeded = spec.family.tower and is_enabled is False
        reason = (
            "no row has an image" if is_unneeded and options.enabled is None else spec.why_no_images
        )
        raise UserError(f"model.vision.{key} would have no effect: {reason}")
    return spec


def for_teacher(teacher: ModelSpec, student: ModelSpec, has_images: bool) -> ModelSpec:
    """The teacher reads the student's very tokens, so its tower must make as many of an image."""
    if not student.tower or not (has_images or teacher.family.tower):
        return teacher
    if type(student.tower) is not teacher.family.tower:
        raise UserError("the student reads images, so it needs the same kind of vision tower")
    return teacher.with_tower(student.tower.options)
