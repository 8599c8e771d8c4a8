"""Figures as rows of text, ready for any place that shows them."""

from collections.abc import Mapping
from dataclasses import dataclass

from rich.console import Console, JustifyMethod

from flashgpt.terminal import make_grid


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""

    def print(self, console: Console, justify: JustifyMethod = "left", styles: Mapping[str, str] = {}) -> None:
        """`justify` is for the columns after the first, and `styles` gives the style of a cell by its text."""
        grid = make_grid()
        for index, column in enumerate(self.columns):
            grid.add_column(column, justify=justify if index else "left", overflow="fold")
        for row in self.rows:
            grid.add_row(*(console.render_str(cell, style=styles.get(cell, "")) for cell in row))
        console.print(f"\n{self.title}", style="bold")
        if self.note:
            console.print(self.note, style="dim", soft_wrap=False)
        console.print(grid, soft_wrap=False)
