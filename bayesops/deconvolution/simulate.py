"""Cohorts with a known answer, for the demo and for checking the intervals."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax


class Simulation(NamedTuple):
    counts: pd.DataFrame  # genes x samples
    samples: pd.DataFrame  # the sheet
    truth: pd.DataFrame  # mixtures x sources
    parts: np.ndarray  # (sources, genes, mixtures): the counts that came from each source


def simulate_cohort(
    *,
    sources: tuple[str, ...] = ("tumor", "normal", "immune"),
    mixtures: int = 12,
    references: int = 4,
    genes: int = 2000,
    depth: float = 1e6,
    dispersion: float = 0.05,
    own_noise: bool = False,
    unknown: bool = False,
    anchors: int = 0,
    seed: int = 0,
) -> Simulation:
    """Draw a cohort that is not quite the fitted model's.

    Genes differ in dispersion, and a few are absent from a source. With `own_noise` each source
    draws its own noise. With `unknown` the first source has no pure samples and varies along
    three factors. With `anchors` the truth is in another unit than reads, with some scatter,
    and the sheet gives it for that many mixtures.
    """
    rng, count = np.random.default_rng(seed), len(sources)
    logits = rng.normal(0, 1.5, genes) + rng.normal(0, 0.6, (count, genes))
    logits -= 5 * (rng.random((count, genes)) < 0.03)
    spread = dispersion * rng.lognormal(0, 0.6, genes)

    pure = np.repeat(np.arange(int(unknown), count), references)
    truth = rng.dirichlet(np.full(count, 2.0), mixtures)
    reads = truth
    if anchors:
        reads = truth * rng.lognormal(0, 0.3, count) * rng.lognormal(0, 0.08, truth.shape)
    weights = np.concatenate([reads / reads.sum(axis=1, keepdims=True), np.eye(count)[pure]])
    logits = np.repeat(logits[None], len(weights), axis=0)
    if unknown:
        logits[:, 0] += rng.normal(size=(len(weights), 3)) @ rng.normal(0, 0.15, (3, genes))
    mean = depth * rng.lognormal(0, 0.3, (len(weights), 1, 1)) * weights[:, :, None]
    noise = rng.gamma(1 / spread, spread, (len(weights), count if own_noise else 1, genes))
    parts = rng.poisson(mean * softmax(logits, axis=2) * noise)

    mixed = [f"mixture_{n + 1}" for n in range(mixtures)]
    names = mixed + [f"{sources[j]}_{n % references + 1}" for n, j in enumerate(pure)]
    sheet = pd.DataFrame({"sample": names, "source": [""] * mixtures + [sources[j] for j in pure]})
    for j, source in enumerate(sources if anchors else ()):
        sheet[f"known_{source}"] = pd.Series(truth[:anchors, j])
    index = pd.Index([f"gene_{n + 1}" for n in range(genes)], name="gene")
    return Simulation(
        pd.DataFrame(parts.sum(axis=1).T, index, names),
        sheet,
        pd.DataFrame(truth, mixed, list(sources)),
        parts[:mixtures].transpose(1, 2, 0),
    )
