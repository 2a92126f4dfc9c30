"""Add what the anchors and the estimates say to the whitening.

They inform the scale's variables, and the slow directions that move all samples together. Within
those few coordinates, Gauss-Newton steps find the mode, and the errors are linearised there.
"""

import numpy as np

from bayesops.deconvolution.inference.posterior.bijections import LogitShear, Regression
from bayesops.deconvolution.inference.posterior.whitening import Whitening
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.density import measurement_errors
from bayesops.deconvolution.model.specification import Specification

_LEAST_SINGULAR_VALUE = 0.01  # a weaker direction changes its prior's variance by under 1e-4
# In prior sds. The mode need only be rough, since the calibration follows.
_STEPS, _LONGEST_STEP, _TOLERANCE = 20, 1.0, 0.01
_DIFFERENCE_STEP = 1e-4  # far below one sd, and far above rounding


def _coordinate_of(whitening: Whitening, variable: str) -> np.ndarray:
    """True at its place among the shared coordinates."""
    layout = whitening.layout
    return whitening.shared.coordinates(layout.join({n: n == variable for n in layout.shapes})) > 0


def _logit_shear(
    specification: Specification, is_purest: np.ndarray, slopes: np.ndarray, mode: np.ndarray
) -> LogitShear:
    """The purest fraction levels off towards 1, and so must the yields that make up for it."""
    others, position = slopes * ~is_purest, int(is_purest.argmax())
    response = -np.linalg.solve(
        others.T @ others + np.eye(len(mode)), others.T @ slopes[:, position]
    )
    intercept, slope = map(float, specification.data.priors["purest"].mode_and_sd())
    return LogitShear(position, intercept, slope, mode[position], response * ~is_purest)


def _with_regression(specification: Specification, whitening: Whitening, kind: str) -> Whitening:
    layout, shared, count = whitening.layout, whitening.shared, whitening.shared_count
    measured = getattr(specification.data.scale, kind)
    # The scatter is held at its prior's mode here. `Regression` follows it from there.
    is_scatter = _coordinate_of(whitening, "scatter")
    perturbations = np.vstack([np.zeros(count), np.diag(_DIFFERENCE_STEP * ~is_scatter)])
    mode = np.zeros(count)
    for _ in range(_STEPS):
        values = whitening.values(shared.moved(np.zeros(layout.size), mode + perturbations))
        values = {n: v for n, v in values.items() if n in specification.data.priors}
        errors, sigma = measurement_errors(specification, values)[kind]
        sigma = np.atleast_2d(sigma)[0]
        standardise = np.sqrt(measured.weights) / sigma
        slopes = (errors[0] - errors[1:]).T / _DIFFERENCE_STEP * standardise[:, None]
        left, singular_values, right = np.linalg.svd(slopes, full_matrices=False)
        informed = singular_values > _LEAST_SINGULAR_VALUE
        left, singular_values, right = left[:, informed], singular_values[informed], right[informed]
        residuals = (errors[0] * standardise + slopes @ mode) @ left
        step = (residuals * singular_values / (1 + singular_values**2)) @ right - mode
        if np.abs(step).max() < _TOLERANCE:
            break
        mode += step / max(np.abs(step).max() / _LONGEST_STEP, 1)
    typical = np.sqrt(np.mean(sigma**2))
    regression = Regression(
        right * ~is_scatter,
        singular_values * typical,
        residuals * typical,
        measured.variance.mean(),
    )
    if kind == "known":
        intercept, slope = map(float, priors.SCATTER.mode_and_sd())
        regression = regression._replace(
            position=int(is_scatter.argmax()), intercept=intercept, slope=slope
        )
    # After another regression, that coordinate would no longer be the purest fraction's own.
    if "purest" in layout.shapes and not any(isinstance(m, Regression) for m in shared.maps):
        shear = _logit_shear(specification, _coordinate_of(whitening, "purest"), slopes, mode)
        whitening = whitening.with_shared(shear)
    return whitening.with_shared(regression)


def with_measurements(specification: Specification, whitening: Whitening) -> Whitening:
    """Of a fresh whitening. Each kind of measurement takes the posterior so far as its prior."""
    design = specification.design
    for kind, present in (("estimates", design.has_estimates), ("known", design.has_anchors)):
        if present:
            whitening = _with_regression(specification, whitening, kind)
    return whitening
