"""Figures of a result. Each function sizes and fills the figure that it is given."""

from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from bayesops.deconvolution.output.fonts import drawable

_NAMED_UP_TO = 40
_LONGEST_LABEL = 30
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
_WIDTH = 9.0


def _text(label: object) -> str:
    """Users' names are shown as they are, not read as mathematics."""
    text, half = str(label), _LONGEST_LABEL // 2
    if len(text) > _LONGEST_LABEL:
        text = f"{text[: half - 1]}…{text[-half:]}"
    return drawable(text).replace("$", r"\$")


def _colour(position: int) -> str:
    return _COLOURS[position % len(_COLOURS)]


def _panels(figure: Figure, count: int, height: float, across: int = 4, **shared: Any) -> list[Any]:
    columns = min(count, across)
    rows = -(-count // columns)
    figure.set_size_inches(_WIDTH if count > 1 else _WIDTH / 2, height * rows)
    panels = list(figure.subplots(rows, columns, squeeze=False, **shared).ravel())
    for spare in panels[count:]:
        spare.remove()
    for panel in panels[:count]:
        panel.spines[["top", "right"]].set_visible(False)
    return panels[:count]


def _proportions(result: Any, figure: Figure) -> None:
    groups = list(result.proportions.groupby("source", sort=False))
    count = len(groups[0][1])
    if count <= _NAMED_UP_TO:
        panels = _panels(figure, len(groups), 1.2 + 0.21 * count, sharey=True)
    else:
        panels = _panels(figure, len(groups), 2.8, across=2 if len(groups) == 4 else 3, sharey=True)
    for position, (panel, (source, table)) in enumerate(zip(panels, groups, strict=True)):
        colour, places = _colour(position), np.arange(count)
        panel.set_title(_text(source))
        if count <= _NAMED_UP_TO:
            panel.hlines(places, table["lower"], table["upper"], color=colour, linewidth=2)
            panel.plot(table["mean"], places, "o", color=colour, markersize=4)
            panel.set_yticks(places, [_text(name) for name in table["sample"]])
            panel.set(xlim=(-0.02, 1.02), ylim=(count - 0.5, -0.5))
            panel.grid(color="0.92")
        else:
            table = table.sort_values("mean")
            panel.fill_between(
                places + 1,
                table["lower"],
                table["upper"],
                color=colour,
                alpha=0.3,
                step="mid",
                linewidth=0,
            )
            panel.plot(places + 1, table["mean"], color=colour)
            panel.set(ylim=(0, 1), xlim=(1, count), xlabel="mixtures, in rising order")
    label = figure.supxlabel if count <= _NAMED_UP_TO else figure.supylabel
    approximate = result.run["options"].get("method", "nuts") != "nuts"
    label(f"fraction, with {'approximate ' * approximate}90% interval", fontsize="medium")


def supplied_columns(result: Any) -> list[tuple[str, int, np.ndarray]]:
    """(header, source, values) for each `estimate_` or `known_` column with a value in it."""
    design = result._design
    return [
        (f"{kind}_{source}", j, table[:, j])
        for kind, table in (("estimate", design.estimates), ("known", design.known))
        for j, source in enumerate(design.sources)
        if np.isfinite(table[:, j]).any()
    ]


def _agreement(result: Any, figure: Figure) -> None:
    if not (columns := supplied_columns(result)):
        raise ValueError(
            "There is nothing to compare: the sheet has no estimate_ or known_ values."
        )
    for panel, (header, j, given) in zip(
        _panels(figure, len(columns), 3.6, 3), columns, strict=True
    ):
        rows = np.isfinite(given)
        table, given = result.proportions[j :: len(result._design.sources)][rows], given[rows]
        faint = min(0.7, 25 / len(given))
        panel.axline((0, 0), (1, 1), color="0.7", linewidth=1)
        panel.vlines(given, table["lower"], table["upper"], color=_colour(j), alpha=faint)
        panel.plot(given, table["mean"], "o", color=_colour(j), markersize=3.5, alpha=0.7)
        title = f"{len(given)} samples"
        if len(given) > 2 and np.ptp(given) > 0:
            title += f", r = {np.corrcoef(given, table['mean'])[0, 1]:.2f}"
        panel.set(xlabel=_text(header), ylabel="inferred", title=title, aspect=1)
        panel.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _fit(result: Any, figure: Figure) -> None:
    fit = result.fit.sort_values("score").reset_index(drop=True)
    (panel,) = _panels(figure, 1, 3.2)
    figure.set_figwidth(_WIDTH)
    panel.axhline(1, color="0.7", linewidth=1)
    kinds = {"mixture": fit["source"] == "", "pure sample": fit["source"] != ""}
    for position, (label, rows) in enumerate(kinds.items()):
        if rows.any():
            panel.plot(
                fit.index[rows] + 1,
                fit["score"][rows],
                "o",
                color=_colour(2 * position),
                markersize=3.5,
                label=label,
            )
    if len(outliers := fit[fit["outlier"]]):
        panel.plot(
            outliers.index + 1,
            outliers["score"],
            "o",
            color=_colour(1),
            fillstyle="none",
            markersize=9,
            label="outlier",
        )
        worst = outliers.iloc[-1]
        panel.annotate(
            _text(worst["sample"]),
            (len(fit), worst["score"]),
            (-9, 0),
            textcoords="offset points",
            ha="right",
            va="center",
        )
    panel.set(xlabel="samples, in rising order", ylabel="fit score (1 is as expected)")
    panel.set_ylim(0, max(2, 1.1 * fit["score"].max()))
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.legend(frameon=False, loc="upper left")


def _predictive(result: Any, figure: Figure) -> None:
    checks = result.idata["predictive_checks"]
    histogram, spread = _panels(figure, 2, 3.4)
    counts, observed = checks["log10_count"].to_numpy(), checks["histogram"].to_numpy()
    # Low bins hold whole counts and so differ in width: raw tallies would look jagged.
    widths = np.asarray(checks.get("bin_width", np.gradient(counts)))
    edges = counts[0] - widths[0] / 2 + np.append(0, widths.cumsum())
    area = widths * observed.sum()
    low, _, high = checks["replicated_histogram"].to_numpy() / area
    histogram.stairs(
        high, edges, baseline=low, fill=True, color=_colour(0), alpha=0.4, label="model, 90%"
    )
    histogram.plot(counts, observed / area, "k.", label="observed")
    histogram.set(xlabel="log10(count + 1)", ylabel="density in the mixtures")
    histogram.legend(frameon=False)
    spread.axline((0, 0), slope=1, color="0.7", linewidth=1)
    spread.plot(
        checks["replicated_gene_sd"][1], checks["gene_sd"], ".", color=_colour(0), alpha=0.4
    )
    spread.set(xlabel="model", ylabel="observed", title="sd of each gene's log2 counts")


def _diagnostics(result: Any, figure: Figure) -> None:
    if "sample_stats" not in result.idata.children:
        raise ValueError("An approximation has no chains to diagnose.")
    table, (summary, trace) = result.proportions, _panels(figure, 2, 3.2)
    summary.plot(table["ess_bulk"], table["r_hat"], ".", color=_colour(0), alpha=0.6)
    summary.axhline(1.01, color=_colour(1), linewidth=1)
    summary.axvline(400, color=_colour(1), linewidth=1)
    summary.set(xlabel="bulk effective sample size", ylabel="R-hat", title="every proportion")
    worst = table.loc[table["ess_bulk"].idxmin()]
    draws = result.idata["posterior"]["proportion"].sel(
        mixture=worst["sample"], source=worst["source"]
    )
    for position, chain in enumerate(draws.to_numpy()):
        trace.plot(chain, color=_colour(position), linewidth=0.4, alpha=0.7)
    trace.set(
        xlabel="draw", ylabel=_text(worst["source"]), title=f"slowest: {_text(worst['sample'])}"
    )


def _signatures(result: Any, figure: Figure) -> None:
    sources = list(result._design.sources)
    genes = result.signature_genes(min(10, max(40 // len(sources), 2)))["gene"].tolist()
    (panel,) = _panels(figure, 1, 2.6 + 0.3 * len(sources))
    figure.set_figwidth(_WIDTH)
    if not genes:
        panel.set_axis_off()
        panel.text(0.5, 0.5, "No gene sets a source clearly apart.", ha="center")
        return
    means = result.profiles.set_index(["gene", "source"])["mean"].loc[genes].to_numpy()
    means = np.maximum(means.reshape(len(genes), -1).T, 1)
    image = panel.imshow(means, norm=LogNorm(1, max(means.max(), 10)), cmap="Blues", aspect="auto")
    panel.set_xticks(
        range(len(genes)), [_text(gene) for gene in genes], rotation=90, fontsize="small"
    )
    panel.set_yticks(range(len(sources)), [_text(source) for source in sources])
    # Plain numbers: typesetting powers of ten would take longer than the rest of the figure.
    figure.colorbar(image, label="reads per million", format="%g").minorticks_off()


_FIGURES = {
    function.__name__.lstrip("_"): function
    for function in (_proportions, _agreement, _fit, _predictive, _diagnostics, _signatures)
}


def draw(name: str, result: Any, figure: Figure) -> Figure:
    figure.set_layout_engine("constrained")
    _FIGURES[name](result, figure)
    return figure


def as_png(name: str, result: Any) -> bytes:
    """Without pyplot, so that no window opens and any thread may call it."""
    image = BytesIO()
    draw(name, result, Figure()).savefig(image, format="png", dpi=130)
    return image.getvalue()
