"""Split tumours into tumour and normal tissue, with the model of Otto's thesis.

Run `python models/tumour_deconvolution.py`, perhaps with `--method advi` or `--device cuda`.
The multinomial allows no noise beyond counting, so for real cohorts use `bayesops.deconvolve`.
"""

import argparse
from typing import NamedTuple

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
from matplotlib.figure import Figure
from scipy.special import softmax
from sklearn.cluster import KMeans
from xarray import DataTree

import bayesops as bo

PATHOLOGIST = 10  # the concentration of the Beta prior: an sd of 0.15 at a half


def principal_components(counts: np.ndarray, rank: int) -> tuple[np.ndarray, ...]:
    """Log-ratio counts as offset + scores @ basis, with scores of unit variance."""
    ratios = np.log(counts + 1)
    ratios -= ratios.mean(axis=1, keepdims=True)
    offset, scale = ratios.mean(axis=0), np.sqrt(len(counts))
    left, strengths, right = np.linalg.svd(ratios - offset, full_matrices=False)
    return offset, left[:, :rank] * scale, strengths[:rank, None] * right[:rank] / scale


def subtypes(name: str, scores: np.ndarray, count: int, pure: bool) -> dict[str, pt.TensorLike]:
    """A Gaussian mixture near the scores' clusters. Its means' priors keep labels from swapping."""
    centres = KMeans(count, random_state=0, n_init=10).fit(scores).cluster_centers_
    sd = pm.LogNormal.dist(np.log(0.3), 1)
    parameters = {
        "weights": pm.Dirichlet(f"{name}_weights", np.full(count, 5.0)),
        "means": pm.Normal(f"{name}_means", centres, 0.3 if pure else 1),
        "chol": [
            pm.LKJCholeskyCov(f"{name}_chol_{m}", n=scores.shape[1], eta=4, sd_dist=sd)[0]
            for m in range(count)
        ],
    }
    if pure:
        bo.GaussianMixture(f"{name}_references", **parameters, observed=scores)
    return parameters


def build_model(
    counts: np.ndarray,
    estimate: np.ndarray,
    normals: np.ndarray,
    tumours: np.ndarray | None = None,
    rank: int = 3,
    components: int = 2,
    device: str | None = None,
) -> pm.Model:
    """`counts` are the biopsies', and `estimate` the pathologist's purity of each.

    `normals` and `tumours` are pure samples from any patients; without `tumours`, the biopsies
    alone show what tumours are like. All counts are samples x genes.
    """
    offset, scores, basis = principal_components(
        np.vstack([normals, counts if tumours is None else tumours]), rank
    )
    of_normals, of_tumours = np.split(scores, [len(normals)])
    coords = {"biopsy": range(len(counts)), "component": range(rank)}
    with bo.use_device(device), pm.Model(coords=coords) as model:
        tumour = subtypes("tumour", of_tumours, components, pure=tumours is not None)
        normal = subtypes("normal", of_normals, components, pure=True)
        start = of_tumours if tumours is None else None
        latents = [
            bo.GaussianMixture("tumour", **tumour, dims=tuple(coords), initval=start),
            bo.GaussianMixture("normal", **normal, dims=tuple(coords)),
        ]
        purity = pm.Beta(
            "purity", 1 + PATHOLOGIST * estimate, 1 + PATHOLOGIST * (1 - estimate), dims="biopsy"
        )
        weights = pt.stack([purity, 1 - purity], axis=1)
        logp = bo.ops.mixture_logp(
            counts, weights, offset, pt.stack(latents, axis=1), basis, log_jacobian=True
        )
        pm.Potential("counts", logp, dims="biopsy")
    return model


def safe_to_jitter(model: pm.Model) -> set[pt.TensorVariable]:
    """Jittered latents can start with the tissues swapped, which is a mode of its own."""
    steady = {model[name] for name in ("tumour", "normal", "tumour_means", "normal_means")}
    return set(model.free_RVs) - steady


class Cohort(NamedTuple):
    counts: np.ndarray
    estimate: np.ndarray
    normals: np.ndarray
    tumours: np.ndarray
    purity: np.ndarray


