"""Whether the differences between a reference's types show in the mixtures at all.

Any two tissues agree on which genes are high, and the platform effect can take up the rest. But
only in the right tissue do the types' markers stand out, or rise and fall together.
"""

import numpy as np

from bayesops.deconvolution.inference.pilot.levels import Levels
from bayesops.deconvolution.inference.pilot.panel import Panel, median_type

# Parts of the variance: of the mixtures' mean over the genes, and of the genes over the mixtures.
# Of the wrong tissues in the benchmarks, none reaches both. Every right one reaches the second.
_OF_THE_MEAN, _BETWEEN_MIXTURES = 0.05, 0.02
# Of the platform effect. A closer reference is of the right tissue, however alike its types are.
_LEAST_SIZE = 0.6


def _in_the_mean(panel: Panel, fit: Levels) -> float:
    """How much of what a typical type leaves unexplained the best blend explains."""
    typical, observed = np.log(median_type(panel.profile)), np.log1p(panel.bulk)
    features = np.column_stack([np.ones_like(typical), typical, np.log(fit.levels @ panel.profile)])
    without, with_blend = (
        np.var(observed - x @ np.linalg.lstsq(x, observed)[0]) for x in (features[:, :2], features)
    )
    return float(1 - with_blend / without) if without else 0.0


def _between_mixtures(panel: Panel) -> float:
    """How much of the genes' variation follows the types' shares of them, beyond chance."""
    expected = np.outer(panel.counts.sum(axis=1), panel.bulk / panel.bulk.sum())
    changes = np.log((panel.counts + 0.5) / (expected + 0.5))
    changes -= np.median(changes, axis=1, keepdims=True)
    changes -= changes.mean(axis=0)
    changes /= np.linalg.norm(changes, axis=0) + 1e-9
    shares = panel.profile / panel.profile.sum(axis=0)
    contrasts = np.linalg.qr((shares - shares.mean(axis=1, keepdims=True))[1:].T)[0]
    return float((((changes @ contrasts) ** 2).sum() - contrasts.shape[1]) / len(contrasts))


def is_unlike(panel: Panel) -> bool:
    fit = panel.levels()
    return (
        len(panel.profile) > 1
        and fit.size > _LEAST_SIZE
        and _in_the_mean(panel, fit) < _OF_THE_MEAN
        and _between_mixtures(panel) < _BETWEEN_MIXTURES
    )
