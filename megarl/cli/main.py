"""Dispatches the `megarl` subcommands, which check their input before the slow import of torch."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from megarl.algorithms import find_algorithm
from megarl.cli.parser import PARTIAL_BACKENDS, PLAIN_BACKENDS, make_parser
from megarl.compat import libraries, noise
from megarl.config import Config, key_prefix, load_config, task_configs, to_yaml
from megarl.config.checks import check_keys, check_rollout, check_training, ineffective_keys
from megarl.config.loading import named_keys, print_note, user_functions
from megarl.data.readers import find_sources
from megarl.utils.command import Command
from megarl.utils.errors import UserError, exit_before_start, exit_now
from megarl.utils.user_code import locate

if TYPE_CHECKING:
    from megarl.diagnostics.workload import Workload
    from megarl.distributed.world import World


def _joined(config: Config, **needs: bool) -> AbstractContextManager["World"]:
    from megarl.distributed.watchdog import joined

    return joined(config.trainer.timeout_s, **needs)


def _needs_engine(config: Config) -> bool:
    return find_algorithm(config.algorithm.name).needs(config).engine


def _check_files(config: Config, reads_train_files: bool = True) -> None:
    """Refuse a missing file of data or code, before anything slow is imported."""
    for name, task in task_configs(config).items():
        prefix = key_prefix(config, name)
        if reads_train_files:
            find_sources(f"{prefix}data.train_files", task.data.train_files)
        find_sources(f"{prefix}data.val_files", task.data.val_files)
        if task.rollout.agent_command:
            key = f"{prefix}rollout.agent_command"
            Command.read(key, task.rollout.agent_command).located(key)
    for key, reference in user_functions(config):
        locate(key, reference)


def _training_config(arguments: argparse.Namespace, overrides: list[str]) -> Config:
    config = load_config(arguments.config, overrides)
    check_training(config, libraries.world_size())
    _check_files(config)
    return config


def _train(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = _training_config(arguments, overrides)
    from megarl.cli import train

    with _joined(config, generates=_needs_engine(config)) as world:
        train.run(config, world)


def _config(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = load_config(arguments.config, overrides)
    check_keys(config)
    for note in ineffective_keys(config):
        print_note(note)
    print(to_yaml(config), end="")


def _rollout_config(arguments: argparse.Namespace, overrides: list[str]) -> Config:
    config = load_config(arguments.config, overrides)
    check_rollout(config, libraries.world_size())
    for name, task in task_configs(config).items():
        if not task.data.train_files and not task.data.val_files:
            prefix = key_prefix(config, name)
            raise UserError(f"there is no data. Set {prefix}data.train_files or data.val_files.")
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

    with _joined(config) as world:
        generate.run(config, world, output)


def _eval(arguments: argparse.Namespace, overrides: list[str]) -> None:
    # Progress, and whatever libraries and users' code print, must stay out of the results.
    results = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    from megarl.cli import evaluate
    from megarl.cli.eval_inputs import read_evaluation

    words = arguments.words + overrides
    evaluation = read_evaluation(words, arguments.config, arguments.k, libraries.world_size())
    _check_files(evaluation.config, reads_train_files=False)
    with results, _joined(evaluation.config) as world:
        report = evaluate.run(evaluation, world)
        if world.rank == 0:
            print((evaluate.as_json if arguments.json else evaluate.as_text)(report), file=results)


def _data(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = load_config(arguments.config, overrides)
    for name, task in task_configs(config).items():
        if not task.data.train_files:
            raise UserError(f"there is no data. Set {key_prefix(config, name)}data.train_files.")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as in `megarl data | head`
    from megarl.cli import data

    data.run(config)


def _doctor(arguments: argparse.Namespace, overrides: list[str]) -> None:
    if arguments.parity and (arguments.ranks or arguments.gpu_memory):
        raise UserError(
            "--parity runs the job's real ranks: use torchrun, not --ranks or --gpu-memory"
        )
    config = load_config(arguments.config, overrides)
    ranks = arguments.ranks or libraries.world_size()
    check_training(config, ranks)
    _check_files(config)
    from megarl.cli import doctor

    # Only --parity computes. Without it, a misfit installation is one finding among the others.
    with _joined(config, computes=arguments.parity) as world:
        doctor.run(config, world, ranks, arguments.gpu_memory, arguments.parity)


def _plan(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = load_config(arguments.config, overrides)
    if not config.model.path:
        raise UserError("model.path is not set. Give a Hugging Face name or a folder.")
    if libraries.world_size() > 1:
        raise UserError("plan runs in one process. Give the job's size as --ranks.")
    from megarl.cli import plan

    ranks_per_node = min(arguments.ranks_per_node, arguments.ranks)
    cluster = plan.Cluster(arguments.ranks, arguments.gpu_memory, ranks_per_node)
    plan.run(config, named_keys(overrides), cluster, arguments.json)


def _selftest(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = load_config(arguments.config, overrides)
    from megarl.cli import selftest

    with _joined(config, generates=False) as world:  # a misfit vLLM fails the engine's checks
        selftest.run(
            config, world, [text.partition("=")[0] for text in overrides], arguments.family
        )


def _report(arguments: argparse.Namespace, surplus: list[str]) -> None:
    if surplus:
        raise UserError(f"cannot understand {surplus[0]}. See: megarl report --help")
    from megarl.cli import report

    report.run(arguments.runs, arguments.output, arguments.follow)


def _inspect(arguments: argparse.Namespace, surplus: list[str]) -> None:
    if surplus:
        raise UserError(f"cannot understand {surplus[0]}. See: megarl inspect --help")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    from megarl.cli import inspect

    filters = ("step", "task", "row", "group", "sample", "finish")
    equal = {name: vars(arguments)[name] for name in filters if vars(arguments)[name] is not None}
    query = inspect.Query(
        equal, arguments.failed, arguments.sort, arguments.reverse, with_text=arguments.text
    )
    inspect.run(arguments.run.expanduser(), query, arguments.limit, arguments.json)


def _replay(arguments: argparse.Namespace, overrides: list[str]) -> None:
    from megarl.replay.route import find_episode, find_route, replay_config

    route = find_route(arguments.run.expanduser(), arguments.step)
    episode = find_episode(route, arguments.group, arguments.sample)
    config = replay_config(route, overrides, libraries.world_size())
    from megarl.cli import replay

    with _joined(config, generates=False) as world:
        replay.run(config, world, route, episode, arguments.json)


def _export(arguments: argparse.Namespace, surplus: list[str]) -> None:
    if surplus or libraries.world_size() > 1:
        raise UserError("export runs in one process, and takes a checkpoint and a target alone")
    from megarl.cli import export

    export.run(arguments.checkpoint.expanduser(), arguments.target.expanduser(), arguments.adapter)


def _workload(arguments: argparse.Namespace, config: Config) -> "Workload":
    if arguments.sigma is not None and not arguments.median_length:
        raise UserError("--sigma needs --median-length")
    if not _needs_engine(config) and (arguments.prompt_tokens or arguments.median_length):
        raise UserError(
            f"{config.algorithm.name} trains on its rows as they are. Drop the options on lengths."
        )
    if config.trainer.steps == 1:
        raise UserError("trainer.steps must be at least 2, since the first step is left out")
    from megarl.diagnostics.workload import Workload

    sigma = 1.0 if arguments.sigma is None else arguments.sigma
    return Workload(arguments.prompt_tokens, arguments.median_length, sigma)


def _bench_rollout(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = _rollout_config(arguments, overrides)
    if config.tasks:
        raise UserError("bench rollout times one task. Give its keys without `tasks`.")
    unfit = ("blocking", "zmq") if config.rollout.has_environment else ("turns",)
    fit = dict.fromkeys(name for name in PLAIN_BACKENDS + PARTIAL_BACKENDS if name not in unfit)
    backends = arguments.backends or fit
    refused = [name for name in backends if name in unfit]
    if refused:
        need = "cannot run with" if config.rollout.has_environment else "needs"
        raise UserError(f"--backends: {refused[0]} {need} rollout.environment or rollout.tools")
    workload = _workload(arguments, config)
    from megarl.cli import bench

    with _joined(config) as world:
        bench.rollout(config, world, workload, backends)


def _bench_train(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = _training_config(arguments, overrides)
    workload = _workload(arguments, config)
    from megarl.cli import bench

    with _joined(config, generates=_needs_engine(config)) as world:
        bench.train(config, world, workload)


def _bench(arguments: argparse.Namespace, overrides: list[str]) -> None:
    (_bench_rollout if arguments.kind == "rollout" else _bench_train)(arguments, overrides)


_COMMANDS = {
    "train": _train,
    "config": _config,
    "generate": _generate,
    "eval": _eval,
    "data": _data,
    "doctor": _doctor,
    "plan": _plan,
    "selftest": _selftest,
    "report": _report,
    "inspect": _inspect,
    "replay": _replay,
    "export": _export,
    "bench": _bench,
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv`, and end the process. From Python, call `megarl.train` instead."""
    libraries.configure_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    with noise.quiet():
        try:
            arguments, overrides = make_parser().parse_known_args(argv)
            _COMMANDS[arguments.command](arguments, overrides)
        except UserError as error:
            exit_before_start(error)
        exit_now(0)  # the libraries' own teardown takes seconds, and can hang
