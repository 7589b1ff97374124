"""`megarl doctor`."""

from collections.abc import Iterable

from megarl.builder import prepare
from megarl.cli.train import banner
from megarl.config import Config
from megarl.config.checks import idle_keys
from megarl.diagnostics import doctor
from megarl.diagnostics.doctor import Finding
from megarl.distributed import device
from megarl.distributed.world import World
from megarl.models.files import find_model
from megarl.utils.errors import UserError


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

    show(doctor.versions())
    show(doctor.devices(is_planned=bool(gpu_gib)))
    stop_if_failed()
    if parity:
        find_model(config.model.path)  # fetches the weights
    gib = gpu_gib or device.describe()[1]
    with device.planning_for_gpu(bool(gpu_gib)):
        job = prepare(config, world, needs_weights=False)
        show([Finding("ok", banner(job, ranks))])
        show(Finding("warn", note) for note in idle_keys(config))
        show(doctor.weights(job))
        show(doctor.data(job))
        show(doctor.reward(job))
        show(doctor.memory_estimate(job, ranks, gib))
    if parity:
        from megarl.diagnostics.parity import compare

        show(compare(job))
    job.task.close()
    stop_if_failed()
