"""`megarl doctor`."""

from collections.abc import Iterable

from megarl.commands.train import banner
from megarl.config import Config
from megarl.config.checks import idle_keys
from megarl.dist import device
from megarl.dist.world import World
from megarl.doctor import checks
from megarl.doctor.checks import Finding
from megarl.errors import UserError
from megarl.job import prepare
from megarl.models.files import find_model


def run(config: Config, world: World, ranks: int, gpu_gib: int | None, parity: bool) -> None:
    failures = 0

    def show(findings: Iterable[Finding]) -> None:
        nonlocal failures
        for verdict, text in findings:
            failures += verdict == "FAIL"
            world.say(f"{verdict:<6}" + text.replace("\n", "\n      "))

    def stop_if_failed() -> None:
        if count := world.all_gather(failures)[0]:
            raise UserError(f"{count} of the checks above failed")

    show(checks.versions())
    show(checks.devices(is_planned=bool(gpu_gib)))
    stop_if_failed()
    if parity:
        find_model(config.model.path)  # fetches the weights
    gib = gpu_gib or device.describe()[1]
    with device.planning_for_gpu(bool(gpu_gib)):
        job = prepare(config, world, needs_weights=False)
        show([Finding("ok", banner(job, ranks))])
        show(Finding("warn", note) for note in idle_keys(config))
        show(checks.weights(job))
        show(checks.data(job))
        show(checks.reward(job))
        show(checks.memory_estimate(job, ranks, gib))
    if parity:
        from megarl.doctor.parity import compare

        show(compare(job))
    job.task.close()
    stop_if_failed()
