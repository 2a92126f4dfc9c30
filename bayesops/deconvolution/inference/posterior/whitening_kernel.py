"""The whitened log density and its gradient as machine code, which needs no GIL.

bijections.py defines and explains the maps, for batches of points and for the methods that compile
nothing. Here each changes one point in place, and leaves in `Scratch` what its pullback needs.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from bayesops._toolkit import call_address, kernel, subroutine
from bayesops.deconvolution.inference.posterior.bijections import (
    LOWEST_HEIGHT,
    SKEW_WIDTH,
    Affine,
    Conditionals,
    Correlated,
    Linear,
    LogitShear,
    Marginals,
    Regression,
    Symmetries,
)
from bayesops.deconvolution.inference.posterior.whitening import Whitening

_NO_REGRESSION = Regression(np.eye(0), np.zeros(0), np.zeros(0), 1.0)
_NO_SHEAR = LogitShear(0, 0.0, 1.0, 0.0, np.zeros(0))
_BEFORE, _SHEARED, _AFTER = 0, 2, 3  # rows of `Scratch.shared`, which has one for each map's input

# Nothing here allocates, and code that counts no references compiles far sooner.
_subroutine = subroutine(_nrt=False, fastmath={"reassoc"})


class Term(NamedTuple):
    """Of the model's log density: see `BoundTerms`. One that is absent has the address zero."""

    address: int
    table: ndarray
    data: ndarray


class Shared(NamedTuple):
    """The `Subspace` of a whitening, with its maps in the one order that they come in."""

    directions: tuple[tuple[ndarray, ndarray], ...]
    regressions: tuple[Regression, Regression]
    shear: LogitShear
    root: ndarray


class Scratch(NamedTuple):
    vector: ndarray  # the model's variables, then zeros for those that only its code has
    gradient: ndarray
    spare: ndarray
    shared: ndarray  # (5, k)
    samples: ndarray  # (3, places, blocks)
    genes: ndarray
    symmetries: ndarray


class Posterior(NamedTuple):
    terms: tuple[Term, Term]
    adapted: Affine
    marginals: Marginals
    shared: Shared
    added: Correlated
    samples: Conditionals
    genes: Conditionals
    symmetries: Symmetries
    centred: Affine
    scratch: Scratch


