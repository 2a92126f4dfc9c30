"""The purity signature: what it reads in one sample's expression, and what it was trained on.

    angle of purity     = a linear function of the departures, their sizes and the aneuploidy
    log odds of healthy = a linear function of the departures, that angle and the log aneuploidy

A departure is a gene's log2 CPM less its mean in training, and less the sample's trend with gene
length. It is bounded, so that the genes of one tissue cannot outweigh the rest. The aneuploidy is
the spread of the chromosomes' mean departures: gains and losses show in proportion to the tumour's
share of the cells. scripts/train_purity_signature.py makes the weights.
"""

import os
import zipfile
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit

from bayesops import InputError
from bayesops.deconvolution import io
from bayesops.deconvolution.inputs.markers import MARKER_SETS

BUILT_IN = Path(__file__).with_name("purity_signature.npz")
TRAITS = ("immune", "stromal", "proliferation", "aneuploidy", "resemblance")

# A language model listed these, like the markers. They serve only the checks.
_PROLIFERATION = "MKI67 TOP2A CDK1 CCNB1 CCNA2 BUB1 PLK1 AURKA BIRC5 TPX2 CDC20 UBE2C"
_FEWEST_GENES = 2000  # fewer mean a small panel, another species or unknown ids
_LEAST_IMPORTANCE = 0.1  # the genes that are there are scaled up at most tenfold
_LARGEST_DOSAGE = 1.5  # log2; a gene further off than this is regulated, not gained or lost
_PER_BASE_SLOPE = -0.5  # departures on log2 length have a slope of 0 for counts, and -1 for TPM
# Other cells make up at most this times their markers' level, taken as 1 in a typical tumour. In
# the built-in training tumours the ratio has a median of 0.2, and is never over 2.2.
_MOST_PER_MARKER_LEVEL = 3.0
_SAMPLES_AT_ONCE = 256  # to bound the memory
_NO_BOUND = 1e4  # log2


def to_angle(fraction: np.ndarray) -> np.ndarray:
    """arcsin(sqrt(fraction)), on which errors are about as large at any fraction."""
    return np.arcsin(np.sqrt(fraction))


def to_fraction(angle: np.ndarray) -> np.ndarray:
    return np.sin(np.clip(angle, 0, np.pi / 2)) ** 2


def by_ensembl_id(counts: pd.DataFrame) -> pd.DataFrame:
    """The rows of human genes, under their Ensembl ids."""
    ids = io.annotate_genes(counts.index)["ensembl"].to_numpy()
    return counts.groupby(ids).sum()


def per_million(values: np.ndarray, share_present: float = 1.0) -> np.ndarray:
    """From (samples, genes), which usually have that share of the reads."""
    return values * (1e6 * share_present / np.maximum(values.sum(axis=1, keepdims=True), 1e-9))


def _one_read(values: np.ndarray) -> np.ndarray:
    """(samples,): the smallest value above zero, or zero. Scaling does not hide it."""
    return np.nan_to_num(np.where(values > 0, values, np.inf).min(axis=1), posinf=0)


def enlargement(importance: np.ndarray, present: np.ndarray) -> float:
    """The factor by which the genes that are there stand in for those that are missing."""
    return 1 / max(float(importance[present].sum()), _LEAST_IMPORTANCE)


def _absent_from_earlier_files(genes: int) -> dict[str, np.ndarray]:
    """The values under which a signature is linear in log2(CPM + 1), and knows only tumours."""
    zeros = ("typical_size", "size_weights", "health_weights", "health_importance")
    return dict.fromkeys(zeros, np.zeros(genes)) | {
        "pseudocount": np.array(1.0),
        "bound": np.full(genes, _NO_BOUND),
        "health_genes": np.zeros(genes, bool),
        "health_terms": np.zeros(3),
    }


