"""Figures of a comparison. Each function sizes and fills the figure that it is given."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from bayesops.deconvolution.output.figures import TITLE_LINE, colour, one_line, panels, text

_MOST_VOLCANOES, _LABELS = 30, 8  # more panels, or more names in one, could not be read
_LABELS_TRIED = 40  # each try measures its text, which is slow
_LEAST_Q = 1e-300  # gives a q-value of zero a logarithm
_THRESHOLD = {"color": "0.3", "linestyle": "--", "linewidth": 0.8}
# A gene that a source may lack can get any fold change, so the widest few must not set the axis.
_BULK_OF_GENES, _ROOM = 0.95, 1.25
_OFF_SCALE = {"color": "0.5", "marker": "x", "markersize": 3.5, "markeredgewidth": 0.6}


def groups(
    figure: Figure, fractions: pd.DataFrame, values: pd.Series, tests: pd.DataFrame
) -> Figure:
    """Box plots of each source's fraction by group; or for a quantity, scatter plots."""
    is_grouped = isinstance(values.dtype, pd.CategoricalDtype)
    names = list(values.cat.categories) if is_grouped else []
    tables = list(fractions.groupby("source", sort=False))
    across = 3 if names and len(names) > 4 else 4 if len(tables) <= 8 else 5
    grid = panels(figure, len(tables), 3.2 if len(tables) <= 8 else 2.2, across)
    jitter = np.random.default_rng(0).uniform(-0.18, 0.18, len(values))
    for position, (panel, (source, table)) in enumerate(zip(grid, tables, strict=True)):
        means, shade = table["mean"].to_numpy(), colour(position, len(tables))
        places = values.cat.codes + jitter if names else values
        panel.plot(places, means, "o", color=shade, markersize=3, alpha=0.6, markeredgewidth=0)
        if names:
            panel.boxplot(
                [means[values == name] for name in names],
                positions=range(len(names)),
                widths=0.55,
                showfliers=False,
                medianprops={"color": "black", "linewidth": 1.5},
            )
            is_long = len(names) * max(map(len, names)) > 14
            slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_long else {}
            panel.set_xticks(range(len(names)), [text(name) for name in names], **slant)
        q_values = tests["q_value"][tests["source"] == source]
        which = "smallest q" if len(q_values) > 1 else "q"
        title = f"{text(source, TITLE_LINE)}\n{which} = {q_values.min():.2g}"
        panel.set_title(title, fontsize="medium" if len(tables) <= 8 else "small")
        panel.set_ylim(bottom=0)
    figure.supxlabel(one_line(values.name), fontsize="medium")
    figure.supylabel("fraction", fontsize="medium")
    return figure


def _label(panel: Axes, names: list[str], points: np.ndarray) -> None:
    """The first few names that cover no other name or point."""
    taken: list[Bbox] = []
    drawn = panel.transData.transform(points)
    for name, point in zip(names, points, strict=True):
        side = -1 if point[0] > 0 else 1  # towards the middle, where a volcano is empty
        label = panel.annotate(
            text(name),
            point,
            (4 * side, 0),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
            fontsize=7,
            in_layout=False,
        )
        box = label.get_window_extent()
        if len(taken) == _LABELS or box.count_overlaps(taken) or box.count_contains(drawn):
            label.remove()
        else:
            taken.append(box)


def _widest_shown(changes: np.ndarray, called: np.ndarray) -> float:
    """The fold change at which the axis ends: beyond every call, and beyond most other genes."""
    sizes = np.abs(changes)
    usual = np.quantile(sizes[sizes > 0], _BULK_OF_GENES) if sizes.any() else 0.0
    return float(min(_ROOM * sizes[called].max(initial=usual), sizes.max()))


def _legend(figure: Figure, threshold: float, has_bounds: bool, has_off_scale: bool) -> None:
    entries = {f"q = {threshold:g}: genes above it are in colour": Line2D([], [], **_THRESHOLD)}
    if has_bounds:
        entries["a bound: the true change may be larger"] = Line2D(
            [], [], color="0.3", marker=">", linestyle="", markersize=5
        )
    if has_off_scale:
        entries["beyond the axis"] = Line2D([], [], linestyle="", **_OFF_SCALE)
    style = {"frameon": False, "fontsize": "small", "ncols": 3 if len(figure.axes) > 1 else 1}
    figure.legend(entries.values(), entries.keys(), loc="outside upper center", **style)


def volcano(figure: Figure, tests: pd.DataFrame, threshold: float) -> Figure:
    """A panel for each source and contrast in which genes were tested.

    The height is the q-value, since that decides the colour. Genes have different weights, so the
    p-values would not be in the same order. A gene that lies beyond the axis is drawn at its end.
    """
    table = tests.dropna(subset="log2_fold_change")
    if table.empty:
        raise ValueError("There is nothing to plot: no gene was tested.")
    parts = list(table.groupby(["contrast", "source"], sort=False))
    most_called = np.argsort([-part["called"].sum() for _, part in parts], kind="stable")
    parts = [parts[at] for at in np.sort(most_called[:_MOST_VOLCANOES])]
    contrasts, sources = (list(tests[column].unique()) for column in ("contrast", "source"))
    grid, labels = panels(figure, len(parts), 3.3, 3 if len(parts) <= 9 else 4), []
    has_off_scale = False
    for panel, ((contrast, source), part) in zip(grid, parts, strict=True):
        part = part.sort_values(["q_value", "p_value"], kind="stable")
        heights = -np.log10(part["q_value"].clip(lower=_LEAST_Q))
        changes, called = part["log2_fold_change"].to_numpy(), part["called"].to_numpy()
        widest = _widest_shown(changes, called)
        points = np.column_stack([changes.clip(-widest, widest), heights])
        is_off = np.abs(changes) > widest
        has_off_scale |= bool(is_off.any())
        style = {"linestyle": "", "markeredgewidth": 0, "rasterized": True}
        panel.plot(*points[~called & ~is_off].T, color="0.75", marker="o", markersize=2, **style)
        panel.plot(*points[is_off].T, **(style | _OFF_SCALE))
        shade = colour(sources.index(source), len(sources))
        markers = np.where(part["is_bound"], np.where(points[:, 0] > 0, ">", "<"), "o")
        for marker, size in (("o", 3.5), (">", 5), ("<", 5)):
            these = points[called & (markers == marker)]
            panel.plot(*these.T, color=shade, marker=marker, markersize=size, **style)
        panel.axhline(-np.log10(threshold), **_THRESHOLD)
        reach = 1.08 * widest + 1e-6
        title = [text(source), text(contrast)] if len(contrasts) > 1 else [text(source)]
        panel.set_title(
            "\n".join([*title, f"{called.sum():,} at q < {threshold:g}"]), fontsize="medium"
        )
        top = max(1.06 * heights.max(), 3)
        panel.set(xlim=(-reach, reach), ylim=(-0.03 * top, top))  # most genes lie at zero
        labels.append(
            (list(part["symbol"][called][:_LABELS_TRIED]), points[called][:_LABELS_TRIED])
        )
    of_what = f", {one_line(contrasts[0])}" if len(contrasts) == 1 else ""
    figure.supxlabel(f"log2 fold change{of_what}", fontsize="medium")
    figure.supylabel("\N{MINUS SIGN}log10 q", fontsize="medium")
    _legend(figure, threshold, (table["called"] & table["is_bound"]).any(), has_off_scale)
    figure.get_layout_engine().execute(figure)  # overlaps depend on the panels' final sizes
    for panel, (names, points) in zip(grid, labels, strict=True):
        _label(panel, names, points)
    return figure