def _uniform(value: Any) -> Any:
    """In the types that the cached code takes."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_uniform, value))
    return np.require(value, requirements=["C", "W"]) if isinstance(value, ndarray) else value


def assemble(whitening: Whitening, terms: list[Term], length: int) -> Posterior:
    """For one thread. The terms read a vector of that `length`."""
    maps, size = whitening.shared.maps, whitening.layout.size
    regressions = [*(m for m in maps if isinstance(m, Regression)), *[_NO_REGRESSION] * 2]
    shared = Shared(
        tuple((np.arange(size)[at], rows) for at, rows in whitening.shared.directions),
        (regressions[0], regressions[1]),
        next((m for m in maps if isinstance(m, LogitShear)), _NO_SHEAR),
        reduce(np.matmul, (m.root for m in maps if isinstance(m, Linear))),
    )
    scratch = Scratch(
        vector=np.zeros(length),
        gradient=np.zeros(length),
        spare=np.zeros(length),
        shared=np.zeros((5, whitening.shared_count)),
        samples=np.zeros((3, *whitening.samples.sd.shape)),
        genes=np.zeros((3, *whitening.genes.sd.shape)),
        symmetries=np.zeros(whitening.symmetries.weights.shape),
    )
    posterior = Posterior(
        terms=(terms[0], terms[1] if terms[1:] else terms[0]._replace(address=0)),
        adapted=whitening.adapted,
        marginals=whitening.marginals,
        shared=shared,
        added=whitening.added,
        samples=whitening.samples,
        genes=whitening.genes,
        symmetries=whitening.symmetries,
        centred=whitening.centred,
        scratch=scratch,
    )
    return _uniform(posterior)


@_subroutine
def _dot(left: ndarray, right: ndarray) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@_subroutine
def _add(factor: float, source: ndarray, target: ndarray) -> None:
    for i in range(len(source)):
        target[i] += factor * source[i]


@_subroutine
def _gather(source: ndarray, positions: ndarray, target: ndarray) -> None:
    for i in range(len(positions)):
        target[i] = source[positions[i]] if positions[i] >= 0 else 0.0


@_subroutine
def _scatter(source: ndarray, positions: ndarray, target: ndarray) -> None:
    for i in range(len(positions)):
        if positions[i] >= 0:
            target[positions[i]] = source[i]


@_subroutine
def _softplus(x: float) -> tuple[float, float]:
    """With its derivative, the logistic function."""
    small = math.exp(-abs(x))
    return max(x, 0.0) + math.log1p(small), (1.0 if x > 0 else small) / (1 + small)


@_subroutine
def _project(shared: Shared, x: ndarray, coordinates: ndarray, spare: ndarray) -> None:
    k = np.int64(0)
    for positions, rows in shared.directions:
        _gather(x, positions, spare)
        for n in range(len(rows)):
            coordinates[k] = _dot(rows[n], spare)
            k += 1


@_subroutine
def _move(shared: Shared, x: ndarray, start: ndarray, end: ndarray, spare: ndarray) -> None:
    k = np.int64(0)
    for positions, rows in shared.directions:
        _gather(x, positions, spare)
        for n in range(len(rows)):
            _add(end[k] - start[k], rows[n], spare)
            k += 1
        _scatter(spare, positions, x)


@_subroutine
def _regress(regression: Regression, x: ndarray, y: ndarray, is_pullback: bool) -> float:
    """Map y, which comes equal to x. As the pullback at x, map the gradient y."""
    log_jacobian, by_scatter = 0.0, 0.0
    for n in range(len(regression.directions)):
        direction, singular_value = regression.directions[n], regression.singular_values[n]
        log_scatter = regression.intercept + regression.slope * x[regression.position]
        from_scatter = math.exp(2 * log_scatter)
        variance = regression.floor + from_scatter
        total = variance + singular_value * singular_value
        mean, sd = regression.residuals[n] * singular_value / total, math.sqrt(variance / total)
        along, by_direction = _dot(direction, x), _dot(direction, y)
        _add((sd - 1) * by_direction + (0.0 if is_pullback else mean), direction, y)
        log_sd_slope = (1 / variance - 1 / total) / 2
        by_variance = by_direction * (along * sd * log_sd_slope - mean / total) + log_sd_slope
        by_scatter += by_variance * 2 * regression.slope * from_scatter
        log_jacobian += math.log(sd)
    if is_pullback and len(regression.directions):
        y[regression.position] += by_scatter
    return log_jacobian


@_subroutine
def _shear(shear: LogitShear, x: ndarray) -> tuple[float, float]:
    """What the tangent misses, and its derivative."""
    if not len(shear.response):
        return 0.0, 0.0
    start = shear.intercept + shear.slope * shear.origin
    logit = shear.intercept + shear.slope * x[shear.position]
    (of_start, start_slope), (of_logit, logit_slope) = _softplus(-start), _softplus(-logit)
    change = (of_start - of_logit) / start_slope
    return (change - (logit - start)) / shear.slope, logit_slope / start_slope - 1


@_subroutine
def _shared(shared: Shared, x: ndarray, rows: ndarray, spare: ndarray) -> float:
    _project(shared, x, rows[_BEFORE], spare)
    log_jacobian, count = 0.0, rows.shape[1]
    for n in range(2):
        for k in range(count):
            rows[n + 1, k] = rows[n, k]
        log_jacobian += _regress(shared.regressions[n], rows[n], rows[n + 1], np.bool_(False))
    _add(_shear(shared.shear, rows[_SHEARED])[0], shared.shear.response, rows[_SHEARED])
    for k in range(count):
        rows[_AFTER, k] = 0.0
    for k in range(count):
        _add(rows[_SHEARED, k], shared.root[k], rows[_AFTER])
    _move(shared, x, rows[_BEFORE], rows[_AFTER], spare)
    return log_jacobian


@_subroutine
def _shared_pullback(shared: Shared, gradient: ndarray, rows: ndarray, spare: ndarray) -> None:
    along, within, shear = rows[_AFTER], rows[_AFTER + 1], shared.shear
    _project(shared, gradient, along, spare)
    for k in range(len(within)):
        within[k] = _dot(shared.root[k], along)
    if len(shear.response):
        within[shear.position] += _shear(shear, rows[_SHEARED])[1] * _dot(shear.response, within)
    for n in range(1, -1, -1):
        _regress(shared.regressions[n], rows[n], within, np.bool_(True))
    _move(shared, gradient, along, within, spare)


@_subroutine
def _conditionals(blocks: Conditionals, x: ndarray, scratch: ndarray) -> float:
    r, levels, sigmoids = scratch[0], scratch[1], scratch[2]
    log_jacobian, count = 0.0, r.shape[1]
    for k in range(len(r)):
        _gather(x, blocks.positions[k], r[k])
        for b in range(count):
            r[k, b] *= blocks.sd[k, b]
        for m in range(k):
            for b in range(count):
                r[k, b] += blocks.regression[k, m, b] * r[m, b]
        for b in range(count):
            image = r[k, b]
            if k < len(blocks.height):
                height = max(blocks.height[k, b] + blocks.gain[k, b] * image, LOWEST_HEIGHT)
                levels[k, b], sigmoids[k, b] = _softplus(height)
                ratio = levels[k, b] * blocks.sd[k, b]
                r[k, b], image = ratio - 1, math.log(ratio)
                log_jacobian += height - levels[k, b] - image
            if blocks.positions[k, b] >= 0:
                x[blocks.positions[k, b]] = image
    return log_jacobian


@_subroutine
def _conditionals_pullback(
    blocks: Conditionals, gradient: ndarray, scratch: ndarray, by_r: ndarray
) -> None:
    by_w, levels, sigmoids = scratch[0], scratch[1], scratch[2]
    count = by_w.shape[1]
    for k in range(len(by_w) - 1, -1, -1):
        _gather(gradient, blocks.positions[k], by_w[k])
        for b in range(count):
            by_r[b] = 0.0
        for later in range(k + 1, len(by_w)):
            for b in range(count):
                by_r[b] += blocks.regression[later, k, b] * by_w[later, b]
        for b in range(count):
            if k < len(blocks.height):
                by_level = (by_w[k, b] - 1) / levels[k, b] + by_r[b] * blocks.sd[k, b] - 1
                by_w[k, b] = blocks.gain[k, b] * (by_level * sigmoids[k, b] + 1)
            else:
                by_w[k, b] += by_r[b]
            if blocks.positions[k, b] >= 0:
                gradient[blocks.positions[k, b]] = by_w[k, b] * blocks.sd[k, b]


@_subroutine
def _symmetries(symmetries: Symmetries, x: ndarray, slopes: ndarray, distances: ndarray) -> None:
    for p in range(len(slopes)):
        weights, row = symmetries.weights[p], slopes[p]
        _gather(x, symmetries.positions[p], row)
        if p < symmetries.sources:
            for s in range(len(row)):
                row[s] = math.exp(row[s])
        total = _dot(weights, row)
        distances[p] = math.log(total) if p < symmetries.sources else total
        for s in range(len(row)):
            row[s] = weights[s] * (row[s] / total if p < symmetries.sources else 1.0)
    for p in range(len(slopes)):
        _add(distances[p], symmetries.lines[p], x)


@_subroutine
def _symmetries_pullback(
    symmetries: Symmetries, gradient: ndarray, slopes: ndarray, along: ndarray
) -> None:
    for p in range(len(slopes)):
        along[p] = _dot(symmetries.lines[p], gradient)
    for p in range(len(slopes)):
        for s in range(slopes.shape[1]):
            if symmetries.positions[p, s] >= 0:
                gradient[symmetries.positions[p, s]] += slopes[p, s] * along[p]


@kernel(_nrt=False, no_cpython_wrapper=True)
def log_density(posterior: Posterior, white: ndarray, by_white: ndarray) -> float:
    """As `Whitening.log_density`. It writes the gradient to `by_white`."""
    adapted, marginals, centred = posterior.adapted, posterior.marginals, posterior.centred
    added, scratch = posterior.added, posterior.scratch
    x, gradient, spare = scratch.vector, scratch.gradient, scratch.spare

    logp = 0.0
    for i in range(len(white)):
        u = adapted.shift[i] + adapted.scale[i] * white[i]
        radius = math.sqrt(u * u + SKEW_WIDTH**2)
        skewed = u + marginals.skew[i] * (radius - SKEW_WIDTH)
        x[i] = marginals.shift[i] + marginals.scale[i] * skewed
        logp += math.log(1 + marginals.skew[i] * u / radius)
    logp += _shared(posterior.shared, x, scratch.shared, spare)
    _gather(x, added.positions, spare)
    for k in range(len(added.root)):
        x[added.positions[k]] = 0.0
        for m in range(len(added.root)):
            x[added.positions[k]] += spare[m] * added.root[m, k]
    logp += _conditionals(posterior.samples, x, scratch.samples)
    logp += _conditionals(posterior.genes, x, scratch.genes)
    _symmetries(posterior.symmetries, x, scratch.symmetries, spare)
    for i in range(len(white)):
        x[i], gradient[i] = centred.shift[i] + centred.scale[i] * x[i], 0.0

    for term in posterior.terms:
        if term.address:
            logp += call_address(term.address, (term.table, term.data, x, gradient))

    for i in range(len(white)):
        gradient[i] *= centred.scale[i]
    _symmetries_pullback(posterior.symmetries, gradient, scratch.symmetries, spare)
    _conditionals_pullback(posterior.genes, gradient, scratch.genes, spare)
    _conditionals_pullback(posterior.samples, gradient, scratch.samples, spare)
    _gather(gradient, added.positions, spare)
    for k in range(len(added.root)):
        gradient[added.positions[k]] = _dot(added.root[k], spare)
    _shared_pullback(posterior.shared, gradient, scratch.shared, spare)
    for i in range(len(white)):
        u = adapted.shift[i] + adapted.scale[i] * white[i]
        radius = math.sqrt(u * u + SKEW_WIDTH**2)
        slope = 1 + marginals.skew[i] * u / radius
        curvature = marginals.skew[i] * SKEW_WIDTH**2 / (radius * radius * radius)
        by_u = gradient[i] * marginals.scale[i] * slope + curvature / slope
        by_white[i] = by_u * adapted.scale[i]
    return logp
