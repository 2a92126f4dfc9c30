"""What the files of a result of format 1, which has no checksums, can tell about each other.

Each check raises ValueError with the cause.
"""

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayesops.deconvolution.analysis.summary import summarise
from bayesops.deconvolution.inference.pilot.dispersion import GREATEST_DISPERSION, LEAST_DISPERSION
from bayesops.deconvolution.model import scale
from bayesops.deconvolution.model.mean import all_abundances
from bayesops.deconvolution.model.specification import Specification
from bayesops.deconvolution.output import design_group

# Distances of a log profile's draws from their chain's median.
_WELL_KNOWN_WITHIN, _NEVER_BEYOND = 0.05, 3.0
_NO_LOGARITHM = 1e5  # only damaged bytes give a log profile this large
_SUMMARY = ["mean", "sd", "lower", "upper"]


def _require(holds: ArrayLike, cause: str) -> None:
    if not np.all(holds):
        raise ValueError(cause)


def _same_labels(table: pd.DataFrame, expected: pd.MultiIndex) -> None:
    _require(len(table) == len(expected), f"it has {len(table)} rows, not {len(expected)}")
    _require(
        list(pd.MultiIndex.from_frame(table[list(expected.names)])) == list(expected),
        "its names differ from the other files'",
    )


def _check_design(specification: Specification) -> None:
    design, pilot = specification.design, specification.pilot
    _require(design.counts == design.observed, "its two copies of the counts differ")
    _require(design.totals >= design.counts.sum(axis=1) * (1 - 1e-9), "its library sizes are off")
    _require(
        (pilot.dispersion >= LEAST_DISPERSION) & (pilot.dispersion <= GREATEST_DISPERSION),
        "its dispersions are off",
    )
    # The pilot fit explains each sample's reads.
    ratio = pilot.expected().mean.sum(axis=1) / design.counts.sum(axis=1)
    _require(np.abs(np.log(np.median(ratio))) < 1, "its pilot fit does not match its counts")
    _require(np.isfinite(ratio), "its pilot fit is not finite")


def check_posterior(idata: xr.DataTree) -> Specification:
    specification = design_group.from_groups(idata)
    _check_design(specification)
    draws = {name: idata["posterior"][name].to_numpy() for name in specification.variables}
    _require([np.isfinite(values).all() for values in draws.values()], "some draws are not finite")

    profile = draws["log_profile"]
    distance = np.abs(profile - np.median(profile, axis=1, keepdims=True))
    well_known = np.median(distance, axis=1, keepdims=True) < _WELL_KNOWN_WITHIN
    # A short run may have stood still before it found its way, so only a lone draw counts.
    is_far = well_known & (distance > _NEVER_BEYOND)
    is_near = distance < _NEVER_BEYOND / 3
    is_lone = is_far[:, 1:-1] & is_near[:, 2:] & is_near[:, :-2]
    _require(
        ~is_lone & (np.abs(profile[:, 1:-1]) < _NO_LOGARITHM),
        "some draws of log_profile are astray",
    )
    _require((profile == 0).sum() < 4, "some draws of log_profile are blank")

    data = specification.data
    derived = scale.derived_variables(np, data.scale, all_abundances(np, draws, data.pure), draws)
    for name, values in derived.items():
        _require(
            np.isclose(idata["posterior"][name], values, rtol=1e-3),
            f"{name} does not follow from the other draws",
        )
    _, expected = scale.fractions(np, data.scale.unknown, draws["abundance"], draws | derived)
    proportions = scale.proportions(np, data.scale.alike, expected, draws | derived)
    _require(
        np.abs(proportions - idata["posterior"]["proportion"]) < 1e-3,
        "proportion does not follow from the other draws",
    )
    return specification


def check_proportions(table: pd.DataFrame, samples: pd.Index, draws: xr.DataArray | None) -> None:
    """`draws` is None for the scores of new samples."""
    sources = table["source"].unique() if draws is None else draws["source"].to_numpy()
    _same_labels(table, pd.MultiIndex.from_product([samples, sources], names=["sample", "source"]))
    numbers = table[_SUMMARY].to_numpy(float)
    _require((numbers >= 0) & (numbers <= 1 + 1e-9), "a fraction is not between 0 and 1")
    sums = numbers[:, 0].reshape(len(samples), -1).sum(axis=1)
    _require(np.isclose(sums, 1), "a sample's fractions do not add up to 1")
    if draws is not None:
        expected = summarise(draws, from_chains=False)[_SUMMARY]
        _require(np.isclose(numbers, expected), "it differs from the draws in posterior.nc")


def check_fit(table: pd.DataFrame, samples: pd.Index) -> None:
    _same_labels(table, pd.MultiIndex.from_arrays([samples], names=["sample"]))
    _require(table["score"].to_numpy(float) >= 0, "a score is missing or negative")
    _require(table["outlier"].dtype == bool, "the column outlier is not True or False")


def check_expression(expression: xr.DataArray, specification: Specification) -> None:
    design = specification.design
    _require(expression >= 0, "a count is missing or negative")
    totals = expression.sum("source", dtype=float).sel(sample=list(design.mixtures))
    _require(
        np.isclose(totals.sum("gene"), design.totals[design.is_mixture], rtol=1e-4),
        "it does not add up to the library sizes",
    )
    fitted = totals.sel(gene=list(design.genes)).to_numpy().T
    _require(
        np.isclose(fitted, design.counts[design.is_mixture], rtol=1e-4),
        "it does not add up to the counts in posterior.nc",
    )


def check_profiles(table: pd.DataFrame, genes: np.ndarray, sources: pd.Index) -> None:
    _same_labels(table, pd.MultiIndex.from_product([genes, sources], names=["gene", "source"]))
    lower, mean, upper = (table[name].to_numpy(float) for name in ("lower", "mean", "upper"))
    _require((lower >= 0) & (lower <= mean) & (mean <= upper), "a mean lies outside its interval")
