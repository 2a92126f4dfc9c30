"""Carry the fitted fractions over to all genes: mean profiles, and each count's parts."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri, softmax

from bayesops.deconvolution.analysis.checks import some_draws
from bayesops.deconvolution.analysis.summary import INTERVAL
from bayesops.deconvolution.inference.pilot.dispersion import update_dispersion
from bayesops.deconvolution.inference.pilot.scoring import update_genes
from bayesops.deconvolution.inputs.cohort import MIXTURE, Cohort
from bayesops.deconvolution.inputs.subsets import log_mean_profile, representative_samples
from bayesops.deconvolution.model.mean import Point, without_factors
from bayesops.deconvolution.model.priors import profile_centre

# Few, since this covers every gene. The dispersions cost most, so later rounds skip them.
_ROUNDS, _DISPERSION_ROUNDS = 7, (0, 1, 2, 4)
_FRACTION_DRAWS = 32  # they only give a variance, so few will do
_LEAST_LEFT = 0.05  # of the mean, in an unknown source
_SAMPLES_AT_ONCE = 16  # so that their arrays stay in the processor's cache


def split_counts(point: Point, counts: np.ndarray) -> np.ndarray:
    """Share each count among the sources, (J, S, G); surprises go to those that vary most."""
    expected = point.expected()
    mean, shares = expected.mean, expected.shares
    common = (1 - point.independence) * point.dispersion.min(axis=0)
    # Each source's covariance with the total, over its own mean.
    response = 1 + mean * (common + shares * (point.dispersion - common)[:, None])
    response /= (shares * response).sum(axis=0)
    exponent = response * np.log((counts + 0.5) / (mean + 0.5))
    parts = shares * np.exp(
        exponent - np.where(shares > 0, exponent, -np.inf).max(axis=0).clip(-50)
    )
    return parts * (counts / parts.sum(axis=0))


def _follow_reference(
    centre: np.ndarray, cohort: Cohort, genes: slice, fractions: np.ndarray
) -> None:
    """Expect each gene to differ between the types as it does in the reference.

    `centre` comes as the cohort's mean, which the blend at these mean `fractions` keeps. An unknown
    source is expected to have what the types leave of it.
    """
    assert cohort.atlas is not None
    rows, n_cell_types = cohort.atlas.rows, cohort.n_cell_types
    atlas = cohort.atlas.of_genes(np.flatnonzero((genes.start <= rows) & (rows < genes.stop)))
    places = atlas.rows - genes.start
    of_types = bulk = np.exp(centre[0, places])
    blend = fractions[:n_cell_types] @ atlas.profile
    if n_cell_types < len(fractions):
        of_types = np.minimum(blend, (1 - _LEAST_LEFT * fractions[n_cell_types]) * bulk)
        centre[n_cell_types, places] = np.log((bulk - of_types) / fractions[n_cell_types])
    centre[:n_cell_types, places] = np.log(atlas.profile * of_types / blend)


def _fit_profiles(
    cohort: Cohort,
    genes: slice,
    rows: np.ndarray,
    abundance: np.ndarray,
    moves: np.ndarray,
    independence: float,
) -> tuple[Point, np.ndarray]:
    """The profiles given the abundances, and their logs' sd; `moves` are relative errors."""
    counts, totals = cohort.counts_of(genes, rows), cohort.totals[rows]
    pure_source = cohort.pure_source[rows]
    is_mixture = pure_source == MIXTURE
    centre = profile_centre(cohort, cohort.marker_source[genes], counts, totals, is_mixture)
    if cohort.n_cell_types:
        _follow_reference(centre, cohort, genes, softmax(abundance, axis=1).mean(axis=0))
    point = without_factors(abundance[rows], centre.copy())
    point.independence = independence
    for j in np.setdiff1d(pure_source, MIXTURE):
        point.profile[j] = log_mean_profile(counts[pure_source == j], totals[pure_source == j])
    for round_ in range(_ROUNDS):
        covariance = update_genes(point, counts, centre)
        if round_ in _DISPERSION_ROUNDS:
            update_dispersion(point, counts, covariance)
    # To first order, how the profiles would follow other draws of the fractions.
    expected = point.expected()
    profile, weights = np.exp(point.profile), expected.information / expected.mean**2
    abundances = np.exp(point.abundance)
    pairs = abundances[:, :, None, None] * (abundances[:, :, None] * moves[rows])[:, None]
    sums = (weights.T @ pairs.reshape(len(rows), -1)).reshape(-1, *pairs.shape[1:])
    changes = covariance @ (np.einsum("gjkd,kg->gjd", sums, profile) * profile.T[:, :, None])
    variance = changes.var(axis=2) + np.diagonal(covariance, axis1=1, axis2=2)
    return point, np.sqrt(variance.T)


