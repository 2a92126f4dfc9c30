"""The purity signature: a linear reading of one tumour's expression, and what it was trained on.

    angle of purity = intercept + weights @ departures + aneuploidy_weight * aneuploidy

A departure is a gene's log2(CPM + 1) less its mean in training, centred within the sample. The
aneuploidy is the spread of the chromosomes' mean departures: gains and losses show in proportion
to the tumour's share of the cells. scripts/train_purity_signature.py makes the weights.
"""

import os
import zipfile
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops.deconvolution import io
from bayesops.deconvolution.inputs.markers import MARKER_SETS

BUILT_IN = Path(__file__).with_name("purity_signature.npz")
TRAITS = ("immune", "stromal", "proliferation", "aneuploidy", "resemblance")

# A language model listed these, like the markers. They only tell healthy tissue from tumours.
_PROLIFERATION = "MKI67 TOP2A CDK1 CCNB1 CCNA2 BUB1 PLK1 AURKA BIRC5 TPX2 CDC20 UBE2C"
_FEWEST_GENES = 2000  # fewer mean a gene panel, another species or unknown ids
_LEAST_IMPORTANCE = 0.1  # the genes that are there are scaled up at most tenfold
_LARGEST_DOSAGE = 1.5  # log2; a gene further off than this is regulated, not gained or lost
_SAMPLES_AT_ONCE = 256  # to bound the memory


def to_angle(fraction: np.ndarray) -> np.ndarray:
    """arcsin(sqrt(fraction)), on which errors are about as large at any fraction."""
    return np.arcsin(np.sqrt(fraction))


def to_fraction(angle: np.ndarray) -> np.ndarray:
    return np.sin(np.clip(angle, 0, np.pi / 2)) ** 2


def by_ensembl_id(counts: pd.DataFrame) -> pd.DataFrame:
    """The rows of human genes, under their Ensembl ids."""
    ids = io.annotate_genes(counts.index)["ensembl"].to_numpy()
    return counts.groupby(ids).sum()


def log_cpm(counts: np.ndarray, share_present: float = 1.0) -> np.ndarray:
    """From (samples, genes), which usually have that share of the reads."""
    return np.log2(1e6 * share_present * counts / np.maximum(counts.sum(axis=1), 1)[:, None] + 1)


@dataclass(frozen=True, eq=False)
class Signature:
    genes: np.ndarray  # (G,): Ensembl ids
    mean: np.ndarray  # (G,): of log2(CPM + 1)
    weights: np.ndarray  # (G,)
    importance: np.ndarray  # (G,): each gene's part in the variance of the reading; they sum to 1
    steady: np.ndarray  # (Q,): positions of well expressed autosomal genes that vary little
    steady_sd: np.ndarray  # (Q,)
    chromosome: np.ndarray  # (Q,): from 0
    programmes: np.ndarray  # (Q, K): expression programmes, which must not pass for aneuploidy
    intercept: float
    aneuploidy_weight: float
    ranges: np.ndarray  # (3, traits): the least in training, a low value, and the greatest
    error: float  # of a reading, within a cohort that was left out of training
    shared_error: float  # the root mean square of those cohorts' biases
    trained_on: np.ndarray  # the cohorts' names
    credit: str

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> Self:
        try:
            with np.load(BUILT_IN if path is None else Path(path).expanduser()) as file:
                arrays = {field.name: file[field.name] for field in fields(cls)}
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            cause = getattr(error, "strerror", None) or "it is damaged, or of another kind"
            raise InputError(
                f"Cannot read the purity signature {path or BUILT_IN}: {cause}. Give a file that "
                "scripts/train_purity_signature.py wrote."
            ) from error
        wide = {n: a.astype(float) if a.dtype.kind == "f" else a for n, a in arrays.items()}
        return cls(**{name: array[()] for name, array in wide.items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        arrays = {field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}
        narrow = {n: a.astype("float32") if a.dtype.kind == "f" else a for n, a in arrays.items()}
        with open(path, "wb") as file:
            np.savez_compressed(file, allow_pickle=False, **narrow)

    @cached_property
    def _trait_genes(self) -> list[np.ndarray]:
        lists = [*MARKER_SETS["human"].values(), _PROLIFERATION.split()]
        ids = pd.Index(self.genes)
        return [ids.isin(io.annotate_genes(symbols)["ensembl"]) for symbols in lists]

    def departures(self, counts: np.ndarray, present: np.ndarray) -> np.ndarray:
        """(samples, G), from the counts of the genes that are `present`. The others get zero."""
        typical = 2**self.mean - 1
        found = log_cpm(counts, typical[present].sum() / typical.sum()) - self.mean[present]
        departures = np.zeros((len(counts), len(self.genes)))
        departures[:, present] = found - found.mean(axis=1, keepdims=True)
        return departures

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

    def _read(self, counts: np.ndarray, present: np.ndarray) -> np.ndarray:
        """(samples, 1 + traits)"""
        departures = self.departures(counts, present)
        aneuploidy = self.aneuploidy(departures, present)
        # A new protocol can shift whole chromosomes, so this term is never extrapolated.
        bounded = np.clip(aneuploidy, *self.ranges[[0, -1], TRAITS.index("aneuploidy")])
        # The genes that are there stand in for those that are missing.
        linear = departures @ self.weights / max(self.importance[present].sum(), _LEAST_IMPORTANCE)
        levels = [
            departures[:, genes].sum(axis=1) / max((genes & present).sum(), 1)
            for genes in self._trait_genes
        ]
        centred = self.mean[present] - self.mean[present].mean()
        own = departures[:, present] + centred
        lengths = np.linalg.norm(own, axis=1) * np.linalg.norm(centred)
        angles = self.intercept + linear + self.aneuploidy_weight * bounded
        return np.column_stack([angles, *levels, aneuploidy, own @ centred / (lengths + 1e-9)])

    def read(self, counts: pd.DataFrame) -> pd.DataFrame:
        """For each sample by itself, the `angle` and the traits.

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
        values = table.loc[self.genes[present]].to_numpy().T
        chunks = np.array_split(values, 1 + len(values) // _SAMPLES_AT_ONCE)
        rows = np.vstack([self._read(chunk.astype(float), present) for chunk in chunks])
        readings = pd.DataFrame(rows, counts.columns, ["angle", *TRAITS])
        readings.attrs["genes_found"] = int(present.sum())
        return readings
