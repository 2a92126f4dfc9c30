"""Sources that the counts cannot tell apart, and their sums."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse.csgraph import connected_components
from scipy.special import softmax

from bayesops._toolkit import listed
from bayesops.deconvolution.analysis.cautions import Caution
from bayesops.deconvolution.analysis.summary import INTERVAL, summarise
from bayesops.deconvolution.inputs.cohort import Evidence
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.specification import Specification

# Two sources trade reads if their errors oppose each other, and leave their ratio open threefold.
_CORRELATION_BELOW, _LOG_RATIO_SD, _LEAST_SUM = -0.7, 0.65, 0.02


def similar_groups(specification: Specification) -> list[list[str]]:
    """Those whose references do not differ, or which trade reads in most mixtures."""
    design, platform = specification.design, specification.platform
    covariance = specification.sample_covariance[design.is_mixture]
    if platform is not None:
        in_common = (priors.MARKERS_IN_COMMON * platform.size) ** 2
        is_type = design.defined_by(Evidence.REFERENCE)
        covariance = covariance + platform.level_covariance - np.diag(in_common * is_type)
    variance = np.diagonal(covariance, axis1=1, axis2=2)[:, None]
    shares = softmax(specification.pilot.abundance[design.is_mixture], axis=1)[:, None]
    trade = (
        (covariance < _CORRELATION_BELOW * np.sqrt(variance * variance.mT))
        & (variance + variance.mT - 2 * covariance > _LOG_RATIO_SD**2)
        & (shares + shares.mT > _LEAST_SUM)
    )
    is_given = design.defined_by(Evidence.PURE) | design.defined_by(Evidence.REFERENCE)
    links = (trade.mean(axis=0) > 0.5) & is_given & is_given[:, None]
    if design.alike is not None:
        links |= design.alike == design.alike[:, None]
    count, labels = connected_components(links, directed=False)
    return [list(design.sources[labels == n]) for n in range(count) if (labels == n).sum() > 1]


def _summed(draws: xr.DataArray, groups: list[list[str]]) -> xr.DataArray:
    sums = [draws.sel(source=group).sum("source") for group in groups]
    names = pd.Index([" + ".join(group) for group in groups], name="source", dtype=object)
    return xr.concat(sums, names).transpose(*draws.dims)


def summarise_sums(draws: xr.DataArray, groups: list[list[str]], from_chains: bool) -> pd.DataFrame:
    """As `summarise`, with a source such as "A + B" for each group."""
    if not groups:
        return pd.DataFrame()
    # A sum of all sources is constant, and has no R-hat.
    return summarise(_summed(draws, groups), from_chains and len(groups[0]) < draws.shape[-1])


def warn_of_similar(draws: xr.DataArray, groups: list[list[str]]) -> list[Caution]:
    cautions = []
    for group in groups:
        average = _summed(draws, [group]).mean("mixture").to_numpy()
        lower, upper = np.quantile(average, INTERVAL)
        words = (
            f"The counts cannot tell {listed(group, 30)} apart, so each has wide intervals. Use "
            f"their sum, which is in sums.csv (result.sums) and averages {average.mean():.2f} "
            f"({lower:.2f} to {upper:.2f}) over the mixtures. Or give them one name, and run again."
        )
        cautions.append(Caution("similar_sources", words))
    return cautions
