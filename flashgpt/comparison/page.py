"""What a comparison shows, and the three places that show it: the terminal, report.html and wandb."""

import base64
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import wandb
from rich.console import Console

from flashgpt.comparison.tables import FAIL, PASS
from flashgpt.table import Table

CELL_STYLES = {PASS: "green", FAIL: "bold red"}


@dataclass(frozen=True)
class Section:
    title: str
    picture: Path
    tables: list[Table]


@dataclass(frozen=True)
class Page:
    headline: str
    passed: bool | None  # None where nothing is judged
    findings: list[str]
    sections: list[Section]
    setting: dict[str, str]
    config: str = ""

    @property
    def tables(self) -> list[Table]:
        return [table for section in self.sections for table in section.tables]


def print_page(page: Page, console: Console) -> None:
    for table in page.tables:
        table.print(console, styles=CELL_STYLES)
    console.print()
    for finding in page.findings:
        console.print(finding)
    console.print(page.headline, style={True: "bold green", False: "bold red", None: "bold"}[page.passed])


def render_html(page: Page) -> str:
    """One file that needs no other: the pictures are inside it."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["base64"] = lambda path: base64.b64encode(path.read_bytes()).decode()
    template = (files("flashgpt.comparison") / "report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(page=page, results={PASS: "pass", FAIL: "fail"})


def log_page(page: Page, run: wandb.Run) -> None:
    run.log({section.picture.stem: wandb.Image(str(section.picture)) for section in page.sections}, commit=False)
    run.log({table.title: wandb.Table(columns=list(table.columns), data=table.rows) for table in page.tables})
    run.summary.update({"verdict": page.headline, "passed": page.passed, "findings": page.findings})
