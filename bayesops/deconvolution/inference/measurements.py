"""Add what the anchors and the estimates say to the whitening.

They inform the scale's variables, and the slow directions that move all samples together. Within
those few coordinates, Gauss-Newton steps find the mode, and the errors are linearised there.
"""

from dataclasses import replace

import numpy as np

from bayesops.deconvolution.inference.bijections import Regression
from bayesops.deconvolution.inference.whitening import Whitening
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.density import measurement_errors
from bayesops.deconvolution.model.specification import Specification

_INFORMED = ("conversion_error", "purest", "standard_log_yield", "estimate_bias")
_STEPS, _LONGEST_STEP, _TOLERANCE, _NUDGE = 20, 1.0, 0.01, 1e-4


def _span(whitening: Whitening) -> np.ndarray:
    """Orthonormal rows: the slow directions, then the scale's coordinates."""
    layout = whitening.layout
    slices = [layout.slices[name] for name in _INFORMED if name in layout.slices]
    positions = np.r_[*slices]
    units = np.zeros((len(positions), layout.size))
    units[np.arange(len(positions)), positions] = 1
    return np.vstack([whitening.slow_directions.directions, units])


def _regression(specification: Specification, whitening: Whitening, kind: str) -> Regression:
    span, layout = _span(whitening), whitening.layout
    measured = getattr(specification.data.scale, kind)
    nudges = np.vstack([np.zeros(len(span)), _NUDGE * np.eye(len(span))])
    mode = np.zeros(len(span))
    for _ in range(_STEPS):
        values = whitening.values((mode + nudges) @ span)
        values = {n: v for n, v in values.items() if n in specification.data.priors}
        errors, sigma = measurement_errors(specification, values)[kind]
        sigma = np.atleast_2d(sigma)[0]
        standardise = np.sqrt(measured.weights) / sigma
        slopes = (errors[0] - errors[1:]).T / _NUDGE * standardise[:, None]
        left, singular_values, right = np.linalg.svd(slopes, full_matrices=False)
        residuals = (errors[0] * standardise + slopes @ mode) @ left
        step = (residuals * singular_values / (1 + singular_values**2)) @ right - mode
        if np.abs(step).max() < _TOLERANCE:
            break
        mode += step / max(np.abs(step).max() / _LONGEST_STEP, 1)
    scatter = None
    if kind == "known":
        scatter = (
            layout.slices["scatter"].start,
            float(priors.SCATTER.mu),
            float(priors.SCATTER.sigma),
        )
    typical = np.sqrt(np.mean(sigma**2))
    return Regression(
        right @ span,
        singular_values * typical,
        residuals * typical,
        measured.variance.mean(),
        scatter,
    )


def with_measurements(specification: Specification, whitening: Whitening) -> Whitening:
    """Of a fresh whitening. Each kind of measurement takes the posterior so far as its prior."""
    design = specification.design
    for kind, present in (("estimates", design.has_estimates), ("known", design.has_anchors)):
        if present:
            regression = _regression(specification, whitening, kind)
            whitening = replace(whitening, measurements=(regression, *whitening.measurements))
    return whitening
