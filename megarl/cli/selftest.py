"""`megarl selftest` checks the installation on the devices at hand, with small random models."""

from collections.abc import Collection
from pathlib import Path

from megarl.config import Config
from megarl.config.checks import check_layout, unused_keys
from megarl.config.loading import flatten
from megarl.diagnostics.selftest import runner
from megarl.diagnostics.selftest.families import FAMILIES
from megarl.diagnostics.selftest.suite import READ_KEYS, Suite
from megarl.distributed.world import World
from megarl.observability.banner import device_line
from megarl.utils.errors import UserError


def run(
    config: Config, world: World, named: Collection[str] = (), family: str | None = None
) -> None:
    """Run the installation's checks, write selftest.json, and raise UserError if any fails.

    Args:
        named: the keys on the command line. One that is set to its default still narrows the
            checks.
        family: a `model_type` whose trainer and engine are checked instead of the usual models.
    """
    if family is not None and family not in FAMILIES:
        raise UserError(f"--family must be one of {', '.join(FAMILIES)}, not {family!r}")
    families = [family] if family else ["qwen3", "qwen3_moe"]
    world.say(device_line(world.size))
    for note in unused_keys(config, "selftest", ("",), but=READ_KEYS):
        world.say(f"note: {note}")
    check_layout(config.actor, config.rollout, world.size)
    values = flatten(config)
    defaults = flatten(Config())
    given = {key: values[key] for key in READ_KEYS if key in named or values[key] != defaults[key]}
    file = Path(given.get("trainer.output_dir", "."), "selftest.json").expanduser()
    with runner.random_models(
        world, file.parent, config.actor, config.rollout.tensor_parallel, families
    ) as folder:
        checks = list(Suite(given, world.size, folder, family).checks())
        failures = runner.run_all(checks, world, given, file)
    if failures:
        raise UserError(
            f"{failures} of {len(checks)} checks failed. Attach {file} to a bug report."
        )
    world.say(f"all {len(checks)} checks passed; wrote {file}")
