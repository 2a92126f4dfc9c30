"""How sparse the mixtures are: the Dirichlet prior's concentration for each source.

It is learnt from the cohort by expectation maximisation. A type that most mixtures lack gets a low
one, so that it goes to zero where the counts allow. None goes above one, which is a flat prior:
more would pull the mixtures towards each other, and understate their differences.
"""

import numpy as np
from scipy.special import digamma, polygamma, softmax

from bayesops.deconvolution.inference.pilot.scoring import update_samples
from bayesops.deconvolution.model.mean import Point

# Below this, the logarithm of an absent source has so long a tail that NUTS slows down.
LEAST_CONCENTRATION = 0.4
_PRIOR_MIXTURES = 2  # the weight of the flat prior, which matters in a tiny cohort only
_ROUNDS, _STEPS = 8, 4


def learn_concentration(point: Point, counts: np.ndarray) -> None:
    """Update the point's concentrations, and its abundances with them."""
    sources = len(point.profile)
    concentration, of_flat_prior = np.ones(sources), digamma(1) - digamma(sources)
    for _ in range(_ROUNDS):
        _, covariance = update_samples(point, counts)
        # Each abundance is taken to have a gamma posterior.
        shape = 1 / np.diagonal(covariance, axis1=1, axis2=2)
        logs = np.log(softmax(point.abundance, axis=1) / shape) + digamma(shape)
        mean = (logs.sum(axis=0) + _PRIOR_MIXTURES * of_flat_prior) / (len(logs) + _PRIOR_MIXTURES)
        for _ in range(_STEPS):
            slope = digamma(concentration.sum()) - digamma(concentration) + mean
            concentration += slope / polygamma(1, concentration)
            concentration = np.clip(concentration, LEAST_CONCENTRATION, 1)
        point.concentration = concentration.copy()