def simulate(samples: int, genes: int, rng: np.random.Generator) -> Cohort:
    """Tumour and normal tissue lie apart along one axis, and each has two kinds along another."""
    level, directions = rng.normal(0, 0.7, genes), rng.normal(size=(3, genes))

    def profiles(centre: list[float], kind: list[float]) -> np.ndarray:
        latents = rng.normal(centre, 0.1, (samples, 3)) + rng.choice([-1, 1], (samples, 1)) * kind
        return softmax(level + latents @ directions, axis=1)

    tumour, normal = ([0.5, 0, 0], [0, 0.2, 0]), ([-0.5, 0, 0], [0, 0, 0.15])
    purity = rng.beta(3, 2, samples)
    mixed = purity[:, None] * profiles(*tumour) + (1 - purity[:, None]) * profiles(*normal)
    return Cohort(
        rng.multinomial(100 * genes, mixed),
        rng.binomial(PATHOLOGIST, purity) / PATHOLOGIST,
        rng.multinomial(1000 * genes, profiles(*normal)),
        rng.multinomial(1000 * genes, profiles(*tumour)),
        purity,
    )


def plot(cohort: Cohort, purity: np.ndarray) -> Figure:
    figure, axis = plt.subplots(figsize=(4.5, 4.2), layout="constrained")
    axis.plot([0, 1], [0, 1], "k:")
    axis.plot(cohort.purity, cohort.estimate, "x", color="grey", label="Pathologist")
    axis.vlines(cohort.purity, *np.quantile(purity, [0.05, 0.95], axis=1))
    axis.plot(cohort.purity, purity.mean(axis=1), "o", label="Posterior, with 90% interval")
    axis.set(xlabel="True purity", ylabel="Estimated purity")
    axis.legend()
    return figure


def main(
    method: str = "nuts",
    pure_tumours: bool = True,
    samples: int = 40,
    genes: int = 300,
    draws: int = 1000,
    device: str | None = None,
    figure: str = "tumour_deconvolution.png",
) -> tuple[DataTree, dict[str, float]]:
    cohort = simulate(samples, genes, np.random.default_rng(0))
    model = build_model(*cohort[:3], cohort.tumours if pure_tumours else None, device=device)
    if method == "nuts":
        compiled = nutpie.compile_pymc_model(model, jitter_rvs=safe_to_jitter(model))
        idata = nutpie.sample(compiled, draws=draws, chains=4, seed=0, progress_bar=False)
    else:
        optimizer = pm.adam(learning_rate=0.005)
        fit = pm.fit(10_000, model=model, obj_optimizer=optimizer, random_seed=0, progressbar=False)
        idata = fit.sample(draws, random_seed=0)
    # ADVI's draws are independent, whatever their quality: R-hat and ESS would say nothing.
    kind = "all" if method == "nuts" else "stats"
    summary = az.summary(idata, var_names="purity", kind=kind, round_to=3)
    print(summary.describe().loc[["min", "50%", "max"]].to_string())

    purity = az.extract(idata, var_names="purity").values
    lower, upper = np.quantile(purity, [0.05, 0.95], axis=1)
    scores = {
        "RMSE of the pathologist": np.sqrt(np.mean((cohort.estimate - cohort.purity) ** 2)),
        "RMSE of the posterior mean": np.sqrt(np.mean((purity.mean(1) - cohort.purity) ** 2)),
        "Purities inside their 90% interval": np.mean(
            (lower < cohort.purity) & (cohort.purity < upper)
        ),
    }
    if method == "nuts":
        scores["Divergences"] = int(idata.sample_stats["diverging"].sum())
    print(*(f"{name}: {score:.3g}" for name, score in scores.items()), sep="\n")
    plot(cohort, purity).savefig(figure)
    return idata, scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--method", choices=["nuts", "advi"])
    parser.add_argument("--no-pure-tumours", dest="pure_tumours", action="store_false")
    parser.add_argument("--samples", type=int, help="biopsies, and references of each kind")
    parser.add_argument("--genes", type=int)
    parser.add_argument("--draws", type=int)
    parser.add_argument("--device", help="cpu, cuda[:n] or opencl[:n]")
    parser.add_argument("--figure")
    main(**vars(parser.parse_args()))
