"""The mixture likelihood from SciPy and mpmath, and random problems to try it on.

`logp` takes complex numbers, so that a tiny imaginary step gives its derivatives to rounding.
"""

import mpmath as mp
import numpy as np
from scipy.special import loggamma, softmax, xlogy

STEP = 1e-30


def mixture(weights, offset=None, latents=None, basis=None, profiles=None, normalize=True):
    logits = np.zeros(profiles.shape) if offset is None else offset
    logits = np.broadcast_to(logits, (*weights.shape, logits.shape[-1]))
    if latents is not None:
        basis = np.broadcast_to(basis, (weights.shape[-1], *basis.shape[-2:]))
        logits = logits + np.einsum("...jk,jkg->...jg", latents, basis)
    if not normalize:
        rates = np.exp(logits) * (1 if profiles is None else profiles)
        return np.einsum("...j,...jg->...g", weights, rates)
    p = np.exp(logits - logits.real.max(-1, keepdims=True)) * (1 if profiles is None else profiles)
    return np.einsum("...j,...jg->...g", weights, p / p.sum(-1, keepdims=True))


def logp(counts, dispersion=None, exposure=None, log_jacobian=False, mask=None, **sources):
    """An exposure without a dispersion makes the counts Poisson."""
    w = conditional = mixture(**sources)
    kept = np.ones(counts.shape, bool) if mask is None else mask
    counts = np.where(kept, counts, 0)
    if mask is not None and sources.get("normalize", True):
        conditional = w / ((w * kept).sum(-1) + ~kept.any(-1))[..., None]
    mean = (counts.sum(-1) if exposure is None else exposure)[..., None] * w
    if dispersion is not None:
        size = 1 / dispersion
        terms = loggamma(counts + size) - loggamma(size) - size * np.log1p(mean / size)
        out = (kept * (terms + xlogy(counts, mean / (mean + size)))).sum(-1)
    elif exposure is not None:
        out = (xlogy(counts, mean) - kept * mean).sum(-1)
    else:
        out = loggamma(counts.sum(-1) + 1) + xlogy(counts, conditional).sum(-1)
    if log_jacobian:
        out = out + xlogy(1.0 * kept, conditional).sum(-1) + np.log(kept.sum(-1).clip(1)) / 2
    return out - loggamma(counts + 1.0).sum(-1)


def slope(data, name, direction, **options):
    """Each sample's derivative of `logp`, as one argument moves in this direction."""
    return logp(**data | {name: data[name] + STEP * 1j * direction}, **options).imag / STEP


def gradient(data, name, cotangent, **options):
    directions = np.eye(data[name].size).reshape(-1, *data[name].shape)
    slopes = [cotangent @ slope(data, name, direction, **options) for direction in directions]
    return np.reshape(slopes, data[name].shape)


def precise_logp(counts, weights, offset, dispersion=None, exposure=None, normalize=True):
    """One sample, in the working precision of mpmath."""
    normalisers = [mp.fsum(map(mp.exp, row)) if normalize else 1 for row in offset]
    total = mp.loggamma(mp.fsum(counts) + 1) if dispersion is None else 0
    for g, count in enumerate(map(mp.mpf, counts)):
        w = mp.fsum(
            a * mp.exp(row[g]) / z for a, row, z in zip(weights, offset, normalisers, strict=True)
        )
        total -= mp.loggamma(count + 1)
        if dispersion is None:
            total += count * mp.log(w) if count else 0
            continue
        size, mean = 1 / mp.mpf(dispersion), exposure * w
        total += mp.loggamma(count + size) - mp.loggamma(size) - size * mp.log1p(mean / size)
        total += count * mp.log(mean / (mean + size)) if count else 0
    return total


def problem(
    samples,
    sources,
    genes,
    rank=0,
    offset=2,
    basis=2,
    dispersion=None,
    seed=0,
    *,
    poisson=False,
    profiles=False,
    mask=False,
):
    """`offset`, `basis` and `dispersion` are those arguments' numbers of axes.

    Profiles have exact zeros, where another source has none. Masked cells hold NaN, and the third
    sample has no other cells.
    """
    rng = np.random.default_rng(seed)
    data = {
        "counts": rng.poisson(rng.gamma(0.7, 20, (samples, genes))).astype(float),
        "weights": rng.dirichlet(np.full(sources, 3.0), samples),
        "offset": rng.normal(size=(samples, sources, genes)[3 - offset :]),
    }
    if rank:
        data["latents"] = rng.normal(size=(samples, sources, rank))
        data["basis"] = rng.normal(0, rank**-0.5, (sources, rank, genes)[3 - basis :])
    if dispersion is not None:
        data["dispersion"] = np.asarray(rng.lognormal(-1, 1, (samples, genes)[2 - dispersion :]))
    if dispersion is not None or poisson:
        data["exposure"] = rng.uniform(5, 30, samples) * genes
    if profiles:
        logits = data.pop("offset")
        if offset > 1:
            logits[..., 1:, 1::3] = -np.inf
        data["profiles"] = softmax(logits, axis=-1) if logits.size else logits
    if mask:
        data["mask"] = rng.random((samples, genes)) < 0.7
        data["mask"][2:3] = False
        data["counts"][~data["mask"]] = np.nan
    return data


def unnormalized_problem(*shape, **layout):
    """For `normalize=False`. All sources but the first have zero weights, and lack features."""
    data = problem(*shape, **layout)
    data["weights"] *= 7
    data["weights"][::2, 1::2] = 0
    data["exposure"] /= max(data["counts"].shape[1], 1)
    if "profiles" in data:
        data["profiles"] *= 30
    elif data["offset"].ndim > 1:
        data["offset"][..., 1:, 1::3] = -np.inf
    return data
