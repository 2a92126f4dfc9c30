"""The HDF5 files of Cell Ranger and Space Ranger."""

from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from h5py import File, Group
    from scipy.sparse import sparray

_PARTS = {"data", "indices", "indptr", "shape", "barcodes"}


def matrix_groups(file: "File") -> "list[Group]":
    """One, called `matrix`. Before version 3, Cell Ranger wrote one for each genome."""
    return [node for node in file.values() if hasattr(node, "keys") and set(node) >= _PARTS]


def read_group(group: "Group") -> "tuple[sparray, pd.DataFrame, pd.DataFrame]":
    """The cells x genes matrix, and tables of its cells and genes as an AnnData has them."""
    from scipy.sparse import csr_array

    def texts(key: str) -> list[str]:
        return group[key].asstr("utf-8")[:].tolist()

    arrays = tuple(group[key][:] for key in ("data", "indices", "indptr"))
    values = csr_array(arrays, shape=tuple(group["shape"][:][::-1]))
    values.check_format(full_check=True)  # SciPy trusts the indices
    if "features" in group:
        var = pd.DataFrame({"feature_types": texts("features/feature_type")}, texts("features/id"))
    else:
        var = pd.DataFrame(index=texts("genes"))
    return values, pd.DataFrame(index=texts("barcodes")), var
