"""What the pilot fit learnt of the bulk's protocol, beside that of a reference.

    profile[j, g] = reference[j, g] * exp(length_slope * log_length[g] + effect[g])

The model holds these profiles fixed, as it does the dispersions. Given a type's level, the mixtures
pin each effect down. What stays uncertain is the levels themselves, since a type can rise in every
mixture while its markers' effects fall. `level_covariance` carries that into the scale.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Platform:
    effect: np.ndarray  # (G,)
    size: float  # the scale of the effects
    length_slope: float
    level_covariance: np.ndarray  # (J, J): of the sources' log levels
    blur: np.ndarray  # (J,): how far each of those falls by one sd of `priors.BLUR`
    dispersion: np.ndarray  # (G,): of the counts themselves, before markers are weighted
    # Of the log reads per unit of abundance, for an unknown source whose profile is sampled.
    log_reads: np.ndarray  # (J,): the prior mean
    log_reads_sd: np.ndarray  # (J,): zero where the pilot fit gave all sources one unit
    content: np.ndarray  # (J,): mRNA per cell; one throughout for shares of the reads
    log_content_sd: np.ndarray  # (J,)
