"""A change of variables under which the posterior is nearly a standard normal.

A sample's parameters are correlated with each other, and so are a gene's. Beyond that, a few
directions move all samples against all genes, as when every tumour gets purer while the tumour
profile gets less extreme. A diagonal mass matrix sees none of this.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace

from bayesops.deconvolution.cohort import Evidence
from bayesops.deconvolution.design import Design
from bayesops.deconvolution.point import sample_features, update_genes, update_samples

_SLOW_ABOVE = 0.6  # correlation between the samples' and the genes' parameters
_SPARE_DIRECTIONS, _SWEEPS = 6, 8
_LINEAR_ABOVE = 0.03  # relative sd of an abundance
_KNEE = 0.2  # the wall's width, in sds


@dataclass(frozen=True)
class Whitening:
    sample_roots: np.ndarray  # (S, p, p): square roots of the conditional covariances
    gene_roots: np.ndarray  # (G, J, J)
    used: np.ndarray  # the entries of (S, p) that are parameters
    slow: np.ndarray  # (n, k): orthonormal directions
    stretch: np.ndarray  # (k,): their standard deviations


def whiten(design: Design) -> Whitening:
    pilot = design.pilot
    sample_roots = np.linalg.cholesky(update_samples(pilot.copy(), design.counts)[1])
    gene_roots = np.linalg.cholesky(update_genes(pilot.copy(), design.counts, design.centre))
    expected = pilot.expected()
    of_samples = sample_roots.transpose(0, 2, 1) @ sample_features(pilot, expected)
    of_samples *= expected.information[:, None]
    of_genes = np.einsum("gjk,jsg->ksg", gene_roots, expected.shares, order="C")
    (samples, size, genes), sources = of_samples.shape, len(pilot.profile)

    def coupling(j: int) -> np.ndarray:
        """The Fisher information between all samples' parameters and each gene's j-th."""
        return (of_samples * of_genes[j][:, None]).reshape(-1, genes)

    # Subspace iteration: the leading singular values are too close together for Lanczos.
    count = min(sources * size + _SPARE_DIRECTIONS, samples * size, genes * sources)
    right = np.random.default_rng(0).normal(size=(genes * sources, count))
    for _ in range(_SWEEPS):
        left = np.linalg.qr(sum(coupling(j) @ right[j::sources] for j in range(sources)))[0]
        back = np.stack([coupling(j).T @ left for j in range(sources)], axis=1)
        right, correlation, rotation = np.linalg.svd(back.reshape(-1, count), full_matrices=False)
    present = np.ones((samples, size), bool)
    present[:, :sources] = np.isfinite(pilot.abundance)
    used, keep = np.flatnonzero(present), correlation > _SLOW_ABOVE
    slow = np.concatenate([(left @ rotation.T)[used], -right])[:, keep] / np.sqrt(2)
    stretch = np.maximum(1 - correlation[keep], 1e-6) ** -0.5
    return Whitening(sample_roots, gene_roots, used, slow, stretch)


def _straighten(moves: Any, shares: np.ndarray) -> Any:
    """Shift each row of moves in logs, so that the log of the parts' sum is linear in them.

    The data fix a sum far better than its parts, which makes a curved ridge in their logs. The
    shift depends on differences within the row only, so its Jacobian is 1.
    """
    linear = (moves * shares).sum(axis=1, keepdims=True)
    curve = pt.log((pt.exp(moves - linear) * shares).sum(axis=1, keepdims=True))
    return moves - curve * (shares > 0)


def _nearly_linear(moves: Any, spread: np.ndarray, present: np.ndarray) -> tuple[Any, Any]:
    """Changes in log abundance, and the log Jacobian.

    Sources trade reads linearly, so an abundance that is uncertain moves linearly too, down to
    a rounded wall at zero.
    """
    uncertain, knee = present & (spread > _LINEAR_ABOVE), _KNEE * spread
    height = pt.maximum((1 + moves) / knee, -500)
    log_softplus = pt.log(pt.softplus(height))
    log_jacobian = ((-pt.softplus(-height) - log_softplus) * uncertain).sum()
    return pt.where(uncertain, np.log(knee) + log_softplus, moves), log_jacobian


def whitened_model(model: pm.Model, design: Design) -> tuple[pm.Model, dict[Any, Any]]:
    """The same posterior in new variables, and `model`'s value variables in terms of them."""
    whitening, pilot, mixed = whiten(design), design.pilot, design.is_mixture
    (samples, size, _), sources = whitening.sample_roots.shape, len(design.sources)
    with pm.Model() as whitened:
        white = pm.Flat("white", shape=len(whitening.slow))
        slow = pm.Data("slow", whitening.slow)
        x = white + slow @ ((whitening.stretch - 1) * (white @ slow))
        of_samples = pt.zeros(samples * size)[whitening.used].set(x[: len(whitening.used)])
        of_samples = (
            pm.Data("sample_roots", whitening.sample_roots) * of_samples.reshape((samples, 1, size))
        ).sum(axis=2)
        of_genes = x[len(whitening.used) :].reshape((len(design.genes), 1, sources))
        of_genes = (pm.Data("gene_roots", whitening.gene_roots) * of_genes).sum(axis=2)

        if (free := ~design.defined_by(Evidence.PURE)).sum() > 1:
            reads = pilot.parts().sum(axis=1).T * free
            of_genes = _straighten(of_genes, reads / reads.sum(axis=1, keepdims=True))

        spread = np.linalg.norm(whitening.sample_roots[:, :sources], axis=2)
        log_change, log_jacobian = _nearly_linear(
            of_samples[:, :sources], spread, np.isfinite(pilot.abundance)
        )
        log_abundance = np.nan_to_num(pilot.abundance, neginf=0) + log_change
        values = {
            "log_profile": np.nan_to_num(pilot.profile, neginf=0) + of_genes.T,
            "abundance": log_abundance[: mixed.sum(), :],
            "reference_abundance": log_abundance[
                np.flatnonzero(~mixed), design.pure_source[~mixed]
            ],
            "latents": pilot.latents[:, *pilot.active] + of_samples[:, sources:],
        }
        replacements, start = {}, None
        for variable in model.free_RVs:
            value = model.rvs_to_values[variable]
            if variable.name not in values:
                start = start or model.initial_point(random_seed=0)
                origin = start[value.name]
                values[variable.name] = origin + pm.Flat(f"other_{len(values)}", shape=origin.shape)
            replacements[value] = value.type.filter_variable(values[variable.name])
        pm.Potential("logp", graph_replace(model.logp(), replacements, strict=False) + log_jacobian)
    return whitened, replacements
