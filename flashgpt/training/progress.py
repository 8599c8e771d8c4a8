"""How a run looks while it trains: a bar in a terminal, and plain lines anywhere else."""

from collections.abc import Generator, Iterable
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, TextColumn

from flashgpt.terminal import PLAIN_LINES, format_bytes, format_count, make_bars
from flashgpt.training.loop import StepRecord


def show_progress(
    records: Iterable[StepRecord], console: Console, steps: int, tokens_per_step: int
) -> Generator[StepRecord, None, None]:
    """Passes `records` on, showing them as they go by. Steps with a validation loss always get a line of their own."""
    columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
    plain_every = max(1, steps // PLAIN_LINES)
    with make_bars(console, *columns) as bar:
        task = bar.add_task("starting the first step", total=steps)
        for record in records:
            status = _status(record, steps, tokens_per_step)
            bar.update(task, completed=record.step, description=status)
            if record.val_loss is not None:
                console.print(f"{status}  val {record.val_loss:.4f}")
            elif not console.is_terminal and (record.step == 1 or record.step % plain_every == 0):
                console.print(status)
            yield record


def _status(record: StepRecord, steps: int, tokens_per_step: int) -> str:
    parts = [f"step {record.step:>{len(str(steps))}}/{steps}", f"loss {record.loss:.4f}"]
    if speed := record.tokens_per_second:
        left = timedelta(seconds=round((steps - record.step) * tokens_per_step / speed))
        parts += [f"{format_count(speed)} tokens/s", f"{left} left"]
    return "  ".join([*parts, format_bytes(record.peak_memory_bytes)])
