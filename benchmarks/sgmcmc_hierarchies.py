"""Hierarchies in their centred and non-centred forms, and the exact posteriors of some."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import linalg, sparse, special, stats


class Moments(NamedTuple):
    mean: np.ndarray
    sd: np.ndarray


def mixed(weights: np.ndarray, means: np.ndarray, variances: np.ndarray) -> Moments:
    """The moments of a mixture, with a component in each row."""
    mean = weights @ means
    return Moments(mean, np.sqrt(weights @ (variances + (means - mean) ** 2)))


def effects(
    name: str, mean: pt.TensorLike, sd: pt.TensorLike, size: int, centred: bool
) -> pt.TensorVariable:
    if centred:
        return pm.Normal(name, mean, sd, shape=[size])
    return pm.Deterministic(name, mean + sd * pm.Normal(f"{name}_z", shape=[size]))


def one_way_data(sizes: np.ndarray, tau: float, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The group and the value of each row."""
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(sizes.size), sizes)
    return group, rng.normal(rng.normal(0, tau, sizes.size)[group])


def one_way(group: np.ndarray, y: np.ndarray, centred: bool) -> pm.Model:
    with pm.Model(coords={"row": np.arange(y.size)}) as model:
        effect = effects("effect", 0, pm.HalfNormal("tau"), group.max() + 1, centred)
        pm.Normal("y", effect[group], observed=y, dims="row")
    return model


def one_way_scale(group: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A grid for tau, and each point's probability. The effects integrate out."""
    tau, sizes = np.geomspace(1e-5, 3, 3000), np.bincount(group)
    means, variance = np.bincount(group, y) / sizes, tau[:, None] ** 2 + 1 / sizes
    misfit = tau**2 + (means**2 / variance + np.log(variance)).sum(1)
    return tau, special.softmax(np.log(tau) - misfit / 2)


def exact_one_way(group: np.ndarray, y: np.ndarray) -> Moments:
    """Of tau and the effects."""
    (tau, weights), sizes = one_way_scale(group, y), np.bincount(group)
    variances = 1 / (sizes + tau[:, None] ** -2)
    return mixed(weights, np.c_[tau, variances * np.bincount(group, y)], np.c_[0 * tau, variances])


def nested_data() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The district of each of 120 schools, and the school and the score of 30,000 pupils."""
    rng = np.random.default_rng(0)
    district = np.arange(120) % 15
    school = rng.choice(120, 30_000, p=rng.dirichlet(np.full(120, 2)))
    return district, school, rng.normal(rng.normal(rng.normal(0, 0.5, 15)[district], 0.04)[school])


def nested(district: np.ndarray, school: np.ndarray, y: np.ndarray) -> pm.Model:
    with pm.Model(coords={"row": np.arange(y.size)}) as model:
        scales = pm.HalfNormal("scales", shape=2)
        upper = pm.Normal("district", 0, scales[0], shape=[district.max() + 1])
        lower = pm.Normal("school", upper[district], scales[1])
        pm.Normal("y", lower[school], observed=y, dims="row")
    return model


def exact_nested(district: np.ndarray, school: np.ndarray, y: np.ndarray) -> Moments:
    grid = np.meshgrid(np.geomspace(0.15, 2, 60), np.geomspace(1e-4, 0.2, 150))
    between, within = (axis.reshape(-1, 1) for axis in grid)
    sizes, members = np.bincount(school), np.eye(district.max() + 1)[district]
    means, precision = np.bincount(school, y) / sizes, 1 / (within**2 + 1 / sizes)
    variance = 1 / (between**-2 + precision @ members)
    upper = variance * ((precision * means) @ members)
    twice_log = (np.log(precision) - precision * means**2).sum(1)
    twice_log += (np.log(variance / between**2) + upper**2 / variance).sum(1)
    scales, shrinkage = np.c_[between, within], precision / sizes
    return mixed(
        special.softmax(twice_log / 2 + (np.log(scales) - scales**2 / 2).sum(1)),
        np.c_[scales, upper, means + shrinkage * (upper[:, district] - means)],
        np.c_[0 * scales, variance, (1 - shrinkage) / sizes + shrinkage**2 * variance[:, district]],
    )


def gamma_poisson_data() -> tuple[np.ndarray, np.ndarray]:
    """The group and the count of each row. The groups' rates hardly differ."""
    rng = np.random.default_rng(0)
    group = np.arange(20_000) % 500
    return group, rng.poisson(rng.gamma(300, 1 / 300, 500)[group])


def gamma_poisson(group: np.ndarray, y: np.ndarray) -> pm.Model:
    with pm.Model(coords={"row": np.arange(y.size)}) as model:
        spread = pm.HalfNormal("spread")
        rate = pm.Gamma("rate", spread**-2, spread**-2, shape=[group.max() + 1])
        pm.Poisson("y", rate[group], observed=y, dims="row")
    return model


def exact_gamma_poisson(group: np.ndarray, y: np.ndarray) -> Moments:
    spread, totals, sizes = np.geomspace(1e-4, 1, 2000), np.bincount(group, y), np.bincount(group)
    prior = spread[:, None] ** -2
    evidence = stats.nbinom.logpmf(totals, prior, prior / (prior + sizes)).sum(1)
    shape, rate = prior + totals, prior + sizes
    weights = special.softmax(evidence + np.log(spread) - spread**2 / 2)
    return mixed(weights, np.c_[spread, shape / rate], np.c_[0 * spread, shape / rate**2])


def correlated_slopes(centred: bool) -> pm.Model:
    """Intercepts that differ much, and slopes that hardly do."""
    rng = np.random.default_rng(0)
    group, x = rng.integers(60, size=6000), rng.standard_normal(6000)
    truth = rng.multivariate_normal([1, -0.5], [[0.5, 0.01], [0.01, 0.002]], 60)
    y = rng.normal(truth[group, 0] + truth[group, 1] * x)
    with pm.Model(coords={"row": np.arange(y.size)}) as model:
        mean = pm.Normal("mean", 0, 5, shape=2)
        root, _, _ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.HalfNormal.dist())
        if centred:
            effect = pm.MvNormal("effect", mean, chol=root, shape=(60, 2))
        else:
            effect = pm.Deterministic("effect", mean + pm.Normal("z", shape=(60, 2)) @ root.T)
        pm.Normal("y", effect[group, 0] + effect[group, 1] * x, observed=y, dims="row")
    return model


