"""What to tell the user where the mixtures are no blends of the references."""

import numpy as np
from scipy.special import stdtrit

from bayesops._toolkit import listed
from bayesops.deconvolution import io
from bayesops.deconvolution.analysis.cautions import Caution
from bayesops.deconvolution.inference.pilot.mismatch import Mismatch
from bayesops.deconvolution.inputs.cohort import Cohort, Evidence

_MEDIAN_EFFECT = float(stdtrit(3, 0.75))  # in sizes


def warn_of_mismatch(
    cohort: Cohort, mismatch: Mismatch | None, of_pure_samples: bool
) -> list[Caution]:
    if mismatch is None:
        return []
    cautions = []
    if mismatch.is_unlike:
        words = (
            "The markers of the reference's types hardly show in the mixtures, so do not rely on "
            "these fractions. Check that its gene ids belong to its values, and that it is of the "
            "same tissue."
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
    if cohort.atlas is not None and cohort.atlas.lacks_content:
        words = (
            f"The mRNA content of {cohort.sources[-1]} is not known, so all fractions are shares "
            "of the RNA, not of the cells. For cells, name it with --unknown (unknown=), and give "
            "its content beside the other types' in --content (content=)."
        )
        cautions.append(Caution("unknown_content", words))
    if mismatch.surplus_genes:
        symbols = io.annotate_genes(mismatch.surplus_genes)["symbol"]
        words = (
            "The mixtures hold something that has no reference, with much of "
            f"{listed(symbols.fillna(symbols.index.to_series()))}. It is fitted as the source "
            f"{cohort.sources[-1]!r}, whose size is known only roughly, and the intervals of the "
            "others are wider for it. If you can, add its reference."
        )
        cautions.append(Caution("missing_source", words))
    return cautions
