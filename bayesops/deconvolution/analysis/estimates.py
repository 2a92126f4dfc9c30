"""Whether the sheet's rough estimates and the fit tell the same story."""

import numpy as np
import pandas as pd
from scipy.special import chdtri

from bayesops.deconvolution.analysis.cautions import Caution
from bayesops.deconvolution.inputs.cohort import Cohort
from bayesops.deconvolution.inputs.signature import to_angle
from bayesops.deconvolution.model import priors

_LEVEL = 0.05  # how often estimates with the expected error would raise the warning
_ENOUGH_TO_ORDER, _LEAST_SPREAD = 10, 0.05  # with less, a negative correlation may be chance


def _conflict(given: np.ndarray, fitted: np.ndarray) -> str | None:
    """How they differ, if by more than the model expects of estimates."""
    errors, count = to_angle(given) - to_angle(fitted), len(given)
    shared = np.hypot(1.5 * priors.ESTIMATE_BIAS.sigma, priors.ESTIMATE_ERROR / np.sqrt(count))
    if abs(errors.mean()) > shared:
        return f"they average {given.mean():.2f}, and the fit {fitted.mean():.2f}"
    if errors @ errors > priors.ESTIMATE_ERROR**2 * chdtri(count, _LEVEL):
        return f"they differ from it by {np.abs(given - fitted).mean():.2f} in the average sample"
    has_order = count >= _ENOUGH_TO_ORDER and min(given.std(), fitted.std()) > _LEAST_SPREAD
    if has_order and (correlation := np.corrcoef(given, fitted)[0, 1]) < 0:
        return f"they put the samples in another order (r = {correlation:.2f})"
    return None


def warn_of_estimates(cohort: Cohort, proportions: pd.DataFrame) -> list[Caution]:
    warnings = []
    for source, given in zip(cohort.sources, cohort.estimates.T, strict=True):
        if not (rows := np.isfinite(given)).any():
            continue
        means = proportions[proportions["source"] == source].set_index("sample")["mean"]
        if conflict := _conflict(given[rows], means[cohort.mixtures[rows]].to_numpy()):
            words = (
                f"The values of estimate_{source} disagree with the fit: {conflict}. Check that "
                "they belong to these samples and this source. If you trust some as measurements, "
                f"move them to known_{source}."
            )
            warnings.append(Caution("estimates_disagree", words))
    return warnings