def irt_2pl(folder: Path, centred: bool) -> pm.Model:
    """posteriordb's two-parameter item response model, with a row for each answer."""
    answers = np.load(folder / "data.npz")["y"]
    (items, people), (item, person) = answers.shape, np.indices(answers.shape).reshape(2, -1)
    with pm.Model(coords={"row": np.arange(answers.size)}) as model:
        theta = effects("theta", 0, pm.HalfCauchy("sigma_theta", 2), people, centred)
        sigma_a = pm.HalfCauchy("sigma_a", 2)
        if centred:
            a = pm.LogNormal("a", 0, sigma_a, shape=items)
        else:
            a = pm.Deterministic("a", pt.exp(sigma_a * pm.Normal("a_z", shape=items)))
        b = effects("b", pm.Normal("mu_b", 0, 5), pm.HalfCauchy("sigma_b", 2), items, centred)
        logits = a[item] * (theta[person] - b[item])
        pm.Bernoulli("y", logit_p=logits, observed=answers.ravel(), dims="row")
    return model


def election88_data(folder: Path) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
    """The predictors, the level of each factor, and the answer of each person."""
    polls = pd.read_csv(folder / "polls.csv.gz")
    polls["female_black"] = polls["female"] * polls["black"]
    x = np.c_[np.ones(len(polls)), polls[["black", "female", "v_prev_full", "female_black"]]]
    factors = ("age", "edu", "age_edu", "state", "region_full")
    return x, {name: polls[name].to_numpy() - 1 for name in factors}, polls["y"].to_numpy()


def election88(x: np.ndarray, levels: dict[str, np.ndarray], y: np.ndarray) -> pm.Model:
    """Five crossed sets of centred effects.

    The scales are half-normal. Under posteriordb's uniform priors, those of four groups have such
    heavy tails that no feasible run of any sampler gives their sd.
    """
    with pm.Model(coords={"row": np.arange(y.size)}) as model:
        logits = x @ pm.Normal("beta", 0, 100, shape=x.shape[1])
        for name, level in levels.items():
            sd = pm.HalfNormal(f"sigma_{name}")
            logits += pm.Normal(name, 0, sd, shape=[level.max() + 1])[level]
        pm.Bernoulli("y", logit_p=logits, observed=y, dims="row")
    return model


def exact_election88(
    x: np.ndarray, levels: dict[str, np.ndarray], y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, str]:
    """By importance sampling, since NUTS mixes slowly in either form.

    The log scales come from a t distribution that is refitted twice. Given them, the coefficients
    come from a Laplace approximation.
    """
    parts = [x, *(np.eye(level.max() + 1)[level] for level in levels.values())]
    widths, rng = [part.shape[1] for part in parts], np.random.default_rng(0)
    cells, cell, trials = np.unique(np.hstack(parts), False, True, True, axis=0)
    wins, design, mode = np.bincount(cell, y), sparse.csr_array(cells), np.zeros(sum(widths))
    for _ in range(8):  # Newton's method, at a typical scale
        p = special.expit(cells @ mode)
        information = cells.T * (trials * p * (1 - p)) @ cells
        shift = cells.T @ (wins - trials * p) + information @ mode
        typical = np.repeat([100] + [0.2] * len(levels), widths)
        mode = np.linalg.solve(information + np.diag(typical**-2), shift)

    def draw(log_scales: np.ndarray) -> np.ndarray:
        """Coefficients, and last the log joint density less that of their proposal."""
        scales, white = np.exp(log_scales), rng.standard_normal(mode.size)
        sd = np.repeat([100, *scales], widths)
        root = np.linalg.cholesky(sd * information * sd[:, None] + np.eye(mode.size))
        pulled = linalg.solve_triangular(root, sd * shift, lower=True)
        z = linalg.solve_triangular(root.T, pulled + white)
        logits = design @ (sd * z)
        likelihood = wins @ logits - trials @ np.log1p(np.exp(logits))
        prior = log_scales.sum() - (scales @ scales + z @ z) / 2
        return np.r_[sd * z, likelihood + prior + white @ white / 2 - np.log(root.diagonal()).sum()]

    mean, covariance = np.full(len(levels), -2.0), np.eye(len(levels))
    for count in (3000, 3000, 40_000):
        proposal = stats.multivariate_t(mean, covariance, df=5)
        log_scales = proposal.rvs(count, random_state=rng)
        log_scales = log_scales[log_scales.max(1) < 3]  # the prior leaves nothing beyond
        found = np.array([draw(row) for row in log_scales])
        weights = special.softmax(found[:, -1] - proposal.logpdf(log_scales))
        mean, covariance = weights @ log_scales, np.cov(log_scales.T, aweights=weights)
    draws = np.insert(found[:, :-1], np.cumsum(widths[:-1]), np.exp(log_scales), axis=1)
    source = f"importance sampling, ESS {1 / (weights @ weights):.0f}"
    return *mixed(weights, draws, 0 * draws), source
