"""The summary that the command prints."""

from __future__ import annotations

from itertools import batched
from typing import TYPE_CHECKING

from rich import get_console
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    import pandas as pd

    from bayesops.deconvolution.output.comparison import Comparison
    from bayesops.deconvolution.output.result import Deconvolution, Scores

_MOST_SAMPLES = 12
_CELL, _PADDING = len("0.000 (0.000-0.000)"), 2


def _plain(label: object, style: str = "") -> Text:
    """Users' names are neither markup nor escape sequences."""
    text = "".join(character if character.isprintable() else "?" for character in str(label))
    encoding = get_console().encoding  # on Windows, redirected output is not UTF-8
    return Text(text.encode(encoding, "replace").decode(encoding), style)


def _table(
    proportions: pd.DataFrame, truth: pd.DataFrame | None, name_width: int, width: int
) -> Table:
    sources = proportions["source"].unique()
    table = Table(
        Column("sample", width=name_width, overflow="fold"),
        *(Column(_plain(name), width=width, overflow="fold") for name in sources),
        box=None,
    )
    for sample, rows in proportions.groupby("sample", sort=False):
        cells = [f"{r.mean:.3f} ({r.lower:.3f}-{r.upper:.3f})" for r in rows.itertuples()]
        table.add_row(_plain(sample), *cells)
        if truth is not None:
            table.add_row("  truth", *(f"{truth.loc[sample, s]:.3f}" for s in sources), style="dim")
    return table


def _print_tables(console: Console, proportions: pd.DataFrame, truth: pd.DataFrame | None) -> None:
    """As many sources side by side as fit, so that no name or number is cut."""
    samples = proportions["sample"].unique()
    shown = proportions[proportions["sample"].isin(samples[:_MOST_SAMPLES])]
    longest = max(_plain(name).cell_len for name in (*samples[:_MOST_SAMPLES], "  truth"))
    name_width = min(longest, console.width // 2)
    words = [word for name in proportions["source"].unique() for word in name.split()]
    width = max(_CELL, min(max(_plain(word).cell_len for word in words), console.width // 3))
    across = max((console.width - name_width - _PADDING) // (width + _PADDING), 1)
    console.print("Mean (90% interval)", style="italic")
    for number, sources in enumerate(batched(proportions["source"].unique(), across)):
        if number:
            console.print()
        part = shown[shown["source"].isin(sources)]
        console.print(_table(part, truth, name_width, width), soft_wrap=False)
    if (more := len(samples) - _MOST_SAMPLES) > 0:
        console.print(f" and {more} more")


def _coverage(proportions: pd.DataFrame, truth: pd.DataFrame) -> str:
    rows = list(zip(proportions["sample"], proportions["source"], strict=True))
    true = truth.stack().loc[rows].to_numpy()
    inside = ((proportions["lower"] <= true) & (true <= proportions["upper"])).sum()
    return f"{inside} of the {len(true)} intervals hold the truth; about 90% should."


def show(result: Deconvolution | Scores, output: str, truth: pd.DataFrame | None = None) -> None:
    console = Console(soft_wrap=True, highlight=False)
    if not console.is_terminal:
        console.width = 400
    on_samples = result.run.get("notes_on_samples", [])
    for note in filter(None, [*result.run["notes"], result._font_note]):
        if note not in on_samples:
            console.print(_plain(f"Note: {note}", "dim"))
    _print_tables(console, result.proportions, truth)
    if truth is not None:
        console.print(_coverage(result.proportions, truth))
    console.print()
    console.print(_plain(f"{result.unit} {result.scale}"))
    console.print(
        _plain(result.run["convergence"], "green" if result.run.get("converged") else "yellow")
    )
    for warning in on_samples + result.warnings:
        console.print(_plain(f"Warning: {warning}", "yellow"))
    start = "report.html" if result.run["kind"] == "deconvolution" else "proportions.csv"
    console.print(_plain(f"Wrote {output}; start with {start}."))


def show_comparison(comparison: Comparison, output: str) -> None:
    console = Console(soft_wrap=True, highlight=False)
    for note in comparison.run["notes"]:
        console.print(_plain(f"Note: {note}", "dim"))
    for line in repr(comparison).splitlines():
        console.print(_plain(line, "yellow" if line.startswith("Warning: ") else ""))
    console.print(_plain(f"Wrote {output}; start with report.html."))
