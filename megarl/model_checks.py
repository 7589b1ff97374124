"""Refuses a model or a teacher that does not fit the job's keys, before any weights are loaded."""

from megarl.algorithms.base import Needs
from megarl.config import Config, RolloutConfig
from megarl.config.checks import drop_tensor_parallel
from megarl.distributed import device
from megarl.distributed.world import World
from megarl.models import adapter_start, fit, vision
from megarl.models.files import find_model
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.renderers.chat import Renderer
from megarl.rollout.engine_kwargs import check_engine_kwargs
from megarl.utils.errors import UserError


def check_model(
    config: Config,
    actor_spec: ModelSpec,
    spec: ModelSpec,
    needs: Needs,
    needs_weights: bool,
    world: World,
) -> None:
    """Check the model against the layouts of trainer and engine, and against its own files.

    `actor_spec` is `spec` with the run's LoRA adapters.
    """
    actor = config.actor
    fit.check_layout(spec, actor)
    fit.check_expert_keys(spec, actor)
    if config.model.lora.experts and spec.has_experts and spec.implementation == "transformers":
        raise fit.needs_megatron(spec, "model.lora.experts=true")
    if actor_spec.lora_rank and not actor_spec.tensor_shapes():
        raise UserError("model.lora.rank: this model has no linear layer that LoRA can adapt")
    dtype = device.dtype(config.model.dtype)
    if actor.transformer_engine and not device.has_transformer_engine(dtype):
        raise UserError(
            "actor.transformer_engine=true needs a GPU, bfloat16 and the transformer_engine "
            "package. Left unset, it is used wherever all three are there."
        )
    if needs.engine:
        _check_engine(spec, config.rollout)
    if needs_weights:
        WeightReader(spec)  # refuses files that lack a tensor
    if actor_spec.lora_experts and actor.grouped_gemm:
        raise UserError("experts with adapters run one by one. Leave actor.grouped_gemm unset.")
    adapter_start.check(actor_spec, world.say)


def load_teacher(
    config: Config,
    student: ModelSpec,
    renderer: Renderer,
    longest_sequence: int,
    has_images: bool,
    needs_weights: bool,
) -> ModelSpec:
    """Read a teacher model's config, and refuse it if it cannot read the student's tokens."""
    path = config.algorithm.teacher
    assert path is not None
    implementation = config.model.implementation
    try:
        teacher = find_model(path, with_weights=False, implementation=implementation)
        tokenizers = (Renderer(teacher).tokenizer, renderer.tokenizer)
        fit.check_teacher(teacher, student, tokenizers, longest_sequence)
        teacher = vision.for_teacher(teacher, student, has_images)
        fit.check_layout(teacher, config.actor)
        if needs_weights:
            WeightReader(find_model(path, implementation=implementation))
    except UserError as error:
        raise UserError(f"algorithm.teacher: {str(error).removeprefix('model.path: ')}") from None
    return teacher


def _check_engine(spec: ModelSpec, rollout: RolloutConfig) -> None:
    try:
        spec.check_tensor_parallel("rollout.tensor_parallel", rollout.tensor_parallel)
    except UserError:
        if not rollout.tensor_parallel_optional:
            raise
        drop_tensor_parallel(rollout, "this model")
    check_engine_kwargs(rollout)
    sizes = device.engine_head_sizes()
    attending = [mixer for mixer in spec.mixers if mixer.cache_width(spec, 1, on_gpu=False)]
    for head_dim in (mixer.head_dim(spec) for mixer in attending):
        if sizes and head_dim not in sizes:
            raise UserError(
                f"model.path: vLLM has no attention kernel for head_dim={head_dim} on this "
                f"device, only for {', '.join(map(str, sizes))}"
            )
    if rollout.cuda_graphs and not device.is_gpu():
        raise UserError("rollout.cuda_graphs=true needs a GPU. Leave the key unset.")
