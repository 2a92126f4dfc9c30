"""report.html: one page that needs no other file, no script and no network."""

from base64 import b64encode
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from bayesops.deconvolution import io
from bayesops.deconvolution.output import comparison_plots, figures, fonts, plots
from bayesops.deconvolution.output.comparison import UNASSIGNED, Comparison
from bayesops.deconvolution.output.result import Deconvolution

_LISTED_GENES = 20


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


def write_report(result: Deconvolution, folder: Path) -> None:
    """The folder already holds the figures of the proportions."""
    design, posterior = result._design, result.idata["posterior"]
    has_chains, signatures = "sample_stats" in result.idata.children, result.signature_genes()
    signatures["gene"] = io.gene_symbols(signatures["gene"])
    names = ["fit", "predictive"]
    if has_chains:
        names.append("diagnostics")
    if plots.supplied_columns(result):
        names.append("agreement")
    images = {name: figures.rendered(plots.draw(name, result, Figure()))["png"] for name in names}
    images |= {n: (folder / f"{n}.png").read_bytes() for n in ("composition", "proportions")}
    if len(signatures):
        figure = plots.draw("signatures", result, Figure())
        images["signatures"] = figures.write(figure, folder, "signatures")
    sources = [
        {
            "name": name,
            "evidence": design.evidence[j].value,
            "pure": int((design.pure_source == j).sum()),
            "factors": int(result._specification.pilot.ranks[j]),
            "means": result.proportions["mean"].to_numpy()[j :: len(design.sources)],
        }
        for j, name in enumerate(design.sources)
    ]
    records = result.proportions.to_dict("records")
    fit = result.fit.set_index("sample")
    _write_page(
        folder,
        "report.html",
        images,
        run=result.run,
        font_note=result._font_note,
        genes=len(design.genes),
        all_genes=result.expression.sizes["gene"],
        sources=sources,
        scatter=posterior["scatter"].to_numpy() if design.has_anchors else None,
        mixtures=[
            (name, records[n * len(sources) : (n + 1) * len(sources)], fit.loc[name])
            for n, name in enumerate(design.mixtures)
        ],
        sums=result.sums.to_dict("records"),
        signatures=signatures.to_dict("records"),
        bfmi=_least_bfmi(result.idata["sample_stats"]["energy"].to_numpy()) if has_chains else None,
    )


def write_comparison_report(comparison: Comparison, folder: Path) -> None:
    """With its figures, in every format."""
    genes, expression = map(comparison._labelled, (comparison.genes, comparison.expression))
    tested = genes["gene"][genes["log2_fold_change"].notna()].nunique()
    drawn = ["composition", "groups", "volcano"] if tested else ["composition", "groups"]
    images = {
        name: figures.write(getattr(comparison_plots, name)(comparison, Figure()), folder, name)
        for name in drawn
    }
    calls = expression[expression["called"]].sort_values("p_value", kind="stable")
    calls = calls.groupby(["contrast", "source"]).head(_LISTED_GENES)
    unassigned = genes[genes["changed_in"] == UNASSIGNED].nsmallest(_LISTED_GENES, "p_value")
    samples = comparison.fractions["sample"].unique()
    names = [*samples, *comparison.composition["source"], *comparison.run["contrasts"]]
    _write_page(
        folder,
        "comparison.html",
        images,
        run=comparison.run,
        font_note=fonts.note_on(names),
        mixtures=len(samples),
        summary=comparison._summary().to_dict("records"),
        calls=calls.sort_values(["contrast", "source"], kind="stable").to_dict("records"),
        unassigned=unassigned.to_dict("records"),
        tested=tested,
        all_genes=genes["gene"].nunique(),
    )
