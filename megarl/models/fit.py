"""Checks that a model fits the job, from its config and tokenizer alone."""

import itertools
import math
from typing import Any

from tokenizers import Tokenizer

from megarl.config import ActorConfig
from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError

_OF_MEGATRONS_LAYERS = (
    "tensor_parallel",
    "pipeline_parallel",
    "virtual_pipeline",
    "context_parallel",
    "expert_parallel",
    "moe_balance_coef",
    "moe_z_coef",
    "routing_replay",
    "transformer_engine",
)


def check_layout(spec: ModelSpec, actor: ActorConfig) -> None:
    """Refuse a parallel layout of the trainer over which the model cannot be split."""
    if spec.implementation == "transformers":
        _refuse_megatrons_keys(spec, actor)
    spec.check_tensor_parallel("actor.tensor_parallel", actor.tensor_parallel)
    spec.stage_sizes(actor.stages)
    _check_context_parallel(spec, actor)
    levels = spec.tower.extra_levels if spec.tower else 0
    if actor.virtual_pipeline > 1 and levels > spec.stage_sizes(actor.stages)[0]:
        raise UserError(
            f"with actor.virtual_pipeline, the first stage must hold the {levels} layers to which "
            "this model adds an image's features. Use fewer stages."
        )
    cuts = itertools.accumulate(spec.stage_sizes(actor.stages))
    if actor.virtual_pipeline > 1 and any(spec.family.passed_on(spec, cut, 1) for cut in cuts):
        raise UserError(
            "actor.virtual_pipeline is not supported for this model, whose pipeline stages pass on "
            "per-layer inputs, or keys and values. Leave it at 1."
        )
    if spec.experts % actor.expert_parallel:
        raise UserError(
            f"actor.expert_parallel={actor.expert_parallel} does not divide this model's "
            f"{spec.experts} experts"
        )


def _check_context_parallel(spec: ModelSpec, actor: ActorConfig) -> None:
    """Refuse a context-parallel size over which some layer's heads cannot be divided."""
    splits_context = all(mixer.allows_context_parallel for mixer in spec.mixers)
    if actor.context_parallel > 1 and not splits_context:
        raise UserError(
            "actor.context_parallel is not supported for this model, whose layers pass a state "
            "from token to token. Use actor.tensor_parallel, or actor.recompute."
        )
    tp = actor.tensor_parallel
    counts = [spec.heads, *(mixer.heads(spec) for mixer in spec.mixers)]
    for heads in counts:
        if heads % (tp * actor.context_parallel):
            kind = "attention heads" if heads == spec.heads else "heads in a recurrent layer"
            raise UserError(
                f"actor.tensor_parallel={tp} x actor.context_parallel={actor.context_parallel} "
                f"does not divide this model's {heads} {kind}. "
                f"Make that product a divisor of {math.gcd(*counts)}."
            )


def _refuse_megatrons_keys(spec: ModelSpec, actor: ActorConfig) -> None:
    """Refuse a key that needs Megatron's layers, for a model that transformers' own layers run."""
    defaults = ActorConfig()
    for key in _OF_MEGATRONS_LAYERS:
        value = getattr(actor, key)
        if value and value != getattr(defaults, key):
            raise needs_megatron(spec, f"actor.{key}={str(value).lower()}")


def needs_megatron(spec: ModelSpec, setting: str) -> UserError:
    """Return the error for a setting that `model.implementation=transformers` cannot follow."""
    return UserError(
        f"{setting} needs Megatron's layers, and this {spec.family.model_type} model runs on "
        "transformers' own (model.implementation=transformers), under data parallel alone. Drop "
        "the key, or use a family that has a file: docs/families.md shows how to add one."
    )


def check_expert_keys(spec: ModelSpec, actor: ActorConfig) -> None:
    """Refuse a key that only a mixture of experts can use, if the model is dense."""
    if spec.has_experts:
        return
    settings = {
        "expert_parallel": actor.expert_parallel > 1,
        "moe_balance_coef": actor.moe_balance_coef,
        "moe_z_coef": actor.moe_z_coef,
        "grouped_gemm": actor.grouped_gemm,
        "routing_replay": actor.routing_replay,
    }
    for key, is_set in settings.items():
        if is_set:
            raise UserError(f"actor.{key} needs a model with experts, and this one is dense")


def _check_same_ids(teacher: Any, student: Any) -> None:
    """Refuse a teacher's tokenizer if any token id of the student means something else in it.

    Either may have added tokens, such as `<think>`, at ids that the other leaves unused. But the
    teacher must know those that the student's chat template writes.
    """
    teacher_ids = teacher.get_vocab()
    student_ids = student.get_vocab()
    only_teachers = _added_at_unused_ids(teacher, student_ids)
    only_students = _added_at_unused_ids(student, teacher_ids)
    differing = [
        token
        for token in (teacher_ids.keys() | student_ids.keys()) - only_teachers - only_students
        if teacher_ids.get(token) != student_ids.get(token)
    ]
    if differing:
        token = min(differing)
        raise UserError(
            f"its vocabulary is not the student's: it has {len(teacher_ids)} tokens, the student "
            f"{len(student_ids)}, and the id of {token!r} is {teacher_ids.get(token)} against "
            f"{student_ids.get(token)}. Choose a teacher with the same tokenizer."
        )
    for token in sorted(only_students):
        if token in str(student.chat_template):
            raise UserError(
                f"its vocabulary lacks {token!r}, which the student's chat template writes, so its "
                "log-probs would mean nothing there. Choose a teacher that has this token."
            )


def _added_at_unused_ids(tokenizer: Any, other_ids: dict[str, int]) -> set[str]:
    """Return a tokenizer's added tokens of which another vocabulary has neither text nor id."""
    used = set(other_ids.values())
    added = tokenizer.get_added_vocab()
    return {token for token, id in added.items() if token not in other_ids and id not in used}


def check_teacher(
    teacher: ModelSpec, student: ModelSpec, tokenizers: tuple[Any, Any], longest_sequence: int
) -> None:
    """Refuse a distillation teacher that cannot score the student's token ids as they are.

    Args:
        tokenizers: the teacher's and the student's.
    """
    # transformers gives some families' tokenizers tokens that their files lack.
    teachers_file = _saved_vocabulary(teacher)
    if teachers_file is None or teachers_file != _saved_vocabulary(student):
        _check_same_ids(*tokenizers)
    if teacher.vocab < student.vocab:
        raise UserError(
            f"its vocabulary has {teacher.vocab} rows, but the student can sample {student.vocab}"
        )
    if teacher.context < longest_sequence:
        raise UserError(
            f"its context is {teacher.context} tokens, and a sequence may reach "
            f"{longest_sequence}. Lower rollout.max_total_length."
        )


def _saved_vocabulary(spec: ModelSpec) -> dict[str, int] | None:
    file = spec.folder / "tokenizer.json"
    return Tokenizer.from_file(str(file)).get_vocab() if file.exists() else None
