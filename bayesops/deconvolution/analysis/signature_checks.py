"""Whether the purity signature can be trusted on these samples."""

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.analysis.cautions import Caution
from bayesops.deconvolution.inputs.signature import TRAITS, Signature

_ENOUGH_GENES = 0.75  # of the signature's
_MANY_SAMPLES = 0.25  # of the mixtures. Fewer get a note: any cohort has some odd tumours.
_DOUBTFUL = 0.05  # from this chance of being healthy, the 90% interval reaches down to zero
# Thinned to 300,000 reads, real tumours moved by up to 0.09 on average.
_FEW_READS, _TOO_FEW_READS = 5e5, 1e5
_MEANINGS = {
    "blood": "look like blood, marrow or a leukaemia: they have immune cells and no stroma. The "
    "signature was trained on solid tissue, and cannot tell their purity.",
    "shallow": f"have under {_FEW_READS:,.0f} reads, so their purities may be further off than "
    "their intervals say.",
    "cell line": "have hardly any stroma, like cell lines, organoids or the human reads of "
    "xenografts. Few such were in training, and they may be purer than is reported.",
    "healthy": "look like healthy tissue, with little proliferation and no sign of aneuploidy. "
    "This signature was trained without normal tissue, and reads 0.3 or more where there is no "
    "tumour at all. If they are normals, write `normal` in the sheet's `source` column.",
    "other": "are unlike the solid tumours that the signature was trained on. Check the tissue "
    "and the protocol, and that no batch correction was applied. A few known_tumor values would "
    "help.",
}


def unlike_training(signature: Signature, readings: pd.DataFrame) -> pd.Series:
    """For each sample, a key of `_MEANINGS`, or "" if it is like the training data."""
    least, low, greatest = (pd.Series(row, TRAITS) for row in signature.ranges)
    below, is_low = readings[list(TRAITS)] < least, readings[list(TRAITS)] < low
    kinds = {
        "blood": (readings["immune"] > greatest["immune"] / 2) & below["stromal"],
        "shallow": readings["reads"] < _FEW_READS,
        "healthy": is_low["aneuploidy"]
        & is_low["proliferation"]
        & (not signature.knows_healthy_tissue),
        "cell line": below["stromal"] & is_low["immune"],
        "other": below["resemblance"],
    }
    return pd.Series(np.select(list(kinds.values()), list(kinds), ""), readings.index)


def _some_of(chosen: pd.Series) -> str:
    return f"{chosen.sum()} of the {len(chosen)} samples ({listed(chosen.index[chosen], 3)})"


def check_signature(
    signature: Signature, readings: pd.DataFrame
) -> tuple[list[Caution], list[str]]:
    """Warnings and notes, from the mixtures' readings. What cannot be scored is refused."""
    found, total = readings.attrs["genes_found"], len(signature.genes)
    warnings, notes = [], [f"Using {found:,} of the purity signature's {total:,} genes."]
    if found < _ENOUGH_GENES * total:
        words = (
            f"{total - found:,} of the purity signature's {total:,} genes are missing, so the "
            "purities may be further off than their intervals say. Give unfiltered counts."
        )
        warnings.append(Caution("missing_genes", words))
    kinds = unlike_training(signature, readings)
    if (kinds == "blood").mean() > 0.5:
        raise InputError(
            f"{_some_of(kinds == 'blood')} {_MEANINGS['blood']} For their cell types, use "
            "`bayesops deconvolve` with --reference (reference=)."
        )
    if (is_empty := readings["reads"] < _TOO_FEW_READS).mean() > 0.5:
        raise InputError(
            f"{_some_of(is_empty)} have under {_TOO_FEW_READS:,.0f} reads, too few for the purity "
            "signature. Give unfiltered counts of bulk tissue, not of single cells or spots."
        )
    for kind, meaning in _MEANINGS.items():
        if (kinds == kind).any():
            words = f"{_some_of(kinds == kind)} {meaning}"
            if kind in ("blood", "shallow") or (kinds != "").mean() >= _MANY_SAMPLES:
                warnings.append(Caution("unlike_training", words))
            else:
                notes.append(words)
    if readings["is_per_base"].any():
        notes.append(
            f"In {_some_of(readings['is_per_base'])} the values do not grow with gene length, as "
            "in TPM, FPKM, counts of 3' tags or degraded RNA. The purities allow for that."
        )
    return warnings, notes


def check_health(healthy: pd.Series) -> tuple[list[Caution], list[str]]:
    """Warnings and notes, from each mixture's posterior chance of being healthy."""
    warnings, notes, is_called = [], [], healthy > 0.5
    if is_called.any():
        words = (
            f"{_some_of(is_called)} look like healthy tissue, so their purity is put near zero. A "
            "tumour with few cancer cells, or a slow one, can look the same: give such a sample "
            "an estimate_tumor. For normal tissue, write `normal` in the sheet's `source` column, "
            "or its own cells are counted as immune and stromal."
        )
        warnings.append(Caution("healthy_tissue", words))
    if (is_doubtful := (healthy > _DOUBTFUL) & ~is_called).any():
        notes.append(
            f"{_some_of(is_doubtful)} might be healthy tissue, so their intervals reach down to "
            "about zero."
        )
    return warnings, notes
