"""The commands: parse, validate, build, run. Mistakes show before torch is imported."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megarl import __version__
from megarl.compat import libraries
from megarl.config import Config, load_config
from megarl.config.checks import check_rollout, check_training
from megarl.config.loading import user_functions
from megarl.data.readers import find_sources
from megarl.utils.errors import UserError, exit_before_start, exit_now, printable
from megarl.utils.user_code import locate

if TYPE_CHECKING:
    from megarl.diagnostics.workload import Workload

PLAIN_BACKENDS, PARTIAL_BACKENDS = (
    ("loop", "blocking", "zmq", "turns"),
    ("stop", "budget", "keep_kv"),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise UserError(f"{message}. See: {self.prog} --help")


def _parser() -> _Parser:
    parser = _Parser(prog="megarl", description="Reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def configured(owner: Any, name: str, summary: str, action: Callable[..., None]) -> Any:
        keys = "Further arguments are key=value; docs/configuration.md lists the keys."
        command = owner.add_parser(
            name, help=summary, description=summary, epilog=keys, allow_abbrev=False
        )
        command.add_argument("--config", metavar="FILE_OR_NAME", help="a YAML file or a recipe")
        command.set_defaults(action=action)
        return command

    configured(commands, "train", "train a model", _train)
    generate = configured(commands, "generate", "sample and score a data file", _generate)
    generate.add_argument(
        "--output",
        type=Path,
        help="a .jsonl or .parquet file (generations.jsonl in trainer.output_dir)",
    )
    configured(commands, "data", "print the rows as the trainer reads them", _data)
    doctor = configured(commands, "doctor", "check a job without training", _doctor)
    doctor.add_argument("--ranks", type=_positive, help="the job's ranks (those of this launch)")
    doctor.add_argument(
        "--gpu-memory", type=_positive, metavar="GIB", help="plan for GPUs that are not here"
    )
    doctor.add_argument(
        "--parity", action="store_true", help="compare trainer, engine and transformers by layer"
    )
    report = commands.add_parser("report", help="write an HTML page about some runs")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a trainer.output_dir")
    report.add_argument("--output", type=Path, help="the page (report.html in the first run)")
    report.set_defaults(action=_report)
    export = commands.add_parser("export", help="turn a checkpoint into a Hugging Face folder")
    export.add_argument("checkpoint", type=Path, help="a checkpoint, or a run for its newest one")
    export.add_argument("target", type=Path, help="the folder to write")
    export.add_argument("--adapter", action="store_true", help="LoRA for PEFT, not a merged model")
    export.set_defaults(action=_export)
    bench = commands.add_parser("bench", help="measure speed").add_subparsers(required=True)
    rollout = configured(bench, "rollout", "compare ways of generating", _bench_rollout)
    rollout.add_argument(
        "--backends",
        type=_backends,
        help=f"some of {','.join(PLAIN_BACKENDS + PARTIAL_BACKENDS)} (all that apply); "
        "a partial one may name its oversample, as in stop:1.5",
    )
    for command in (rollout, configured(bench, "train", "time whole steps", _bench_train)):
        command.add_argument("--prompt-tokens", type=_positive, help="cut prompts to this length")
        command.add_argument(
            "--median-length", type=_positive, help="force log-normal answer lengths around this"
        )
        command.add_argument("--sigma", type=float, help="of the forced lengths' logarithm (1)")
    return parser


def _backends(text: str) -> dict[str, float | None]:
    backends = {}
    for part in text.split(","):
        name, _, oversample = part.partition(":")
        known = PARTIAL_BACKENDS if oversample else PLAIN_BACKENDS + PARTIAL_BACKENDS
        if name not in known or not 1 <= float(oversample or 1) < 1000:
            raise argparse.ArgumentTypeError(f"cannot understand {part}")
        backends[name] = float(oversample) if oversample else None
    return backends


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text}")
    return int(text)


def _load(arguments: argparse.Namespace, overrides: list[str]) -> Config:
    def note(text: str) -> None:
        if os.environ.get("RANK", "0") == "0":
            print(printable(f"note: {text}"), file=sys.stderr)

    return load_config(arguments.config, overrides, note)


def _check_files(config: Config) -> None:
    find_sources("data.train_files", config.data.train_files)
    find_sources("data.val_files", config.data.val_files)
    for key, reference in user_functions(config):
        locate(key, reference)


def _training_config(arguments: argparse.Namespace, overrides: list[str]) -> Config:
    config = _load(arguments, overrides)
    check_training(config, libraries.world_size())
    _check_files(config)
    return config


def _train(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = _training_config(arguments, overrides)
    from megarl.cli import train
    from megarl.distributed.watchdog import joined

    with joined(config.trainer.timeout_s) as world:
        train.run(config, world)


def _rollout_config(arguments: argparse.Namespace, overrides: list[str]) -> Config:
    config = _load(arguments, overrides)
    check_rollout(config, libraries.world_size())
    if not config.data.train_files and not config.data.val_files:
        raise UserError("there is no data. Set data.train_files or data.val_files.")
    _check_files(config)
    return config


def _generate(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = _rollout_config(arguments, overrides)
    output = arguments.output or Path(config.trainer.output_dir, "generations.jsonl")
    output = output.expanduser()
    if output.suffix not in (".jsonl", ".parquet"):
        raise UserError(f"--output must end in .jsonl or .parquet, not {output}")
    if output.exists():
        raise UserError(f"--output: {output} exists. Remove it, or choose another name.")
    from megarl.cli import generate
    from megarl.distributed.watchdog import joined

    with joined(config.trainer.timeout_s) as world:
        generate.run(config, world, output)


def _data(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = _load(arguments, overrides)
    if not config.data.train_files:
        raise UserError("there is no data. Set data.train_files.")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as in `megarl data | head`
    from megarl.cli import data

    data.run(config)


def _doctor(arguments: argparse.Namespace, overrides: list[str]) -> None:
    if arguments.parity and (arguments.ranks or arguments.gpu_memory):
        raise UserError(
            "--parity runs the job's real ranks: use torchrun, not --ranks or --gpu-memory"
        )
    config, ranks = _load(arguments, overrides), arguments.ranks or libraries.world_size()
    check_training(config, ranks)
    _check_files(config)
    from megarl.cli import doctor
    from megarl.distributed.watchdog import joined

    with joined(config.trainer.timeout_s) as world:
        doctor.run(config, world, ranks, arguments.gpu_memory, arguments.parity)


def _report(arguments: argparse.Namespace, surplus: list[str]) -> None:
    if surplus:
        raise UserError(f"cannot understand {surplus[0]}. See: megarl report --help")
    from megarl.cli import report

    report.run(arguments.runs, arguments.output)


def _export(arguments: argparse.Namespace, surplus: list[str]) -> None:
    if surplus or libraries.world_size() > 1:
        raise UserError("export runs in one process, and takes a checkpoint and a target alone")
    from megarl.cli import export

    export.run(arguments.checkpoint.expanduser(), arguments.target.expanduser(), arguments.adapter)


def _workload(arguments: argparse.Namespace, config: Config) -> "Workload":
    if arguments.sigma is not None and not arguments.median_length:
        raise UserError("--sigma needs --median-length")
    if config.trainer.steps == 1:
        raise UserError("trainer.steps must be at least 2, since the first step is left out")
    from megarl.diagnostics.workload import Workload

    sigma = 1.0 if arguments.sigma is None else arguments.sigma
    return Workload(arguments.prompt_tokens, arguments.median_length, sigma)


def _bench_rollout(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = _rollout_config(arguments, overrides)
    unfit = ("blocking", "zmq") if config.has_environment else ("turns",)
    fit = dict.fromkeys(name for name in PLAIN_BACKENDS + PARTIAL_BACKENDS if name not in unfit)
    backends = arguments.backends or fit
    if refused := [name for name in backends if name in unfit]:
        need = "cannot run with" if config.has_environment else "needs"
        raise UserError(f"--backends: {refused[0]} {need} rollout.environment or rollout.tools")
    workload = _workload(arguments, config)
    from megarl.cli import bench
    from megarl.distributed.watchdog import joined

    with joined(config.trainer.timeout_s) as world:
        bench.rollout(config, world, workload, backends)


def _bench_train(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = _training_config(arguments, overrides)
    workload = _workload(arguments, config)
    from megarl.cli import bench
    from megarl.distributed.watchdog import joined

    with joined(config.trainer.timeout_s) as world:
        bench.train(config, world, workload)


def main(argv: Sequence[str] | None = None) -> None:
    libraries.configure_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments, overrides = _parser().parse_known_args(argv)
        arguments.action(arguments, overrides)
    except UserError as error:
        exit_before_start(error)
    exit_now(0)  # the libraries' own teardown takes seconds, and can hang


if __name__ == "__main__":
    main()
