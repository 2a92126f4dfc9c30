"""Data with known answers, for the examples."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd
import pooch

from bayesops import InputError
from bayesops._toolkit import cache_folder
from bayesops.deconvolution.io import read_counts
from bayesops.deconvolution.simulate import simulate_blood, simulate_tumours

if TYPE_CHECKING:
    from anndata import AnnData

__all__ = ["Dataset", "load_rnamix", "load_rnamix_cells", "simulate_blood", "simulate_tumours"]

_RNAMIX_URL = (
    "https://raw.githubusercontent.com/LuyiTian/sc_mixology/"
    "7d00ffb0bd043467f365a9358d7312f294f13c9f/data/csv/"
)
_COUNTS, _METADATA = "RNAmix_celseq2.count.csv.gz", "RNAmix_celseq2.metadata.csv.gz"
_CELL_COUNTS, _CELL_METADATA = "sc_dropseq.count.csv.gz", "sc_dropseq.metadata.csv.gz"
_SHA256 = {
    _CELL_COUNTS: None,  # these two are pinned by the address's commit alone
    _CELL_METADATA: None,
    _COUNTS: "3bc1323f10f74779e69f068cbfd052633049745f69107bba4133368a01ec24b9",
    _METADATA: "b4dfd97335bb24691d22b16748410d42ea08c7dee634d2d9d2584ef2d9e60956",
}


class Dataset(NamedTuple):
    """What `deconvolve` takes, and the answer to compare it with.

    Examples
    --------
    Your own mixtures can take the same form:

    >>> import pandas as pd
    >>> from bayesops.datasets import Dataset
    >>> data = Dataset(
    ...     counts=pd.DataFrame({"a": [90, 10], "b": [10, 90], "mix": [30, 70]}, ["CD3E", "LYZ"]),
    ...     samples=pd.DataFrame({"sample": ["a", "b", "mix"], "source": ["T", "myeloid", ""]}),
    ...     truth=pd.DataFrame({"T": [0.25], "myeloid": [0.75]}, ["mix"]),
    ... )
    >>> counts, samples, truth = data
    >>> truth
            T  myeloid
    mix  0.25     0.75
    """

    counts: pd.DataFrame
    """Genes x samples."""
    samples: pd.DataFrame
    """The sample sheet, with the columns `sample` and `source`."""
    truth: pd.DataFrame
    """Mixtures x sources: the proportions that were mixed."""


def load_rnamix(folder: str | os.PathLike[str] | None = None) -> Dataset:
    """RNA of three lung cancer cell lines: 134 pure libraries, and 206 mixed by mass.

    The counts cover 14,777 genes, without the spike-ins. They come from Tian et al., Nature
    Methods 2019 (GSE118767), through github.com/LuyiTian/sc_mixology, under the MIT licence.

    The published metadata exchange the names H2228 and HCC827, and are kept as published: what
    `samples` and `truth` call H2228 is HCC827, and the reverse. The proportions are not affected,
    but swap the two names before you compare these lines with other data.

    Parameters
    ----------
    folder
        A folder that holds RNAmix_celseq2.count.csv.gz and RNAmix_celseq2.metadata.csv.gz, itself
        or up to two levels down. By default they are downloaded once (2 MB) into the user's cache,
        or into the folder that `BAYESOPS_DATA_DIR` names.

    References
    ----------
    Tian et al. (2019), Nature Methods. The data are GSE118767.

    Examples
    --------
    With a network, the first call downloads the files:

    >>> from bayesops.datasets import load_rnamix
    >>> counts, samples, truth = load_rnamix()  # doctest: +SKIP
    >>> counts.shape, truth.shape  # doctest: +SKIP
    ((14777, 340), (206, 3))

    Without one, name a folder. If a file is not there, the error gives its address:

    >>> load_rnamix("downloads")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    bayesops._errors.InputError: downloads does not hold RNAmix_celseq2.count.csv.gz. Put https...
    """
    counts_file, metadata_file = _files(folder, _COUNTS, _METADATA)
    counts = read_counts(counts_file)
    counts = counts[~counts.index.str.startswith("ERCC-")]

    shares = pd.read_csv(metadata_file).rename_axis("sample").filter(regex="_prop$")
    shares = shares.rename(columns=lambda name: name.removesuffix("_prop")).sort_index(axis=1)
    shares = shares.div(shares.sum(axis=1), axis=0)  # thirds are written as 0.33
    pure = shares.max(axis=1) == 1
    samples = shares.idxmax(axis=1).where(pure, "").rename("source").reset_index()
    return Dataset(counts, samples, shares[~pure].rename_axis(columns="source"))


def load_rnamix_cells(folder: str | os.PathLike[str] | None = None) -> "AnnData":
    """Single cells of rnamix's three lines by Drop-seq, as a reference from another protocol.

    `obs["cell_type"]` is each cell's line by its genotype, and doublets are left out. Here H2228
    and HCC827 have their true names, which `load_rnamix` has exchanged. The origin and the licence
    are the same.

    Parameters
    ----------
    folder
        A folder that holds sc_dropseq.count.csv.gz and sc_dropseq.metadata.csv.gz. By default they
        are downloaded, as in `load_rnamix`.

    References
    ----------
    Tian et al. (2019), Nature Methods. The data are GSE118767.

    Examples
    --------
    With a network, the first call downloads the files:

    >>> import bayesops as bo
    >>> cells = bo.datasets.load_rnamix_cells()  # doctest: +SKIP
    >>> reference = bo.read_reference(cells, cell_type="cell_type")  # doctest: +SKIP

    Without one, name a folder. If a file is not there, the error gives its address:

    >>> bo.datasets.load_rnamix_cells("downloads")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    bayesops._errors.InputError: downloads does not hold sc_dropseq.count.csv.gz. Put https...
    """
    from anndata import AnnData

    counts_file, metadata_file = _files(folder, _CELL_COUNTS, _CELL_METADATA)
    singlets = pd.read_csv(metadata_file, index_col=0).query("demuxlet_cls == 'SNG'")
    obs = pd.DataFrame({"cell_type": singlets["cell_line_demuxlet"].astype("category")})
    return AnnData(read_counts(counts_file)[obs.index].T, obs)


def _files(folder: str | os.PathLike[str] | None, *names: str) -> list[Path]:
    if folder is None:
        return [_download(name, names) for name in names]
    return [_find(Path(folder).expanduser(), name) for name in names]


def _download(name: str, companions: tuple[str, ...]) -> Path:
    usual = pooch.os_cache("bayesops") / "data"  # which may be read-only, and yet hold the file
    folder = usual if os.path.exists(usual / name) else cache_folder("data")
    cache = pooch.create(folder, _RNAMIX_URL, registry=_SHA256, env="BAYESOPS_DATA_DIR")
    try:
        return Path(cache.fetch(name))
    except (OSError, ValueError) as error:  # ValueError is a wrong checksum
        raise InputError(
            f"Could not download {_RNAMIX_URL}{name} ({error}). Fetch it and its companion "
            f"({' and '.join(companions)}) another way, and pass their folder as folder=."
        ) from error


def _find(folder: Path, name: str) -> Path:
    patterns = name, f"*/{name}", f"*/*/{name}"
    found = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    path = next(found, None)
    if path is None:
        raise InputError(
            f"{folder} does not hold {name}. Put {_RNAMIX_URL}{name} there, "
            "or leave out folder= to download it."
        )
    if _SHA256[name] not in (None, pooch.file_hash(str(path))):
        raise InputError(
            f"{path} differs from the published file. Fetch it again from {_RNAMIX_URL}{name}."
        )
    return path
