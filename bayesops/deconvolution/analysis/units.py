"""What the fractions are shares of, and the mRNA content behind that."""

import numpy as np

from bayesops.deconvolution import io
from bayesops.deconvolution.inputs.cohort import Cohort

_OF_CELLS = {
    "cells": "by each type's mRNA content in the reference",
    "signature": "if the signature's values are mean counts per cell, as they seem to be",
    "given": "by the mRNA content that was given for each type",
}


def unit_of(cohort: Cohort) -> str:
    """One of "cells", "reads" and "known", for whatever the sheet's known_ columns measure."""
    if np.isfinite(cohort.known).any():
        return "known"
    return cohort.atlas.unit if cohort.atlas else "reads"


def describe_unit(cohort: Cohort) -> str:
    if unit_of(cohort) == "known":
        return "Fractions are in the unit of the known_ columns."
    if cohort.reference is not None and cohort.atlas is not None:
        if (origin := cohort.reference._content_from) is None:
            return (
                "Fractions are shares of the RNA, not of the cells: the reference does not show "
                "how much mRNA a cell of each type has. For cells, give that to deconvolve with "
                "--content (content=)."
            )
        if cohort.atlas.lacks_content:
            return (
                "Fractions are shares of the RNA, not of the cells: it is not known how much mRNA "
                f"a cell of {cohort.sources[-1]} has."
            )
        if cohort.atlas.unit == "cells":
            return f"Fractions are shares of the cells, {_OF_CELLS[origin]}."
    return "Fractions are shares of the reads, not of cells or of RNA mass."


def describe_types(reference: io.Reference) -> dict[str, dict[str, float | None]]:
    """Each type's cells, donors and mRNA content, for the record. None where it is not known."""
    return {
        row.Index: {
            "cells": int(row.cells) or None,
            "donors": int(row.donors) or None,
            "content": float(row.content) if reference._content_from else None,
        }
        for row in reference.types.itertuples()
    }
