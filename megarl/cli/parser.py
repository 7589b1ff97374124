"""Defines the subcommands and options of the `megarl` command.

`arguments.command` names the function in main.py that runs.
"""

import argparse
from pathlib import Path
from typing import Any

from megarl import __version__
from megarl.utils.errors import UserError

FINISHES = ("stop", "length", "turns", "observation", "failure")
PLAIN_BACKENDS = ("loop", "blocking", "zmq", "turns")
PARTIAL_BACKENDS = ("stop", "budget", "keep_kv")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise UserError(f"{message}. See: {self.prog} --help")


def make_parser() -> argparse.ArgumentParser:
    """Build the parser of the `megarl` command line, which raises UserError on a mistake."""
    parser = _Parser(prog="megarl", description="Reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def configured(owner: Any, name: str, summary: str) -> Any:
        keys = "Further arguments are key=value; docs/configuration.md lists the keys."
        command = owner.add_parser(
            name, help=summary, description=summary, epilog=keys, allow_abbrev=False
        )
        command.add_argument("--config", metavar="FILE_OR_NAME", help="a YAML file or a recipe")
        return command

    configured(commands, "train", "train a model")
    configured(commands, "config", "print the resolved config, with verl's keys translated")
    generate = configured(commands, "generate", "sample and score a data file")
    generate.add_argument(
        "--output",
        type=Path,
        help="a .jsonl or .parquet file (generations.jsonl in trainer.output_dir)",
    )
    evaluate = configured(commands, "eval", "measure a model's mean score and pass@k")
    evaluate.add_argument(
        "words",
        nargs="+",
        metavar="RUN_OR_MODEL",
        help="a run, a checkpoint, an adapter or a model; two for their paired difference",
    )
    evaluate.add_argument("--k", type=_positives, help="the k of pass@k, as in 1,8")
    evaluate.add_argument("--json", action="store_true", help="print the results as JSON")
    configured(commands, "data", "print the rows as the trainer reads them")
    doctor = configured(commands, "doctor", "check a job without training")
    doctor.add_argument("--ranks", type=_positive, help="the job's ranks (those of this launch)")
    doctor.add_argument(
        "--gpu-memory", type=_positive, metavar="GIB", help="plan for GPUs that are not here"
    )
    doctor.add_argument(
        "--parity", action="store_true", help="compare trainer, engine and transformers by layer"
    )
    plan = configured(commands, "plan", "list the parallel layouts that fit some GPUs")
    plan.add_argument("--ranks", type=_positive, required=True, help="the number of GPUs")
    plan.add_argument(
        "--gpu-memory", type=_positive, required=True, metavar="GIB", help="of each GPU"
    )
    plan.add_argument("--ranks-per-node", type=_positive, default=8, help="GPUs on NVLink (8)")
    plan.add_argument("--json", action="store_true", help="print all layouts as a JSON list")
    selftest = configured(commands, "selftest", "prove the installation on the devices at hand")
    selftest.add_argument("--family", help="check this model_type alone, such as qwen3_5_text")
    report = commands.add_parser("report", help="write an HTML page about some runs")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a trainer.output_dir")
    report.add_argument("--output", type=Path, help="the page (report.html in the first run)")
    report.add_argument("--follow", action="store_true", help="keep it up to date as a job runs")
    _add_inspect(commands)
    _add_replay(commands)
    export = commands.add_parser("export", help="turn a checkpoint into a Hugging Face folder")
    export.add_argument("checkpoint", type=Path, help="a checkpoint, or a run for its newest one")
    export.add_argument("target", type=Path, help="the folder to write")
    export.add_argument("--adapter", action="store_true", help="LoRA for PEFT, not a merged model")
    bench = commands.add_parser("bench", help="measure speed")
    kinds = bench.add_subparsers(dest="kind", required=True)
    rollout = configured(kinds, "rollout", "compare ways of generating")
    rollout.add_argument(
        "--backends",
        type=_backends,
        help=f"some of {','.join(PLAIN_BACKENDS + PARTIAL_BACKENDS)} (all that apply); "
        "a partial one may name its oversample, as in stop:1.5 or stop:auto",
    )
    train = configured(kinds, "train", "time whole steps")
    for command in (rollout, train):
        command.add_argument("--prompt-tokens", type=_positive, help="cut prompts to this length")
        command.add_argument(
            "--median-length", type=_positive, help="force log-normal answer lengths around this"
        )
        command.add_argument("--sigma", type=float, help="of the forced lengths' logarithm (1)")
    return parser


def _add_inspect(commands: Any) -> None:
    summary = "list a run's unusual steps, or with any filter its episodes"
    inspect = commands.add_parser("inspect", help=summary, description=summary, allow_abbrev=False)
    inspect.add_argument("run", type=Path, metavar="RUN", help="a trainer.output_dir")
    inspect.add_argument("--step", type=_positive, help="the episodes of this step")
    inspect.add_argument("--task", help="only those of this task")
    for name in ("row", "group", "sample"):
        inspect.add_argument(f"--{name}", type=_whole, help=f"only those of this {name}")
    inspect.add_argument("--finish", choices=FINISHES, help="only those that ended so")
    inspect.add_argument("--failed", action="store_true", help="only those that failed")
    inspect.add_argument(
        "--sort",
        choices=("advantage", "score", "reward", "length", "turns", "stale_tokens"),
        help="the largest first (advantage within a step, else by step)",
    )
    inspect.add_argument("--reverse", action="store_true", help="the other way round")
    inspect.add_argument("--text", action="store_true", help="with prompts and responses")
    inspect.add_argument("--limit", type=_positive, help="the most to show (20; in JSON all)")
    inspect.add_argument("--json", action="store_true", help="print a line of JSON for each")


def _add_replay(commands: Any) -> None:
    summary = "compute a step's update again, and split its gradient by group and task"
    keys = "Further arguments are key=value, for the layout and the precision."
    replay = commands.add_parser(
        "replay", help=summary, description=summary, epilog=keys, allow_abbrev=False
    )
    replay.add_argument("run", type=Path, metavar="RUN", help="a trainer.output_dir")
    replay.add_argument("--step", type=_positive, required=True)
    replay.add_argument("--group", type=_whole, help="with --sample, show that episode's tokens")
    replay.add_argument("--sample", type=_whole, help="its number in the group")
    replay.add_argument("--json", action="store_true", help="print one JSON object")


def _whole(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text}")
    return int(text)


def _backends(text: str) -> dict[str, float | str | None]:
    """Parse a list of rollout back ends, such as `loop,stop:1.5`, into each one's oversample."""
    backends: dict[str, float | str | None] = {}
    for part in text.split(","):
        name, _, oversample = part.partition(":")
        known = PARTIAL_BACKENDS if oversample else PLAIN_BACKENDS + PARTIAL_BACKENDS
        is_number = oversample not in ("", "auto")
        if name not in known or (is_number and not 1 <= float(oversample) < 1000):
            raise argparse.ArgumentTypeError(f"cannot understand {part}")
        if is_number:
            backends[name] = float(oversample)
        else:
            backends[name] = oversample or None
    return backends


def _positives(text: str) -> list[int]:
    return [_positive(part.strip()) for part in text.split(",")]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text}")
    return int(text)
