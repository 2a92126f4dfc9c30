"""What the fractions mean, what fixed their scale, and what to beware of, in plain words."""

import numpy as np
import pandas as pd

from bayesops._toolkit import listed
from bayesops.deconvolution.analysis.cautions import Caution
from bayesops.deconvolution.analysis.estimates import warn_of_estimates
from bayesops.deconvolution.inputs.cohort import Cohort, Evidence
from bayesops.deconvolution.inputs.subsets import evenly_spaced, representative_samples

# With fewer, the variation between such samples comes largely from the priors.
_FEW_REFERENCES, _FEW_MIXTURES, _FEW_ANCHORS = 3, 10, 3
_LEAST_RESEMBLANCE = 0.5  # lenient, since sources are meant to differ: it catches mismatched genes
_RESEMBLANCE_GENES = 5000  # more add nothing to a correlation but time
_ABSENT_BELOW = 0.02  # an absent source comes out near zero, not at zero
_MISFIT_RATIO = 1.6  # both scores are about 1 if the model holds; this leaves room for noise
_BLEND_STEPS = 30  # a rough blend will do
_PART_OF_A_BLEND = 0.1  # a source with a smaller part gets no credit for the blend's fit


def _anchors(cohort: Cohort) -> int:
    return int(np.isfinite(cohort.known).any(axis=1).sum())


def _rests_on_prior(cohort: Cohort) -> bool:
    given = np.isfinite(cohort.known).any() or np.isfinite(cohort.estimates).any()
    return set(cohort.evidence) == {Evidence.PURE, Evidence.NONE} and not given


def describe_scale(cohort: Cohort, proportions: pd.DataFrame) -> str:
    if anchors := _anchors(cohort):
        return f"The known_ fractions of {anchors} mixture(s) fixed the scale."
    if cohort.defined_by(Evidence.PURE).all():
        return "The pure samples fixed the scale."
    if cohort.n_cell_types == len(cohort.sources):
        return "The reference fixed the scale. Its errors shift every sample the same way."
    if cohort.n_cell_types:
        return (
            f"The reference fixed the scale, and that of {cohort.sources[-1]} loosely. Its errors "
            "shift every sample the same way."
        )
    if _rests_on_prior(cohort):
        return "Only the prior fixed the scale."
    if warn_of_estimates(cohort, proportions):
        return (
            "The scale is in doubt, since the fit disagrees with the estimate_ columns: trust the "
            "order of samples more."
        )
    if np.isfinite(cohort.estimates).any() and Evidence.MARKERS in cohort.evidence:
        return "Marker genes and the estimate_ columns together fixed the scale, loosely."
    if np.isfinite(cohort.estimates).any():
        return "The estimate_ columns fixed the scale, loosely: it shares any bias that they have."
    return "Marker genes and the prior fixed the scale, loosely: trust the order of samples more."


def _correlations(references: np.ndarray, mixtures: np.ndarray) -> np.ndarray:
    """In log counts, along the last axis."""
    x, y = (np.log1p(rates) for rates in (references, mixtures))
    x, y = (logs - logs.mean(axis=-1, keepdims=True) for logs in (x, y))
    norms = np.linalg.norm(x, axis=-1) * np.linalg.norm(y, axis=-1)
    return np.vecdot(x, y) / np.maximum(norms, 1e-12)


def _resemblance(cohort: Cohort) -> dict[str, float]:
    """For each source with pure samples, its best correlation with a mixture.

    A blend that it is part of counts too: in a table of markers, no minor source is like the whole.
    """
    if not len(sources := np.flatnonzero(cohort.defined_by(Evidence.PURE))):
        return {}
    rows = representative_samples(cohort)
    genes = evenly_spaced(np.flatnonzero(cohort.counts.max(axis=1) > 0), _RESEMBLANCE_GENES)
    rates = cohort.counts_of(genes, rows) / cohort.totals[rows, None] * np.median(cohort.totals)
    mixtures = rates[cohort.is_mixture[rows]]
    mixtures = np.vstack([mixtures, mixtures.mean(axis=0)])
    references = np.array([rates[cohort.pure_source[rows] == j].mean(axis=0) for j in sources])
    weights = np.full((len(mixtures), len(sources)), 1 / len(sources))
    for _ in range(_BLEND_STEPS):  # expectation maximisation
        weights *= ((mixtures + 1) / (weights @ references + 1)) @ references.T + 1e-12
        weights /= weights.sum(axis=1, keepdims=True)
    in_blends = (weights.T > _PART_OF_A_BLEND) * _correlations(weights @ references, mixtures)
    best = np.maximum(_correlations(references[:, None], mixtures), in_blends).max(axis=1)
    return dict(zip(cohort.sources[sources], best, strict=True))


