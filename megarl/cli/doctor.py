"""`megarl doctor`: checks a job and estimates its memory, without loading the model."""

from collections.abc import Iterable

from megarl import engines
from megarl.batch_sources import planned_steps
from megarl.build import Job, load_job
from megarl.config import Config
from megarl.config.checks import ineffective_keys
from megarl.diagnostics import doctor
from megarl.diagnostics.disk import disk
from megarl.diagnostics.doctor import Finding
from megarl.distributed import device
from megarl.distributed.world import World
from megarl.models.files import WEIGHTS, find_folder
from megarl.observability.banner import banner
from megarl.renderers.chat import QUESTION
from megarl.rewards.reward import Reward
from megarl.utils.errors import UserError
from megarl.validation import check_validation


def run(config: Config, world: World, ranks: int, gpu_gib: int | None, parity: bool) -> None:
    """Check a job that is planned for `ranks` ranks, print each finding, and raise if any fails."""
    failures = 0

    def show(findings: Iterable[Finding]) -> None:
        nonlocal failures
        for verdict, text in findings:
            failures += verdict == "FAIL"
            world.say(f"{verdict:<6}" + text.replace("\n", "\n      "))

    def stop_if_failed() -> None:
        count = world.all_gather(failures)[0]
        if count:
            raise UserError(f"{count} of the checks above failed")

    show(doctor.versions())
    show(doctor.devices(is_planned=bool(gpu_gib)))
    stop_if_failed()
    if parity:
        find_folder("model.path", config.model.path, WEIGHTS)  # fetches them
    gib = gpu_gib or device.describe()[1]
    planning = device.planning_for_gpu(bool(gpu_gib))
    with planning, load_job(config, world, needs_weights=False) as job:
        check_validation(job)
        steps = planned_steps(job)
        show([Finding("ok", banner(job, steps, ranks))])
        show(Finding("warn", note) for note in ineffective_keys(config))
        show(doctor.weights(job.spec))
        show(doctor.data(job))
        show(Finding("warn", remark.removeprefix("warning: ")) for remark in job.remarks)
        for reward in job.rewards:
            show(doctor.judge(reward) if reward.judge else _try_reward(job, reward))
        if world.rank == 0:
            shape = engines.shape_of(job, ranks)
            show(doctor.memory(shape, gib))
            show(disk(shape, steps))
        if parity:
            show(_parity(job))
            for reward in job.rewards:
                if reward.judge and reward.judge.is_started:
                    show(_try_reward(job, reward))
    stop_if_failed()


def _try_reward(job: Job, reward: Reward) -> Iterable[Finding]:
    task = next(t for t in (*job.tasks, *job.validation_tasks) if t.reward is reward)
    return doctor.reward(reward, task)


def _parity(job: Job) -> Iterable[Finding]:
    from megarl.diagnostics.parity import compare

    rollout = job.config.rollout
    rollout.cuda_graphs = False  # a compiled model calls no hooks
    rollout.sleep = False
    rollout.calculate_log_probs = True
    for judge in job.judges.models:
        judge.fetch_weights()
    engine = engines.start_engine(job, engines.load_of_tasks(job), from_files=False)
    actor = engines.start_trainer(job, job.spec)
    task = job.tasks[0]
    prompt = task.prompts.tokens(0) or task.renderer.encode([task.renderer.prompt(QUESTION)])[0]
    return compare(engine, actor, task.sampling, prompt)
