"""Read and check what a user passes to the mixture likelihood, as an op or as a distribution."""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.basic import DirichletRV
from pytensor.tensor.special import Softmax
from scipy import sparse

from bayesops.ops.framework.base import as_tensor
from bayesops.ops.framework.checks import checked
from bayesops.ops.framework.data import current_value
from bayesops.ops.framework.shapes import Axes, layout_text
from bayesops.ops.mixture.sparse_counts_op import as_sparse_counts

type CountsLike = TensorLike | sparse.sparray | sparse.spmatrix

SAMPLES, SOURCES, FACTORS, FEATURES = "samples", "sources", "factors", "features"
_PROFILE_LAYOUTS = ((FEATURES,), (SOURCES, FEATURES), (SAMPLES, SOURCES, FEATURES))
# The axes that each argument may have, from the fewest to the most.
LAYOUTS: dict[str, tuple[Axes, ...]] = {
    "weights": ((SAMPLES, SOURCES),),
    "offset": _PROFILE_LAYOUTS,
    "profiles": _PROFILE_LAYOUTS,
    "latents": ((SAMPLES, SOURCES, FACTORS),),
    "basis": ((FACTORS, FEATURES), (SOURCES, FACTORS, FEATURES)),
    "dispersion": ((), (FEATURES,), (SAMPLES, FEATURES)),
    "exposure": ((SAMPLES,),),
    "counts": ((SAMPLES, FEATURES),),
    "mask": ((SAMPLES, FEATURES),),
}
_ROUNDING = 0.01  # how far the sum of probabilities from a printed table may be from one


def check_ranks(arguments: Mapping[str, TensorVariable]) -> None:
    for name, value in arguments.items():
        if value.ndim not in map(len, LAYOUTS[name]):
            other = "weights" if name == "counts" else "counts"
            raise ValueError(
                f"{name} has shape {value.type.shape}, but must have "
                f"{' or '.join(map(layout_text, LAYOUTS[name]))}; "
                f"{other} has shape {arguments[other].type.shape}."
            )


def profile_arguments(
    offset: TensorLike | None,
    profiles: TensorLike | None,
    latents: TensorLike | None,
    basis: TensorLike | None,
) -> dict[str, TensorLike]:
    """Those that were given, by name."""
    if (offset is None) == (profiles is None):
        raise ValueError(
            "Pass exactly one of offset (the sources' log probabilities) and profiles (their "
            "probabilities)."
        )
    if (latents is None) != (basis is None):
        raise ValueError("latents and basis go together: pass both, or neither.")
    arguments = {"offset": offset, "profiles": profiles, "latents": latents, "basis": basis}
    return {name: value for name, value in arguments.items() if value is not None}


def as_dense(counts: CountsLike) -> TensorLike:
    is_sparse_variable = isinstance(counts, TensorVariable) and hasattr(counts.type, "format")
    return counts.toarray() if sparse.issparse(counts) or is_sparse_variable else counts


def as_mask(mask: TensorLike) -> TensorVariable:
    mask = as_tensor(as_dense(mask))
    if mask.dtype != "bool":
        raise TypeError(
            f"mask must be boolean, with False in the cells to leave out, but it is {mask.dtype}. "
            'Convert it with .astype("bool").'
        )
    return mask


def counts_and_mask(
    counts: CountsLike, mask: TensorLike | None
) -> tuple[TensorVariable, TensorVariable | None]:
    """The mask also leaves out the masked cells of a NumPy masked array."""
    mask = None if mask is None else as_mask(mask)
    if isinstance(counts, np.ma.MaskedArray):
        counts, own = counts.data, as_mask(~np.ma.getmaskarray(counts))
        if mask is not None:
            cells = LAYOUTS["mask"][0]
            own &= checked(mask=(mask, cells), counts=(own, cells))
        mask = own
    if sparse.issparse(counts):
        return as_sparse_counts(counts), mask
    return as_tensor(as_dense(counts)), mask


def _looks_like_probabilities(offset: TensorVariable) -> bool:
    if offset.owner:
        return isinstance(offset.owner.op, DirichletRV | Softmax)
    values = current_value(offset)
    if values is None or values.ndim == 0 or values.shape[-1] < 2 or not values.size:
        return False
    return bool(values.min() >= 0 and np.allclose(values.sum(axis=-1), 1, atol=_ROUNDING))


def refuse_probabilities(offset: TensorLike) -> None:
    if _looks_like_probabilities(pt.as_tensor_variable(offset)):
        raise ValueError(
            "offset holds probabilities: its rows are non-negative and sum to one. But it is read "
            "as logarithms, which would make these sources almost flat. Pass profiles= in its "
            "place. If they are logarithms after all, pass profiles=exp(offset), with each row "
            "divided by its sum unless normalize is False."
        )
