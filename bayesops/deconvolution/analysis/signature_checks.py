"""Whether the purity signature can be trusted on these samples."""

import numpy as np
import pandas as pd

from bayesops._toolkit import listed
from bayesops.deconvolution.analysis.cautions import Caution
from bayesops.deconvolution.inputs.signature import TRAITS, Signature

_ENOUGH_GENES = 0.75  # of the signature's
_MANY_SAMPLES = 0.25  # of the mixtures. Fewer get a note: any cohort has some odd tumours.
_MEANINGS = {
    "blood": "look like blood or a blood cancer. The signature takes immune cells for the "
    "non-tumour part, so their purities mean nothing.",
    "cell line": "have hardly any stroma, like cell lines, organoids or the human reads of "
    "xenografts. They may be much purer than is reported.",
    "healthy": "look like healthy tissue, with little proliferation and no sign of aneuploidy. "
    "The signature reads about 0.3 where there is no tumour at all. If they are normals, write "
    "`normal` in the sheet's `source` column.",
    "other": "are unlike the solid tumours that the signature was trained on. Check the tissue "
    "and the protocol, and that these are raw counts. A few known_tumor values would help.",
}


def unlike_training(signature: Signature, readings: pd.DataFrame) -> pd.Series:
    """For each sample, a key of `_MEANINGS`, or "" if it is like the training data."""
    least, low, greatest = (pd.Series(row, TRAITS) for row in signature.ranges)
    below, is_low = readings[list(TRAITS)] < least, readings[list(TRAITS)] < low
    kinds = {
        "blood": (readings["immune"] > greatest["immune"]) & is_low["stromal"],
        "healthy": is_low["aneuploidy"] & is_low["proliferation"],
        "cell line": below["stromal"] & is_low["immune"],
        "other": below["resemblance"],
    }
    return pd.Series(np.select(list(kinds.values()), list(kinds), ""), readings.index)


def check_signature(
    signature: Signature, readings: pd.DataFrame
) -> tuple[list[Caution], list[str]]:
    """Warnings and notes, from the mixtures' readings."""
    found, total = readings.attrs["genes_found"], len(signature.genes)
    warnings, notes = [], [f"Using {found:,} of the purity signature's {total:,} genes."]
    if found < _ENOUGH_GENES * total:
        words = (
            f"{total - found:,} of the purity signature's {total:,} genes are missing, so the "
            "purities may be further off than their intervals say. Give unfiltered counts."
        )
        warnings.append(Caution("missing_genes", words))
    kinds = unlike_training(signature, readings)
    for kind, meaning in _MEANINGS.items():
        if len(names := kinds.index[kinds == kind]):
            words = f"{len(names)} of the {len(kinds)} samples ({listed(names, 3)}) {meaning}"
            if (kinds != "").mean() >= _MANY_SAMPLES:
                warnings.append(Caution("unlike_training", words))
            else:
                notes.append(words)
    return warnings, notes
