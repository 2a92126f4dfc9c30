"""How well the model fits each sample, and whether it would produce counts like these."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from bayesops.deconvolution.analysis.summary import INTERVAL
from bayesops.deconvolution.inputs.subsets import evenly_spaced
from bayesops.deconvolution.model.mean import Point
from bayesops.deconvolution.model.specification import COUNT_VARIABLES, Specification

_GREATEST_SQUARE = 25.0  # a sample is judged by many genes, not by one
# An outlier must be both rare and clearly worse: in a uniform cohort, the sds are tiny.
_OUTLIER_DEVIATIONS, _OUTLIER_RATIO = 4.0, 1.5
_SD_PER_MAD = 1.4826  # a normal's sd, over its median absolute deviation
_REPLICATES, _BINS = 40, 30  # enough to draw a 90% band around a histogram
_CHECKED_COUNTS, _CHECKED_SAMPLES = 200_000, (50, 300)  # bound the time for a large cohort


def fit_scores(point: Point, counts: np.ndarray) -> np.ndarray:
    """Each sample's mean squared Pearson residual: about 1 where the model holds."""
    expected = point.expected()
    return np.minimum(expected.score(counts) ** 2 / expected.information, _GREATEST_SQUARE).mean(1)


def outlier_threshold(scores: np.ndarray) -> float:
    logs = np.log(np.maximum(scores, 1e-12))
    robust_sd = _SD_PER_MAD * np.median(np.abs(logs - np.median(logs)))
    unusual = np.median(logs) + _OUTLIER_DEVIATIONS * robust_sd
    return float(max(np.exp(unusual), _OUTLIER_RATIO * max(np.median(scores), 1)))


def fit_table(
    samples: Iterable[str], sources: Iterable[str], scores: np.ndarray, threshold: float
) -> pd.DataFrame:
    columns = {"sample": list(samples), "source": list(sources), "score": scores}
    return pd.DataFrame(columns | {"outlier": scores > threshold})


def _points(specification: Specification, draws: xr.Dataset) -> Iterator[Point]:
    arrays = {
        name: draws[name].to_numpy() for name in COUNT_VARIABLES if name in specification.variables
    }
    for number in range(draws.sizes["thinned"]):
        values = {name: array[number] for name, array in arrays.items()}
        values = {name: np.ones(specification.shape_of(name)) for name in COUNT_VARIABLES} | values
        values |= {name: np.log(values[name]) for name in ("abundance", "reference_abundance")}
        yield specification.with_own_noise(specification.point_at(values))


def some_draws(posterior: xr.Dataset, count: int) -> xr.Dataset:
    """Evenly spaced draws of all chains, along one axis named "thinned"."""
    length = posterior.sizes["draw"]
    chain, draw = np.divmod(
        evenly_spaced(np.arange(posterior.sizes["chain"] * length), count), length
    )
    return posterior.isel(chain=xr.Variable("thinned", chain), draw=xr.Variable("thinned", draw))


def check_fit(
    specification: Specification, posterior: xr.Dataset, seed: int
) -> tuple[pd.DataFrame, xr.Dataset]:
    """The fit table, and summaries of observed and replicated counts of the mixtures."""
    rng, draws = np.random.default_rng(seed), some_draws(posterior, _REPLICATES)
    design = specification.design
    checked = np.clip(_CHECKED_COUNTS // len(design.genes), *_CHECKED_SAMPLES)
    rows = evenly_spaced(np.flatnonzero(design.is_mixture), int(checked))
    # Edges lie between whole counts, or the lowest bins would be empty by turns.
    edges = np.geomspace(1, 2 * design.counts[rows].max() + 2, _BINS + 1)
    edges = np.log10(np.unique(edges.round()) - 0.5)
    depth = design.totals[rows, None] / np.median(design.totals[rows])

    def statistics(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.histogram(np.log10(counts + 1), edges)[0], np.log2(counts / depth + 1).std(axis=0)

    scores, replicated = [], []
    for number, point in enumerate(_points(specification, draws)):
        if number % 5 == 0:
            scores.append(fit_scores(point, design.counts))
        expected = point.of_samples(rows).expected()
        rate = expected.mean * rng.gamma(1 / expected.dispersion, expected.dispersion)
        replicated.append(statistics(rng.poisson(rate)))

    arrays: dict[str, tuple[Sequence[str], np.ndarray]] = {}
    observed = statistics(design.counts[rows])
    for n, (name, axis) in enumerate([("histogram", "log10_count"), ("gene_sd", "gene")]):
        band = np.quantile([r[n] for r in replicated], [INTERVAL[0], 0.5, INTERVAL[1]], axis=0)
        arrays |= {name: (axis, observed[n]), f"replicated_{name}": (("quantile", axis), band)}
    coords = {
        "log10_count": (edges[1:] + edges[:-1]) / 2,
        "bin_width": ("log10_count", np.diff(edges)),
        "gene": list(design.genes),
        "quantile": [INTERVAL[0], 0.5, INTERVAL[1]],
    }
    score = np.mean(scores, axis=0)
    sources = np.append(design.sources, "")[design.pure_source]
    table = fit_table(design.samples, sources, score, outlier_threshold(score))
    return table, xr.Dataset(arrays, coords)
