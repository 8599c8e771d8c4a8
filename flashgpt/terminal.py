"""Text for people: safe printing, and how quantities are spelled."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.box
import rich.table
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

LOG_WIDTH = 120
SECONDS_BETWEEN_LINES = 5
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """The work goes on unseen. In `train | tee`, Ctrl-C ends the reader before the run has saved."""
        discard_output(self.file.fileno())


def discard_output(descriptor: int) -> None:
    """For a pipe whose reader has gone, which would otherwise fail again when Python flushes it at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def make_console(*, stderr: bool = False, quiet: bool = False) -> Console:
    """Prints text as it is: brackets in a path or a sample are not markup, and long lines are not broken."""
    console = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=stderr, quiet=quiet)
    if not console.is_terminal:
        console.width = LOG_WIDTH
    return console


def make_grid() -> rich.table.Table:
    """An empty table, in the look that all commands share."""
    return rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def warn(message: str) -> None:
    """One line on standard error."""
    make_console(stderr=True).print("flashgpt:", printable(" ".join(message.splitlines())))


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances a bar on standard error. A log gets a line every few seconds instead."""
    console = make_console(stderr=True)
    columns = TextColumn(label, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    last_line = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=total)

        def advance(amount: int) -> None:
            nonlocal last_line
            bar.advance(task, amount)
            if bar.disable and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                console.print(f"{label} {bar.tasks[0].percentage:.0f}%")
                last_line = time.monotonic()

        yield advance


def printable(text: str) -> str:
    """Spells out the control characters that a terminal would obey. A young model emits plenty."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def format_count(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.2f}B"
    if count >= 1e6:
        return f"{count / 1e6:.2f}M"
    return f"{count / 1e3:.1f}k" if count >= 1e3 else f"{count:.0f}"


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
