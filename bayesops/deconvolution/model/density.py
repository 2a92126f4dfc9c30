"""The model's log density and its gradient in NumPy, for the methods that compile nothing.

It is that of the PyMC model, but for constants. Only with it can `--method laplace` answer sooner
than that model compiles.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bayesops.deconvolution.model import priors, scale
from bayesops.deconvolution.model.mean import all_abundances
from bayesops.deconvolution.model.specification import SCALE_VARIABLES, Specification

type Values = dict[str, np.ndarray]  # unconstrained, by the variable's name

_IMAGINARY_STEP = 1e-30  # its square is lost in rounding, so the derivative is exact


def constrained(specification: Specification, values: Mapping[str, np.ndarray]) -> Values:
    """The variables themselves, and those of the scale that follow from them."""
    data = specification.data
    variables = {name: data.priors[name].constrain(value) for name, value in values.items()}
    abundance = all_abundances(np, variables, data.pure)
    return variables | scale.derived_variables(np, data.scale, abundance, variables)


def measurement_errors(
    specification: Specification, values: Values
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    data, variables = specification.data.scale, constrained(specification, values)
    _, expected = scale.fractions(np, data.unknown, variables["abundance"], variables)
    return scale.measurement_errors(np, data, expected, variables)


def _negative_binomial(
    counts: np.ndarray, dispersion: np.ndarray, mean: np.ndarray
) -> tuple[float, np.ndarray]:
    """The log-likelihood, and its derivative by each mean."""
    mean = mean + np.finfo(float).tiny
    # One array is reused, since making new ones takes longer than the arithmetic.
    excess, work = dispersion * mean, np.log(mean)
    logp = np.vdot(counts, work)
    logp -= np.vdot(counts, np.log1p(excess, out=work))
    logp -= np.divide(work, dispersion, out=work).sum()
    np.divide(counts, mean, out=work)
    work -= 1
    excess += 1
    return float(logp), np.divide(work, excess, out=work)


def _counts_term(specification: Specification, values: Values) -> tuple[float, Values]:
    data, point = specification.data, specification.point_at(values)
    point.abundance += np.log(data.exposure)[:, None]
    likelihood = partial(_negative_binomial, data.observed_counts, data.dispersion)
    if point.ranks.any():
        parts = point.parts()
        logp, slope = likelihood(parts.sum(axis=0))
        parts *= slope  # the derivative by the logarithm of each part
        by_latents = (parts @ point.basis.transpose(0, 2, 1)).transpose(1, 0, 2)
        by_abundance, by_profile = parts.sum(axis=2).T, parts.sum(axis=1)
    else:  # the sums over sources are matrix products, which are much quicker
        abundance, profile = np.exp(point.abundance), np.exp(point.profile)
        logp, slope = likelihood(abundance @ profile)
        by_abundance, by_profile = slope @ profile.T * abundance, abundance.T @ slope * profile
        by_latents = np.zeros_like(point.latents)
    gradient = replace(point, abundance=by_abundance, profile=by_profile, latents=by_latents)
    return logp, specification.values_at(gradient)


def _measurements_term(specification: Specification, values: Values) -> tuple[float, Values]:
    """Of the anchors and estimates. The gradient is by complex steps: f'(x) = Im f(x + ih) / h.

    Given the scale, a mixture's term depends on its own abundances alone, so one perturbation of a
    source serves all mixtures.
    """
    data, variables = specification.data, constrained(specification, values)
    abundance = all_abundances(np, variables, data.pure)

    def by_mixture(changed: Values) -> np.ndarray:
        """(n, mixtures): the log density at n other values of one variable."""
        given = variables | {n: data.priors[n].constrain(value) for n, value in changed.items()}
        given |= scale.derived_variables(np, data.scale, abundance, given)
        _, expected = scale.fractions(np, data.scale.unknown, given["abundance"], given)
        terms = np.zeros((len(next(iter(changed.values()))), expected.shape[-2]), complex)
        errors = scale.measurement_errors(np, data.scale, expected, given)
        for name, (error, sigma) in errors.items():
            measured = getattr(data.scale, name)
            density = priors.MEASUREMENT_ERROR.log_density(error / sigma) - np.log(sigma)
            weighted = np.broadcast_to(measured.weights * density, (len(terms), len(measured.rows)))
            np.add.at(terms.T, measured.rows, weighted.T)
        return terms

    def slopes(name: str) -> np.ndarray:
        """(mixtures, n): along each of the variable's n entries, or columns."""
        value = values[name]
        count = value.shape[-1] if value.ndim else 1
        directions = np.eye(count).reshape(count, *(1, count)[2 - value.ndim :])
        return (
            by_mixture({name: value + 1j * _IMAGINARY_STEP * directions}).imag.T / _IMAGINARY_STEP
        )

    names = [name for name in SCALE_VARIABLES if name in values]
    gradient = {name: slopes(name).sum(axis=0).reshape(values[name].shape) for name in names}
    # A source's reads per abundance act as its abundances do, and depend on all of them.
    own, conversion = slopes("abundance"), data.scale.conversion
    reads = abundance * conversion.estimate
    through_reads = -(own.sum(axis=0) @ conversion.response) / reads.sum(axis=1)
    gradient["abundance"] = own + (through_reads[:, None] * reads)[: len(own)]
    gradient["reference_abundance"] = (through_reads * reads.sum(axis=1))[len(own) :]
    return float(by_mixture({"abundance": values["abundance"][None]}).real.sum()), gradient


def log_density(specification: Specification, values: Values) -> tuple[float, Values]:
    """Of the variables in `values`: those of the counts, and perhaps those of the scale."""
    families = specification.data.priors
    logp = sum(float(families[name].log_density(value).sum()) for name, value in values.items())
    gradient = {name: families[name].gradient(value) for name, value in values.items()}
    has_scale = "conversion_error" in values
    terms = [_counts_term, _measurements_term] if has_scale else [_counts_term]
    for term in terms:
        value, slopes = term(specification, values)
        logp += value
        gradient |= {name: gradient[name] + slope for name, slope in slopes.items()}
    return logp, gradient
