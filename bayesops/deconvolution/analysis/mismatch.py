"""What to tell the user where the mixtures are no blends of the references."""

import numpy as np
from scipy.special import stdtrit

from bayesops._toolkit import listed
from bayesops.deconvolution import io
from bayesops.deconvolution.analysis.cautions import Caution
from bayesops.deconvolution.inference.pilot.mismatch import Mismatch
from bayesops.deconvolution.inputs.cohort import Cohort, Evidence

_MEDIAN_EFFECT = float(stdtrit(3, 0.75))  # in sizes
_LEAST_RESEMBLANCE = 0.2  # nuclei beside whole tissue still have over twice this


def warn_of_mismatch(
    cohort: Cohort, mismatch: Mismatch | None, of_pure_samples: bool
) -> list[Caution]:
    if mismatch is None:
        return []
    cautions = []
    if mismatch.resemblance < _LEAST_RESEMBLANCE and not of_pure_samples:
        words = (
            "No blend of the reference resembles the mixtures (correlation "
            f"{mismatch.resemblance:.2f}), so do not rely on these fractions. Check that its gene "
            "ids belong to its values, and that it is of the same tissue."
        )
        cautions.append(Caution("unlike_reference", words))
    if mismatch.has_batch_effect:
        fold = np.exp(_MEDIAN_EFFECT * mismatch.size)
        what, remedy = (
            ("pure samples", "sequence some pure samples together with the mixtures")
            if of_pure_samples
            else ("reference", "use a reference from a closer protocol")
        )
        words = (
            f"A typical gene differs {fold:.1f}-fold between the mixtures and the {what}, as "
            "between batches or protocols. The fit models this, and its intervals are wider for "
            "it. Their errors are shared, so trust differences between samples more than the "
            f"fractions themselves. To narrow them, add known_ fractions of a few mixtures, or "
            f"{remedy}."
        )
        cautions.append(Caution("batch_effect", words))
    is_loose = cohort.evidence[-1] is Evidence.NONE and np.isnan(cohort.known[:, -1]).all()
    if mismatch.has_batch_effect and is_loose:
        words = (
            f"{cohort.sources[-1]} has no reference, so it also takes up some of the difference "
            "between the protocols. It can come out large where nothing is missing, or small "
            "where much is. Add its cells to the reference, or known_ fractions of it."
        )
        cautions.append(Caution("unknown_confounded", words))
    if mismatch.has_missing_source and Evidence.NONE not in cohort.evidence:
        symbols = io.annotate_genes(mismatch.surplus_genes)["symbol"]
        words = (
            "The mixtures seem to hold a source that has no reference: they have far more of "
            f"{listed(symbols.fillna(symbols.index.to_series()))} than any blend of the "
            "sources. Its reads go to the others, whose fractions are then too high, beyond their "
            "intervals. Add its reference, or name it with --unknown NAME (unknown=)."
        )
        cautions.append(Caution("missing_source", words))
    return cautions
