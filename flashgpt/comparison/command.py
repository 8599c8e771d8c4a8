"""`flashgpt compare`: from a config to the files, the tables and the verdict."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import wandb
from rich.console import Console
from rich.progress import Progress

from flashgpt.comparison import charts, tables
from flashgpt.comparison.measure import choose_backends, measure
from flashgpt.comparison.overlay import overlay
from flashgpt.comparison.page import Page, Section, log_page, print_page, render_html
from flashgpt.comparison.report import Report
from flashgpt.config.compare import CompareConfig
from flashgpt.config.values import to_yaml
from flashgpt.data.corpus import load_corpus
from flashgpt.errors import UserError
from flashgpt.hardware import Hardware, deterministic_algorithms
from flashgpt.outputs import (
    LOSS_PICTURE,
    OVERVIEW_PICTURE,
    PAGE_FILE,
    PARITY_PICTURE,
    REPORT_FILE,
    SCALING_PICTURE,
    claim_folder,
    to_json,
)
from flashgpt.table import Table
from flashgpt.terminal import make_console, make_stage_bars
from flashgpt.tracking import track
from flashgpt.training.facts import describe_kernel, describe_model
from flashgpt.training.history import History


def compare(config: CompareConfig) -> bool:
    """Returns whether every check passed."""
    if config.runs:
        _compare_runs(config, make_console())
        return True
    with deterministic_algorithms(config.train.deterministic):
        return _compare_backends(config, make_console()).passed


def _compare_backends(config: CompareConfig, console: Console) -> Report:
    corpus = load_corpus(config.data, config.context)
    kernels, skipped = choose_backends(config, corpus)
    folder = claim_folder(config, "compare")
    hardware = Hardware.select(config.device, config.train.precision)
    described = ", ".join(map(describe_kernel, kernels.values()))
    console.print(f"{hardware.name}, {hardware.precision}, attention kernels {described}", style="bold")
    console.print(str(corpus.summary))

    with track(config.wandb, folder, "compare", "compare", asdict(config)) as tracker:
        with make_stage_bars(console) as bars:
            report = measure(config, corpus, kernels, skipped, partial(_announce, bars))
        page = _build_page(report, folder)
        _publish(page, report.as_dict(), folder, console)
        tracker.send(partial(_log_curves, report))
        tracker.send(partial(log_page, page))
    return report


def _compare_runs(config: CompareConfig, console: Console) -> None:
    histories = {name: History.read(Path(name).expanduser()) for name in config.runs}
    if len(histories) < 2:
        raise UserError("an overlay needs two runs: name them with runs=[DIR,DIR]")
    folder = claim_folder(config, "compare")
    page, measured = overlay(histories, folder)
    _publish(page, measured, folder, console)
    with track(config.wandb, folder, "compare", "overlay", {"runs": config.runs}) as tracker:
        tracker.send(partial(log_page, page))


def _announce(bars: Progress, stage: str, parts: int) -> Callable[[], None]:
    if bars.disable:
        bars.console.print(stage)
    return partial(bars.advance, bars.add_task(stage, total=parts))


def _build_page(report: Report, folder: Path) -> Page:
    def section(title: str, draw: Callable[[Report, Path], None], name: str, shown: list[Table]) -> Section:
        draw(report, folder / name)
        return Section(title, folder / name, shown)

    charts.draw_overview(report, folder / OVERVIEW_PICTURE)
    sections = [
        section("Are the gradients right?", charts.draw_parity, PARITY_PICTURE, [tables.parity_table(report)]),
        section("Is training the same?", charts.draw_losses, LOSS_PICTURE, [tables.curves_table(report)]),
    ]
    if report.scaling:
        sections.append(
            section("What does it cost?", charts.draw_scaling, SCALING_PICTURE, tables.scaling_tables(report))
        )
    facts = report.facts
    setting = {
        "device": f"{facts.device}, {facts.precision}",
        "kernels": ", ".join(describe_kernel(curve.kernel) for curve in report.curves),
        "model": describe_model(report.config, facts.parameters),
        "text": str(facts.corpus),
        "versions": ", ".join(f"{name} {version}" for name, version in facts.versions.items()),
    }
    skips = [f"{backend} skipped: {reason}" for backend, reason in report.skipped.items()]
    return Page(report.verdict, report.passed, skips + report.failures, sections, setting, to_yaml(report.config))


def _publish(page: Page, measured: dict[str, Any], folder: Path, console: Console) -> None:
    (folder / REPORT_FILE).write_text(to_json(measured, indent=1), encoding="utf-8")
    (folder / PAGE_FILE).write_text(render_html(page), encoding="utf-8")
    print_page(page, console)
    console.print(f"Wrote {folder / PAGE_FILE}")


def _log_curves(report: Report, run: wandb.Run) -> None:
    series = {f"loss/{curve.backend}": curve.losses for curve in report.curves}
    series |= {f"gap/{curve.backend}": curve.gaps(report.baseline) for curve in report.curves[1:]}
    series |= {f"gap/seed_{index}": curve.gaps(report.baseline) for index, curve in enumerate(report.other_seeds, 1)}
    for step, values in enumerate(zip(*series.values(), strict=True), 1):
        run.log(dict(zip(series, values, strict=True), step=step))
