"""report.html: one page that needs no other file, no script and no network."""

from base64 import b64encode
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from bayesops.deconvolution import io
from bayesops.deconvolution.analysis.expression import signature_genes
from bayesops.deconvolution.model.purity import PurityModel
from bayesops.deconvolution.model.specification import Specification
from bayesops.deconvolution.output import figures, fonts, plots
from bayesops.deconvolution.output.checksums import Record

_LISTED_GENES = 20  # the tables beside the report have all


def _write_page(folder: Path, template: str, images: dict[str, bytes], **values: object) -> None:
    environment = Environment(
        loader=PackageLoader("bayesops.deconvolution.output", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    encoded = {name: b64encode(image).decode() for name, image in images.items()}
    page = environment.get_template(template).render(images=encoded, **values)
    (folder / "report.html").write_text(page, "utf-8")


def _least_bfmi(energy: np.ndarray) -> float:
    """The Bayesian fraction of missing information, of the worst chain."""
    return float(((np.diff(energy) ** 2).mean(axis=1) / energy.var(axis=1, ddof=1)).min())


def write_report(
    folder: Path,
    *,
    run: Record,
    font_note: str | None,
    specification: Specification,
    purity: PurityModel | None,
    idata: xr.DataTree,
    proportions: pd.DataFrame,
    sums: pd.DataFrame,
    fit: pd.DataFrame,
    profiles: pd.DataFrame,
) -> None:
    """The folder already holds the figures of the proportions."""
    design, posterior = specification.design, idata["posterior"]
    has_chains, signatures = "sample_stats" in idata.children, signature_genes(profiles)
    signatures["gene"] = io.gene_symbols(signatures["gene"])
    drawn = {
        "fit": plots.fit_scores(Figure(), fit),
        "predictive": plots.predictive(Figure(), idata["predictive_checks"]),
    }
    if has_chains:
        drawn["diagnostics"] = plots.diagnostics(Figure(), proportions, idata)
    if columns := plots.supplied_columns(design, purity):
        drawn["agreement"] = plots.agreement(Figure(), proportions, columns)
    images = {name: figures.rendered(figure)["png"] for name, figure in drawn.items()}
    images |= {n: (folder / f"{n}.png").read_bytes() for n in ("composition", "proportions")}
    if len(signatures):
        figure = plots.signatures(Figure(), profiles)
        images["signatures"] = figures.write(figure, folder, "signatures")
    sources = [
        {
            "name": name,
            "evidence": design.evidence[j].value,
            "pure": int((design.pure_source == j).sum()),
            "factors": int(specification.pilot.ranks[j]),
            "means": proportions["mean"].to_numpy()[j :: len(design.sources)],
        }
        for j, name in enumerate(design.sources)
    ]
    records = proportions.to_dict("records")
    fit = fit.set_index("sample")
    _write_page(
        folder,
        "report.html",
        images,
        run=run,
        font_note=font_note,
        genes=len(design.genes),
        all_genes=len(profiles) // len(sources),
        sources=sources,
        types=run.get("reference_types"),
        scatter=posterior["scatter"].to_numpy() if design.has_anchors else None,
        mixtures=[
            (name, records[n * len(sources) : (n + 1) * len(sources)], fit.loc[name])
            for n, name in enumerate(design.mixtures)
        ],
        sums=sums.to_dict("records"),
        signatures=signatures.to_dict("records"),
        bfmi=_least_bfmi(idata["sample_stats"]["energy"].to_numpy()) if has_chains else None,
    )


def write_comparison_report(
    folder: Path,
    *,
    run: Record,
    images: dict[str, bytes],
    samples: list[str],
    summary: pd.DataFrame,
    expression: pd.DataFrame,
    genes: pd.DataFrame,
    unassigned: pd.DataFrame,
) -> None:
    """The tables have the columns `contrast` and `called`. `unassigned` is a part of `genes`."""
    calls = expression[expression["called"]].sort_values("p_value", kind="stable")
    calls = calls.groupby(["contrast", "source"]).head(_LISTED_GENES)
    names = [*samples, *summary["source"], *run["contrasts"]]
    _write_page(
        folder,
        "comparison.html",
        images,
        run=run,
        font_note=fonts.note_on(names),
        mixtures=len(samples),
        summary=summary.to_dict("records"),
        calls=calls.sort_values(["contrast", "source"], kind="stable").to_dict("records"),
        unassigned=unassigned.nsmallest(_LISTED_GENES, "p_value").to_dict("records"),
        tested=genes["gene"][genes["log2_fold_change"].notna()].nunique(),
        all_genes=genes["gene"].nunique(),
    )
