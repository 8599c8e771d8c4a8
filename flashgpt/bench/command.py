"""`flashgpt bench`: from a config to the tables and the files."""

import math
import platform
import time
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from flashgpt.bench import charts, tables
from flashgpt.bench.case import OURS
from flashgpt.bench.results import Report, Row, Status
from flashgpt.bench.schedule import Job, check_all, count_workers, time_case
from flashgpt.bench.suite import choose_cases
from flashgpt.bench.worker import Worker
from flashgpt.config.bench import BenchConfig
from flashgpt.hardware import Hardware
from flashgpt.outputs import claim_folder
from flashgpt.terminal import PLAIN_LINES, make_console, make_stage_bars

MARKDOWN_FILE = "report.md"
OWN_FILES = (MARKDOWN_FILE, *charts.PICTURE_FILES)


def bench(config: BenchConfig) -> bool:
    """Returns whether flashgpt ran every case, and rightly."""
    console = make_console()
    if config.redraw is not None:
        report = Report.load(Path(config.redraw).expanduser())
        _publish(report, claim_folder(config, "bench", OWN_FILES), console)
        return report.passed

    hardware = Hardware.select(config.device, "auto")
    cases = [[Job(case, name) for name in names] for case, names in choose_cases(config, hardware)]
    folder = claim_folder(config, "bench", OWN_FILES)
    device = hardware.name if hardware.is_gpu else f"CPU (threads: {torch.get_num_threads()})"
    report = Report(device, hardware.is_gpu, _versions(hardware), planned=len(cases))
    console.print(report.setting, style="bold")
    workers = [Worker(hardware, config.timeout_seconds) for _ in range(config.workers or count_workers(hardware))]
    try:
        _measure(cases, workers, config, report, folder, console)
    finally:  # an interrupted run shows what it has
        for worker in workers:
            worker.close()
        _publish(report, folder, console)
    return report.passed


def _measure(
    cases: list[list[Job]], workers: list[Worker], config: BenchConfig, report: Report, folder: Path, console: Console
) -> None:
    jobs = [job for case in cases for job in case]
    with make_stage_bars(console) as bars:
        start = time.perf_counter()
        bars.add_task("compiling and checking", total=len(jobs))
        check_all(jobs, workers, partial(_advance_checks, bars))
        report.seconds["checking"] = time.perf_counter() - start

        start, task = time.perf_counter(), bars.add_task("timing", total=len(cases))
        for case in cases:
            report.rows.append(time_case(case, config))
            report.seconds["timing"] = time.perf_counter() - start
            report.save(folder)
            console.print(f"timed {len(report.rows)}/{len(cases)}  {_describe(report.rows[-1])}")
            bars.advance(task)


def _advance_checks(bars: Progress) -> None:
    task = bars.tasks[0]
    bars.advance(task.id)
    if bars.disable and task.total and task.completed % math.ceil(task.total / PLAIN_LINES) == 0:
        bars.console.print(f"compiled and checked {task.completed:.0f}/{task.total:.0f} in {task.elapsed:.0f} s")


def _describe(row: Row) -> str:
    ours = row.results[OURS]
    if ours.status != Status.OK:
        return f"{row.name}: {ours.status}: {ours.reason}"
    passes = (f"{name} {row.figure(OURS, name):.3f} ms {tables.format_ratio(row.ratio(name))}" for name in row.work)
    return f"{row.name}: {', '.join(map(str.strip, passes))}"


def _publish(report: Report, folder: Path, console: Console) -> None:
    report.save(folder)
    (folder / MARKDOWN_FILE).write_text(tables.render_markdown(report), encoding="utf-8")
    tables.print_report(report, console)
    charts.draw_all(report, folder)
    console.print(f"Wrote {folder / MARKDOWN_FILE}")


def _versions(hardware: Hardware) -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if hardware.is_gpu:
        packages = ("triton", "flash-attn-4")
        versions |= {name: found.version for name in packages for found in distributions(name=name)}
        if cudnn := torch.backends.cudnn.version():
            versions["cuDNN"] = f"{cudnn // 10000}.{cudnn // 100 % 100}"
    return versions
