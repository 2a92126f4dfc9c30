"""Run the mixture likelihood and all its gradients, compiling once for each layout."""

from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt

import bayesops as bo
from bayesops.ops.mixture.op import OnePass, build_likelihood

PYTHON = "FAST_COMPILE"
PARAMETERS = ("weights", "offset", "profiles", "latents", "basis", "dispersion", "exposure")


def likelihood(counts, mask=None, log_jacobian=False, device="cpu", normalize=True, **parameters):
    """`mixture_logp`, where an exposure without a dispersion makes the counts Poisson."""
    if "exposure" in parameters and "dispersion" not in parameters:
        counts, mask = (x if x is None else pt.as_tensor(x) for x in (counts, mask))
        return build_likelihood(counts, mask, parameters, device, log_jacobian, normalize).logp
    options = {"mask": mask, "log_jacobian": log_jacobian, "device": device}
    return bo.ops.mixture_logp(counts, **parameters, **options, normalize=normalize)


@cache
def _compiled(layout, mode, log_jacobian, normalize):
    variables = {name: pt.tensor(name, dtype=dtype, shape=(None,) * n) for name, n, dtype in layout}
    logp = likelihood(**variables, log_jacobian=log_jacobian, normalize=normalize)
    cotangent, free = logp.type(), [variables[name] for name in PARAMETERS if name in variables]
    gradients = pytensor.grad(None, free, known_grads={logp: cotangent})
    return pytensor.function([*variables.values(), cotangent], [logp, *gradients], mode=mode)


def evaluate(data, cotangent=None, mode=PYTHON, log_jacobian=False, normalize=True):
    """The value under "logp", and each gradient under its argument's name."""
    free = [name for name in PARAMETERS if name in data]
    data = {name: np.asarray(data[name]) for name in ("counts", "mask", *free) if name in data}
    layout = tuple((name, array.ndim, array.dtype.name) for name, array in data.items())
    if cotangent is None:
        cotangent = np.ones(len(data["weights"]), data["weights"].dtype)
    outputs = _compiled(layout, mode, log_jacobian, normalize)(*data.values(), cotangent)
    return dict(zip(["logp", *free], map(np.asarray, outputs), strict=True))


def assert_close(actual, expected, tolerance):
    scale = max(np.abs(expected).max(initial=0), 1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def fused_ops(function):
    ops = [getattr(node.op, "core_op", node.op) for node in function.maker.fgraph.toposort()]
    return [op for op in ops if isinstance(op, OnePass)]


def passes(function):
    """The partials that each pass over the counts computes."""
    return [tuple(op.partials()) for op in fused_ops(function)]