@dataclass(frozen=True, eq=False)
class Signature:
    genes: np.ndarray  # (G,): Ensembl ids
    pseudocount: float  # in CPM
    mean: np.ndarray  # (G,): of log2(CPM + pseudocount)
    bound: np.ndarray  # (G,): of the departures
    typical_size: np.ndarray  # (G,): the mean absolute departure

    steady: np.ndarray  # (Q,): positions of well expressed autosomal genes that vary little
    steady_sd: np.ndarray  # (Q,)
    chromosome: np.ndarray  # (Q,): from 0
    programmes: np.ndarray  # (Q, K): expression programmes, which must not pass for aneuploidy

    weights: np.ndarray  # (G,): of the departures
    size_weights: np.ndarray  # (G,): of their absolute values, less the typical size
    importance: np.ndarray  # (G,): each gene's part in the angle; they sum to 1
    intercept: float
    aneuploidy_weight: float

    health_genes: np.ndarray  # (G,): a mask, which is empty if training had no normal tissue
    health_weights: np.ndarray  # (G,)
    health_importance: np.ndarray  # (G,)
    health_terms: np.ndarray  # (3,): the intercept, and the weights of angle and log aneuploidy

    ranges: np.ndarray  # (3, traits): the least in training, a low value, and the greatest
    error: float  # of a reading, within a cohort that was left out of training
    shared_error: float  # the root mean square of those cohorts' biases
    trained_on: np.ndarray  # the cohorts' names
    credit: str

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> Self:
        try:
            with np.load(BUILT_IN if path is None else Path(path).expanduser()) as file:
                saved = _absent_from_earlier_files(len(file["genes"])) | dict(file)
            arrays = {field.name: saved[field.name] for field in fields(cls)}
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            cause = getattr(error, "strerror", None) or "it is damaged, or of another kind"
            raise InputError(
                f"Cannot read the purity signature {path or BUILT_IN}: {cause}. Give a file that "
                "scripts/train_purity_signature.py wrote."
            ) from error
        wide: dict[str, Any] = {
            n: a.astype(float) if a.dtype.kind == "f" else a for n, a in arrays.items()
        }
        return cls(**{name: array[()] for name, array in wide.items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        arrays = {field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}
        narrow = {n: a.astype("float32") if a.dtype.kind == "f" else a for n, a in arrays.items()}
        with open(path, "wb") as file:
            np.savez_compressed(file, allow_pickle=False, **narrow)

    @property
    def knows_healthy_tissue(self) -> bool:
        return bool(self.health_genes.any())

    @cached_property
    def _lengths(self) -> np.ndarray:
        lengths = io.annotate_genes(self.genes)["length"]
        return lengths.fillna(lengths.median()).to_numpy()

    @cached_property
    def _trait_genes(self) -> list[np.ndarray]:
        lists = [*MARKER_SETS["human"].values(), _PROLIFERATION.split()]
        ids = pd.Index(self.genes)
        return [ids.isin(io.annotate_genes(symbols)["ensembl"]) for symbols in lists]

    def _detrended(self, values: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The present genes' departures, and the slope on log2 length that was taken out."""
        typical = np.maximum(2**self.mean - self.pseudocount, 0)
        cpm = per_million(values[:, present], typical[present].sum() / typical.sum())
        # A shallow sample says nothing of levels under one read.
        added = np.maximum(_one_read(cpm), self.pseudocount)[:, None]
        found = np.log2((cpm + added) / (typical[present] + added))
        # A change of scale moves a gene less, the more of its value is the pseudocount.
        response = typical[present] / (typical[present] + self.pseudocount)
        trends = np.column_stack([response, response * np.log2(self._lengths[present])])
        sizes = found @ np.linalg.pinv(trends).T
        return found - sizes @ trends.T, sizes[:, 1]

    def as_reads(self, values: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(samples, G) in proportion to the reads of whole transcripts, and which were not so.

        TPM, FPKM and counts of 3' tags do not grow with a gene's length.
        """
        is_per_base = self._detrended(values, present)[1] < _PER_BASE_SLOPE
        return np.where(is_per_base[:, None], values * self._lengths, values), is_per_base

    def departures(self, reads: np.ndarray, present: np.ndarray) -> np.ndarray:
        """(samples, G), not yet bounded. The genes that are not `present` get zero."""
        departures = np.zeros(reads.shape)
        departures[:, present] = self._detrended(reads, present)[0]
        return departures

    def bounded(self, departures: np.ndarray) -> np.ndarray:
        return self.bound * np.tanh(departures / self.bound)

    def aneuploidy(self, departures: np.ndarray, present: np.ndarray) -> np.ndarray:
        """The root mean square of the chromosomes' effects, fitted beside the programmes."""
        used = present[self.steady]
        sd, values = self.steady_sd[used], departures[:, self.steady[used]]
        values = values - np.median(values, axis=1, keepdims=True)
        _, chromosome, sizes = np.unique(
            self.chromosome[used], return_inverse=True, return_counts=True
        )
        design = np.hstack([np.eye(len(sizes))[chromosome] / sd[:, None], self.programmes[used]])
        dosages = np.clip(values, -_LARGEST_DOSAGE, _LARGEST_DOSAGE) / sd
        effects = dosages @ np.linalg.pinv(design)[: len(sizes)].T
        effects -= np.median(effects, axis=1, keepdims=True)
        return np.sqrt(effects**2 @ sizes / sizes.sum())

    def within_training(self, aneuploidy: np.ndarray) -> np.ndarray:
        """A new protocol can shift whole chromosomes, so this term is never extrapolated."""
        return np.clip(aneuploidy, *self.ranges[[0, -1], TRAITS.index("aneuploidy")])

    def _angle(
        self, bounded: np.ndarray, aneuploidy: np.ndarray, present: np.ndarray
    ) -> np.ndarray:
        sizes = np.abs(bounded) - self.typical_size * present
        of_genes = bounded @ self.weights + sizes @ self.size_weights
        return (
            self.intercept
            + of_genes * enlargement(self.importance, present)
            + self.aneuploidy_weight * self.within_training(aneuploidy)
        )

    def health_covariates(self, angle: np.ndarray, aneuploidy: np.ndarray) -> np.ndarray:
        """(samples, 3), for `health_terms`."""
        log_aneuploidy = np.log(self.within_training(aneuploidy))
        return np.column_stack([np.ones(len(angle)), angle, log_aneuploidy])

    def _chance_of_healthy(
        self, reads: np.ndarray, covariates: np.ndarray, present: np.ndarray
    ) -> np.ndarray:
        if not (used := present & self.health_genes).any():
            return np.zeros(len(reads))
        of_genes = self.bounded(self.departures(reads, used)) @ self.health_weights
        of_genes *= enlargement(self.health_importance, used)
        return expit(of_genes + covariates @ self.health_terms)

    def _read(self, values: np.ndarray, present: np.ndarray) -> pd.DataFrame:
        reads, is_per_base = self.as_reads(values, present)
        departures = self.departures(reads, present)
        aneuploidy = self.aneuploidy(departures, present)
        immune, stromal, proliferation = (
            departures[:, genes].sum(axis=1) / max((genes & present).sum(), 1)
            for genes in self._trait_genes
        )
        # Bounded departures cannot tell few other cells from none, but their markers can.
        most_others = np.minimum(_MOST_PER_MARKER_LEVEL * 2 ** np.maximum(immune, stromal), 1)
        angle = self._angle(self.bounded(departures), aneuploidy, present)
        angle = np.maximum(angle, to_angle(1 - most_others))
        healthy = self._chance_of_healthy(reads, self.health_covariates(angle, aneuploidy), present)
        centred = self.mean[present] - self.mean[present].mean()
        own = departures[:, present] + centred
        resemblance = own @ centred / (np.linalg.norm(own, axis=1) * np.linalg.norm(centred) + 1e-9)
        levels = immune, stromal, proliferation, aneuploidy, resemblance
        traits = dict(zip(TRAITS, levels, strict=True))
        return pd.DataFrame(
            {"angle": angle, "healthy": healthy, "is_per_base": is_per_base, **traits}
        )

    def read(self, counts: pd.DataFrame) -> pd.DataFrame:
        """For each sample: its `angle` as a tumour, the chance that it is `healthy`, and traits.

        `is_per_base` marks TPM and the like. `reads` is NaN if the values are not whole numbers.
        `attrs["genes_found"]` is how many of the signature's genes the counts have.
        """
        table = by_ensembl_id(counts)
        present = pd.Index(self.genes).isin(table.index)
        if present.sum() < min(_FEWEST_GENES, len(present) / 2):
            name = next(iter(counts.attrs.get("files", ())), "The counts")
            raise InputError(
                f"{name}: only {present.sum():,} of the purity signature's {len(present):,} genes "
                f"are there, and the ids look like {counts.index[0]!r}. Give unfiltered counts of "
                "human genes, by symbol, Ensembl id or Entrez id. For mice, use `bayesops "
                "deconvolve --unknown tumor --markers mouse`."
            )
        values = table.reindex(self.genes, fill_value=0).to_numpy().T
        chunks = np.array_split(values, 1 + len(values) // _SAMPLES_AT_ONCE)
        readings = pd.concat([self._read(chunk.astype(float), present) for chunk in chunks])
        readings.index = counts.columns
        readings["reads"] = counts.sum().where((values % 1 == 0).all(axis=1))
        readings.attrs["genes_found"] = int(present.sum())
        return readings
