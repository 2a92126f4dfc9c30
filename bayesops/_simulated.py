"""Small simulated data sets with known answers, for the tutorials and the examples."""

from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesops.deconvolution import io, simulate
from bayesops.deconvolution.inputs.markers import MARKER_SETS
from bayesops.deconvolution.inputs.signature import Signature

if TYPE_CHECKING:
    from anndata import AnnData

_TUMOURS, _MEASURED, _CHANGED_GENES, _FOLD_CHANGE = 60, 6, 30, 3.0
_DEPTH, _DISPERSION = 3e6, 0.05
_CELL_TYPES = ["CD4 T", "CD8 T", "NK", "monocyte"]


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


def simulate_blood(random_seed: int = 0) -> tuple[pd.DataFrame, "AnnData", pd.DataFrame]:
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
    counts, cells, truth, _ = simulate.simulate_tissue(types=len(_CELL_TYPES), seed=random_seed)
    names = dict(zip(truth.columns, _CELL_TYPES, strict=True))
    cells.obs["cell_type"] = cells.obs["cell_type"].map(names)
    return counts, cells, truth.rename(columns=names)