def infer_expression(
    cohort: Cohort,
    posterior: xr.Dataset,
    independence: float,
    threads: int,
    advance: Callable[[int], None],
) -> tuple[pd.DataFrame, xr.DataArray]:
    """The table of mean profiles, and the counts of each source in each mixture."""
    mixtures, sources = np.flatnonzero(cohort.is_mixture), len(cohort.sources)
    fractions = np.eye(sources)[cohort.pure_source]
    fractions[mixtures] = posterior["read_fraction"].mean(("chain", "draw"))
    draws = some_draws(posterior[["read_fraction"]], _FRACTION_DRAWS)["read_fraction"].to_numpy()
    moves = np.zeros((*fractions.shape, len(draws)))
    moves[mixtures] = (draws / fractions[mixtures] - 1).transpose(1, 2, 0)
    with np.errstate(divide="ignore"):
        abundance = np.log(fractions * cohort.totals[:, None])
    rows = representative_samples(cohort)
    log_mean, log_sd = np.empty((2, sources, len(cohort.genes)))
    parts = np.empty((sources, len(cohort.genes), len(mixtures)), "float32")

    def fill(genes: slice) -> int:
        point, log_sd[:, genes] = _fit_profiles(cohort, genes, rows, abundance, moves, independence)
        log_mean[:, genes] = point.profile
        counts = cohort.counts_of(genes, mixtures)
        for first in range(0, len(mixtures), _SAMPLES_AT_ONCE):
            place = slice(first, first + _SAMPLES_AT_ONCE)
            these = without_factors(abundance[mixtures[place]], point.profile)
            these.dispersion, these.independence = point.dispersion, independence
            split = split_counts(these, counts[place])
            parts[:, genes, place] = split.transpose(0, 2, 1)
        return genes.stop

    with ThreadPoolExecutor(threads) as pool:
        for done in pool.map(fill, cohort.gene_chunks()):
            advance(done)

    # The prior's pseudo-counts must not make a gene without any read look expressed.
    has_reads = cohort.counts.max(axis=1) > 0
    lower, upper = (np.exp(log_mean + ndtri(q) * log_sd) for q in INTERVAL)
    columns = {"mean": np.exp(log_mean) * has_reads, "lower": lower * has_reads, "upper": upper}
    index = pd.MultiIndex.from_product([cohort.genes, cohort.sources])
    profiles = pd.DataFrame({name: 1e6 * v.T.ravel() for name, v in columns.items()}, index)
    coords = {
        "source": list(cohort.sources),
        "gene": list(cohort.genes),
        "sample": list(cohort.mixtures),
    }
    return profiles.reset_index(), xr.DataArray(parts, coords, list(coords), name="expression")


def signature_genes(profiles: pd.DataFrame, count: int = 10) -> pd.DataFrame:
    """For each source, the genes whose interval lies furthest above every other source's."""
    sources = profiles["source"].unique()
    mean, lower, upper = (
        profiles[c].to_numpy().reshape(-1, len(sources)) for c in ("mean", "lower", "upper")
    )
    genes, tables = profiles["gene"].to_numpy()[:: len(sources)], []
    for j, source in enumerate(sources):
        # One read per million keeps genes that are nearly absent everywhere from leading.
        margin = (lower[:, j] + 1) / (np.delete(upper, j, axis=1).max(axis=1) + 1)
        best = np.argsort(-margin, kind="stable")[: min(count, (margin > 1).sum())]
        columns = {"cpm": mean[best, j], "next_cpm": np.delete(mean[best], j, axis=1).max(axis=1)}
        tables.append(pd.DataFrame({"source": source, "gene": genes[best], **columns}))
    return pd.concat(tables, ignore_index=True)
