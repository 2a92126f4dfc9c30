"""Figures of a table of proportions. Each function sizes and fills the figure that it is given."""

from math import ceil

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bayesops.deconvolution.output.figures import (
    LINE_HEIGHT,
    TITLE_LINE,
    WIDTH,
    colour,
    lines_of,
    one_line,
    panels,
    text,
)

_ROWS_UP_TO, _NAMED_BARS_UP_TO = 40, 100  # more names than these could not be read
_LEGEND_ROWS = 15  # as many as fit beside the bars


def wide(proportions: pd.DataFrame, column: str) -> pd.DataFrame:
    """Samples x sources, in their own order."""
    table = proportions.pivot(index="sample", columns="source", values=column)
    return table.loc[proportions["sample"].unique(), proportions["source"].unique()]


def _in_order(means: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """The order of every figure, and its description. A small cohort keeps the sheet's."""
    if len(means) <= _ROWS_UP_TO:
        return means, "mixtures"
    largest = means.mean().idxmax()
    label = f"{len(means):,} mixtures, in rising order of {one_line(largest)}"
    return means.sort_values(largest, kind="stable"), label


def _longest_line(labels: list[str]) -> int:
    return max(len(line) for label in labels for line in label.split("\n"))


def intervals(
    figure: Figure, proportions: pd.DataFrame, approximate: bool, noun: str = "fraction"
) -> Figure:
    """A panel for each source."""
    means, order = _in_order(wide(proportions, "mean"))
    lower, upper = (wide(proportions, end).loc[means.index] for end in ("lower", "upper"))
    (count, sources), places = means.shape, np.arange(len(means)) + 1
    interval = "approximate 90% interval" if approximate else "90% interval"
    label = f"{noun}, with {interval}"
    titles = [text(source, TITLE_LINE) for source in means]
    taller = LINE_HEIGHT * (lines_of(titles) - 1)
    if is_small := count <= _ROWS_UP_TO:
        names = [text(name) for name in means.index]
        height = 1.2 + taller + LINE_HEIGHT * lines_of(names) * count
        grid = panels(figure, sources, height, 4 if sources <= 8 else 6, sharey=True)
        grid[0].set_yticks(places, names)
        figure.set_figwidth(figure.get_figwidth() + 0.08 * max(_longest_line(names) - 10, 0))
    else:
        height = taller + (2.4 if sources <= 9 else 1.7)
        grid = panels(figure, sources, height, 3 if sources <= 9 else 5)
        figure.supylabel(
            label.replace("with ", "with\n"), fontsize="medium", ha="left", ma="center"
        )
    figure.supxlabel(label if is_small else order, fontsize="medium")
    for position, (panel, source) in enumerate(zip(grid, means, strict=True)):
        # Each panel has its own scale, or a rare source's would look empty.
        shade, top = colour(position, sources), min(1.05 * upper[source].max() + 1e-4, 1)
        panel.set_title(titles[position], fontsize="large" if sources <= 8 else "small")
        panel.locator_params(axis="x", nbins=4 if sources <= 8 else 2)
        if is_small:
            panel.hlines(places, lower[source], upper[source], color=shade, linewidth=2)
            panel.plot(means[source], places, "o", color=shade, markersize=4)
            panel.set(xlim=(-0.03 * top, 1.03 * top), ylim=(count + 0.5, 0.5))
            panel.grid(color="0.92")
        else:
            band = {"alpha": 0.3, "step": "mid", "linewidth": 0}
            panel.fill_between(places, lower[source], upper[source], color=shade, **band)
            panel.plot(places, means[source], ".", color=shade, markersize=2.5)
            panel.set(ylim=(0, top), xlim=(0.5, count + 0.5))
    return figure


def stacked_bars(
    figure: Figure, proportions: pd.DataFrame, by: pd.Series | None = None, noun: str = "fraction"
) -> Figure:
    """A bar for each mixture. `by` is a categorical that groups them, or a quantity to sort by."""
    means, order = _in_order(wide(proportions, "mean"))
    blocks = {"": means}
    if by is not None and isinstance(by.dtype, pd.CategoricalDtype):
        groups = by.reindex(means.index)
        blocks = {f"{text(g)} (n = {len(b)})": b for g, b in means.groupby(groups, observed=True)}
        blocks |= {"no group": means[groups.isna()]} if groups.isna().any() else {}
    elif by is not None:
        blocks = {"": means.loc[by.reindex(means.index).sort_values(kind="stable").index]}
        order = f"mixtures, in rising order of {one_line(by.name)}"
    (count, sources), is_named = means.shape, len(means) <= _NAMED_BARS_UP_TO
    # The largest source lies at the bottom, where its bars are easiest to compare.
    stack = means.mean().sort_values(ascending=False, kind="stable").index
    longest = max(len(one_line(name)) for name in means.index) if is_named else 0
    labels = [text(source) for source in stack]
    legend_columns = ceil(sources * lines_of(labels) / _LEGEND_ROWS)
    legend = legend_columns * (0.7 + 0.08 * _longest_line(labels))
    bars = np.clip(0.4 * count, 1, max(WIDTH - 2, 0.11 * count * is_named))
    figure.set_layout_engine("constrained")
    figure.set_size_inches(0.8 + bars + legend, 4 + 0.06 * longest)
    widths = [max(len(block), count / 25) for block in blocks.values()]
    grid = figure.subplots(1, len(blocks), squeeze=False, sharey=True, width_ratios=widths)[0]
    is_crowded = any(0.07 * len(t) > bars * w / count for t, w in zip(blocks, widths, strict=True))

    for panel, (title, block) in zip(grid, blocks.items(), strict=True):
        edges, tops = np.arange(len(block) + 1) - 0.5, block[stack].cumsum(axis=1)
        # One outline for each source keeps a vector file small, however many bars there are.
        layers = [
            panel.stairs(
                tops[source],
                edges,
                baseline=tops[source] - block[source],
                fill=True,
                linewidth=0,
                color=colour(means.columns.get_loc(source), sources),
            )
            for source in stack
        ]
        names = [one_line(name) for name in block.index] if is_named else []
        panel.set_xticks(range(len(names)), names, rotation=90, fontsize=9 if count <= 40 else 6.5)
        if is_named:
            panel.vlines(edges[1:-1], 0, 1, color="white", linewidth=min(40 / count, 2))
        panel.set_title(title, fontsize="medium", rotation=90 if is_crowded else 0)
        panel.set(xlim=edges[[0, -1]], ylim=(0, 1))
        panel.tick_params(axis="x", length=0)
        panel.tick_params(axis="y", left=panel is grid[0])
        panel.spines[["top", "right"]].set_visible(False)
    grid[0].set_ylabel(noun)
    if order != "mixtures":
        figure.supxlabel(f"{order} within groups" if len(blocks) > 1 else order, fontsize="medium")
    style = {"loc": "outside right upper", "ncols": legend_columns, "frameon": False}
    figure.legend(layers[::-1], labels[::-1], **style)
    return figure
