"""Cohorts with a known answer, for the demo, the tutorials and checking the intervals."""

from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import softmax

from bayesops.deconvolution import io
from bayesops.deconvolution.inputs.markers import MARKER_SETS
from bayesops.deconvolution.inputs.signature import Signature

if TYPE_CHECKING:
    import anndata

_TUMOURS, _MEASURED, _CHANGED_GENES, _FOLD_CHANGE = 60, 6, 30, 3.0
_DEPTH, _DISPERSION = 3e6, 0.05
_CELL_TYPES = ["CD4 T", "CD8 T", "NK", "monocyte"]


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


class Tissue(NamedTuple):
    counts: pd.DataFrame  # genes x mixtures
    cells: "anndata.AnnData"  # with the columns cell_type and donor
    truth: pd.DataFrame  # mixtures x types: shares of the cells
    parts: np.ndarray  # (types, genes, mixtures): the counts expected from each type


def simulate_tissue(
    *,
    types: int = 4,
    mixtures: int = 12,
    genes: int = 1500,
    cells: int = 25,
    donors: int = 4,
    platform: float = 0.5,
    absent: int = 0,
    depth: float = 2e6,
    seed: int = 0,
) -> Tissue:
    """Draw bulk samples, and `cells` single cells of each type from each of some other donors.

    Types come in families of three, and every donor has its own version of each. The protocols
    differ by a log-normal factor for each gene, of sd `platform`. They differ by a third of that
    within each type, and in how much of each type's mRNA they capture. The last `absent` types
    are in no mixture.
    """
    import anndata

    rng, names = np.random.default_rng(seed), [f"type_{j + 1}" for j in range(types)]

    def programmes(count: int) -> np.ndarray:
        raised = (rng.random((count, genes)) < 0.025) * rng.uniform(1, 4, (count, genes))
        return rng.normal(0, 0.35, (count, genes)) + raised

    logits = rng.normal(0, 1.5, genes) + programmes(types)[np.arange(types) // 3]
    logits += programmes(types)
    content = rng.lognormal(0, 0.4, types)

    def of_a_donor(logits: np.ndarray) -> np.ndarray:
        return softmax(logits + rng.normal(0, 0.2, logits.shape), axis=1)

    truth = rng.dirichlet(np.full(types - absent, 2.0), mixtures)
    truth = np.pad(truth, ((0, 0), (0, absent)))
    reads = depth * truth * content / (truth @ content)[:, None]
    parts = np.stack([own[:, None] * of_a_donor(logits) for own in reads], axis=2)
    counts = rng.poisson(parts.sum(axis=0) * rng.gamma(100, 0.01, (genes, mixtures)))

    logits += platform * (rng.normal(size=genes) + rng.normal(size=logits.shape) / 3)
    captured = 3000 * content * rng.lognormal(0, platform / 3, types)
    kind = np.repeat(np.arange(types), cells)
    blocks = []
    for _ in range(donors):
        mean = (captured[:, None] * of_a_donor(logits))[kind]
        blocks.append(sparse.csr_matrix(rng.poisson(mean * rng.gamma(2, 0.5, mean.shape))))
    obs = pd.DataFrame(
        {
            "cell_type": np.tile(np.array(names)[kind], donors),
            "donor": np.repeat([f"donor_{n + 1}" for n in range(donors)], len(kind)),
        }
    ).rename(index=str)
    index = pd.Index([f"gene_{n + 1}" for n in range(genes)], name="gene")
    mixed = [f"mixture_{n + 1}" for n in range(mixtures)]
    return Tissue(
        pd.DataFrame(counts, index, mixed),
        anndata.AnnData(sparse.vstack(blocks), obs, pd.DataFrame(index=index)),
        pd.DataFrame(truth, mixed, names),
        parts,
    )


def _tumour_profiles(rng: np.random.Generator) -> pd.DataFrame:
    """Genes x sources. A sixth of the purity signature's genes, at about their usual levels."""
    signature, markers = Signature.load(), MARKER_SETS["human"]
    typical = pd.Series(2**signature.mean, io.gene_symbols(signature.genes))
    typical = typical[~typical.index.duplicated()]
    genes = typical.index[::6].union(typical.index.intersection(list(chain(*markers.values()))))
    levels = typical[genes].to_numpy()[:, None] * rng.lognormal(0, 0.8, (len(genes), 3))
    profiles = pd.DataFrame(levels, genes.rename("gene"), ["tumor", *markers])
    for source, own in markers.items():
        profiles.loc[genes.isin(own), profiles.columns != source] = 0
    return profiles / profiles.sum()


def simulate_tumours(random_seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Simulate 60 tumours, of which every second one was treated.

    Each is a mixture of tumour, immune and stromal cells. Treatment raises the immune fraction,
    and triples 30 genes in the tumour cells alone. The genes have human symbols, but apart from
    the markers of `markers="human"` their values say nothing about real tumours.

    Returns
    -------
    counts
        Genes x samples. `counts.attrs["changed"]` lists the 30 genes.
    samples
        The sample sheet. It has `known_tumor` for six samples, and `treated` and `age` for all.
    truth
        Samples x sources: the shares of the reads that were mixed.

    Examples
    --------
    >>> import bayesops as bo
    >>> counts, samples, truth = bo.datasets.simulate_tumours()
    >>> list(truth.columns)
    ['tumor', 'immune', 'stromal']
    """
    rng = np.random.default_rng(random_seed)
    profiles = _tumour_profiles(rng)
    names = pd.Index([f"T{n + 1:02}" for n in range(_TUMOURS)], name="sample")
    is_treated = np.arange(_TUMOURS) % 2 == 1
    fractions = np.array([rng.dirichlet([5, 3.5 if t else 1.2, 1.5]) for t in is_treated])

    parts = _DEPTH * profiles.to_numpy()[:, None] * fractions  # (genes, samples, sources)
    well_expressed = np.flatnonzero(profiles["tumor"] > profiles["tumor"].median())
    changed = np.sort(rng.choice(well_expressed, _CHANGED_GENES, replace=False))
    parts[changed[:, None], is_treated, 0] *= _FOLD_CHANGE
    parts *= rng.gamma(1 / _DISPERSION, _DISPERSION, parts.shape)
    counts = pd.DataFrame(rng.poisson(parts.sum(axis=2)), profiles.index, names)
    counts.attrs["changed"] = list(profiles.index[changed])

    columns = {
        "sample": names,
        "source": "",
        "known_tumor": np.where(np.arange(_TUMOURS) < _MEASURED, fractions[:, 0].round(2), np.nan),
        "treated": np.where(is_treated, "yes", "no"),
        "age": rng.integers(40, 80, _TUMOURS),
    }
    return counts, pd.DataFrame(columns), pd.DataFrame(fractions, names, profiles.columns)


def simulate_blood(random_seed: int = 0) -> tuple[pd.DataFrame, "anndata.AnnData", pd.DataFrame]:
    """Simulate 12 bulk samples of four cell types, and single cells from another protocol.

    The types have the names of blood cells, but their genes are made up.

    Returns
    -------
    counts
        Genes x samples.
    cells
        400 cells of four other donors, with the columns `cell_type` and `donor` in `obs`.
    truth
        Samples x types: the shares of the cells that were mixed.

    Examples
    --------
    >>> import bayesops as bo
    >>> counts, cells, truth = bo.datasets.simulate_blood()
    >>> counts.shape, cells.shape
    ((1500, 12), (400, 1500))
    """
    counts, cells, truth, _ = simulate_tissue(types=len(_CELL_TYPES), seed=random_seed)
    names = dict(zip(truth.columns, _CELL_TYPES, strict=True))
    cells.obs["cell_type"] = cells.obs["cell_type"].map(names)
    return counts, cells, truth.rename(columns=names)
