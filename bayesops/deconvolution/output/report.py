"""report.html: one page that needs no other file, no script and no network."""

from base64 import b64encode
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from bayesops.deconvolution.output import plots

_SCALE_PARAMETERS = {
    "purest": "fraction in the purest sample",
    "scatter": "scatter about the anchors",
}


def _least_bfmi(energy: np.ndarray) -> float:
    """The Bayesian fraction of missing information, of the worst chain."""
    return float(((np.diff(energy) ** 2).mean(axis=1) / energy.var(axis=1, ddof=1)).min())


def render_report(result: Any, proportions_png: bytes) -> str:
    design, posterior = result._design, result.idata["posterior"]
    has_chains = "sample_stats" in result.idata.children
    names = ["fit", "predictive", "signatures"]
    names += ["agreement"] * bool(plots.supplied_columns(result)) + ["diagnostics"] * has_chains
    images = {"proportions": proportions_png} | {name: plots.as_png(name, result) for name in names}
    scale = {
        label: posterior[n].to_numpy()
        for n, label in _SCALE_PARAMETERS.items()
        if n in result._specification.variables
    }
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
    environment = Environment(
        loader=PackageLoader("bayesops.deconvolution.output", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("report.html").render(
        run=result.run,
        font_note=result._font_note,
        genes=len(design.genes),
        all_genes=result.expression.sizes["gene"],
        sources=sources,
        scale=scale,
        mixtures=[
            (name, records[n * len(sources) : (n + 1) * len(sources)], fit.loc[name])
            for n, name in enumerate(design.mixtures)
        ],
        signatures=result.signature_genes().to_dict("records"),
        bfmi=_least_bfmi(result.idata["sample_stats"]["energy"].to_numpy()) if has_chains else None,
        images={name: b64encode(image).decode() for name, image in images.items()},
    )
