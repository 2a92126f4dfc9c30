"""Build, run and check a case."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

import bayesops as bo

# The Python linker runs the same kernels, without the cost of compiling each graph.
PYTHON = Mode("py", "fast_compile")
TOLERANCE = {"float64": 1e-10, "float32": 1e-4}


def variable(name, array, dtype="float64", static=True):
    """Lengths of 1 are always static, since broadcasting needs that."""
    shape = [n if static or n == 1 else None for n in np.shape(array)]
    return pt.tensor(name, dtype=dtype, shape=shape)


def call(case, inputs, **options):
    out = getattr(bo.ops, case.op)(**inputs, **case.options, **options)
    return list(out) if isinstance(out, tuple) else [out]


def graph(case, dtype="float64", static=True, **options):
    """The input variables by name, the outputs, and the cost sum(outputs * cotangents)."""
    inputs = {name: variable(name, array, dtype, static) for name, array in case.inputs.items()}
    outputs = call(case, inputs, **options)
    pairs = zip(outputs, case.cotangents(), strict=True)
    return inputs, outputs, sum((out * seed.astype(dtype)).sum() for out, seed in pairs)


def compile_case(case, mode=None, dtype="float64", static=True, **options):
    """A function from the inputs to the outputs, followed by one gradient for each input."""
    inputs, outputs, cost = graph(case, dtype, static, **options)
    inputs = list(inputs.values())
    return pytensor.function(inputs, [*outputs, *pytensor.grad(cost, inputs)], mode=mode)


def assert_close(got, want, tolerance, name=""):
    """Compare at a fraction of the largest entry."""
    assert np.shape(got) == np.shape(want), name
    scale = np.abs(want)[np.isfinite(want)].max(initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale + 1e-300, err_msg=name)


def check_results(case, results, dtype="float64"):
    """Values against the reference, and gradients against its finite differences."""
    expected = case.reference()
    assert {str(np.asarray(result).dtype) for result in results} == {dtype}
    for got, want in zip(results, expected, strict=False):
        assert_close(got, want, TOLERANCE[dtype])
    for name, gradient in zip(case.inputs, results[len(expected) :], strict=True):
        assert np.shape(gradient) == np.shape(case.inputs[name]), name
        terms = np.asarray(gradient) * case.direction(name)
        tolerance = max(TOLERANCE[dtype], 1e-6) * (np.abs(terms).sum() + 1)
        assert abs(terms.sum() - case.slope(name)) <= tolerance, name


def check_case(case, mode=None, dtype="float64", static=True, **options):
    function = compile_case(case, mode, dtype, static, **options)
    check_results(case, function(*(a.astype(dtype) for a in case.inputs.values())), dtype)
