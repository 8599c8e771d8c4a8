"""The `flashgpt` command."""

import argparse
import io
import pkgutil
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple

from flashgpt.config.compose import compose, group_options, groups_of
from flashgpt.config.overrides import expand_sweep
from flashgpt.config.values import to_yaml
from flashgpt.errors import Interrupted, UserError
from flashgpt.hardware import is_out_of_memory
from flashgpt.kernels.problem import UnsupportedError
from flashgpt.terminal import discard_output, warn


class Command(NamedTuple):
    summary: str
    # Named and not imported: wandb and matplotlib take seconds, which --help and a mistyped key should not wait for.
    function: str  # takes the config, and returns False if a check has failed
    example: str
    to_save_memory: str


COMMANDS = {
    "train": Command(
        "Train a GPT on text.",
        "flashgpt.training.command:train",
        "attention=triton",
        "set or lower train.micro_batch_size, or set train.activation_checkpointing=true, which both keep the update; "
        "or use attention=triton, a shorter train.context, or train.parallel=fsdp on several GPUs",
    ),
    "compare": Command(
        "Check that every attention backend trains the same model, and measure what each costs.",
        "flashgpt.comparison.command:compare",
        "attention=triton",
        "lower train.batch_size, model.context or compare.parity_gib",
    ),
    "bench": Command(
        "Check and time the operators beside every peer that is installed.",
        "flashgpt.bench.command:bench",
        "cases=dense",
        "lower workers, or choose smaller shapes",
    ),
    "sample": Command(
        "Generate text from a trained model.",
        "flashgpt.inference.sample:sample",
        "run=DIR",
        "use precision=bf16, a shorter prompt, or device=cpu",
    ),
    "eval": Command(
        "Score a trained model on some text.",
        "flashgpt.inference.evaluate:evaluate",
        "run=DIR data.path=FILE",
        "lower batch_size or context",
    ),
    "export": Command(
        "Write a trained model as a Hugging Face folder.",
        "flashgpt.huggingface.export:export",
        "run=DIR",
        "an export holds the weights twice, so close other programs",
    ),
}
SWEEP = "flashgpt.training.command:sweep"
EXIT_CHECK_FAILED = 1
EXIT_USER_ERROR = 2
EXIT_SIGNAL_BASE = 128  # plus the signal's number, as shells report it


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample may hold what the terminal cannot encode
    argv = sys.argv[1:] if argv is None else argv
    command = _command_parser().parse_args(argv[:1]).command
    try:
        return _run(command, argv[1:])
    except Interrupted as error:
        return _fail(str(error), EXIT_SIGNAL_BASE + error.signal_number)
    except KeyboardInterrupt:
        return _fail("interrupted", EXIT_SIGNAL_BASE + signal.SIGINT)
    except BrokenPipeError:  # as in `flashgpt sample ... | head`
        discard_output(sys.stdout.fileno())
        return EXIT_CHECK_FAILED
    except (UserError, UnsupportedError, OSError) as error:
        return _fail(str(error))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return _fail(f"out of memory: {COMMANDS[command].to_save_memory}")


def _run(command: str, argv: Sequence[str]) -> int:
    parser = _options_parser(command)
    options = parser.parse_intermixed_args(argv)
    jobs = expand_sweep(options.overrides) if options.multirun else [options.overrides]
    configs = [compose(command, words) for words in jobs]
    if options.help:
        print(parser.format_help(), _describe_keys(command, configs[0]), sep="\n", end="")
    elif options.multirun:
        pkgutil.resolve_name(SWEEP)(configs)
    elif pkgutil.resolve_name(COMMANDS[command].function)(configs[0]) is False:
        return EXIT_CHECK_FAILED
    return 0


def _describe_keys(command: str, config: object) -> str:
    groups = "".join(f"  {group}={'|'.join(group_options(group))}\n" for group in groups_of(command))
    presets = f"presets:\n{groups}\n" if groups else ""
    return f"{presets}keys and their values:\n{to_yaml(config)}"


def _command_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("flashgpt", description="A small GPT trainer whose attention is one switch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    return parser


def _options_parser(name: str) -> argparse.ArgumentParser:
    command = COMMANDS[name]
    parser = argparse.ArgumentParser(f"flashgpt {name}", description=command.summary, add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=f"Hydra overrides, such as {command.example}")
    parser.add_argument("-h", "--help", action="store_true", help="show the keys, with the overrides applied")
    parser.set_defaults(multirun=False)
    if name == "train":
        parser.add_argument("-m", "--multirun", action="store_true", help="sweep, as in attention=naive,tiled,triton")
    return parser


def _fail(message: str, status: int = EXIT_USER_ERROR) -> int:
    warn(message)
    return status
