"""The commands: parse, validate, build, run. Mistakes show before torch is imported."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from megarl import __version__, environment
from megarl.config import Config, load_config
from megarl.config.checks import check_training
from megarl.data.readers import find_files
from megarl.errors import UserError, exit_before_start, exit_now
from megarl.tasks.functions import locate


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise UserError(f"{message}. See: {self.prog} --help")


def _parser() -> _Parser:
    parser = _Parser(prog="megarl", description="Reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def configured(owner: Any, name: str, summary: str, action: Callable[..., None]) -> Any:
        keys = "Further arguments are key=value; docs/configuration.md lists the keys."
        command = owner.add_parser(name, help=summary, description=summary, epilog=keys)
        command.add_argument("--config", metavar="FILE_OR_NAME", help="a YAML file or a recipe")
        command.set_defaults(action=action)
        return command

    configured(commands, "train", "train a model", _train)
    return parser


def _check_files(config: Config) -> None:
    find_files("data.train_files", config.data.train_files)
    find_files("data.val_files", config.data.val_files)
    if config.reward.function != "math":
        locate("reward.function", config.reward.function)


def _train(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = load_config(arguments.config, overrides)
    check_training(config, environment.world_size())
    _check_files(config)
    from megarl.commands import train
    from megarl.dist.world import joined

    with joined(config.trainer.timeout_s) as world:
        train.run(config, world)


def main(argv: Sequence[str] | None = None) -> None:
    environment.configure_libraries()
    try:
        arguments, overrides = _parser().parse_known_args(argv)
        arguments.action(arguments, overrides)
    except UserError as error:
        exit_before_start(error)
    exit_now(0)  # the libraries' own teardown takes seconds, and can hang


if __name__ == "__main__":
    main()
