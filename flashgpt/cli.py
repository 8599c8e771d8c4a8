"""The `flashgpt` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from typing import cast

from flashgpt.config.bench import BenchConfig
from flashgpt.config.compose import GROUPS, compose, expand_sweep, group_options, to_yaml
from flashgpt.config.schema import CompareConfig
from flashgpt.errors import UserError
from flashgpt.hardware import is_out_of_memory
from flashgpt.terminal import printable

COMMANDS = {
    "train": "Train a GPT on text.",
    "compare": "Check that every attention backend trains the same model, and measure what each costs.",
    "bench": "Check and time the operators beside every peer that is installed.",
}
EXIT_CHECK_FAILED = 1
EXIT_USER_ERROR = 2
EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample may hold what the terminal cannot encode
    argv = sys.argv[1:] if argv is None else argv
    command = _command_parser().parse_args(argv[:1]).command
    try:
        return _run(command, argv[1:])
    except (UserError, OSError) as error:
        return _fail(str(error))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return _fail("out of memory: lower train.batch_size or model.context, or use attention=triton or tiled")
    except KeyboardInterrupt:
        return _fail("interrupted", EXIT_INTERRUPTED)


def _run(command: str, argv: Sequence[str]) -> int:
    parser = _options_parser(command)
    options = parser.parse_intermixed_args(argv)
    jobs = expand_sweep(options.overrides) if options.multirun else [options.overrides]
    configs = [compose(command, overrides) for overrides in jobs]
    if options.help:
        groups = "\n".join(f"  {group}={'|'.join(group_options(group))}" for group in GROUPS)
        presets = "" if command == "bench" else f"presets:\n{groups}\n\n"
        print(f"{parser.format_help()}\n{presets}keys and their values:\n{to_yaml(configs[0])}", end="")
        return 0

    # wandb and matplotlib take seconds to import, which --help and a mistyped key should not wait for.
    if command == "compare":
        from flashgpt.comparison.command import compare

        return 0 if compare(cast(CompareConfig, configs[0])) else EXIT_CHECK_FAILED

    if command == "bench":
        from flashgpt.bench.command import bench

        return 0 if bench(cast(BenchConfig, configs[0])) else EXIT_CHECK_FAILED

    from flashgpt.training.command import sweep, train

    if options.multirun:
        sweep(configs)
    else:
        train(configs[0])
    return 0


def _command_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("flashgpt", description="A small GPT trainer whose attention is one switch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _options_parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"flashgpt {command}", description=COMMANDS[command], add_help=False)
    example = "cases=dense" if command == "bench" else "attention=triton"
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=f"Hydra overrides, such as {example}")
    parser.add_argument("-h", "--help", action="store_true", help="show the keys, with the overrides applied")
    parser.set_defaults(multirun=False)
    if command == "train":
        parser.add_argument("-m", "--multirun", action="store_true", help="sweep, as in attention=naive,tiled,triton")
    return parser


def _fail(message: str, status: int = EXIT_USER_ERROR) -> int:
    print("flashgpt:", printable(" ".join(message.splitlines())), file=sys.stderr)
    return status
