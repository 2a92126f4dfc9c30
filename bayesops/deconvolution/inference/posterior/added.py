"""A Gaussian for the variables that `extend=` added, of which nothing is known beforehand.

This is variational inference by Newton steps, with the other variables held at their centre. The
precision comes from regressing the gradient on antithetic draws of the current Gaussian.
"""

from collections.abc import Callable

import numpy as np

_MOST_CORRELATED = 64  # more variables than this get a scale each, and no correlations
_FIRST_SD = 0.3  # narrow, so that the first draws stay where the density is finite
_FEWEST_PAIRS = 16  # beyond two for each variable, so that the regression is well determined
_MOST_STEPS, _CLOSE = 60, 0.3  # in sds: a rough fit will do, since the calibration follows
_PRECISION_RANGE = (0.1, 1e6)  # one step may narrow it greatly, but widen it only with care
_RATE = 0.7  # damped, since a few draws give noisy steps
_FIRST_RADIUS = 2.0  # in sds: as far as the draws have looked


def fit_gaussian(
    gradient: Callable[[np.ndarray], np.ndarray], start: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and a matrix `root` such that a draw is mean + standard normals @ root.

    For many variables, `root` is the vector of their sds.
    """
    size, is_dense = len(start), len(start) <= _MOST_CORRELATED
    times = np.matmul if is_dense else np.multiply
    mean, root = start, _FIRST_SD * (np.eye(size) if is_dense else np.ones(size))
    radius, last_move = _FIRST_RADIUS, np.zeros(size)
    for _ in range(_MOST_STEPS):
        white = rng.normal(size=(_FEWEST_PAIRS + 2 * size * is_dense, size))
        ahead, behind = (
            times(np.array([gradient(mean + sign * x) for x in times(white, root)]), root.T)
            for sign in (1, -1)
        )
        if not np.isfinite(ahead - behind).all():
            root = root / 2
            continue
        odd, slope = (behind - ahead) / 2, (ahead + behind).mean(axis=0) / 2
        if is_dense:
            precision = np.linalg.lstsq(white, odd)[0]
            eigenvalues, rotation = np.linalg.eigh((precision + precision.T) / 2)
            eigenvalues = np.clip(eigenvalues, *_PRECISION_RANGE)
            step = rotation @ (slope @ rotation / np.maximum(eigenvalues, 1))
            rescale = rotation * eigenvalues ** (-_RATE / 2) @ rotation.T
        else:
            eigenvalues = np.sqrt((odd**2).sum(axis=0) / (white**2).sum(axis=0))
            eigenvalues = np.clip(eigenvalues, *_PRECISION_RANGE)
            step, rescale = slope / np.maximum(eigenvalues, 1), eigenvalues ** (-_RATE / 2)
        # The trust region grows for as long as the moves keep their direction.
        longest = np.abs(step).max()
        radius = 2 * radius if times(step, root) @ last_move > 0 else _FIRST_RADIUS
        last_move = times(_RATE * step * radius / max(longest, radius), root)
        mean, root = mean + last_move, times(rescale, root)
        if max(longest, np.abs(np.log(eigenvalues)).max()) < _CLOSE:
            break
    return mean, root
