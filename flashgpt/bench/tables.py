"""A report as tables of text, for the terminal and for Markdown."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator

from rich.console import Console

from flashgpt.bench.case import OURS
from flashgpt.bench.implementations import GPU_PEERS
from flashgpt.bench.results import Report, Row, Status
from flashgpt.table import Table
from flashgpt.terminal import printable

RATIO_NOTE = "A ratio is the best peer's cost over flashgpt's: above 1, flashgpt is ahead."
COSTS = {"wall_ms": "eager wall time, ms", "host_us": "host time, µs", "peak_mib": "peak memory, MiB"}
IN_PYTORCH = [peer for peer in GPU_PEERS if peer != "fa4"]


def print_report(report: Report, console: Console) -> None:
    """The summary comes last, where it stays on the screen."""
    for table in [*_tables(report, "ms"), _own_costs(report), _summary(report)]:
        if table.rows:
            table.print(console, justify="right")
    console.print(RATIO_NOTE, style="dim")
    for note in _notes(report, list_cases=False):
        console.print(note)


def render_markdown(report: Report) -> str:
    tables = [_summary(report), *(table for key in ("ms", "rate", *COSTS) for table in _tables(report, key))]
    lines = ["# flashgpt bench", "", _escape(f"{report.setting}. {RATIO_NOTE}")]
    for table in tables:
        if table.rows:
            lines += ["", f"## {_escape(table.title)}", "", _markdown_row(table.columns)]
            lines += ["|---" + "|--:" * (len(table.columns) - 1) + "|", *map(_markdown_row, table.rows)]
    if notes := _notes(report, list_cases=True):
        lines += ["", "## Not timed", "", *(f"- {_escape(note)}" for note in notes)]
    return "\n".join(lines) + "\n"


def format_ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def time_name(report: Report) -> str:
    return "GPU time" if report.is_gpu else "wall time"


def _summary(report: Report) -> Table:
    fields: dict[str, list[str] | None] = {"best peer": None}
    if any("fa4" in row.results for row in report.rows):
        fields |= {"best in PyTorch": IN_PYTORCH, "fa4": ["fa4"]}
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in report.rows:
        for pass_name in row.work:
            groups[row.group, pass_name].append(row)

    cells = []
    for (group, pass_name), rows in groups.items():
        if ratios := _ratios(rows, pass_name):
            means = [_mean(_ratios(rows, pass_name, peers)) for peers in fields.values()]
            cells.append([group, pass_name, f"{len(ratios)} of {len(rows)}", *means, format_ratio(min(ratios))])
    columns = ["group", "pass", "cases", *fields, "worst case"]
    return Table(f"Geometric means of the ratios of {time_name(report)}", columns, cells)


def _ratios(rows: list[Row], pass_name: str, among: list[str] | None = None) -> list[float]:
    return [ratio for row in rows if (ratio := row.ratio(pass_name, among=among))]


def _mean(ratios: list[float]) -> str:
    return format_ratio(statistics.geometric_mean(ratios)) if ratios else ""


def _tables(report: Report, key: str) -> Iterator[Table]:
    """One figure of every implementation: a table for each pass of the cases that have the same peers."""
    sheets: dict[tuple[str, str, tuple[str, ...]], list[Row]] = defaultdict(list)
    for row in report.rows:
        operator = f"deterministic {row.operator}" if row.options["deterministic"] else row.operator
        for pass_name in row.work:
            sheets[operator, pass_name, tuple(row.results)].append(row)
    for (operator, pass_name, names), rows in sheets.items():
        if key != "ms" and not any(row.figure(name, pass_name, key) for row in rows for name in names):
            continue
        unit = rows[0].rate_unit
        columns = ["case", *names, "ratio"]
        cells = []
        for row in rows:
            ratio = row.ratio(pass_name, key)
            cells.append([row.name, *(_cell(row, name, pass_name, key) for name in names), format_ratio(ratio)])
            if key == "ms":
                cells[-1].append(_cell(row, OURS, pass_name, "rate"))
        label = {"ms": f"{time_name(report)}, ms", "rate": unit, **COSTS}[key]
        yield Table(f"{operator}, {pass_name}: {label}", [*columns, unit] if key == "ms" else columns, cells)


def _own_costs(report: Report) -> Table:
    keys = list(COSTS) if report.is_gpu else ["peak_mib"]
    cells = []
    for row in report.rows:
        if (result := row.results[OURS]).status == Status.OK:
            costs = [" / ".join(_cell(row, OURS, pass_name, key) for pass_name in row.work) for key in keys]
            cells.append([row.name, result.kernel, *costs])
    return Table(f"{OURS}'s calls, by pass", ["case", "kernel", *(COSTS[key] for key in keys)], cells)


def _cell(row: Row, implementation: str, pass_name: str, key: str) -> str:
    if (value := row.figure(implementation, pass_name, key)) is None:
        status = row.results[implementation].status
        return "-" if status == Status.UNSUPPORTED else status
    if key in ("ms", "wall_ms"):
        return f"{value:.3f}"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _notes(report: Report, list_cases: bool) -> list[str]:
    """Why each missing figure is missing."""
    cases: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for row in report.rows:
        for name, result in row.results.items():
            if result.status != Status.OK:
                cases[name, result.status, result.reason].append(row.name)
    notes = []
    for (name, status, reason), names in sorted(cases.items()):
        where = "; ".join(names) if list_cases or len(names) < 3 else f"{len(names)} cases"
        notes.append(f"{name}, {status} on {where}: {reason}")
    if len(report.rows) < report.planned:
        notes.append(f"The run stopped after {len(report.rows)} of {report.planned} cases.")
    return notes


def _markdown_row(cells: list[str]) -> str:
    return f"| {' | '.join(map(_escape, cells))} |"


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(" ".join(text.split())))
