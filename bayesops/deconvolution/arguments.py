"""The types of what users pass to the deconvolution's functions."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypedDict

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from anndata import AnnData
    from distributed import Client

    from bayesops.deconvolution.io import Reference

type FilePath = str | os.PathLike[str]
type Counts = pd.DataFrame | AnnData | FilePath | Iterable[FilePath]
type Sheet = pd.DataFrame | FilePath
type Markers = pd.DataFrame | FilePath | Mapping[str, Iterable[str]]
type CellTypes = Reference | AnnData | pd.DataFrame | FilePath
type Content = pd.DataFrame | pd.Series | FilePath | Mapping[str, float]
type Seed = int | np.random.Generator
type Cluster = Client | str


class Reading(TypedDict, total=False):
    """The options of `read_counts`."""

    tx2gene: object
    strand: str
    layer: str | None
    allow_normalized: bool
    decimal: str | None
    worksheet: str | None
