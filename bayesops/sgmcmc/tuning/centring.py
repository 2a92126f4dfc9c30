"""Give a hierarchy's effects coordinates in which their spread does not depend on their scale.

A centred effect is standardised, as `standardising` describes. A non-centred one is partially
centred (Gorinova et al., 2020), which leads to the same coordinates from the other side.

With `effect = scale * z` and many rows in a group, the data fix the product. The posterior of
(scale, z) is then a thin, curved ridge, along which control variates fail. Sampling the product in
place of z straightens it. A group with few rows is best left non-centred, so each moves only as far
as its data outweigh its prior.

Such effects are found from the likelihood's gradient, however the model is written. If a parameter
s acts only by transforming each group's z, as `exp(s) * z` and `cholesky(s) @ z` do, then for one
small matrix A and on any rows

    d likelihood / ds = sum over groups of (d likelihood / dz) . A z

which is Euler's identity. Moving z by -A z for each unit of s then leaves the likelihood alone.
"""

import numpy as np

from bayesops.sgmcmc import preconditioners
from bayesops.sgmcmc.kernels.centring import Centring
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning.blocks import candidate_groups
from bayesops.sgmcmc.tuning.hessian import Hessian
from bayesops.sgmcmc.tuning.variational import MeanField

# Two groups are no hierarchy, and the trials grow with the square of a block's size.
_FEWEST_GROUPS, _LARGEST_BLOCK = 3, 8
# A symmetry holds for any rows, so a few do; trials beyond the unknowns rule out chance solutions.
_ROWS_PER_TRIAL, _SPARE_TRIALS = 64, 12
_TOLERANCE = 1e-4  # wide enough for float32

_CURVATURE_PROBES = 4  # one is exact for separate groups; others need only a rough value


def reparameterise(target: Target, fit: MeanField, rng: np.random.Generator) -> np.ndarray | None:
    """Change the target's coordinates if it has effects, and return the fit's centre in them."""
    if found := find(target, fit, rng):
        target.centring = found
    centre, sd = fit.mean.copy(), fit.sd.copy()
    # From the lowest level up: what is below an effect then counts among its data.
    for name in reversed(target.effects):
        where = target.slices[name]
        with target.without([target.names[name]]):
            precision, slope = _information(target, centre, sd, where, rng)
        if np.isfinite(precision + slope).all():
            target.standardise(name, precision, slope + precision * centre[where])
            centre[where], sd[where] = 0.0, 1.0
    return centre if found or target.effects else None


def _information(
    target: Target, point: np.ndarray, sd: np.ndarray, where: slice, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The curvature and the gradient, for each element of one variable.

    For coupled elements the curvature is overstated, which leaves them nearer the centred form.
    """
    probes = np.zeros((_CURVATURE_PROBES, target.size))
    probes[:, where] = rng.choice([-1.0, 1.0], probes[:, where].shape)
    hessian = Hessian(target, point, sd, target.all_rows, np.ones(target.n_rows))
    products = hessian.times(probes, preconditioners.diagonal(sd))[:, where]
    return np.sqrt((products**2).mean(0)) / sd[where] ** 2, hessian.gradient[where]


def find(target: Target, fit: MeanField, rng: np.random.Generator) -> Centring | None:
    """The partial centring, which is the identity where the scales are at their means."""
    entries, rates, shares = [], [], []
    for members in candidate_groups(target, _FEWEST_GROUPS, _LARGEST_BLOCK):
        with target.without(target.priors):
            generators = _generators(target, fit, members, rng)
        if not generators:
            continue
        own_shares = _likelihood_shares(target, fit, members, rng)
        for scale, matrix in generators.items():
            for row, column in np.argwhere(np.abs(matrix) > _TOLERANCE * np.abs(matrix).max()):
                entries.append(np.c_[members[:, [row, column]], np.full(len(members), scale)])
                rates.append(np.full(len(members), matrix[row, column]))
                shares.append(own_shares[:, row])
    if not entries:
        return None
    table = np.ascontiguousarray(np.concatenate(entries))
    return Centring(table, np.concatenate(rates), np.concatenate(shares), fit.mean.copy())


def _generators(
    target: Target, fit: MeanField, members: np.ndarray, rng: np.random.Generator
) -> dict[int, np.ndarray]:
    """The matrix A of each parameter for which Euler's identity holds, by least squares."""
    width = members.shape[1]
    products, gradients = [], []
    for _ in range(2 * width**2 + _SPARE_TRIALS):
        point = fit.mean.copy()
        point[members] = rng.normal(point[members], np.abs(point[members]) / 2 + fit.sd[members])
        rows = rng.integers(target.n_rows, size=min(target.n_rows, _ROWS_PER_TRIAL))
        gradients.append(target.evaluate(point, rows)[1])
        products.append((gradients[-1][members].T @ point[members]).ravel())
    design, responses = np.array(products), np.array(gradients)
    if not np.isfinite(responses).all():
        return {}
    responses[:, members] = 0
    solutions = np.linalg.lstsq(design, responses)[0]
    errors = np.linalg.norm(design @ solutions - responses, axis=0)
    scales = np.flatnonzero(errors < _TOLERANCE * np.linalg.norm(responses, axis=0))
    return {int(scale): solutions[:, scale].reshape(width, width) for scale in scales}


def _likelihood_shares(
    target: Target, fit: MeanField, members: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The share of each member's curvature that comes from the data, and not from its prior."""
    columns, signs = np.arange(members.shape[1]), rng.choice([-1.0, 1.0], members.shape)
    probes = np.zeros((columns.size, target.size))
    probes[columns, members] = signs

    def curvature() -> np.ndarray:
        hessian = Hessian(target, fit.mean, fit.sd, target.all_rows, np.ones(target.n_rows))
        return hessian.times(probes, preconditioners.diagonal(fit.sd))[columns, members] * signs

    total = curvature()
    with target.without(target.priors):
        shares = 1 - np.abs(1 - curvature() / total)
    return np.clip(np.nan_to_num(shares), 0, 1)
