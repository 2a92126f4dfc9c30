"""Compare a fused model with plain PyMC, which is the oracle of these tests."""

import numpy as np
import pytensor
from pymc.pytensorf import compile, rewrite_pregrad
from pytensor.compile.mode import Mode
from pytensor.graph.traversal import toposort

from bayesops.ops.framework.base import FusedOp

# PyMC's rewrites without its compiler, which would take most of these tests' time.
PYTHON = Mode("py", "fast_run").excluding("fusion", "inplace", "BlasOpt")


def density(model, mode=PYTHON):
    """From a point to the log-density and its gradient, built as PyMC's samplers build it."""
    logp = rewrite_pregrad(model.logp())
    gradient = pytensor.grad(logp, model.continuous_value_vars, disconnected_inputs="ignore")
    with model:
        function = compile(model.value_vars, [logp, *gradient], mode=mode, on_unused_input="ignore")

    def evaluate(point):
        with np.errstate(all="ignore"):
            value, *parts = function(*(point[value.name] for value in model.value_vars))
        return value, np.concatenate([part.ravel() for part in parts])

    return evaluate


def start_of(model):
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        return model.initial_point(0)


def points(model, scales=(0, 0.3, 1), seed=0):
    rng, start = np.random.default_rng(seed), start_of(model)
    for scale in scales:
        yield {
            name: (x + scale * rng.normal(size=x.shape) * (x.dtype.kind == "f")).astype(x.dtype)
            for name, x in start.items()
        }


def kernels_in(model):
    return [node.op for node in toposort([model.logp()]) if isinstance(node.op, FusedOp)]


def assert_close(found, expected, tolerance=1e-9):
    """Where PyMC has no number, a sampler rejects the point, and the gradient does not matter."""
    (value, gradient), (expected_value, expected_gradient) = found, expected
    if np.isnan(expected_value):
        assert not np.isfinite(value)
        return
    np.testing.assert_allclose(value, expected_value, rtol=tolerance)
    if np.isfinite(expected_value) and np.isfinite(expected_gradient).all():
        atol = tolerance * 1e-3 * np.abs(expected_gradient).max()
        np.testing.assert_allclose(gradient, expected_gradient, rtol=tolerance, atol=atol)


def assert_same_density(fused, model, at=None, mode=PYTHON, tolerance=1e-9):
    ours, theirs = density(fused, mode), density(model, mode)
    for point in points(model) if at is None else at:
        assert_close(ours(point), theirs(point), tolerance)
