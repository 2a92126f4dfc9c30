"""Every prior of the model. The PyMC model, the pilot fit and `apply` all take them from here."""

import numpy as np

from bayesops.deconvolution.inputs.cohort import Evidence, Roles
from bayesops.deconvolution.inputs.subsets import log_mean_profile
from bayesops.deconvolution.model.families import (
    Beta,
    Exponential,
    Gamma,
    LogNormal,
    Normal,
    StudentT,
)

_MARKER_SOURCE_SHARE = 0.2  # of a mixture's reads
_LEAST_LEFT = 0.05  # of a gene's reads, that the tumour is expected to have
FIXED_PROFILE_SPREAD = 0.02  # of a log profile that was learnt beforehand
# The purest tumour is not expected to be quite pure. Its prior is worth a dozen observations.
_PUREST_AT_MOST, _PUREST_CONCENTRATION = 0.9, 12.0

LATENT = Normal()
# A factor moves a typical gene by a third; only the pilot fit learns it.
LOADING = Normal(sigma=0.3)

# Of the scale. Errors of estimates and anchors are on the arcsine scale: 0.1 is 0.1 at a half.
LOG_READS_SD = 1.0  # of a source's reads per unit of abundance, about the cohort's
CONVERSION_ERROR = STANDARD_LOG_YIELD = Normal()
LOG_YIELD_SD = 0.7  # sources may differ twofold in their reads per unit that was measured
MARKER_LOG_YIELD_SD = 0.4  # markers leave a source's size uncertain by about 40%
SCATTER = LogNormal(float(np.log(0.02)), 1.0)
SCATTER_NOISE = MEASUREMENT_ERROR = StudentT(5.0)
ESTIMATE_BIAS = Normal(sigma=0.1)
ESTIMATE_ERROR = 0.2  # an estimate by eye is weak evidence
ANCHOR_ERROR = 0.004  # about the rounding of a fraction to two decimals
INDEPENDENT_ESTIMATES = 10  # `scale._estimates` says why more count for no more

# Of a reference from another protocol. docs/references.md argues for each.
LENGTH_SLOPE = Normal(sigma=0.5)  # of the platform effect, on the logarithm of a gene's length
LEVEL_SD = 0.7  # of a type's log level, where the markers do not show it: that of a flat prior
PLATFORM_INFORMATION = 2 / 3  # of Student's t with 3 degrees, beside a normal of the same scale
MARKERS_IN_COMMON = 0.35  # the sd of what a type's markers share of the effect, over its size
# How much higher all markers are in the types that they do not mark, in logarithms over that size.
# They were picked for being low there, so the bulk more often has them higher than lower.
BLUR = Normal(0.3, 1.75)
OTHER_SHARE = Normal(-1.0, 1.5)  # the logit of an unknown source's share: from 3% to 80%
OTHER_PROFILE = StudentT(3.0)  # its log profile, about a typical type's
# The counts would be the same if its profile held some of each type. These are the sds that this
# adds to its own log level, and, times its share, to those of the types.
OTHER_LEVEL_SD, BESIDE_OTHER_SD = 0.5, 0.85
LOG_CONTENT_SD = 0.2
UNMEASURED_LOG_CONTENT_SD = 0.7  # a tumour cell can have three times the mRNA of a lymphocyte
CONTENT_ERROR = Normal()
SPLIT = Exponential(np.asarray(1.0))  # sources that cannot be told apart divide their sum at random


def platform(scale: np.ndarray) -> StudentT:
    """Of each gene's log ratio between the bulk's protocol and the reference's."""
    return StudentT(3.0, 0.0, scale)


def profile_centre(
    roles: Roles,
    marker_source: np.ndarray,
    counts: np.ndarray,
    totals: np.ndarray,
    is_mixture: np.ndarray,
) -> np.ndarray:
    """(J, G): every source is expected to resemble the cohort, apart from the markers.

    A marker is absent, -inf, from the other sources that have no pure samples. Beside a tumour,
    marker sources are expected to resemble the pure samples, which are normal tissue, and the
    tumour to have what they leave.
    """
    centre = np.tile(log_mean_profile(counts, totals), (len(roles.sources), 1))
    markers = np.flatnonzero(marker_source >= 0)
    in_the_cohort = centre[0, markers]
    if set(roles.evidence) >= {Evidence.PURE, Evidence.MARKERS, Evidence.NONE}:
        normal, bulk = (log_mean_profile(counts[r], totals[r]) for r in (~is_mixture, is_mixture))
        taken = np.minimum(_MARKER_SOURCE_SHARE * np.exp(normal - bulk), 1 - _LEAST_LEFT)
        centre[roles.defined_by(Evidence.MARKERS)] = bulk + np.log(taken / _MARKER_SOURCE_SHARE)
        left = (1 - taken) / (1 - _MARKER_SOURCE_SHARE)
        centre[roles.defined_by(Evidence.NONE)] = bulk + np.log(left)
    centre[np.ix_(~roles.defined_by(Evidence.PURE), markers)] = -np.inf
    centre[marker_source[markers], markers] = in_the_cohort - np.log(_MARKER_SOURCE_SHARE)
    return centre


def log_profile(centre: np.ndarray, spread: float | np.ndarray = 1.0) -> StudentT:
    """Where a source lacks a gene, the variable has no effect, and is centred on zero.

    A profile that is held has a normal's tails. Heavy ones would let single genes jump free, and
    give the posterior many modes.
    """
    degrees = np.where(np.broadcast_to(spread, centre.shape) > FIXED_PROFILE_SPREAD, 3.0, 1000.0)
    return StudentT(degrees, np.where(np.isfinite(centre), centre, 0.0), spread)


def abundance(reads: np.ndarray, concentration: np.ndarray) -> Gamma:
    """For samples with these reads (S,). The concentrations are (J,) or (S, J).

    Independent gammas of one rate put a Dirichlet on the fractions.
    """
    rate = concentration.sum(axis=-1, keepdims=True) / reads[:, None]
    return Gamma(*(np.array(part) for part in np.broadcast_arrays(concentration, rate)))


def purest(in_the_pilot_fit: float) -> Beta:
    """Of the unknown source's fraction in the mixture that has most of it."""
    mean = min(in_the_pilot_fit, _PUREST_AT_MOST)
    return Beta(*(np.asarray(_PUREST_CONCENTRATION * part) for part in (mean, 1 - mean)))