def warn_of_design(cohort: Cohort) -> list[Caution]:
    warnings = []
    if _rests_on_prior(cohort):
        warnings.append(
            Caution(
                "scale_from_prior",
                "Only the prior fixed the scale, so the order of the samples can be right while "
                "all fractions are too high or too low. Add known_ or estimate_ columns, or "
                "markers.",
            )
        )
    for j in np.flatnonzero(cohort.defined_by(Evidence.PURE)):
        if (count := (cohort.pure_source == j).sum()) < _FEW_REFERENCES:
            warnings.append(
                Caution(
                    "few_pure_samples",
                    f"{cohort.sources[j]} has only {count} pure sample(s), too few to show how it "
                    f"varies. Intervals may be too narrow; {_FEW_REFERENCES} or more are better.",
                )
            )
    for source, correlation in _resemblance(cohort).items():
        if correlation < _LEAST_RESEMBLANCE:
            warnings.append(
                Caution(
                    "unlike_reference",
                    f"The pure samples of {source} resemble none of the mixtures (best correlation "
                    f"{correlation:.2f}). Check their tissue, their protocol and their gene ids.",
                )
            )
    is_learnt = {Evidence.NONE, Evidence.MARKERS} & set(cohort.evidence)
    if is_learnt and len(cohort.mixtures) < _FEW_MIXTURES:
        warnings.append(
            Caution(
                "few_mixtures",
                f"A source without pure samples is learnt from only {len(cohort.mixtures)} "
                "mixtures.",
            )
        )
    if 0 < _anchors(cohort) < _FEW_ANCHORS:
        warnings.append(
            Caution(
                "few_anchors",
                f"With {_anchors(cohort)} known mixture(s), the scatter between samples, and so "
                "the width of the intervals, comes largely from the prior.",
            )
        )
    return warnings


def warn_of_outliers(fit: pd.DataFrame) -> list[Caution]:
    outliers = fit[fit["outlier"]].sort_values("score", ascending=False)["sample"].tolist()
    if not outliers:
        return []
    names = listed(outliers)
    return [
        Caution(
            "poor_fit",
            f"The model fits {len(outliers)} sample(s) poorly: {names}. They may be mislabelled, "
            "degraded, or hold another source.",
        )
    ]


def warn_of_fit(cohort: Cohort, proportions: pd.DataFrame, fit: pd.DataFrame) -> list[Caution]:
    warnings = warn_of_outliers(fit) + warn_of_estimates(cohort, proportions)
    for source, most in proportions.groupby("source", sort=False)["mean"].max().items():
        if most < _ABSENT_BELOW and not cohort.n_cell_types:  # an atlas has many types to spare
            warnings.append(
                Caution(
                    "absent_source",
                    f"{source} makes up under {_ABSENT_BELOW:.0%} of every mixture: it is absent, "
                    "or its references resemble none of the mixtures.",
                )
            )
    mixed, pure = (fit["score"][(fit["source"] == "") == kind].median() for kind in (True, False))
    if cohort.defined_by(Evidence.PURE).all() and max(mixed / pure, pure / mixed) > _MISFIT_RATIO:
        warnings.append(
            Caution(
                "poor_blend",
                "The mixtures are not well described as blends of the pure samples (median fit "
                f"scores {mixed:.1f} and {pure:.1f}). Look for a batch effect, or add the missing "
                "source with --unknown (unknown=).",
            )
        )
    return warnings
