"""Give `pm.Poisson(W @ H)` and `pm.Multinomial(n, W @ H)` to the mixture likelihood."""

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from scipy.special import gammaln

from bayesops.fusion.sums import Fused
from bayesops.ops.mixture.op import build_likelihood
from bayesops.rows import graphs

FAMILIES = pm.Poisson, pm.Multinomial
_FEWEST_COUNTS = 4000  # below this, PyTensor's formula is as fast
_NEVER_NEGATIVE = (ps.exp, ps.sigmoid, ps.softplus, ps.abs, ps.sqr)
_KEEP_THE_SIGN = (ps.add, ps.mul, ps.true_div, ps.reciprocal, ps.identity)
_REARRANGEMENTS = DimShuffle | Reshape | SpecifyShape | Subtensor | AdvancedSubtensor


def fuse_mixture(
    arguments: list[Variable], known: graphs.Values, check_bounds: bool, device: str
) -> Fused | None:
    """From the frozen counts, the multinomial's n if it is one, and the means or probabilities."""
    counts, *n, mean = arguments
    if not (mean.owner and isinstance(mean.owner.op, Dot) and graphs.is_array(counts)):
        return None
    weights, profiles = mean.owner.inputs
    # The op refuses a negative entry of either, where PyMC looks only at their product.
    if not (_is_never_negative(weights) and _is_never_negative(profiles)):
        return None
    if counts.data.shape != graphs.shape_of(mean, known) or counts.data.size < _FEWEST_COUNTS:
        return None
    reads = counts.data.sum(axis=1)
    if n and not (graphs.is_array(n[0]) and n[0].ndim <= 1 and (n[0].data == reads).all()):
        return None
    given = {"weights": weights, "profiles": profiles, "exposure": np.ones(len(reads), mean.dtype)}
    total = build_likelihood(counts, None, given, device, normalize=False).logp.sum()
    if n:
        # The op's own multinomial would rescale profiles that do not quite sum to one.
        sums = weights @ profiles.sum(axis=1)
        total += sums.sum() + gammaln(reads + 1).sum()
        total = pt.switch(pt.isclose(sums, 1).all(), total, -np.inf) if check_bounds else total
    return Fused(total, "{:,} x {:,} counts, by the mixture likelihood".format(*counts.data.shape))


def _is_never_negative(variable: Variable) -> bool:
    if not variable.owner:
        return graphs.is_array(variable) and bool((variable.data >= 0).all())
    op, sources = variable.owner.op, variable.owner.inputs
    scalar_op = op.scalar_op if isinstance(op, Elemwise) else None
    if isinstance(op, Softmax) or scalar_op in _NEVER_NEGATIVE:
        return True
    if isinstance(op, _REARRANGEMENTS):
        return _is_never_negative(sources[0])
    keeps_the_sign = isinstance(op, Sum | Dot) or scalar_op in _KEEP_THE_SIGN
    return keeps_the_sign and all(map(_is_never_negative, sources))
