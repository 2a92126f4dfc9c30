"""The mixture likelihood from SciPy and mpmath, and random problems to try it on."""

import mpmath as mp
import numpy as np
from scipy.special import gammaln, softmax, xlogy


def mixture(weights, offset, latents=None, basis=None):
    logits = np.broadcast_to(offset, (*weights.shape, offset.shape[-1]))
    if latents is not None:
        basis = np.broadcast_to(basis, (weights.shape[-1], *basis.shape[-2:]))
        logits = logits + np.einsum("...jk,jkg->...jg", latents, basis)
    return np.einsum("...j,...jg->...g", weights, softmax(logits, axis=-1))


def logp(counts, dispersion=None, exposure=None, log_jacobian=False, **profiles):
    w = mixture(**profiles)
    if dispersion is None:
        out = gammaln(counts.sum(-1) + 1) + (xlogy(counts, w) - gammaln(counts + 1)).sum(-1)
    else:
        mean = (counts.sum(-1) if exposure is None else exposure)[..., None] * w
        size = 1 / dispersion
        terms = gammaln(counts + size) - gammaln(size) - gammaln(counts + 1)
        out = (terms + xlogy(counts, mean / (mean + size)) - size * np.log1p(mean / size)).sum(-1)
    if log_jacobian:
        out = out + np.log(w).sum(-1) + np.log(w.shape[-1]) / 2
    return out


def precise_logp(counts, weights, offset, dispersion=None, exposure=None):
    """One sample, in the working precision of mpmath."""
    normalisers = [mp.fsum(map(mp.exp, row)) for row in offset]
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


def problem(samples, sources, genes, rank=0, offset=2, basis=2, dispersion=None, seed=0):
    """`offset`, `basis` and `dispersion` are those arguments' numbers of axes."""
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
        data["exposure"] = rng.uniform(5, 30, samples) * genes
    return data
