"""report.html: one page that needs no other file, no script and no network."""

from base64 import b64encode
from typing import Any

import arviz as az
from jinja2 import Environment, PackageLoader, StrictUndefined

from bayesops.deconvolution import plots

_SCALE_PARAMETERS = {
    "purest": "fraction in the purest sample",
    "scatter": "scatter about the anchors",
}


def render_report(result: Any) -> str:
    design, posterior = result._design, result.idata["posterior"]
    has_chains = "sample_stats" in result.idata.children
    names = ["proportions", "fit", "predictive", "signatures"]
    names += ["agreement"] * bool(plots.supplied_columns(result)) + ["diagnostics"] * has_chains
    scale = {
        label: posterior[n].to_numpy() for n, label in _SCALE_PARAMETERS.items() if n in posterior
    }
    sources = [
        {
            "name": name,
            "evidence": design.evidence[j].value,
            "pure": int((design.pure_source == j).sum()),
            "factors": int(design.pilot.ranks[j]),
            "means": result.proportions["mean"].to_numpy()[j :: len(design.sources)],
        }
        for j, name in enumerate(design.sources)
    ]
    records = result.proportions.to_dict("records")
    fit = result.fit.set_index("sample")
    environment = Environment(
        loader=PackageLoader("bayesops.deconvolution", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("report.html").render(
        run=result.run,
        genes=len(design.genes),
        all_genes=result.expression.sizes["gene"],
        sources=sources,
        scale=scale,
        mixtures=[
            (name, records[n * len(sources) : (n + 1) * len(sources)], fit.loc[name])
            for n, name in enumerate(design.mixtures)
        ],
        signatures=result.signature_genes().to_dict("records"),
        bfmi=float(az.bfmi(result.idata)["energy"].min()) if has_chains else None,
        images={name: b64encode(plots.as_png(name, result)).decode() for name in names},
    )
