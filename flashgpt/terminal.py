"""Text for people: safe printing, progress bars, and how quantities are spelled."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

LOG_WIDTH = 120
PLAIN_LINES = 10  # what a log gets in place of a bar whose parts are counted
SECONDS_BETWEEN_LINES = 5  # and in place of one that may be over in an instant
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Every string that is printed passes here, a table's cells too."""
        return super().render_str(printable(text), **options)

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
    make_console(stderr=True).print("flashgpt:", " ".join(message.splitlines()))


def make_bars(console: Console, *columns: ProgressColumn) -> Progress:
    """Bars that vanish when they are done. Anywhere but in a terminal they are disabled."""
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def make_stage_bars(console: Console) -> Progress:
    """A bar for each stage of a command, with its parts and its time so far."""
    return make_bars(console, TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances a bar on standard error. A log gets a line every few seconds instead."""
    console = make_console(stderr=True)
    columns = TextColumn(label, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    last_line = time.monotonic()
    with make_bars(console, *columns) as bar:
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
