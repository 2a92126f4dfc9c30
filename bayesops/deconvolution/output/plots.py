"""Figures of a fit. Each function sizes and fills the figure that it is given."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from bayesops.deconvolution import io
from bayesops.deconvolution.analysis.expression import signature_genes
from bayesops.deconvolution.inference.posterior.convergence import ESS_AT_LEAST, r_hat_limit
from bayesops.deconvolution.inputs.design import Design
from bayesops.deconvolution.inputs.signature import to_fraction
from bayesops.deconvolution.model.purity import PurityModel
from bayesops.deconvolution.output.figures import WIDTH, colour, lines_of, one_line, panels, text


class Supplied(NamedTuple):
    """An `estimate_` or `known_` column of the sheet."""

    header: str
    source: int
    values: np.ndarray


def supplied_columns(design: Design, purity: PurityModel | None) -> list[Supplied]:
    """Those with a value in them."""
    if purity:
        tumour = int(purity.is_tumour.argmax())
        return [
            Supplied(f"{kind}_{design.sources[tumour]}", tumour, to_fraction(angles))
            for kind, angles in (("estimate", purity.estimates), ("known", purity.known))
            if np.isfinite(angles).any()
        ]
    return [
        Supplied(f"{kind}_{source}", j, table[:, j])
        for kind, table in (("estimate", design.estimates), ("known", design.known))
        for j, source in enumerate(design.sources)
        if np.isfinite(table[:, j]).any()
    ]


def agreement(figure: Figure, proportions: pd.DataFrame, columns: list[Supplied]) -> Figure:
    if not columns:
        raise ValueError(
            "There is nothing to compare: the sheet has no estimate_ or known_ values."
        )
    sources = proportions["source"].nunique()
    for panel, (header, j, given) in zip(
        panels(figure, len(columns), 3.6, 3), columns, strict=True
    ):
        rows = np.isfinite(given)
        table, given = proportions[j::sources][rows], given[rows]
        faint, shade = min(0.7, 25 / len(given)), colour(j, sources)
        panel.axline((0, 0), (1, 1), color="0.7", linewidth=1)
        panel.vlines(given, table["lower"], table["upper"], color=shade, alpha=faint)
        panel.plot(given, table["mean"], "o", color=shade, markersize=3.5, alpha=0.7)
        title = f"{len(given)} samples"
        if len(given) > 2 and np.ptp(given) > 0:
            title += f", r = {np.corrcoef(given, table['mean'])[0, 1]:.2f}"
        panel.set(xlabel=text(header), ylabel="inferred", title=title, aspect=1)
        panel.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return figure


def fit_scores(figure: Figure, fit: pd.DataFrame) -> Figure:
    fit = fit.sort_values("score").reset_index(drop=True)
    (panel,) = panels(figure, 1, 3.2)
    figure.set_figwidth(WIDTH)
    panel.axhline(1, color="0.7", linewidth=1)
    kinds = {"mixture": fit["source"] == "", "pure sample": fit["source"] != ""}
    for position, (label, rows) in enumerate(kinds.items()):
        if rows.any():
            panel.plot(
                fit.index[rows] + 1,
                fit["score"][rows],
                "o",
                color=colour(2 * position),
                markersize=3.5,
                label=label,
            )
    if len(outliers := fit[fit["outlier"]]):
        panel.plot(
            outliers.index + 1,
            outliers["score"],
            "o",
            color=colour(1),
            fillstyle="none",
            markersize=9,
            label="outlier",
        )
        worst = outliers.iloc[-1]
        panel.annotate(
            text(worst["sample"]),
            (len(fit), worst["score"]),
            (-9, 0),
            textcoords="offset points",
            ha="right",
            va="center",
        )
    panel.set(xlabel="samples, in rising order of score", ylabel="fit score (1 is as expected)")
    panel.set_ylim(0, max(2, 1.1 * fit["score"].max()))
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.legend(frameon=False, loc="upper left")
    return figure


def predictive(figure: Figure, checks: xr.DataTree) -> Figure:
    # A gene has no spread in one mixture.
    histogram, *others = panels(figure, 1 + bool(checks["gene_sd"].any()), 3.4)
    counts, observed = checks["log10_count"].to_numpy(), checks["histogram"].to_numpy()
    # Low bins hold whole counts and so differ in width: raw tallies would look jagged.
    widths = np.asarray(checks.get("bin_width", np.gradient(counts)))
    edges = counts[0] - widths[0] / 2 + np.append(0, widths.cumsum())
    area = widths * observed.sum()
    low, _, high = checks["replicated_histogram"].to_numpy() / area
    histogram.stairs(
        high, edges, baseline=low, fill=True, color=colour(0), alpha=0.4, label="model, 90%"
    )
    histogram.plot(counts, observed / area, "k.", label="observed")
    histogram.set(xlabel="log10(count + 1)", ylabel="density in the mixtures")
    histogram.legend(frameon=False)
    for spread in others:
        spread.axline((0, 0), slope=1, color="0.7", linewidth=1)
        spread.plot(
            checks["replicated_gene_sd"][1], checks["gene_sd"], ".", color=colour(0), alpha=0.4
        )
        spread.set(xlabel="model", ylabel="observed", title="sd of each gene's log2 counts")
    return figure


def diagnostics(figure: Figure, table: pd.DataFrame, idata: xr.DataTree) -> Figure:
    """`table` is that of the proportions."""
    if "sample_stats" not in idata.children:
        raise ValueError("An approximation has no chains to diagnose.")
    *others, trace = panels(figure, 1 + bool(table["r_hat"].notna().any()), 3.2)
    for summary in others:  # one chain has no R-hat
        summary.plot(table["ess_bulk"], table["r_hat"], ".", color=colour(0), alpha=0.6)
        limit = r_hat_limit(len(table), idata["posterior"].sizes["chain"])
        summary.axhline(limit, color=colour(1), linewidth=1)
        summary.axvline(ESS_AT_LEAST, color=colour(1), linewidth=1)
        summary.set(xlabel="bulk effective sample size", ylabel="R-hat", title="every proportion")
    worst = table.loc[table["ess_bulk"].idxmin()]
    draws = idata["posterior"]["proportion"].sel(mixture=worst["sample"], source=worst["source"])
    for position, chain in enumerate(draws.to_numpy()):
        trace.plot(chain, color=colour(position), linewidth=0.4, alpha=0.7)
    trace.set(
        xlabel="draw", ylabel=text(worst["source"]), title=f"slowest: {text(worst['sample'])}"
    )
    return figure


def signatures(figure: Figure, profiles: pd.DataFrame) -> Figure:
    sources = profiles["source"].unique()
    genes = signature_genes(profiles, min(10, max(40 // len(sources), 2)))["gene"].tolist()
    names = [text(source) for source in sources]
    (panel,) = panels(figure, 1, 2.2 + 0.22 * lines_of(names) * len(sources))
    figure.set_figwidth(WIDTH)
    if not genes:
        panel.set_axis_off()
        panel.text(0.5, 0.5, "No gene sets a source clearly apart.", ha="center")
        return figure
    means = profiles.set_index(["gene", "source"])["mean"].loc[genes].to_numpy()
    means = np.maximum(means.reshape(len(genes), -1).T, 1)
    image = panel.imshow(means, norm=LogNorm(1, max(means.max(), 10)), cmap="Blues", aspect="auto")
    panel.set_xticks(
        range(len(genes)),
        [one_line(gene) for gene in io.gene_symbols(genes)],
        rotation=90,
        fontsize="small",
    )
    panel.set_yticks(range(len(sources)), names)
    # Plain numbers: typesetting powers of ten would take longer than the rest of the figure.
    figure.colorbar(image, label="reads per million", format="%g").minorticks_off()
    return figure
